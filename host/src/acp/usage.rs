//! Tokens and cost, as the protocol reports them.

use serde_json::{Value, json};
use turnhost::{EventKind, Host, Usage};
use turnhost_protocols::acp::schema::{Cost, SessionUpdate, UsageUpdate};

/// Follows one prompt's events.
pub(super) struct UsageMeter {
    /// Of the whole session. `None` once any part of it is unknown.
    cost_usd: Option<f64>,
    /// What the last reply and its request took of the window, and the window's size.
    used: Option<u64>,
    window: Option<u64>,
}

impl UsageMeter {
    /// `cost_usd` is what the session's earlier prompts have cost.
    pub(super) fn new(cost_usd: Option<f64>) -> Self {
        Self { cost_usd, used: None, window: None }
    }

    pub(super) fn observe(&mut self, host: &Host, event: &EventKind) -> Option<SessionUpdate> {
        let usage = match event {
            EventKind::RunStarted(info) => {
                self.window = host.model_info(Some(&info.model)).ok().map(|model| model.context_tokens);
                return None;
            }
            EventKind::ModelCompleted { usage, .. } => {
                self.used = tokens(*usage);
                usage
            }
            EventKind::ModelDiscarded { usage, .. } | EventKind::ContextCompacted { usage, .. } => usage,
            _ => return None,
        };
        self.cost_usd = self.cost_usd.zip(usage.cost_usd).map(|(before, now)| before + now);
        let mut update = UsageUpdate::new(self.used?, self.window?);
        update.cost = self.cost_usd.map(|amount| Cost::new(amount, "USD"));
        Some(SessionUpdate::UsageUpdate(update))
    }
}

fn tokens(usage: Usage) -> Option<u64> {
    Some(usage.input_tokens?.saturating_add(usage.output_tokens?))
}

/// The `usage` of a prompt's response, if the provider gave counts.
pub(super) fn of_turn(usage: Usage) -> Option<Value> {
    Some(json!({
        "totalTokens": tokens(usage)?,
        "inputTokens": usage.input_tokens,
        "outputTokens": usage.output_tokens,
        "cachedReadTokens": usage.cached_tokens,
    }))
}
