//! What agents, graders and judges share: fresh sandboxes, and runs that count towards the cap.

use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;
use turnhost::{
    Answer, Decision, Error, ErrorCode, EventKind, Host, NewSandbox, Outcome, RunId, RunStatus, SandboxId,
    SandboxInfo, ThreadId, Turn,
};

use super::{harbor::Images, results::Results, spending::Spending};

/// The driver of graders and judges, whatever the agent's is.
pub(super) const LOCAL: &str = "local";

/// Runs turns and manages sandboxes for all the trials of one benchmark.
pub(super) struct Harness<'a> {
    pub(super) host: &'a Host,
    pub(super) results: &'a Results,
    pub(super) spending: Spending<'a>,
    pub(super) images: Images,
    pub(super) signal: &'a CancellationToken,
    /// Fires at a signal, or when the cap is spent.
    pub(super) stop: CancellationToken,
}

/// Why a trial has no score.
pub(super) enum TrialError {
    /// The benchmark is stopping. The trial is not kept, and is tried afresh next time.
    Stopped,
    Failed(Error),
}

impl From<Error> for TrialError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// A run that is over.
pub(super) struct FinishedRun {
    pub(super) run: RunId,
    pub(super) thread: ThreadId,
    /// The outcome at its first stop. A run that parked has since been cancelled.
    pub(super) outcome: Outcome,
    /// How long the host took to start it, which its journal does not show.
    pub(super) starting: Duration,
}

impl Harness<'_> {
    /// Does `work` in a new sandbox, and removes the sandbox unless it is to be kept.
    pub(super) async fn in_sandbox<T, E: From<Error>>(
        &self,
        new: NewSandbox,
        keep: bool,
        work: impl AsyncFnOnce(&SandboxInfo) -> Result<T, E>,
    ) -> Result<T, E> {
        let id = self.host.create_sandbox_with(new).await?;
        let done = async {
            self.results.mark_open(id)?;
            work(&self.host.sandbox(id).await?).await
        };
        let done = done.await;
        if keep {
            self.results.mark_closed(id);
        } else {
            self.remove(id).await;
        }
        done
    }

    /// Removes the sandboxes that a killed benchmark left behind, and counts what its last runs spent.
    pub(super) async fn clear_leftovers(&self) -> Result<(), Error> {
        let open = self.results.open_sandboxes();
        let sandboxes = self.host.sandboxes().await?;
        for run in
            sandboxes.iter().filter(|info| open.contains(&info.sandbox)).filter_map(|info| info.held_by)
        {
            self.spending.add_rest(run, self.host.cancel(run).await?.usage)?;
        }
        // Newest first, since a grader's sandbox keeps the agent's workspace from being deleted.
        for id in sandboxes.iter().map(|info| info.sandbox).filter(|id| open.contains(id)) {
            self.remove(id).await;
        }
        let is_gone = |id: &SandboxId| sandboxes.iter().all(|info| info.sandbox != *id);
        open.into_iter().filter(is_gone).for_each(|id| self.results.mark_closed(id));
        Ok(())
    }

    /// A clean-up failure never replaces an outcome.
    async fn remove(&self, id: SandboxId) {
        match self.host.stop_sandbox(id).await {
            Ok(()) => self.results.mark_closed(id),
            Err(error) => tracing::warn!("sandbox {id} is left behind: {error}"),
        }
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stop_if_cap_is_spent();
        self.stop.is_cancelled()
    }

    fn stop_if_cap_is_spent(&self) {
        if self.spending.exhausted().is_some() {
            self.stop.cancel();
        }
    }

    /// Runs a turn to its end, and denies every call that asks for approval.
    ///
    /// If the model never answers, that counts as an outage only when `is_first`: a later turn may have had no time left.
    pub(super) async fn drive(&self, turn: Turn, is_first: bool) -> Result<FinishedRun, TrialError> {
        if self.is_stopping() {
            return Err(TrialError::Stopped);
        }
        let asked = Instant::now();
        let run = self.host.start(turn.attended().cancel_if_interrupted()).await?;
        let starting = asked.elapsed();
        let (id, thread) = (run.id(), run.thread());
        let stopped = match self.watch(&run, is_first).await {
            Ok(outage) => run.wait().await.map(|outcome| (outcome, outage)),
            Err(error) => Err(error),
        };
        // An unfinished run would hold its sandbox.
        if !stopped.as_ref().is_ok_and(|(outcome, _)| outcome.status.is_finished()) {
            self.host.cancel(id).await?;
        }
        let (mut outcome, outage) = stopped?;
        if outcome.status == RunStatus::Cancelled && self.stop.is_cancelled() {
            return Err(TrialError::Stopped);
        }
        // Time that ran out while the provider was failing says nothing of the agent.
        if let (Some(reason), Some(error)) = (outage, &mut outcome.error)
            && error.code == ErrorCode::BudgetSpent
        {
            *error = Error::new(
                ErrorCode::ProviderUnavailable,
                format!("time ran out while the provider was failing: {reason}"),
            );
        }
        Ok(FinishedRun { run: id, thread, outcome, starting })
    }

    /// Follows a run until it stops, and says why the provider was failing then, if it was.
    async fn watch(&self, run: &turnhost::Run, is_first: bool) -> Result<Option<String>, Error> {
        let mut events = run.events();
        let mut outage = is_first.then(|| "the model never began to answer".to_owned());
        // A run that has its answer is paid for, so it may finish.
        let mut has_answer = false;
        let mut is_cancelled = false;
        loop {
            let event = tokio::select! {
                biased;
                () = self.stop.cancelled(), if !has_answer && !is_cancelled => {
                    is_cancelled = true;
                    self.host.cancel(run.id()).await?;
                    continue;
                }
                event = events.next() => event,
            };
            let Some(event) = event.transpose()? else { return Ok(outage) };
            match event.kind {
                EventKind::ModelCompleted { calls, usage, .. } => {
                    has_answer = calls.is_empty();
                    outage = None;
                    self.spending.add_reply(run.id(), usage)?;
                }
                // A loop with grants may go on from any reply.
                EventKind::ModelRequested { .. } | EventKind::ToolStarted { .. } => has_answer = false,
                EventKind::ModelDiscarded { usage, .. } | EventKind::ContextCompacted { usage, .. } => {
                    self.spending.add(run.id(), usage.into())?;
                }
                EventKind::ModelDelta { .. } | EventKind::ModelReasoning { .. } => outage = None,
                EventKind::ModelRetry { reason, .. } => outage = Some(reason),
                EventKind::ApprovalRequested { call, .. } => {
                    let answer = Answer::new(Decision::Deny).call(call).by("bench");
                    match self.host.decide(run.id(), answer.reason("Nobody is here to approve this.")).await {
                        // The run may have timed out first.
                        Err(error) if matches!(error.code, ErrorCode::Conflict | ErrorCode::RunFinished) => {}
                        Err(error) => return Err(error),
                        Ok(_) => {}
                    }
                }
                _ => continue,
            }
            self.stop_if_cap_is_spent();
        }
    }
}
