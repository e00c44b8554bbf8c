//! A reply that is still arriving, and what each API's decoder does to it.

use serde_json::Value;
use turnhost_contracts::{Usage, limits::MESSAGE_BYTES_MAX};

use super::{
    Defect, Delta, ModelReply,
    ending::Ending,
    failure::AttemptError,
    report::ProviderError,
    think_tags::{self, Splitter},
};

/// Counted for each call or block, so that endless empty ones reach the size limit too.
const PART_OVERHEAD_BYTES: usize = 256;
const REASON_CHARS_MAX: usize = 80;

pub(super) type OnDelta<'a> = &'a mut (dyn for<'d> FnMut(Delta<'d>) + Send);

/// Understands one API's events.
pub(super) trait Decoder: Send {
    fn event(&mut self, event: &Value, draft: &mut Draft<'_>) -> Result<(), AttemptError>;

    /// Decodes a response that was not streamed.
    fn document(&mut self, response: &Value, draft: &mut Draft<'_>) -> Result<(), AttemptError>;

    /// Puts the calls into the draft, and returns the provider data.
    fn finish(&mut self, draft: &mut Draft<'_>) -> Option<String>;
}

/// How much of a response has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum StreamStage {
    Open,
    /// The reply is complete, and only its usage may follow.
    Complete,
    /// The provider has said that nothing follows.
    Closed,
}

pub(super) struct Draft<'a> {
    pub(super) reply: ModelReply,
    /// The input tokens that went into the provider's cache.
    pub(super) cache_written: u64,
    /// The size of the reply so far. Only its growth counts as progress.
    pub(super) bytes: usize,
    /// The size of blocks that were only announced. They count towards the size limit, but not as progress.
    pub(super) announced_bytes: usize,
    pub(super) stage: StreamStage,
    /// How the reply ended, with the provider's own word for that.
    ending: Option<(Ending, String)>,
    /// Sorts the deltas. The reply's text is sorted once it is complete.
    splitter: Splitter,
    on_delta: OnDelta<'a>,
}

impl<'a> Draft<'a> {
    pub(super) fn new(on_delta: OnDelta<'a>) -> Self {
        Self {
            reply: ModelReply::default(),
            cache_written: 0,
            bytes: 0,
            announced_bytes: 0,
            stage: StreamStage::Open,
            ending: None,
            splitter: Splitter::default(),
            on_delta,
        }
    }

    pub(super) fn text(&mut self, text: &str) {
        if !text.is_empty() {
            self.bytes += text.len();
            self.reply.text.push_str(text);
            self.splitter.push(text, &mut |delta| pass_on(delta, self.on_delta));
        }
    }

    pub(super) fn reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            self.bytes += text.len();
            self.reply.reasoning.push_str(text);
            (self.on_delta)(Delta::Reasoning(text));
        }
    }

    /// Adds to something that the decoder holds.
    pub(super) fn append(&mut self, held: &mut String, text: &str) {
        self.bytes += text.len();
        held.push_str(text);
    }

    /// Counts a new call or block, which holds `kept`.
    pub(super) fn count_part(&mut self, kept: &Value) {
        self.bytes += PART_OVERHEAD_BYTES + kept.to_string().len();
    }

    /// Counts a block whose content is yet to come, perhaps after minutes of hidden thinking.
    pub(super) fn announce_part(&mut self, kept: &Value) {
        self.announced_bytes += PART_OVERHEAD_BYTES + kept.to_string().len();
    }

    pub(super) fn is_too_large(&self) -> bool {
        self.bytes + self.announced_bytes > MESSAGE_BYTES_MAX
    }

    pub(super) fn reach(&mut self, stage: StreamStage) {
        self.stage = self.stage.max(stage);
    }

    /// Takes the provider's `reason` for ending the reply.
    pub(super) fn end(&mut self, reason: &str) -> Result<(), AttemptError> {
        let reason: String = reason.chars().take(REASON_CHARS_MAX).collect();
        match Ending::of(&reason) {
            Ending::Answer => {}
            Ending::OutputCap => self.reply.truncated = true,
            Ending::Filter => self.filtered(&reason)?,
            Ending::Error => {
                let message = format!("the reply ended with the reason \"{reason}\"");
                return Err(AttemptError::Reported(ProviderError::from_body(message.as_bytes())));
            }
            ending => self.ending = Some((ending, reason)),
        }
        self.reach(StreamStage::Complete);
        Ok(())
    }

    /// Takes a router's `reason`, and the `native` one of the provider behind it.
    /// OpenRouter turns a reason that it does not know into `stop` or `error`.
    pub(super) fn end_routed(&mut self, reason: &str, native: &str) -> Result<(), AttemptError> {
        let native: String = native.chars().take(REASON_CHARS_MAX).collect();
        let looks_normal = matches!(Ending::of(reason), Ending::Answer | Ending::Calls);
        match Ending::of(&native) {
            Ending::MalformedCall | Ending::Filter => return self.end(&native),
            Ending::OutputCap | Ending::Error if looks_normal => return self.end(&native),
            Ending::Unknown if looks_normal && !matches!(&*native, "" | "null") => {
                self.warn(Defect::unknown_ending(&native).cause);
            }
            _ => {}
        }
        self.end(reason)
    }

    /// Warns of how the reply ended. A stream may end it many times, and the last counts.
    fn warn(&mut self, warning: String) {
        self.reply.warnings = vec![warning];
    }

    /// A filter stopped the model. What it had said is the reply; a call may be partial, so none runs.
    pub(super) fn filtered(&mut self, reason: &str) -> Result<(), AttemptError> {
        self.reply.truncated = true;
        self.reply.filtered = true;
        self.warn("the provider's content filter cut the reply off".to_owned());
        if self.reply.text.trim().is_empty() {
            Err(AttemptError::Filtered(reason.to_owned()))
        } else {
            Ok(())
        }
    }

    /// The reply, once it has its calls. With `may_start_thinking`, its text may lack the opening `<think>`.
    pub(super) fn into_reply(mut self, may_start_thinking: bool) -> ModelReply {
        self.splitter.finish(&mut |delta| pass_on(delta, self.on_delta));
        let mut reply = self.reply;
        think_tags::separate(&mut reply, may_start_thinking);
        match (self.ending, reply.calls.is_empty()) {
            (Some((Ending::MalformedCall, reason)), _) => {
                reply.defect = Some(Defect::malformed_call(&reason))
            }
            (Some((Ending::Calls, _)), true) => {
                reply.defect = Some(Defect::malformed_call("it never arrived"))
            }
            (Some((Ending::Unknown, reason)), true) => reply.defect = Some(Defect::unknown_ending(&reason)),
            // Its calls are checked like any others, and the model has another turn after them.
            (Some((Ending::Unknown, reason)), false) => {
                reply.warnings.push(Defect::unknown_ending(&reason).cause)
            }
            _ => {}
        }
        reply
    }
}

fn pass_on(delta: Delta<'_>, on_delta: OnDelta<'_>) {
    if !matches!(delta, Delta::Text("") | Delta::Reasoning("")) {
        on_delta(delta);
    }
}

/// A field's text. Servers send null, or nothing, for empty text.
pub(super) fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A call's arguments, which some servers send as JSON and not as text.
pub(super) fn arguments(value: &Value) -> std::borrow::Cow<'_, str> {
    match value {
        Value::Null | Value::String(_) => string(value).into(),
        other => other.to_string().into(),
    }
}

/// Usage is reported as running totals, so the latest count wins.
pub(super) fn update(count: &mut Option<u64>, value: &Value) {
    let reported = value.as_u64().or_else(|| value.as_f64().filter(|n| *n >= 0.0).map(|n| n as u64));
    // A zero in a later chunk is padding, and does not replace an earlier count.
    *count = reported.filter(|&reported| reported > 0 || count.is_none()).or(*count);
}

/// Takes the cost that a provider reports with its usage: OpenRouter's in dollars, or xAI's in ticks.
pub(super) fn update_cost(usage: &mut Usage, reported: &Value) {
    const TICKS_PER_DOLLAR: f64 = 1e10;
    // With the user's own key, OpenRouter's cost is only its fee.
    let upstream =
        reported["cost_details"]["upstream_inference_cost"].as_f64().filter(|_| reported["is_byok"] == true);
    let dollars = reported["cost"].as_f64().map(|cost| cost + upstream.unwrap_or(0.0));
    let cost = dollars.or(reported["cost_in_usd_ticks"].as_f64().map(|ticks| ticks / TICKS_PER_DOLLAR));
    usage.cost_usd = cost.filter(|cost| cost.is_finite() && *cost >= 0.0).or(usage.cost_usd);
}

/// Takes the output tokens. Gemini and xAI leave reasoning out of them, and count it only in the `total`.
pub(super) fn update_output(usage: &mut Usage, output: &Value, total: &Value) {
    update(&mut usage.output_tokens, output);
    let rest = total.as_u64().zip(usage.input_tokens.filter(|input| *input > 0));
    usage.output_tokens = usage.output_tokens.max(rest.and_then(|(total, input)| total.checked_sub(input)));
}
