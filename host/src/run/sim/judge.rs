//! Checks the promises from outside: by what tools, the model and people saw, and by what the disk holds.

use std::collections::{HashMap, HashSet};

use turnhost_checkpoints::{Hash, Mail};
use turnhost_contracts::{
    ApprovalKind, CallId, Decision, ErrorCode, Message, Role, RunStatus, ToolCall, ToolStatus,
    record::{Content, Record, Snapshot, Source},
};

use super::{
    disk::Disk,
    fixtures::{DEFERRED, GATED, PROMPT, READ, SAFE, UNSAFE},
};
use crate::run::{
    Ledger,
    machine::{CallKind, ModelCall},
};

#[derive(Default)]
pub(super) struct Judge {
    pub(super) faults: Vec<&'static str>,
    /// What else of interest the history had.
    pub(super) observations: Vec<&'static str>,
    /// The mail that people were told is stored.
    pub(super) acknowledged: Vec<Mail>,
    /// The calls whose files a person changed while the run was parked.
    pub(super) edited_files: Vec<CallId>,
    /// How often each call with an effect began. No crash erases this.
    effects: HashMap<CallId, usize>,
    /// The deferred calls that a client could have seen, and so run. No crash erases this either.
    pub(super) deferred: Vec<CallId>,
    /// How often calls have changed the workspace, which stands for its content.
    version: u32,
    /// Whether any did so with no snapshots to follow.
    has_gap: bool,
    /// The stops that were reported.
    stops: Vec<Hash>,
    /// The text of the latest step that the model answered.
    last_seen: String,
    pub(super) records: u64,
    pub(super) head: Option<Hash>,
}

impl Judge {
    /// A provider would accept the request, and it holds the user's task.
    pub(super) fn check_request(&self, call: &ModelCall, window: u64) {
        let (mut due, mut ids) = (Vec::new(), HashSet::new());
        for message in call.messages.iter() {
            let answers = if let Message::Tool(result) = &**message { Some(result.call) } else { None };
            assert_eq!(answers, due.pop(), "a call is not directly followed by its one result");
            assert!(message.calls().iter().all(|call| call.arguments.is_object() && ids.insert(call.call)));
            due.extend(message.calls().iter().rev().map(|call| call.call));
        }
        assert!(due.is_empty(), "the request ends with an open call");
        let ends = [call.messages.first(), call.messages.last()];
        assert!(ends.iter().all(|end| end.is_some_and(|message| message.role() != Role::Assistant)));
        if let CallKind::Loop(header) = &call.kind {
            assert_eq!(header.system, Some(call.step.to_string()), "a stored reply is requested again");
        }
        let bytes: usize = call.messages.iter().map(|message| message.text().len()).sum();
        assert!(bytes as u64 / 4 <= window, "the request is over the window");
        assert!(call.is_summary() || call.messages[0].text().contains(PROMPT), "the task is lost");
    }

    pub(super) fn answered(&mut self, call: &ModelCall, is_ok: bool) {
        if is_ok && !call.is_summary() {
            self.last_seen.extend(
                call.messages.iter().filter(|m| m.role() != Role::Tool).map(|message| message.text()),
            );
        }
    }

    /// `call` begins while so many `others` run on its host.
    pub(super) fn executed(&mut self, call: &ToolCall, others: usize, has_lease: bool, disk: &Disk) {
        assert!([READ, SAFE, UNSAFE, GATED].contains(&call.tool.as_str()), "a denied or unknown tool runs");
        assert!(call.defect.is_none() && call.arguments.get("text").is_some(), "an invalid call runs");
        if call.tool == READ {
            return;
        }
        assert!(!self.edited_files.contains(&call.call), "a call overwrites what a person changed");
        assert!(has_lease, "a stale driver begins an effect");
        assert_eq!(others, 0, "an effect overlaps another call");
        assert!(
            !disk.records().any(|record| matches!(record, Record::Cancelling { .. })),
            "an effect follows a cancel"
        );
        let results = results(disk);
        assert!(!results.contains_key(&call.call), "a finished call runs again");
        let mut batch = replies(disk).last().expect("the call is in the journal").calls().iter();
        let mut earlier = batch.by_ref().take_while(|earlier| earlier.call != call.call);
        assert!(
            earlier.all(|earlier| results.contains_key(&earlier.call)),
            "an effect is out of the model's order"
        );

        let times = *self.effects.entry(call.call).and_modify(|times| *times += 1).or_insert(1);
        assert!(call.tool != UNSAFE || times == 1, "an effect is repeated");
        let approvals =
            self.answers().into_values().filter(|answer| *answer == (call.call, Decision::Approve)).count();
        assert!(call.tool != GATED || times <= approvals, "an effect has no approval of its own");
    }

    /// A client looks at the store.
    pub(super) fn saw_deferred_calls(&mut self, disk: &Disk) {
        let deferred = disk.deferred_calls();
        assert!(deferred.starts_with(&self.deferred), "a call that a client has seen is lost");
        for id in &deferred[self.deferred.len()..] {
            assert_eq!(deferred.iter().filter(|other| *other == id).count(), 1, "a call is deferred twice");
            let calls =
                replies(disk).map(Message::calls).find(|calls| calls.iter().any(|call| call.call == *id));
            let results = results(disk);
            for call in calls.expect("the call is in the journal") {
                if call.call == *id {
                    assert!(
                        call.tool == DEFERRED && call.arguments.get("text").is_some(),
                        "a bad call is deferred"
                    );
                    break;
                }
                assert!(
                    results.contains_key(&call.call) || deferred.contains(&call.call),
                    "a deferred call is out of the model's order"
                );
            }
            let must_ask = matches!(disk.records().next(), Some(Record::Started { setup })
                if setup.run_rules.iter().any(|rule| rule.tool == DEFERRED));
            let is_approved = self.answers().into_values().any(|answer| answer == (*id, Decision::Approve));
            assert!(is_approved || !must_ask, "a deferred call skips its approval");
        }
        self.deferred = deferred;
    }

    /// The deferred calls for which no result has been sent.
    pub(super) fn unanswered(&self) -> Vec<CallId> {
        let is_answered = |id: &CallId| {
            self.acknowledged.iter().any(|mail| matches!(mail, Mail::Result { call, .. } if call == id))
        };
        self.deferred.iter().copied().filter(|id| !is_answered(id)).collect()
    }

    /// Each deferred call has the first result that was sent for it, and is otherwise unknown.
    fn check_deferred_results(&mut self, disk: &Disk) {
        // A result that comes once a run has settled its calls, in order to end, changes nothing.
        let is_completed = disk.status() == RunStatus::Completed;
        for id in &self.deferred {
            let mut sent = self.acknowledged.iter().filter_map(|mail| match mail {
                Mail::Result { call, status, output } if call == id => Some((*status, output)),
                _ => None,
            });
            let stored = messages(disk).find_map(|message| match message {
                Message::Tool(result) if result.call == *id => Some((result.status, &result.output)),
                _ => None,
            });
            match (sent.next(), stored.expect("every call has a result")) {
                (Some((ToolStatus::Unknown, _)), (ToolStatus::Unknown, _)) => {}
                (_, (ToolStatus::Unknown, _)) => assert!(!is_completed, "a result is lost"),
                (first, stored) => {
                    assert_eq!(first, Some(stored), "a call has another result than its first")
                }
            }
            self.observations.extend(sent.next().map(|_| "repeated result"));
        }
    }

    pub(super) fn changed_files(&mut self, is_watched: bool) {
        self.version += 1;
        self.has_gap |= !is_watched;
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        Snapshot { root: Hash::of(&self.version.to_be_bytes(), "").0, left_out: [0; 32] }
    }

    /// The run stops or is handed back, and its spans reach from before its first change to after its last.
    pub(super) fn check_captured(&mut self, ledger: &Ledger) {
        if self.version > 0 && !self.has_gap {
            let first = Self::default().snapshot();
            assert_eq!(
                ledger.run.snapshots.spans(..),
                [(first, self.snapshot())],
                "a change is not captured"
            );
            self.observations.push("changes captured");
        }
    }

    /// The first answer to each question.
    fn answers(&self) -> HashMap<u64, (CallId, Decision)> {
        let answer = |mail: &Mail| match *mail {
            Mail::Decision { call, question, decision, .. } => Some((question, (call, decision))),
            _ => None,
        };
        self.acknowledged.iter().rev().filter_map(answer).collect()
    }

    pub(super) fn reported(&mut self, disk: &Disk) {
        self.stops.extend(disk.journal().next_back().map(|(_, row)| row.hash));
    }

    /// Checks the journal of a finished run.
    pub(super) fn finish(&mut self, disk: &Disk) {
        let (ledger, chain) = disk.recover();
        (self.records, self.head) = (chain.seq(), disk.journal().next_back().map(|(_, row)| row.hash));
        let Some(Record::Stopped { stop }) = disk.records().next_back() else {
            panic!("a reported stop is lost")
        };
        assert!(
            self.stops.iter().all(|stop| disk.journal().any(|(_, row)| row.hash == *stop)),
            "a reported stop is lost"
        );
        assert!(disk.unread().is_empty(), "the run finished with mail unread");
        let count = |test: &dyn Fn(&Record) -> bool| disk.records().filter(|record| test(record)).count();

        let results = results(disk);
        let calls: Vec<_> = replies(disk).flat_map(Message::calls).collect();
        assert!(calls.iter().all(|call| results.contains_key(&call.call)), "a call has no result");
        assert_eq!(
            count(&|record| matches!(record, Record::ToolCompleted { .. })),
            calls.len(),
            "a call has two results"
        );
        for (id, times) in &self.effects {
            let intents = count(&|record| matches!(record, Record::ToolStarted { call, .. } if call == id));
            assert!(intents >= *times, "an effect began, and the journal does not know");
            let unrun = [ToolStatus::Denied, ToolStatus::Invalid, ToolStatus::NotStarted];
            assert!(!unrun.contains(&results[id]), "an effect began, and the model is told that it did not");
        }

        self.saw_deferred_calls(disk);
        self.check_deferred_results(disk);

        let completed = stop.status == RunStatus::Completed;
        for mail in &self.acknowledged {
            match mail {
                Mail::Cancel { .. } => assert_eq!(stop.status, RunStatus::Cancelled, "a cancel is lost"),
                Mail::Input { text } => {
                    assert_eq!(
                        messages(disk).filter(|m| m.text() == text).count(),
                        1,
                        "input is lost or doubled"
                    );
                    assert!(
                        !completed || self.last_seen.contains(text),
                        "the run completed with input unread"
                    );
                }
                Mail::Decision { .. } | Mail::Result { .. } => {}
            }
        }
        let paid = count(&|r| {
            matches!(
                r,
                Record::ModelCompleted { .. }
                    | Record::ModelAnswered { .. }
                    | Record::Compacted { .. }
                    | Record::ModelDiscarded { .. }
            )
        });
        assert_eq!(stop.usage.output_tokens.unwrap_or(0), 3 * paid as u64, "usage is lost");
        assert!(!completed || ledger.run.batch.answer().is_some_and(|answer| !answer.is_empty()));
        let corrections =
            count(&|record| matches!(record, Record::MessageAdded { source: Source::OutputCheck }));
        let output =
            stop.outcome(disk.journal().next_back().and_then(|(entry, _)| entry.content.as_ref())).output;
        let must_have_output = completed && ledger.run.preamble.output_schema.is_some();
        assert_eq!(output.map(|output| output.is_array()), must_have_output.then_some(true));
        assert!(corrections <= 3, "corrections are not bounded");
        let faults = |names: &[&str]| self.faults.iter().filter(|fault| names.contains(fault)).count();
        match stop.error {
            None => {}
            Some(ErrorCode::InvalidOutput) => assert_eq!(corrections, 3),
            Some(ErrorCode::WorkerFailed) => {
                assert!(faults(&["worker crash", "worker hang", "slow model"]) > 0)
            }
            Some(ErrorCode::ProviderRefused | ErrorCode::EmptyReply | ErrorCode::ContextOverflow) => {
                assert!(faults(&["broken model"]) > 0, "the run failed for no reason: {stop:?}");
            }
            Some(_) => panic!("the run failed for no reason: {stop:?}"),
        }

        let decisions = self.acknowledged.iter().filter(|mail| matches!(mail, Mail::Decision { .. })).count();
        let observations = [
            (true, stop.status.as_str()),
            (completed && corrections > 0, "corrected output"),
            (stop.error == Some(ErrorCode::InvalidOutput), "invalid output"),
            (completed && !self.edited_files.is_empty(), "stale call refused"),
            (decisions > self.answers().len(), "repeated answer"),
            (count(&|record| matches!(record, Record::Compacted { .. })) > 0, "compaction"),
            (count(&|record| matches!(record, Record::InputDelivered { .. })) > 0, "input received"),
            (count(&|record| matches!(record, Record::Omitted { .. })) > 0, "omission"),
            (
                count(&|r| matches!(r, Record::ApprovalRequested { kind: ApprovalKind::UnknownOutcome, .. }))
                    > 0,
                "unknown outcome",
            ),
        ];
        self.observations
            .extend(observations.into_iter().filter_map(|(was_seen, name)| was_seen.then_some(name)));
    }
}

/// The messages of the conversation. A reply to a loop's own request joins it only as far as the loop takes it up.
fn messages(disk: &Disk) -> impl Iterator<Item = &Message> {
    disk.journal().filter_map(|(entry, _)| match (&entry.record, &entry.content) {
        (Record::ModelAnswered { .. }, _) => None,
        (_, Some(Content::Message(message))) => Some(&**message),
        _ => None,
    })
}

fn replies(disk: &Disk) -> impl Iterator<Item = &Message> {
    messages(disk).filter(|message| message.role() == Role::Assistant)
}

fn results(disk: &Disk) -> HashMap<CallId, ToolStatus> {
    let result = |record: &Record| match *record {
        Record::ToolCompleted { call, status } => Some((call, status)),
        _ => None,
    };
    disk.records().filter_map(result).collect()
}
