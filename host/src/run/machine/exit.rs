//! How a run stops. The host decides, and a worker's `finish` is only a claim.

use turnhost_checkpoints::Entry;
use turnhost_contracts::{
    ApprovalKind, Error, ErrorCode, Outcome, ParkReason, RunStatus, ToolStatus,
    record::{Content, Millis, Record, Stop},
};
use turnhost_wire::Claim;

use super::{Action, Machine, files::FileCheck, halt::Halt, session::WorkerSession, worker::Worker};

/// Long enough for interrupted tools to end, and for the worker to hear of it and checkpoint.
const HALT_GRACE_MS: Millis = 15_000;
/// How long a run that is to be handed back waits for its model.
const HAND_BACK_WAIT_MS: Millis = 10_000;
const REASON_CHARS_MAX: usize = 1000;

/// The entry that stops a run, and what it says.
pub(crate) struct Conclusion {
    pub(crate) entry: Entry,
    pub(crate) outcome: Outcome,
    pub(crate) retry_at: Option<Millis>,
}

impl Machine {
    pub(super) fn park(&mut self, reason: ParkReason, error: Error) {
        self.halt(Halt::Park { reason, error, retry_at: None });
    }

    /// Parks the run if its budget is spent, and says whether it is.
    pub(super) fn park_if_budget_is_spent(&mut self) -> bool {
        let run = &self.ledger.run;
        let Some(error) = run.meter.exhausted(&run.setup.budget, self.now) else { return false };
        self.park(ParkReason::Budget, error);
        true
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.halt(Halt::Fail(error));
    }

    /// Stops the work that is in flight, with no help from the worker.
    pub(super) fn halt(&mut self, halt: Halt) {
        if self.halt.as_ref().is_some_and(|earlier| earlier.severity() >= halt.severity()) {
            return;
        }
        if self.attempt.take().is_some() {
            self.act(Action::DropModel);
        }
        // A loop's request beside running calls can find the run unable to go on. That is no reason to cut them off.
        // But a program's call is what waits for the model, so it would never end.
        let only_stops_the_model = matches!(
            halt,
            Halt::Park { reason: ParkReason::Budget | ParkReason::Provider | ParkReason::NoProgress, .. }
        ) && !self.runs_a_program();
        self.calls.may_finish =
            only_stops_the_model && self.time_deadline().is_none_or(|deadline| deadline > self.now);
        if self.calls.any_running() && !self.calls.may_finish {
            self.act(Action::Interrupt);
        }
        if matches!(halt, Halt::Cancel) {
            self.cancel_worker();
        } else if let Some(id) = self.model_request() {
            self.refuse(id, halt.refusal());
        }
        if let Some(session) = self.worker.session() {
            session.finish_by = Some(self.now + HALT_GRACE_MS);
        }
        self.halt = Some(halt);
    }

    pub(super) fn time_deadline(&self) -> Option<Millis> {
        let run = &self.ledger.run;
        run.meter.deadline(&run.setup.budget).filter(|_| {
            (self.halt.is_none() || self.calls.may_finish && self.calls.any_running())
                && !run.batch.waits_for_a_person()
        })
    }

    pub(super) fn check_time_budget(&mut self) {
        if self.time_deadline().is_some_and(|deadline| deadline <= self.now)
            && self.park_if_budget_is_spent()
            && std::mem::take(&mut self.calls.may_finish)
        {
            self.act(Action::Interrupt);
        }
    }

    fn is_busy(&self) -> bool {
        self.attempt.is_some()
            || self.calls.any_running()
            || self.exchanges.any_in_flight()
            || self.file_check == FileCheck::InFlight
    }

    pub(super) fn drain(&mut self) {
        self.hand_back_by.get_or_insert(self.now + HAND_BACK_WAIT_MS);
    }

    /// Whether the run is to be handed back, and another host could go on from here with no call's outcome
    /// unknown. For a while it waits for a reply that is being paid for, and for the end of a run that has its answer.
    pub(crate) fn can_be_handed_back(&self) -> bool {
        let Some(deadline) = self.hand_back_by else { return false };
        let is_calling = self.attempt.as_ref().is_some_and(|attempt| attempt.is_in_flight());
        let is_worth_waiting =
            is_calling || self.attempt.is_none() && self.ledger.run.batch.answer().is_some();
        let is_safe = !self.calls.any_running() && !self.owes_a_snapshot();
        self.halt.is_none() && is_safe && (deadline <= self.now || !is_worth_waiting)
    }

    pub(super) fn on_claim(&mut self, claim: Claim, reason: Option<&str>) {
        let Some(&mut WorkerSession { told_to_park, owes_input, .. }) = self.worker.session() else { return };
        let false_claim =
            |text| Some(Error::new(ErrorCode::FalseClaim, format!("the worker claimed {text}")));
        let error = match claim {
            Claim::Completed if owes_input => false_claim("that the run was completed, but input is unread"),
            Claim::Completed if self.ledger.run.batch.answer().is_some() && !self.is_busy() => None,
            Claim::Completed => {
                false_claim("that the run was completed, but the model has not given its answer")
            }
            Claim::Parked if told_to_park => None,
            Claim::Parked => false_claim("that the run was parked, but it has nothing to wait for"),
            Claim::Cancelled => false_claim("that the run was cancelled, but nobody cancelled it"),
            _ => {
                let reason: String =
                    reason.unwrap_or("it gave no reason").chars().take(REASON_CHARS_MAX).collect();
                Some(Error::new(ErrorCode::WorkerFailed, format!("the worker gave up: {reason}")))
            }
        };
        self.end_worker(None, Some(claim).filter(|_| error.is_none()));
        if let Some(error) = error {
            self.fail(error);
        }
    }

    /// With no worker and no work in flight, the run either stops or gets a new worker.
    pub(super) fn advance_exit(&mut self) {
        if self.halt.is_some() && matches!(self.worker, Worker::Greeting { .. }) {
            self.end_worker(None, None);
        }
        if !matches!(self.worker, Worker::Absent { .. }) || self.is_busy() {
            return;
        }
        self.check_output();
        // A finished run leaves no call open, so that its thread stays usable.
        if self.halt.as_ref().is_some_and(Halt::is_final)
            && let Some(reply) = self.ledger.run.batch.reply().cloned()
        {
            for (index, call) in reply.calls().iter().enumerate() {
                if self.ledger.run.batch.result(index).is_none() {
                    self.settle_without_running(
                        index,
                        call,
                        ToolStatus::NotStarted,
                        "The run ended before this call could start.".into(),
                    );
                }
            }
        }
        if self.stop().is_none() && !self.runs_a_program() {
            self.launch_worker();
        }
    }

    /// How the run stops, if it is ready to.
    fn stop(&self) -> Option<(RunStatus, Option<ParkReason>)> {
        let Worker::Absent { claim } = self.worker else { return None };
        // A question counts before a result, so that those who look for approvals find the run.
        let kinds = self.ledger.run.batch.pending().map(|pending| pending.kind);
        Some(match (&self.halt, claim) {
            _ if self.is_busy() => return None,
            (Some(Halt::Cancel), _) => (RunStatus::Cancelled, None),
            (Some(Halt::Fail(_)), _) => (RunStatus::Failed, None),
            // No program is left to read a note that comes after its reply.
            (_, Some(Claim::Completed)) if self.ledger.unread.is_empty() || self.runs_a_program() => {
                (RunStatus::Completed, None)
            }
            (Some(Halt::Park { reason, .. }), _) => (RunStatus::Parked, Some(*reason)),
            // With nothing pending, the answers came while the worker was leaving.
            (None, Some(Claim::Parked)) => match kinds.min_by_key(|kind| *kind == ApprovalKind::Result)? {
                ApprovalKind::Result => (RunStatus::Parked, Some(ParkReason::ToolResult)),
                ApprovalKind::UnknownOutcome => (RunStatus::Parked, Some(ParkReason::UnknownOutcome)),
                _ => (RunStatus::Parked, Some(ParkReason::Approval)),
            },
            (None, _) => return None,
        })
    }

    /// Ends a run that has no worker, with the result of what the host did in its place.
    pub(in crate::run) fn end_with(&mut self, result: Result<(), Error>) {
        match result {
            Ok(()) => self.worker = Worker::Absent { claim: Some(Claim::Completed) },
            Err(error) => self.fail(error),
        }
    }

    /// The run's last entry, if it is ready to stop.
    ///
    /// The machine does not take it into account, because the store refuses it while mail is unread. The
    /// driver then delivers that mail, and the run may go on.
    pub(crate) fn conclusion(&self, now: Millis) -> Option<Conclusion> {
        let (status, reason) = self.stop().filter(|_| !self.owes_a_snapshot())?;
        let run = &self.ledger.run;
        let (error, retry_at) = match self.halt.clone().filter(|_| status != RunStatus::Completed) {
            Some(Halt::Park { error, retry_at, .. }) => (Some(error), retry_at),
            Some(Halt::Fail(error)) => (Some(error), None),
            _ => (None, None),
        };
        let (error, message, remedies) = match error {
            Some(error) => (Some(error.code), Some(error.message), error.remedies),
            None => Default::default(),
        };
        let (usage, steps) = (run.meter.usage(), run.meter.steps);
        let reply_by_loop = run.reply_by_loop && status == RunStatus::Completed;
        let (files_changed, uncaptured) = (run.snapshots.files_changed, self.has_uncaptured_changes());
        let stop = Stop {
            thread: run.setup.thread,
            status,
            reply_by_loop,
            reason,
            usage,
            steps,
            files_changed,
            uncaptured,
            error,
            retry_at,
        };
        let answer = run.batch.answer().filter(|_| status == RunStatus::Completed);
        let content = Content::Outcome {
            reply: answer.map(str::to_owned),
            output: answer.and_then(|answer| self.output_of(answer)).map(Box::new),
            pending: run.batch.pending().collect(),
            message,
            remedies,
        };
        let (outcome, record) = (stop.outcome(Some(&content)), Record::Stopped { stop: Box::new(stop) });
        Some(Conclusion {
            entry: Entry { seq: run.location.seq + 1, at: now, record, content: Some(content) },
            outcome,
            retry_at,
        })
    }
}
