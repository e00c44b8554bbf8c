//! Where a run's time went, from the times of its records.

use std::collections::HashSet;

use serde::Serialize;
use turnhost_checkpoints::Entry;
use turnhost_contracts::{RunStatus, record::Record};

/// Running time, which leaves out time spent parked, crashed or waiting for a person.
#[derive(Debug, Default, PartialEq, Serialize)]
pub(super) struct Timing {
    /// Waiting for the provider, with its retries.
    model_ms: u64,
    /// While at least one tool ran.
    tool_ms: u64,
    /// The rest: the host and the loop.
    host_ms: u64,
}

impl Timing {
    pub(super) fn of(entries: &[Entry]) -> Self {
        let (mut timing, mut running, mut asked) = (Self::default(), HashSet::new(), HashSet::new());
        let (mut before, mut retry_wait_ms) = (entries.first().map_or(0, |entry| entry.at), 0);
        // Time between calls, which the next record that reports on the model may lay claim to.
        let mut unclaimed_ms = 0;
        for entry in entries {
            let gap_ms = entry.at.saturating_sub(std::mem::replace(&mut before, entry.at));
            match entry.record {
                Record::Resumed { .. } => running.clear(),
                _ if !running.is_empty() => timing.tool_ms += gap_ms,
                _ if asked.is_empty() => unclaimed_ms += gap_ms,
                _ => {}
            }
            let claimed_ms = match &entry.record {
                Record::ModelCompleted { spend, .. }
                | Record::ModelDiscarded { spend }
                | Record::Compacted { spend, .. } => {
                    spend.duration_ms.saturating_add(std::mem::take(&mut retry_wait_ms))
                }
                // An attempt that failed or was cut short reports no duration, so it gets the whole gap.
                Record::ModelRetry { wait_ms, .. } => {
                    retry_wait_ms = *wait_ms;
                    unclaimed_ms
                }
                Record::Stopped { stop } if stop.status != RunStatus::Completed => unclaimed_ms,
                Record::ToolStarted { call, .. } => {
                    running.insert(*call);
                    0
                }
                Record::ApprovalRequested { call, .. } => {
                    asked.insert(*call);
                    0
                }
                Record::ApprovalDecided { call, .. } | Record::ToolCompleted { call, .. } => {
                    running.remove(call);
                    asked.remove(call);
                    0
                }
                _ => continue,
            };
            timing.model_ms += claimed_ms.min(unclaimed_ms);
            timing.host_ms += std::mem::take(&mut unclaimed_ms).saturating_sub(claimed_ms);
        }
        timing.host_ms += unclaimed_ms;
        timing
    }
}

#[cfg(test)]
mod tests {
    use turnhost_contracts::{ApprovalKind, CallId, Decision, ToolStatus, Usage, record::Spend};

    use super::*;

    #[test]
    fn overlapping_tools_count_once_and_a_person_counts_for_nobody() {
        let [a, b] = [1, 2].map(CallId::from_random);
        let started = |call| Record::ToolStarted { call, tool: "read".into() };
        let completed = |call| Record::ToolCompleted { call, status: ToolStatus::Ok };
        let spend = Spend { usage: Usage::default(), estimate: None, duration_ms: 100 };
        let (decision, by) = (Decision::Approve, "me".into());
        let records = [
            (0, Record::InputReceived),
            (10, Record::ModelRetry { attempt: 1, reason: String::new(), wait_ms: 50 }),
            (163, Record::ModelCompleted { keep: 0, append: Vec::new(), spend }),
            (164, Record::ApprovalRequested { call: a, tool: "read".into(), kind: ApprovalKind::Approval }),
            (9000, Record::ApprovalDecided { call: a, decision, by, reason: None, always: false }),
            (9002, started(a)),
            (9002, started(b)),
            (9020, completed(b)),
            (9032, completed(a)),
        ];
        let entries = records.map(|(at, record)| Entry { seq: 0, at, record, content: None });
        assert_eq!(Timing::of(&entries), Timing { model_ms: 160, tool_ms: 30, host_ms: 6 });
    }
}
