//! Which of the wire's optional features are in force, and the two that only inform: `describe` and `usage`.

use turnhost_contracts::{
    Grant, Role, Usage,
    record::{CutOff, Ordinal},
};
use turnhost_wire::{self as wire, Answer, Description, Refusal, RefusalCode, ReplyUsage, Text, feature};

use super::{
    Machine,
    worker::{Handled, Worker},
};

const KEY_BYTES_MAX: usize = 96;
const REFUSAL_CHARS_MAX: usize = 500;

impl Machine {
    /// Those of the features that a worker `wants` which this host knows and, if they are grants, the run has.
    pub(super) fn negotiate(&self, wants: &[Text]) -> Vec<&'static str> {
        let granted = self.ledger.run.setup.grants.iter().map(|grant| Grant::as_str(*grant));
        let offered = [feature::DESCRIBE, feature::MASK].into_iter().chain(granted);
        offered.filter(|name| wants.iter().any(|wanted| &**wanted == *name)).collect()
    }

    fn has_feature(&self, name: &str) -> bool {
        matches!(&self.worker, Worker::Active(session) if session.features.contains(&name))
    }

    /// Refuses a request unless one of `features` is in force.
    pub(super) fn require(&self, features: &[&str]) -> Result<(), Refusal> {
        if features.iter().any(|name| self.has_feature(name)) {
            return Ok(());
        }
        let message = format!(
            "this needs the feature {}: name it in hello and, if it is a grant, in the manifest's `grants`",
            features.join(" or ")
        );
        Err(Refusal { code: RefusalCode::NotPermitted, message: message.into() })
    }

    pub(super) fn describe(&self) -> Result<Handled, Refusal> {
        self.require(&[feature::DESCRIBE])?;
        let (run, requests) = (&self.ledger.run, &self.ledger.loop_requests);
        let tools = run.preamble.tools.iter().map(|tool| wire::Tool {
            name: tool.name.as_str().into(),
            description: tool.description.as_str().into(),
            schema: tool.schema.to_string().into(),
        });
        // Results belong with their calls, even if they came later.
        let opening = self.ledger.context.messages().iter().enumerate().take_while(|(index, ordinal)| {
            *index < requests.opening || self.ledger.catalog.info(**ordinal).role == Role::Tool
        });
        // A key is the text of a loop that could read.
        let keys = requests.keys.iter().filter(|_| !run.setup.grants.is_empty());
        Ok(Handled::Answered(Answer::Describe(Box::new(Description {
            tools: tools.collect(),
            model: run.setup.model.as_str().into(),
            models: run.setup.other_models.iter().map(Text::from).collect(),
            opening: opening.count() as u32,
            keys: keys.map(Text::from).collect(),
        }))))
    }

    pub(super) fn report_usage(&self) -> Result<Handled, Refusal> {
        self.require(&[feature::DESCRIBE])?;
        let run = &self.ledger.run;
        let last = run.last_reply.map(|(message, usage, cut)| self.reply_usage(message, usage, cut));
        Ok(Handled::Answered(Answer::Usage { total: wire_usage(run.meter.usage()), last }))
    }

    pub(super) fn reply_usage(&self, message: Ordinal, usage: Usage, cut: Option<CutOff>) -> ReplyUsage {
        let stop = match cut {
            Some(CutOff::Length) => wire::Stop::Length,
            Some(CutOff::Filter) => wire::Stop::Filter,
            None if self.ledger.catalog.info(message).calls.is_empty() => wire::Stop::End,
            None => wire::Stop::Calls,
        };
        ReplyUsage { usage: wire_usage(usage), stop }
    }
}

/// Refuses a malformed request. The `cause` may quote that request, and nothing else.
pub(super) fn invalid(cause: impl std::fmt::Display) -> Refusal {
    let message: String = cause.to_string().chars().take(REFUSAL_CHARS_MAX).collect();
    Refusal { code: RefusalCode::InvalidRequest, message: message.into() }
}

pub(super) fn check_key(key: &str) -> Result<(), Refusal> {
    if (1..=KEY_BYTES_MAX).contains(&key.len()) && key.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        return Ok(());
    }
    Err(invalid(format!("a key has 1 to {KEY_BYTES_MAX} printable ASCII characters")))
}

fn wire_usage(usage: Usage) -> wire::Usage {
    let narrow = |count: Option<u64>| count.map(|count| count.try_into().unwrap_or(u32::MAX));
    wire::Usage {
        input_tokens: narrow(usage.input_tokens),
        cached_tokens: narrow(usage.cached_tokens),
        output_tokens: narrow(usage.output_tokens),
        cost_microusd: usage.cost_usd.map(|cost| (cost * 1e6).round() as u32),
    }
}
