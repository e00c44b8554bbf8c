//! The snapshots that a run has taken, and the calls that none of them covers.

use std::ops::RangeBounds;

use turnhost_contracts::{
    CallId,
    record::{Record, Snapshot},
};

use crate::snapshot::Span;

#[derive(Default)]
pub(crate) struct Snapshots {
    taken: Vec<Taken>,
    /// How many files the run has changed.
    pub(crate) files_changed: u32,
    /// The calls that have begun since the last snapshot, and since the last stop.
    pub(crate) recent_calls: Vec<BegunCall>,
    /// Those from before that stop, if it found them uncovered. They may be an earlier turn's.
    missed_calls: Vec<BegunCall>,
    /// Whether some of the run's changes may be in no snapshot, or may have passed for someone else's.
    pub(crate) has_gap: bool,
    /// Where the run's changes were found only after a crash, and so include whatever else changed before the resume.
    pub(crate) across_crashes: Vec<Span>,
    has_crashed: bool,
}

pub(crate) struct BegunCall {
    pub(crate) call: CallId,
    pub(crate) tool: String,
    pub(crate) step: u32,
}

struct Taken {
    step: u32,
    snapshot: Snapshot,
    /// Whether the run made it of the one before.
    is_own: bool,
}

impl Snapshots {
    /// Takes a record of the run's `step`.
    pub(super) fn observe(&mut self, record: &Record, step: u32) {
        match *record {
            Record::ToolStarted { call, ref tool }
                if self.recent_calls.last().is_none_or(|last| last.call != call) =>
            {
                self.recent_calls.push(BegunCall { call, tool: tool.clone(), step });
            }
            Record::FilesCaptured { step, snapshot } => self.add(Taken { step, snapshot, is_own: false }),
            Record::FilesChanged { step, snapshot, total } => {
                let before = self.latest().filter(|_| self.has_crashed);
                self.across_crashes.extend(before.map(|before| (before, snapshot)));
                self.add(Taken { step, snapshot, is_own: true });
                self.files_changed = total;
            }
            Record::FilesSkipped => self.has_gap = true,
            Record::FilesRestored { .. } => self.missed_calls.clear(),
            Record::Resumed { .. } => self.has_crashed = !self.recent_calls.is_empty(),
            Record::Stopped { ref stop } if stop.uncaptured => {
                self.missed_calls.append(&mut self.recent_calls);
                self.has_gap = true;
            }
            Record::Stopped { .. } => self.recent_calls = Vec::new(),
            _ => {}
        }
    }

    fn add(&mut self, taken: Taken) {
        self.taken.push(taken);
        self.recent_calls.clear();
        self.missed_calls.clear();
        self.has_crashed = false;
    }

    /// For the next turn in the same sandbox, whose last snapshot lacks the same calls' changes.
    pub(super) fn take_missed_calls(&mut self, last_turn: &mut Self) {
        self.missed_calls = std::mem::take(&mut last_turn.missed_calls);
    }

    pub(crate) fn last_step(&self) -> u32 {
        self.taken.last().map_or(0, |taken| taken.step)
    }

    /// The calls whose changes, if they made any, the last snapshot lacks.
    pub(crate) fn uncovered_calls(&self) -> impl Iterator<Item = &BegunCall> {
        self.missed_calls.iter().chain(&self.recent_calls)
    }

    pub(crate) fn latest(&self) -> Option<Snapshot> {
        self.taken.last().map(|taken| taken.snapshot)
    }

    /// The workspace once `step` had its results. Until its first snapshot the run changed nothing.
    pub(crate) fn at(&self, step: u32) -> Option<Snapshot> {
        self.taken.iter().rfind(|taken| taken.step <= step).or(self.taken.first()).map(|taken| taken.snapshot)
    }

    /// Where the run changed files in these steps, in order and in as few spans as there can be.
    pub(crate) fn spans(&self, steps: impl RangeBounds<u32>) -> Vec<Span> {
        let mut spans: Vec<Span> = Vec::new();
        for (before, after) in self.taken.iter().zip(self.taken.iter().skip(1)) {
            if after.is_own && steps.contains(&after.step) {
                match spans.last_mut().filter(|(_, end)| *end == before.snapshot) {
                    Some((_, end)) => *end = after.snapshot,
                    None => spans.push((before.snapshot, after.snapshot)),
                }
            }
        }
        spans
    }
}
