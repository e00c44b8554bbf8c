//! Where a run's time went, from the times of its records.

use std::collections::HashSet;

use serde::Serialize;
use turnhost_checkpoints::Entry;
use turnhost_contracts::{RunStatus, record::Record};

/// Running time, which leaves out time spent parked, crashed or waiting for a person or a deferred call.
#[derive(Debug, Default, PartialEq, Serialize)]
pub(super) struct Timing {
    /// Waiting for the provider, with its retries.
    model_ms: u64,
    /// While at least one tool ran.
    tool_ms: u64,
    /// The rest: the host and the loop.
    host_ms: u64,
    /// The part of `host_ms` before the first model request, in which the loop starts.
    startup_ms: u64,
}

impl Timing {
    pub(super) fn of(entries: &[Entry]) -> Self {
        let mut timing = Self::default();
        let mut running = HashSet::new();
        let mut awaiting_answer = HashSet::new();
        let mut previous_at = entries.first().map_or(0, |entry| entry.at);
        let mut retry_wait_ms = 0;
        let mut startup_ms = None;
        // Time outside tools and approvals. The next record about the model says how much of it was the provider's.
        let mut unassigned_ms = 0;
        for entry in entries {
            let gap_ms = entry.at.saturating_sub(previous_at);
            previous_at = entry.at;
            match entry.record {
                Record::Resumed { .. } => running.clear(),
                _ if !running.is_empty() => timing.tool_ms += gap_ms,
                _ if awaiting_answer.is_empty() => unassigned_ms += gap_ms,
                _ => {}
            }
            let provider_ms = match &entry.record {
                Record::ModelCompleted { spend, .. }
                | Record::ModelAnswered { spend, .. }
                | Record::ModelDiscarded { spend }
                | Record::Compacted { spend, .. } => {
                    spend.duration_ms.saturating_add(std::mem::take(&mut retry_wait_ms))
                }
                // An attempt that failed or was cut short reports no duration, so it gets the whole gap.
                Record::ModelRetry { wait_ms, .. } => {
                    retry_wait_ms = *wait_ms;
                    unassigned_ms
                }
                Record::Stopped { stop } if stop.status != RunStatus::Completed => unassigned_ms,
                // An agent program waits for its model within its own call.
                Record::ProgramAnswered { spend, .. } => {
                    let waited_ms = spend.duration_ms.min(timing.tool_ms);
                    timing.tool_ms -= waited_ms;
                    timing.model_ms += waited_ms;
                    0
                }
                // Until its first request, it is starting.
                Record::ProgramRequested { .. } if startup_ms.is_none() => {
                    timing.host_ms += std::mem::take(&mut timing.tool_ms);
                    startup_ms = Some(timing.host_ms);
                    continue;
                }
                Record::ToolStarted { call, .. } => {
                    running.insert(*call);
                    0
                }
                Record::ApprovalRequested { call, .. } | Record::ToolDeferred { call, .. } => {
                    awaiting_answer.insert(*call);
                    0
                }
                Record::ApprovalDecided { call, .. } | Record::ToolCompleted { call, .. } => {
                    running.remove(call);
                    awaiting_answer.remove(call);
                    0
                }
                _ => continue,
            };
            timing.model_ms += provider_ms.min(unassigned_ms);
            timing.host_ms += std::mem::take(&mut unassigned_ms).saturating_sub(provider_ms);
            if matches!(
                entry.record,
                Record::ModelCompleted { .. }
                    | Record::ModelAnswered { .. }
                    | Record::ModelDiscarded { .. }
                    | Record::Compacted { .. }
                    | Record::ModelRetry { .. }
            ) {
                startup_ms.get_or_insert(timing.host_ms);
            }
        }
        timing.host_ms += unassigned_ms;
        timing.startup_ms = startup_ms.unwrap_or(timing.host_ms);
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
            (163, Record::ModelCompleted { keep: 0, append: Vec::new(), spend, total: None, cut: None }),
            (164, Record::ApprovalRequested { call: a, tool: "read".into(), kind: ApprovalKind::Approval }),
            (9000, Record::ApprovalDecided { call: a, decision, by, reason: None, always: false }),
            (9002, started(a)),
            (9002, started(b)),
            (9020, completed(b)),
            (9032, completed(a)),
        ];
        let entries = records.map(|(at, record)| Entry { seq: 0, at, record, content: None });
        assert_eq!(Timing::of(&entries), Timing { model_ms: 160, tool_ms: 30, host_ms: 6, startup_ms: 0 });
    }
}
