//! Has snapshots taken around the calls that may change files, and never while one of those runs.
//!
//! A baseline comes before the first such call after a start, a resume or a wait for a person or a caller, so that
//! nobody else's changes pass for the run's. Another snapshot follows each step, while the model thinks. The next such
//! call waits for it, and so does a stop. A failure ends the snapshots until the next resume, and never the run.

use turnhost_contracts::{
    ToolCall,
    record::{Content, FileReport, Millis, Record},
};

use super::{Action, Machine, files::FileCheck, halt::Halt, worker::Worker};
use crate::{
    snapshot::{Captured, Scope},
    tool::ToolDefinition,
};

/// How long a cancellation or a hand-back waits for a snapshot.
const LEAVING_WAIT_MS: Millis = 10_000;

/// What this process knows of the run's snapshots, beyond the journal.
#[derive(Default)]
pub(super) struct SnapshotProgress {
    is_on: bool,
    /// Whether whatever differs from the last snapshot is the run's own work.
    has_baseline: bool,
    /// What the calls since the last snapshot call for.
    due: Option<Scope>,
    in_flight: Option<InFlight>,
    /// Whether background jobs may have changed files since the last snapshot.
    has_jobs: bool,
    give_up_at: Option<Millis>,
}

struct InFlight {
    step: u32,
    scope: Scope,
    /// Whether the run was about to wait or to stop when this was asked for.
    is_before_pause: bool,
}

impl Machine {
    /// After a crash, what the interrupted calls have changed is still to be captured.
    pub(super) fn begin_snapshots(&mut self) {
        let was_interrupted =
            self.ledger.run.snapshots.latest().is_some() && self.last_changing_step().is_some();
        self.capture.is_on = self.config.snapshots;
        self.capture.due = (self.capture.is_on && was_interrupted).then_some(Scope::Everything);
    }

    /// Whether a call of `tool` may start as far as snapshots go. If that takes a baseline, this asks for one.
    pub(super) fn snapshot_is_current(&mut self, tool: &ToolDefinition) -> bool {
        if !self.capture.is_on || !tool.may_change_files(&self.ledger.run.setup) {
            return true;
        }
        if !self.capture.has_baseline && self.capture.in_flight.is_none() {
            let scope = self.capture.due.take().unwrap_or(Scope::Baseline);
            self.request_snapshot(scope, false);
        }
        self.capture.in_flight.is_none()
    }

    /// Takes note of a call that starts.
    pub(super) fn expect_changes(&mut self, call: &ToolCall, tool: &ToolDefinition) {
        if !self.capture.is_on || !tool.may_change_files(&self.ledger.run.setup) {
            return;
        }
        let path = tool.file_argument.and_then(|name| call.arguments.get(name)?.as_str());
        match (self.capture.due.get_or_insert(Scope::Paths(Vec::new())), path) {
            (Scope::Paths(paths), Some(path)) if path.len() <= libc::PATH_MAX as usize => {
                paths.push(path.to_owned())
            }
            (scope, _) => *scope = Scope::Everything,
        }
    }

    /// Asks for the snapshot that is due, once the step is over or the run is about to wait.
    pub(super) fn advance_snapshots(&mut self) {
        let is_leaving = matches!(self.halt, Some(Halt::Cancel)) || self.hand_back_by.is_some();
        if self.capture.in_flight.is_none() && !self.calls.runs_an_effect() {
            let batch = &self.ledger.run.batch;
            let is_checking = self.file_check == FileCheck::InFlight || self.waits_for_the_sandbox();
            let waits = (batch.waits_for_a_person() || batch.has_deferred()) && !is_checking;
            let has_claimed = matches!(self.worker, Worker::Absent { claim: Some(_) });
            let pauses = waits || has_claimed || is_leaving || self.halt.is_some();
            if pauses && std::mem::take(&mut self.capture.has_jobs) {
                self.capture.due = Some(Scope::Everything);
            }
            let is_time = pauses || batch.is_settled() || !self.capture.has_baseline;
            match self.capture.due.take_if(|_| is_time) {
                Some(scope) => self.request_snapshot(scope, pauses),
                None => self.capture.has_baseline &= !waits,
            }
        }
        if !(is_leaving && self.owes_a_snapshot()) {
            self.capture.give_up_at = None;
        } else if *self.capture.give_up_at.get_or_insert(self.now + LEAVING_WAIT_MS) <= self.now {
            self.on_snapshot_taken(Err("it took too long for a run that is to stop".to_owned()));
        }
    }

    fn request_snapshot(&mut self, scope: Scope, is_before_pause: bool) {
        self.act(Action::TakeSnapshot(scope.clone()));
        let step =
            self.last_changing_step().filter(|_| !self.capture.has_baseline && scope != Scope::Baseline);
        // Step 0 is the workspace before the run, but an agent program's call begins before any reply.
        let first_step = u32::from(self.runs_a_program() && scope != Scope::Baseline);
        let step = step.unwrap_or(self.ledger.run.meter.steps).max(first_step);
        self.capture.in_flight = Some(InFlight { step, scope, is_before_pause });
    }

    pub(super) fn on_snapshot_taken(&mut self, result: Result<Captured, String>) {
        let Some(InFlight { step, is_before_pause, .. }) = self.capture.in_flight.take() else { return };
        let Captured { snapshot, total, report, has_jobs } = match result {
            Ok(captured) => captured,
            Err(cause) => {
                self.capture = SnapshotProgress::default();
                self.record(Record::FilesSkipped, None);
                let message =
                    format!("the run goes on with no snapshots, so it cannot be undone from here: {cause}");
                return self.record(Record::Warning { message }, None);
            }
        };
        self.capture.has_baseline = true;
        self.capture.has_jobs = has_jobs && !is_before_pause;
        let record = match total {
            Some(total) => Record::FilesChanged { step, snapshot, total },
            None => Record::FilesCaptured { step, snapshot },
        };
        self.record(record, (report != FileReport::default()).then_some(Content::Files(report)));
    }

    /// Whether a call waits for a snapshot. One of a run that is to stop does not.
    pub(super) fn waits_for_a_snapshot(&self) -> bool {
        self.capture.in_flight.is_some() && self.halt.is_none()
    }

    /// Whether changes of the run's are being captured. Nothing is lost with a baseline.
    pub(super) fn owes_a_snapshot(&self) -> bool {
        self.capture.in_flight.as_ref().is_some_and(|in_flight| in_flight.scope != Scope::Baseline)
    }

    pub(super) fn snapshot_deadline(&self) -> Option<Millis> {
        self.capture.give_up_at
    }

    /// For a stop: whether calls may have changed files since the last snapshot.
    pub(super) fn has_uncaptured_changes(&self) -> bool {
        !self.capture.is_on && self.last_changing_step().is_some()
    }

    /// The last step that may have changed files since the last snapshot.
    fn last_changing_step(&self) -> Option<u32> {
        let (run, tools) = (&self.ledger.run, &self.config.tools);
        let mut calls = run.snapshots.recent_calls.iter();
        calls.rfind(|call| tools.may_change_files(&call.tool, &run.setup)).map(|call| call.step)
    }
}
