//! The total that all trials and their judges have spent, and the cap on it.
//!
//! Each amount is appended to a log as it becomes known, with its run. So whenever a benchmark is killed, the next one
//! knows what has been counted.

use std::{cell::Cell, collections::HashMap};

use serde::{Deserialize, Serialize};
use turnhost::{Error, RunId, Usage};

use super::{results::Results, trial::tokens};

/// Its name holds the version of its format.
const LOG: &str = ".spending-1.jsonl";

/// What providers have reported, in every invocation and also for trials that were not kept.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Spent {
    pub tokens: Option<u64>,
    pub cost_usd: Option<f64>,
}

impl From<Usage> for Spent {
    fn from(usage: Usage) -> Self {
        Self { tokens: tokens(usage), cost_usd: usage.cost_usd }
    }
}

impl Spent {
    fn plus(self, other: Self) -> Self {
        Self {
            tokens: self.tokens.into_iter().chain(other.tokens).reduce(u64::saturating_add),
            cost_usd: self.cost_usd.into_iter().chain(other.cost_usd).reduce(|a, b| a + b),
        }
    }

    /// How far this goes beyond `other`.
    fn beyond(self, other: Self) -> Self {
        Self {
            tokens: self.tokens.map(|tokens| tokens.saturating_sub(other.tokens.unwrap_or(0))),
            cost_usd: self.cost_usd.map(|cost| (cost - other.cost_usd.unwrap_or(0.0)).max(0.0)),
        }
    }
}

/// A line of the log. With no run, it is the total of a benchmark that kept no log.
type LogEntry = (Option<RunId>, Spent);

#[derive(Clone, Copy, Default)]
pub struct Cap {
    pub tokens: Option<u64>,
    pub cost_usd: Option<f64>,
}

pub(super) struct Spending<'a> {
    results: &'a Results,
    cap: Cap,
    spent: Cell<Spent>,
    /// What earlier invocations counted of each run.
    earlier: HashMap<Option<RunId>, Spent>,
    /// Whether a reply has come with no counts.
    has_uncounted_reply: Cell<bool>,
}

impl<'a> Spending<'a> {
    /// `summarised` is the total in the folder's summary, if it has one.
    pub(super) fn open(results: &'a Results, cap: Cap, summarised: Option<Spent>) -> Result<Self, Error> {
        let entries: Vec<LogEntry> = match (summarised, results.file(Some(LOG.to_owned()))) {
            (None, _) => Vec::new(),
            (Some(total), None) => vec![(None, total)],
            // A crash may have cut the last line short.
            (_, Some(log)) => log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect(),
        };
        results.rewrite(LOG, &entries)?;
        let mut earlier = HashMap::<_, Spent>::new();
        let mut spent = Spent::default();
        for (run, amount) in entries {
            spent = spent.plus(amount);
            earlier.entry(run).and_modify(|sum| *sum = sum.plus(amount)).or_insert(amount);
        }
        Ok(Self { results, cap, spent: Cell::new(spent), earlier, has_uncounted_reply: Cell::new(false) })
    }

    pub(super) fn spent(&self) -> Spent {
        self.spent.get()
    }

    pub(super) fn add(&self, run: RunId, amount: Spent) -> Result<(), Error> {
        self.spent.set(self.spent().plus(amount));
        self.results.append(LOG, &(Some(run), amount))
    }

    /// Adds a reply, for which a provider is expected to give counts.
    pub(super) fn add_reply(&self, run: RunId, usage: Usage) -> Result<(), Error> {
        self.has_uncounted_reply.set(self.has_uncounted_reply.get() || tokens(usage).is_none());
        self.add(run, usage.into())
    }

    /// Adds what has not been counted of a killed benchmark's run, which has used `total` in all.
    pub(super) fn add_rest(&self, run: RunId, total: Usage) -> Result<(), Error> {
        self.add(run, Spent::from(total).beyond(self.earlier.get(&Some(run)).copied().unwrap_or_default()))
    }

    /// Why no more may be spent, if that is so.
    pub(super) fn exhausted(&self) -> Option<String> {
        let Cap { tokens, cost_usd } = self.cap;
        let spent = self.spent();
        let (amount, flag) = if let Some(cap) = cost_usd.filter(|cap| spent.cost_usd >= Some(*cap)) {
            (format!("${cap}"), "--max-cost")
        } else if let Some(cap) = tokens.filter(|cap| spent.tokens >= Some(*cap)) {
            (format!("{cap} tokens"), "--max-tokens")
        } else {
            let cannot_enforce = self.has_uncounted_reply.get() && (tokens.is_some() || cost_usd.is_some());
            let reason =
                "the provider reports no token counts, so the cap cannot be kept; run this again without one";
            return cannot_enforce.then(|| reason.to_owned());
        };
        Some(format!("the cap of {amount} is spent; run this again with a higher {flag} to go on"))
    }
}
