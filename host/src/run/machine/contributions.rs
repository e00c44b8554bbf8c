//! What a loop with grants adds to the live context: calls to settle, the input that it has taken, and the answer.
//!
//! Calls and the answer are stored as a reply, and so go the way of any reply from there.

use turnhost_contracts::{
    Assistant, CallId, Message, ToolCall,
    limits::{MESSAGE_BYTES_MAX, PROMPT_BYTES_MAX},
    record::{Content, Ordinal, Record, Source},
};
use turnhost_wire::{Answer, Refusal, RefusalCode, Text, feature};

use super::{
    Machine,
    calls::Calls,
    draft::json_object,
    features::{check_key, invalid},
    model::Purpose,
    session::refusal,
    worker::Handled,
};
use crate::{
    run::ledger::{ContentLocation, MessageInfo, Stored, json_bytes},
    tool::is_tool_name,
};

impl Machine {
    /// Makes these calls, of one reply to the loop's own request, the ones to settle. If that reply is not in
    /// memory, it gives where the store has it.
    pub(super) fn take_up_calls(
        &mut self,
        ids: &[&Text],
    ) -> Result<Option<Vec<(Ordinal, ContentLocation)>>, Refusal> {
        let catalog = &self.ledger.catalog;
        let is_named = |call: CallId| ids.iter().any(|id| id.0 == call.as_str());
        let has_all = |reply: &&Ordinal| {
            let calls = &catalog.info(**reply).calls;
            ids.iter().all(|id| calls.iter().any(|call| id.0 == call.id.as_str()))
        };
        let reply = self.ledger.loop_requests.replies.iter().rfind(has_all);
        let reply = *reply.ok_or_else(|| refusal(RefusalCode::InvalidCall))?;
        if self.require(&[feature::PROMPTS, feature::TOOLS]).is_err() {
            return Err(refusal(RefusalCode::InvalidCall));
        }
        self.check_reply_may_be_added()?;
        let reply = match catalog.contents(&[reply]) {
            Ok(mut contents) => contents.remove(0),
            Err(locations) => return Ok(Some(locations)),
        };
        // Its text and its reasoning go with its first call.
        let mut taken = match &*reply {
            Message::Assistant(whole) if whole.calls.first().is_some_and(|first| is_named(first.call)) => {
                whole.clone()
            }
            _ => Assistant::default(),
        };
        taken.calls = reply.calls().iter().filter(|call| is_named(call.call)).cloned().collect();
        self.add_reply(Source::Model, Message::Assistant(taken));
        Ok(None)
    }

    pub(super) fn propose_call(
        &mut self,
        key: &str,
        tool: &str,
        arguments: &str,
    ) -> Result<Handled, Refusal> {
        self.require(&[feature::CALLS])?;
        check_key(key)?;
        if !is_tool_name(tool) {
            return Err(invalid("a tool's name has 1 to 64 letters, digits, _ and -"));
        }
        let generation = self.ledger.loop_requests.generation.to_be_bytes();
        let id = self.mint_call_id(&[b"proposed", &generation, key.as_bytes()]);
        let mut proposal = Assistant::default();
        proposal.calls.push(ToolCall::new(id, tool, json_object("`arguments`", arguments)?));
        let proposal = Message::Assistant(proposal);

        let (catalog, run) = (&self.ledger.catalog, &self.ledger.run);
        let message = match catalog.proposer_of(id, run.location.turn) {
            Some(earlier)
                if catalog.info(earlier).fingerprint()
                    == MessageInfo::of(&proposal, &run.preamble).fingerprint() =>
            {
                earlier
            }
            Some(_) => {
                return Err(invalid("the key was used for a call with another tool or other arguments"));
            }
            None if json_bytes(&proposal) > MESSAGE_BYTES_MAX => return Err(refusal(RefusalCode::TooLarge)),
            None => {
                self.check_reply_may_be_added()?;
                self.add_reply(Source::Worker, proposal)
            }
        };
        Ok(Handled::Answered(Answer::Call { message: self.meta(message) }))
    }

    pub(super) fn receive(&mut self, key: &str) -> Result<Handled, Refusal> {
        self.require(&[feature::PROMPTS, feature::TOOLS])?;
        let messages = match self.look_up_key(key)? {
            Some(Stored::Input(messages)) => messages.clone(),
            Some(Stored::Reply { .. }) => return Err(invalid("the key was used for `generate`")),
            // Nothing may come between calls and their results.
            None if self.ledger.unread.is_empty() || !self.ledger.run.batch.is_settled() => Vec::new(),
            None => {
                self.check_context_may_change()?;
                let messages = self.ledger.unread.clone();
                let written = Content::Written { key: key.to_owned(), pieces: Vec::new() };
                self.record(Record::InputDelivered { messages: messages.clone() }, Some(written));
                self.calls = Calls::default();
                if let Some(session) = self.worker.session() {
                    session.owes_input = false;
                }
                messages
            }
        };
        Ok(Handled::Answered(Answer::Receive { messages: self.metas(messages) }))
    }

    pub(super) fn conclude(&mut self, text: &str) -> Result<Handled, Refusal> {
        self.require(&[feature::PROMPTS, feature::TOOLS, feature::CALLS])?;
        let answer = Message::assistant(text);
        if text.trim().is_empty() {
            return Err(invalid("an answer needs text"));
        } else if text.len() > PROMPT_BYTES_MAX || json_bytes(&answer) > MESSAGE_BYTES_MAX {
            return Err(refusal(RefusalCode::TooLarge));
        }
        let (catalog, run) = (&self.ledger.catalog, &self.ledger.run);
        let message = match run.batch.ordinal().filter(|_| run.batch.answer() == Some(text)) {
            Some(standing) => standing,
            None => {
                let hash = MessageInfo::of(&answer, &run.preamble).hash;
                let reply =
                    self.ledger.loop_requests.replies.iter().rfind(|it| catalog.info(**it).hash == hash);
                if reply.is_none() {
                    self.require(&[feature::TOOLS])?;
                }
                // Only `prompts` lets a loop keep the user's words from the model.
                let requests = &self.ledger.loop_requests;
                if matches!(requests.keys.last().and_then(|key| requests.stored(key)), Some(Stored::Input(_)))
                {
                    self.require(&[feature::PROMPTS])?;
                }
                self.check_reply_may_be_added()?;
                match reply.map(|reply| catalog.contents(&[*reply])) {
                    None => self.add_reply(Source::Worker, answer),
                    Some(Err(locations)) => return Ok(Handled::NeedsMessages(locations)),
                    // With its reasoning, which some providers want back in later turns.
                    Some(Ok(reply)) if reply[0].calls().is_empty() => {
                        self.add_reply(Source::Model, (*reply[0]).clone())
                    }
                    Some(Ok(_)) => self.add_reply(Source::Model, answer),
                }
            }
        };
        Ok(Handled::Answered(Answer::Conclude { message: self.meta(message) }))
    }

    /// A step or a summary that is in flight is recorded as a change to the context as it is now.
    pub(super) fn check_context_may_change(&self) -> Result<(), Refusal> {
        self.check_halt().map_err(refusal)?;
        match self.attempt.as_ref().map(|attempt| &attempt.purpose) {
            None | Some(Purpose::Loop { .. }) => Ok(()),
            Some(_) => Err(refusal(RefusalCode::OutOfTurn)),
        }
    }

    fn check_reply_may_be_added(&self) -> Result<(), Refusal> {
        self.check_context_may_change()?;
        if self.ledger.run.batch.is_settled() { Ok(()) } else { Err(refusal(RefusalCode::OutOfTurn)) }
    }

    fn add_reply(&mut self, source: Source, reply: Message) -> Ordinal {
        self.record_message(Record::MessageAdded { source }, reply);
        self.calls = Calls::default();
        self.newest()
    }
}
