//! Turns what a model said into a stored message, and works out what it cost.

use std::sync::Arc;

use serde_json::{Map, Value};
use turnhost_contracts::{
    Assistant, CallId, Error, ErrorCode, Message, ToolCall, Usage,
    limits::{ARGUMENTS_DEPTH_MAX, CALLS_PER_REPLY_MAX, MESSAGE_BYTES_MAX, check_bytes},
    record::{CutOff, Record, Spend},
};
use turnhost_wire::Answer;

use super::{
    Machine,
    calls::Calls,
    model::{Attempt, ContextChange},
};
use crate::{
    model::{ModelReply, Prices, ProposedCall},
    run::ledger::{BYTES_PER_TOKEN, Context, json_bytes},
    tool::{Registered, schema::depth},
};

pub(super) const TOOL_NAME_CHARS_MAX: usize = 128;
/// No server's window is smaller, so a smaller prompt cannot have been cut.
const CUT_PROMPT_TOKENS_MIN: u64 = 4096;

/// A reply that can be stored.
pub(super) struct CheckedReply {
    pub(super) message: Message,
    pub(super) cut: Option<CutOff>,
    pub(super) warnings: Vec<String>,
}

impl Machine {
    pub(super) fn spend(&self, attempt: &Attempt, reply: &ModelReply, duration_ms: u64) -> Spend {
        let prices = match attempt.call.other_model() {
            Some(model) => self.config.other_models.get(model).and_then(|model| model.prices),
            None => self.config.prices,
        };
        spend_of(reply, prices, attempt.tokens, duration_ms)
    }

    /// Makes a message of `reply`, with call ids from `seed`. One that is over a limit fails the run.
    pub(super) fn check_reply(
        &mut self,
        mut reply: ModelReply,
        seed: &[u8],
        spend: Spend,
    ) -> Option<CheckedReply> {
        let capped =
            "the reply was cut off at the model's output cap; raise the provider's max_output_tokens";
        let mut warnings = std::mem::take(&mut reply.warnings);
        if reply.truncated && !reply.filtered && reply.calls.is_empty() {
            warnings.push(capped.to_owned());
        }
        let cut = reply.truncated.then_some(if reply.filtered { CutOff::Filter } else { CutOff::Length });
        let message = self.message_of(reply, seed);
        let checked = if message.calls().len() > CALLS_PER_REPLY_MAX {
            let message = format!(
                "the model proposed over {CALLS_PER_REPLY_MAX} calls in one reply; use another model"
            );
            Err(Error::new(ErrorCode::LimitExceeded, message))
        } else {
            check_bytes("the model's reply", json_bytes(&message), MESSAGE_BYTES_MAX)
        };
        if let Err(error) = checked {
            self.record(Record::ModelDiscarded { spend }, None);
            self.fail(error);
            return None;
        }
        Some(CheckedReply { message, cut, warnings })
    }

    pub(super) fn accept_reply(
        &mut self,
        step: ContextChange,
        estimated: u64,
        reply: ModelReply,
        spend: Spend,
    ) {
        let seq = self.ledger.run.location.seq.to_be_bytes();
        let Some(CheckedReply { message, cut, warnings }) = self.check_reply(reply, &seq, spend) else {
            return;
        };
        let listed = step.keep + step.append.len();
        let total = Some(Box::new(self.ledger.run.total_after(&spend, estimated)));
        self.record_message(
            Record::ModelCompleted { keep: step.keep as u32, append: step.append, spend, total, cut },
            message,
        );
        self.calls = Calls::default();
        self.overflows = 0;
        for message in warnings {
            self.record(Record::Warning { message }, None);
        }
        if let Some(counted) = spend.usage.input_tokens
            && estimated >= CUT_PROMPT_TOKENS_MIN
            && !Context::is_plausible(estimated, counted)
        {
            self.warn_of_cut_prompt(estimated, counted);
        }
        if let Some(id) = self.model_request() {
            if let Some(session) = self.worker.session() {
                session.listed = listed;
            }
            let message = self.meta(self.newest());
            self.reply(id, Answer::Model { delivered: self.metas(step.delivered), message });
        }
    }

    /// The same `parts` always give the same id in one run, and nobody else can foresee it.
    pub(super) fn mint_call_id(&self, parts: &[&[u8]]) -> CallId {
        CallId::from_random(u64::from_be_bytes(self.secret.derive("call id", parts)))
    }

    pub(super) fn message_of(&self, reply: ModelReply, seed: &[u8]) -> Message {
        let calls = reply.calls.iter().zip(0u32..).map(|(proposed, index)| {
            let id = self.mint_call_id(&[seed, &index.to_be_bytes()]);
            let tool: String = proposed.tool.chars().take(TOOL_NAME_CHARS_MAX).collect();
            let mut call = ToolCall::new(id, tool, Map::new().into());
            match arguments_of(proposed, reply.truncated, self.config.tools.get(&call.tool)) {
                Ok(arguments) => call.arguments = arguments,
                Err(defect) => call.defect = Some(defect),
            }
            call
        });
        let mut assistant = Assistant::default();
        assistant.calls = calls.collect();
        assistant.text = reply.text;
        assistant.reasoning = reply.reasoning;
        assistant.provider_data = reply.provider_data;
        Message::Assistant(assistant)
    }
}

/// What a request that was `estimated` at so many tokens consumed.
pub(super) fn spend_of(
    reply: &ModelReply,
    prices: Option<Prices>,
    estimated: u64,
    duration_ms: u64,
) -> Spend {
    let usage = priced(reply.usage, prices);
    let estimate = (usage.input_tokens.is_none() || usage.output_tokens.is_none()).then(|| {
        let arguments: usize = reply.calls.iter().map(|call| call.arguments.len()).sum();
        let output = (reply.text.len() + reply.reasoning.len() + arguments) as u64 / BYTES_PER_TOKEN;
        priced(
            Usage::tokens(usage.input_tokens.unwrap_or(estimated), usage.output_tokens.unwrap_or(output)),
            prices,
        )
    });
    Spend { usage, estimate, duration_ms }
}

/// `usage` with a cost, if it has none and there are `prices`.
pub(super) fn priced(mut usage: Usage, prices: Option<Prices>) -> Usage {
    let listed = || prices?.cost(&usage, 0);
    usage.cost_usd = usage.cost_usd.or_else(listed).filter(|cost| cost.is_finite() && *cost >= 0.0);
    usage
}

/// Parses a call's arguments, and gives them the types that `tool` takes. The error is written for the model.
fn arguments_of(
    call: &ProposedCall,
    truncated: bool,
    tool: Option<&Arc<Registered>>,
) -> Result<Value, String> {
    if truncated {
        return Err(
            "your reply was cut off at the output limit. Send the call again, in smaller pieces.".to_owned()
        );
    }
    if call.arguments.trim().is_empty() {
        return Ok(Map::new().into());
    }
    let mut parsed = serde_json::from_str(&call.arguments);
    if let (Ok(arguments), Some(tool)) = (&mut parsed, tool) {
        tool.coerce(arguments);
    }
    match parsed {
        Ok(value) if depth(&value) > ARGUMENTS_DEPTH_MAX => {
            Err(format!("its arguments nest more than {ARGUMENTS_DEPTH_MAX} deep."))
        }
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err("its arguments are not a JSON object.".to_owned()),
        Err(error) if error.is_eof() => {
            Err("its arguments were cut off. Send the whole call again.".to_owned())
        }
        Err(error) => Err(format!("its arguments are not valid JSON: {error}.")),
    }
}
