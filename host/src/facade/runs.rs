//! Starting, controlling and looking at runs.

use std::path::Path;

use turnhost_checkpoints::{IdKind, Verified};
use turnhost_contracts::{CallId, Decision, Error, Isolation, Outcome, PendingCall, RunId, ThreadId};

use super::Host;
use crate::{
    assemble::{self, Admission, Resume, Turn, check_fork, check_turn},
    control::{self, Answer},
    inspect::{self, Events, Run, RunQuery, RunSummary, Until},
    run::{Replayed, replay},
    scheduler::Scheduler,
};

/// Checks a receipt offline against a `public_key` in hexadecimal, which the reader must have from a source
/// that they trust. The error names the first record that differs.
pub fn verify_receipt(receipt: &[u8], public_key: &str) -> Result<Verified, Error> {
    turnhost_checkpoints::verify_receipt(receipt, &public_key.parse()?)
}

impl Host {
    /// Starts a turn. When this returns, the run is on disk and running.
    ///
    /// An error means that nothing was started. After `store_unavailable` the run may be stored all the same, which a
    /// [key](Turn::key) makes safe to repeat. If the future is dropped, there is either no run or one that goes on.
    pub async fn start(&self, turn: impl Into<Turn>) -> Result<Run, Error> {
        let turn = turn.into();
        check_turn(&turn)?;
        assemble::start(&self.0, turn, Admission::Direct).await
    }

    /// Starts a new thread from what the model had seen once `step` of `run` had its results. Step 0 is the
    /// prompt alone. The thread has its own copy of that history.
    ///
    /// `turn` may have an empty prompt, and may name another model or worker. The run's rules, variables and labels
    /// carry over, and so do its deferred tools and its output schema unless `turn` has its own.
    ///
    /// Files are rewound only [`with_files`](Turn::with_files). Otherwise, unless `turn` names another workspace, the fork
    /// works in the run's as it is now.
    pub async fn fork(&self, run: RunId, step: u32, turn: Turn) -> Result<Run, Error> {
        check_fork(&turn)?;
        assemble::fork(&self.0, run, step, turn).await
    }

    /// Goes on with a run that is parked, or that a crash interrupted. A finished run only repeats its outcome.
    pub async fn resume(&self, run: RunId) -> Result<Run, Error> {
        self.resume_with(run, Resume::default()).await
    }

    /// Resumes a run with a higher budget, or from its transcript in another lane.
    ///
    /// An error means that the run is as it was.
    pub async fn resume_with(&self, run: RunId, options: Resume) -> Result<Run, Error> {
        assemble::resume(&self.0, run, options, Default::default()).await
    }

    /// Begins to drive the store's waiting runs, at most `max_runs` at a time and the oldest first: those that
    /// are queued or interrupted, those whose pending calls have all been answered, and those whose wait for
    /// a provider is over. It takes only runs whose worker this host has. With the setting `gc_after` it
    /// also runs [`Host::gc`].
    ///
    /// It fails if the store, the signing key, the sandbox, a webhook's secret or the host's own lane cannot be used.
    pub async fn scheduler(&self, max_runs: usize) -> Result<Scheduler, Error> {
        Scheduler::start(&self.0, max_runs).await
    }

    /// Lets one call run. A parked run then needs [`Host::resume`].
    pub async fn approve(&self, run: RunId, call: CallId) -> Result<(), Error> {
        self.decide(run, Answer::new(Decision::Approve).call(call)).await.map(drop)
    }

    /// Refuses one call. A parked run then needs [`Host::resume`].
    pub async fn deny(&self, run: RunId, call: CallId) -> Result<(), Error> {
        self.decide(run, Answer::new(Decision::Deny).call(call)).await.map(drop)
    }

    /// Stores a decision, and returns the calls that it covers.
    ///
    /// Repeating a decision succeeds and changes nothing. Contradicting one is a `conflict`.
    pub async fn decide(&self, run: RunId, answer: Answer) -> Result<Vec<CallId>, Error> {
        control::decide(&self.0, run, answer).await
    }

    /// The diff that a pending `write` or `edit` would make, after the earlier calls of its step. A line before it
    /// says if a command comes first, which may change the file. Other tools have none.
    pub async fn diff(&self, run: RunId, call: &PendingCall) -> Result<Option<String>, Error> {
        control::diff(&self.0, run, call).await
    }

    /// Adds to what the user has said. The model gets it with its next call, and the run cannot complete
    /// before that. A parked run gets it when it is resumed.
    pub async fn steer(&self, run: RunId, text: impl Into<String>) -> Result<(), Error> {
        control::steer(&self.0, run, text.into()).await
    }

    /// Ends a run, and waits until its tools are dead. The thread stays usable.
    ///
    /// A run that has finished keeps its outcome.
    pub async fn cancel(&self, run: RunId) -> Result<Outcome, Error> {
        control::cancel(&self.0, run).await?;
        Ok(self.show(run).await?.outcome)
    }

    /// Describes one run.
    pub async fn show(&self, run: RunId) -> Result<RunSummary, Error> {
        inspect::show(&self.0, run).await
    }

    /// Describes a page of runs. One whose journal is damaged or too new is left out, with a logged warning.
    pub async fn runs(&self, query: RunQuery) -> Result<Vec<RunSummary>, Error> {
        inspect::list(&self.0, query).await
    }

    /// The one run whose id starts with `prefix`.
    pub async fn find_run(&self, prefix: &str) -> Result<RunId, Error> {
        inspect::find(&self.0, IdKind::Run, prefix).await
    }

    /// The one thread whose id starts with `prefix`.
    pub async fn find_thread(&self, prefix: &str) -> Result<ThreadId, Error> {
        inspect::find(&self.0, IdKind::Thread, prefix).await
    }

    /// The newest thread whose workspace is `folder`.
    pub async fn latest_thread(&self, folder: &Path) -> Result<ThreadId, Error> {
        inspect::latest_thread(&self.0, folder).await
    }

    /// The stored events of `run` whose `seq` is above `after`.
    pub fn events(&self, run: RunId, after: u64) -> Events {
        Events::open(&self.0, run, after, Until::Present)
    }

    /// The same, and then new events as they happen, for as long as the run is queued or any host drives it.
    pub fn follow(&self, run: RunId, after: u64) -> Events {
        Events::open(&self.0, run, after, Until::Idle)
    }

    /// Runs a worker against the run's recorded replies and results, and finds the first model request that
    /// differs. It calls no model, runs no tool and stores nothing. By default the lane is the run's own.
    pub async fn replay(
        &self,
        run: RunId,
        worker: Option<&str>,
        isolation: Option<Isolation>,
    ) -> Result<Replayed, Error> {
        let options = Resume { worker: worker.map(str::to_owned), isolation, ..Resume::default() };
        let info = self.show(run).await?.info;
        if info.isolation == Isolation::Sandbox {
            let message = format!(
                "run {run} had an agent program, whose commands are not recorded, so it cannot be replayed; to run \
                 its task again, fork it at step 0"
            );
            return Err(crate::services::invalid(message));
        }
        let worker = self.0.prepare_worker(&options.lane(&info)?).await?;
        worker.check_is_worker("only a worker can be replayed; name one")?;
        replay(&**self.0.store().await?, &self.0.row(run).await?, &worker).await
    }
}
