//! What a run has consumed, and whether that is within its budget.

use std::time::Duration;

use turnhost_checkpoints::Entry;
use turnhost_contracts::{
    Error, ErrorCode, Usage,
    record::{Budget, Millis, Record, Spend},
};

pub(crate) struct Meter {
    pub(crate) steps: u32,
    /// What providers reported.
    usage: Option<Usage>,
    /// What counts against the budget. A provider that reports nothing does not run for free.
    tokens: u64,
    cost_usd: f64,
    /// Running time up to `read_at`.
    time_ms: u64,
    read_at: Millis,
}

impl Meter {
    pub(crate) fn new(at: Millis) -> Self {
        Self { steps: 0, usage: None, tokens: 0, cost_usd: 0.0, time_ms: 0, read_at: at }
    }

    pub(crate) fn usage(&self) -> Usage {
        self.usage.unwrap_or_default()
    }

    /// Takes the next entry. Time that went by parked, crashed or `waiting` for a person is free.
    pub(super) fn observe(&mut self, entry: &Entry, waiting: bool) {
        // A loop with grants can call the model meanwhile.
        let ends_a_call = matches!(
            entry.record,
            Record::ModelAnswered { .. } | Record::ModelDiscarded { .. } | Record::ModelRetry { .. }
        );
        if waiting && !ends_a_call || matches!(entry.record, Record::Resumed { .. }) {
            self.read_at = entry.at;
        }
        match &entry.record {
            Record::ModelCompleted { spend, total, .. } | Record::ModelAnswered { spend, total, .. } => {
                self.charge(spend);
                self.steps += 1;
                if let Some(total) = total {
                    self.steps = total.steps;
                    self.usage = Some(total.usage);
                }
            }
            Record::ProgramAnswered { spend, .. } => {
                self.charge(spend);
                self.steps += 1;
            }
            Record::Compacted { spend, .. } | Record::ModelDiscarded { spend } => self.charge(spend),
            _ => {}
        }
        self.time_ms = self.time_ms_at(entry.at);
        self.read_at = entry.at;
    }

    /// The usage once a call has consumed `spend`.
    pub(crate) fn usage_after(&self, spend: &Spend) -> Usage {
        self.usage.map_or(spend.usage, |usage| usage.plus(spend.usage))
    }

    fn charge(&mut self, spend: &Spend) {
        self.usage = Some(self.usage_after(spend));
        let charged = spend.estimate.unwrap_or(spend.usage);
        for tokens in [charged.input_tokens, charged.output_tokens] {
            self.tokens = self.tokens.saturating_add(tokens.unwrap_or(0));
        }
        self.cost_usd += charged.cost_usd.unwrap_or(0.0);
    }

    fn time_ms_at(&self, now: Millis) -> u64 {
        self.time_ms + now.saturating_sub(self.read_at)
    }

    /// When the time budget runs out, if the run goes on without a pause.
    pub(crate) fn deadline(&self, budget: &Budget) -> Option<Millis> {
        Some(self.read_at.saturating_add(budget.time_ms?.saturating_sub(self.time_ms)))
    }

    /// Whether another call could begin even if each that is in flight consumed its `ceiling`.
    pub(crate) fn has_room_beside(&self, budget: &Budget, ceilings: impl Iterator<Item = Usage>) -> bool {
        let mut worst = Self { ..*self };
        for usage in ceilings {
            worst.charge(&Spend { usage, estimate: None, duration_ms: 0 });
            worst.steps += 1;
        }
        worst.exhausted(budget, self.read_at).is_none()
    }

    /// The budget that is spent, if any is.
    pub(crate) fn exhausted(&self, budget: &Budget, now: Millis) -> Option<Error> {
        let (amount, option) =
            if let Some(limit) = budget.time_ms.filter(|limit| self.time_ms_at(now) >= *limit) {
                (
                    format!("{} of running time", humantime::format_duration(Duration::from_millis(limit))),
                    "timeout",
                )
            } else if let Some(limit) = budget.cost_usd.filter(|limit| self.cost_usd >= *limit) {
                (format!("${limit}"), "max_cost")
            } else if let Some(limit) = budget.tokens.filter(|limit| self.tokens >= *limit) {
                (format!("{limit} tokens"), "max_tokens")
            } else if self.steps >= budget.steps {
                (format!("{} steps", budget.steps), "max_steps")
            } else {
                return None;
            };
        let message = format!("the run has spent its budget of {amount}; resume it with a higher `{option}`");
        Some(Error::new(ErrorCode::BudgetSpent, message).option(option))
    }
}
