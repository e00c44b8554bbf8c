//! The right to drive a run.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, Ordering},
    },
    time::Duration,
};

use turnhost_contracts::{Error, ErrorCode, Remedy, RunId};

use crate::{Committed, Deadline};

/// A driver that was just killed, or has just let go, takes a moment to be seen gone.
const CLAIM_TRIES: u32 = 20;
const CLAIM_PAUSE: Duration = Duration::from_millis(10);

/// The right to drive one run. It ends with the commit that stops or queues the run, or when it is dropped.
pub struct Lease {
    /// The run.
    pub run: RunId,
    /// When it ends unless it is renewed. Without one, it lasts as long as this process.
    pub deadline: Option<Arc<Deadline>>,
    /// Rises with each claim. Every write proves that it has the latest.
    pub(crate) epoch: i64,
    /// How often a scheduler has claimed the run since it last stopped.
    pub(crate) tries: u32,
    /// How many commits it has made.
    pub(crate) commits: AtomicI64,
    /// Whether a commit has ended it, so that the store knows.
    has_ended: AtomicBool,
    on_drop: Option<Box<dyn FnOnce(bool) + Send + Sync>>,
}

/// A fencing token: it identifies a lease to the store, and does not keep that alive.
#[derive(Clone, Copy, Debug)]
pub struct Fence {
    pub(crate) run: RunId,
    pub(crate) epoch: i64,
}

/// What a store's claim has taken.
#[derive(Clone, Copy)]
pub(crate) struct Claimed {
    pub(crate) run: RunId,
    pub(crate) epoch: i64,
    pub(crate) tries: u32,
}

impl Claimed {
    /// A run that was claimed as it was created.
    pub(crate) fn new_run(run: RunId) -> Self {
        Self { run, epoch: 0, tries: 0 }
    }
}

impl Lease {
    /// `on_drop` is told whether the store has yet to learn that the run has no driver.
    pub(crate) fn new(
        claimed: Claimed,
        deadline: Option<Arc<Deadline>>,
        on_drop: impl FnOnce(bool) + Send + Sync + 'static,
    ) -> Self {
        let Claimed { run, epoch, tries } = claimed;
        tracing::debug!(%run, epoch, tries, "took the lease");
        Self {
            run,
            deadline,
            epoch,
            tries,
            commits: AtomicI64::new(0),
            has_ended: AtomicBool::new(false),
            on_drop: Some(Box::new(on_drop)),
        }
    }

    /// Its fencing token, for a write that is not a commit.
    pub fn fence(&self) -> Fence {
        Fence { run: self.run, epoch: self.epoch }
    }

    /// Fails with `lease_lost` if the deadline has passed.
    pub fn check(&self) -> Result<(), Error> {
        if self.deadline.as_deref().is_some_and(Deadline::has_passed) { Err(lost(self.run)) } else { Ok(()) }
    }

    /// Waits until the deadline has passed, and gives the error for that. The future does not keep the lease.
    pub fn expired(&self) -> impl Future<Output = Error> + use<> {
        let deadline = self.deadline.clone();
        let run = self.run;
        async move {
            match deadline {
                Some(deadline) => deadline.passed().await,
                None => std::future::pending().await,
            }
            lost(run)
        }
    }

    /// Takes the store's answer to a commit, which is none if the lease had ended.
    pub(crate) fn settle(&self, committed: Option<Committed>, is_last: bool) -> Result<Committed, Error> {
        if committed == Some(Committed::Yes) {
            self.commits.fetch_add(1, Ordering::Relaxed);
            if is_last {
                self.has_ended.store(true, Ordering::Relaxed);
            }
        }
        committed.ok_or_else(|| lost(self.run))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let is_abandoned = !*self.has_ended.get_mut();
        tracing::debug!(run = %self.run, epoch = self.epoch, is_abandoned, "gave up the lease");
        if let Some(on_drop) = self.on_drop.take() {
            on_drop(is_abandoned);
        }
    }
}

/// Tries `claim` a few times.
pub(crate) async fn retry_claim<F>(claim: impl Fn() -> F) -> Result<Option<Lease>, Error>
where
    F: Future<Output = Result<Option<Lease>, Error>>,
{
    for _ in 1..CLAIM_TRIES {
        if let Some(lease) = claim().await? {
            return Ok(Some(lease));
        }
        tokio::time::sleep(CLAIM_PAUSE).await;
    }
    claim().await
}

fn lost(run: RunId) -> Error {
    tracing::debug!(%run, "lost the lease");
    let message = format!(
        "this host has lost its lease on run {run}, because it was cut off from the store or stood still. \
         Another host may have taken over"
    );
    Error::new(ErrorCode::LeaseLost, message).remedy(Remedy::Show { run })
}
