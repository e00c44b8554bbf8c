//! Model requests that a loop puts together itself.
//!
//! They stand beside the live context and never change it. What the loop wrote is journaled as pieces, which are not
//! messages of the thread, so nothing can take them for the user's words or a tool's result.

use std::{collections::HashSet, sync::Arc};

use turnhost_contracts::{
    Message, Role, ToolSpec,
    limits::{CONTEXT_BYTES_MAX, LIST_ITEMS_MAX},
    record::{Content, Ordinal, Part, Piece, Record, Spend},
};
use turnhost_wire::{Answer, Generate, Refusal, RefusalCode, ReplyUsage, feature};

use super::{
    Machine,
    draft::Draft,
    features::{check_key, invalid},
    model::{Attempt, CallKind, ModelCall, Purpose},
    session::refusal,
    worker::Handled,
};
use crate::{
    model::{ModelReply, RequestSettings},
    run::ledger::{BYTES_PER_TOKEN, NewPieces, Stored, json_bytes, tokens_of},
};

/// Our estimates err high, and the loop cannot have the host compact. So the provider judges all but a request of
/// this many windows.
const WINDOWS_MAX: u64 = 2;

/// What a loop's request has in place of the run's model and preamble.
#[derive(Debug)]
pub(crate) struct LoopHeader {
    pub(crate) model: Option<String>,
    pub(crate) system: Option<String>,
    pub(crate) briefing: bool,
    pub(crate) tools: Vec<ToolSpec>,
    pub(crate) settings: RequestSettings,
}

impl Machine {
    pub(super) fn generate(&mut self, request: &Generate) -> Result<Handled, Refusal> {
        self.require(&[feature::PROMPTS, feature::TOOLS])?;
        match self.look_up_key(&request.key)? {
            Some(Stored::Reply { .. }) => return Ok(Handled::Answered(self.stored_reply(&request.key))),
            Some(Stored::Input(_)) => return Err(invalid("the key was used for `receive`")),
            None => {}
        }
        if self.goes_beyond_tools(request) {
            self.require(&[feature::PROMPTS])?;
        }
        if !request.own_tools.is_empty() {
            self.require(&[feature::TOOLS])?;
        }
        let draft = self.read_draft(request)?;
        if !self.follows_the_thread(&draft) {
            self.require(&[feature::PROMPTS])?;
        }
        if self.worker.session().is_some_and(|session| session.told_to_park) {
            return Err(refusal(RefusalCode::Parked));
        }
        self.check_run_may_spend().map_err(refusal)?;
        let replies = draft.messages.iter().filter(|(message, _)| message.role() == Role::Assistant);
        let replies: Vec<_> = replies.filter_map(|(_, stored)| *stored).collect();
        if let Err(locations) = self.ledger.catalog.contents(&replies) {
            return Ok(Handled::NeedsMessages(locations));
        }
        self.begin_loop_request(request, draft)
    }

    /// What a key was answered with, if it has been used.
    pub(super) fn look_up_key(&self, key: &str) -> Result<Option<&Stored>, Refusal> {
        check_key(key)?;
        let requests = &self.ledger.loop_requests;
        match requests.stored(key) {
            None if requests.keys.len() >= LIST_ITEMS_MAX => Err(refusal(RefusalCode::TooLarge)),
            stored => Ok(stored),
        }
    }

    /// Whether a request does more than a step would with the loop's tools added, apart from its messages.
    fn goes_beyond_tools(&self, request: &Generate) -> bool {
        let Generate { model, system, host_tools, settings, .. } = request;
        let is_side_conversation = !self.ledger.run.batch.is_settled();
        model.is_some()
            || system.is_some()
            || host_tools.is_some()
            || settings.is_some()
            || is_side_conversation
    }

    /// Whether a draft has all that the user has said, and nothing of the loop's but the results of its own tools.
    fn follows_the_thread(&self, draft: &Draft) -> bool {
        let catalog = &self.ledger.catalog;
        let is_own_result =
            |message: &Message| matches!(message, Message::Tool(result) if !self.is_hosts_tool(&result.tool));
        let stored = draft.messages.iter().filter_map(|(_, stored)| *stored);
        let sent: HashSet<_> = stored.map(|ordinal| catalog.info(ordinal).fingerprint()).collect();
        let mut pinned = self.ledger.context.pinned.iter().filter(|it| !self.ledger.unread.contains(it));
        pinned.all(|ordinal| sent.contains(&catalog.info(*ordinal).fingerprint()))
            && draft.messages.iter().all(|(message, stored)| stored.is_some() || is_own_result(message))
    }

    /// Journals the request, and then makes it.
    fn begin_loop_request(&mut self, request: &Generate, draft: Draft) -> Result<Handled, Refusal> {
        let Draft { messages, host_tools, own_tools, settings } = draft;
        let model = request.model.as_ref().map(|model| model.0.clone());
        let system = request.system.as_ref().map(|system| system.0.clone());

        let mut header = Vec::new();
        header.extend(system.clone().map(|text| Piece::System { text, briefing: request.briefing }));
        if request.host_tools.is_some() {
            header.push(Piece::HostTools(host_tools.iter().map(|tool| tool.name.clone()).collect()));
        }
        header.extend(own_tools.iter().cloned().map(Piece::Tool));
        if settings != *RequestSettings::NONE {
            header.push(Piece::Settings(serde_json::json!(settings)));
        }
        let sendable = |(message, stored)| (self.sendable(message, stored), stored);
        let (messages, stored): (Vec<_>, Vec<Option<Ordinal>>) = messages.into_iter().map(sendable).unzip();

        let other = model.as_ref().and_then(|model| self.config.other_models.get(model));
        let window = match (&model, other) {
            (None, _) => self.ledger.run.window,
            // A replay opens no model.
            (_, other) => other.map_or(u64::MAX, |other| other.context_tokens),
        };
        let preamble = &self.ledger.run.preamble;
        let hosts_text = match (&system, request.briefing) {
            (Some(_), false) => 0,
            _ => preamble.system.len() + preamble.instructions.len() + preamble.briefing.len(),
        };
        let header_bytes = json_bytes(&header) + json_bytes(&host_tools) + hosts_text;
        let tokens =
            header_bytes as u64 / BYTES_PER_TOKEN + messages.iter().map(|it| tokens_of(it)).sum::<u64>();
        if tokens > window.saturating_mul(WINDOWS_MAX)
            || header_bytes + json_bytes(&messages) > CONTEXT_BYTES_MAX
        {
            return Err(refusal(
                self.overflow(&format!("the loop's request would have about {tokens} tokens")),
            ));
        }

        let (requests, mut new) = (&self.ledger.loop_requests, NewPieces::default());
        let header = header.into_iter().map(|piece| requests.number(piece, &mut new)).collect();
        let part = |(message, stored): (&Arc<Message>, Option<Ordinal>)| match stored {
            Some(ordinal) => Part::Stored(ordinal),
            None => Part::Written(requests.number(Piece::Message(message.clone()), &mut new)),
        };
        let parts: Vec<_> = messages.iter().zip(stored).map(part).collect();
        let recorded = Box::new(requests.describe(model.clone(), header, &parts));
        let key = request.key.0.clone();
        let written = Content::Written { key: key.clone(), pieces: new.pieces };
        self.record(Record::ModelRequested { request: recorded }, Some(written));

        let tools = [host_tools, own_tools].concat();
        let header = Arc::new(LoopHeader { model, system, briefing: request.briefing, tools, settings });
        let call = ModelCall {
            messages: messages.into(),
            kind: CallKind::Loop(header),
            step: self.ledger.run.meter.steps,
            rebased: 0..self.ledger.loop_requests.rebased(),
            last_masked: None,
            window,
        };
        Ok(self.begin_model_call(request.id, Purpose::Loop { key }, call, tokens))
    }

    pub(super) fn accept_loop_reply(
        &mut self,
        key: &str,
        attempt: &Attempt,
        reply: ModelReply,
        spend: Spend,
    ) {
        // The ids follow from the key, so a replay has them too.
        let seed = [&self.ledger.loop_requests.generation.to_be_bytes(), key.as_bytes()].concat();
        let Some(reply) = self.check_reply(reply, &seed, spend) else { return };
        let (run, model) = (&self.ledger.run, attempt.call.other_model().cloned());
        let total = run.batch.is_settled().then(|| Box::new(run.total_after(&spend, attempt.tokens)));
        self.record_message(Record::ModelAnswered { model, spend, cut: reply.cut, total }, reply.message);
        self.overflows = 0;
        for message in reply.warnings {
            self.record(Record::Warning { message }, None);
        }
        if let Some(id) = self.model_request() {
            let answer = self.stored_reply(key);
            self.reply(id, answer);
        }
    }

    fn stored_reply(&mut self, key: &str) -> Answer {
        let Some(&Stored::Reply { message, usage, cut }) = self.ledger.loop_requests.stored(key) else {
            return Answer::Refused(refusal(RefusalCode::Failed));
        };
        if let Some(session) = self.worker.session() {
            session.begin_step_once(message);
        }
        let ReplyUsage { usage, stop } = self.reply_usage(message, usage, cut);
        let calls = self.ledger.catalog.info(message).calls.iter();
        let malformed = calls.filter(|call| call.has_defect).map(|call| call.id.as_str().into()).collect();
        Answer::Generate { message: self.meta(message), usage, stop, malformed }
    }
}
