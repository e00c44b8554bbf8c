//! The runs that a scheduler is driving, and the room for more.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use turnhost_contracts::{Error, ErrorCode, RunId};

use crate::{inspect::Run, services::Services};

type Observer = Arc<dyn Fn(Run) + Send + Sync>;

pub(super) struct RunPool {
    pub(super) services: Arc<Services>,
    /// Has the claiming task look for waiting runs now, and not only at its next poll.
    pub(super) work_queued: Notify,
    pub(super) draining: CancellationToken,
    pub(super) capacity: u32,
    /// One for each run that may be live.
    permits: Arc<Semaphore>,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    /// By the number of the drive, since a run may be resumed before its last drive is cleared away.
    live: HashMap<u64, Run>,
    drives: u64,
    observers: Vec<Observer>,
}

impl RunPool {
    pub(super) fn new(services: Arc<Services>, capacity: u32) -> Self {
        Self {
            services,
            work_queued: Notify::new(),
            draining: CancellationToken::new(),
            capacity,
            permits: Arc::new(Semaphore::new(capacity as usize)),
            state: Mutex::default(),
        }
    }

    /// Waits for room for one more run.
    pub(super) async fn permit(&self) -> Option<OwnedSemaphorePermit> {
        self.permits.clone().acquire_owned().await.ok()
    }

    /// Room for one more run, if there is any now.
    pub(super) fn free_permit(&self) -> Option<OwnedSemaphorePermit> {
        self.permits.clone().try_acquire_owned().ok().filter(|_| !self.draining.is_cancelled())
    }

    pub(super) fn live(&self) -> usize {
        self.state().live.len()
    }

    pub(super) fn observe(&self, observer: Observer) {
        let mut state = self.state();
        state.observers.push(observer.clone());
        let live: Vec<_> = state.live.values().map(Run::observer).collect();
        drop(state);
        live.into_iter().for_each(&*observer);
    }

    /// Returns once every live run has stopped or has been handed back.
    pub(super) async fn drain(&self) {
        self.draining.cancel();
        drop(self.permits.acquire_many(self.capacity).await);
    }

    /// Keeps `permit` for as long as this host drives `run`, if it does. Returns a handle that only watches.
    pub(super) fn adopt(self: &Arc<Self>, run: Run, permit: OwnedSemaphorePermit) -> Run {
        if !run.is_driven_here() {
            return run;
        }
        let handle = run.observer();
        let mut state = self.state();
        state.drives += 1;
        let (drive, observers) = (state.drives, state.observers.clone());
        state.live.insert(drive, run.observer());
        drop(state);
        let pool = self.clone();
        tokio::spawn(async move {
            pool.wait_for_stop(run).await;
            pool.state().live.remove(&drive);
            drop(permit);
        });
        for observer in observers {
            observer(handle.observer());
        }
        handle.follower()
    }

    /// Has `error` shown as the run's own, until its status next changes.
    pub(super) async fn note_why_it_waits(&self, run: RunId, error: Error) {
        if let Ok(store) = self.services.store().await {
            let _ = store.note_refusal(run, &self.services.masked(error)).await;
        }
    }

    async fn wait_for_stop(&self, run: Run) {
        let id = run.id();
        if let Err(error) = run.wait().await {
            tracing::warn!(run = %id, "the run is interrupted, and will be resumed: {error}");
            // After a lost lease the run may be another host's.
            if error.code != ErrorCode::LeaseLost {
                self.note_why_it_waits(id, error).await;
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, PoolState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
