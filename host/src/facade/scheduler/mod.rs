//! Drives runs in the background, a bounded number at a time, and queues the rest in the store.

mod claims;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::{CancellationToken, DropGuard};
use turnhost_checkpoints::Request;
use turnhost_contracts::{Error, ErrorCode, RunId, RunStatus, record::Budget};

use super::{
    Host, Resume, Run, Turn, invalid, outfit::check_price, record::other_lane, resume::held, start::Admission,
};

const RUNS_MAX: usize = 1_000_000;
const QUEUED_PER_SLOT: u32 = 64;
const QUEUED_MAX: u32 = 10_000;

type Observer = Arc<dyn Fn(Run) + Send + Sync>;
/// The room for one live run.
type Slot = OwnedSemaphorePermit;

/// Drives the runs of a store in the background. Begin with [`Host::scheduler`].
///
/// Clones share everything. When the last is dropped it claims no more, and its live runs go on.
#[derive(Clone)]
pub struct Scheduler {
    core: Arc<Core>,
    _claiming: Arc<DropGuard>,
}

struct Core {
    host: Host,
    max_runs: u32,
    slots: Arc<Semaphore>,
    nudged: Notify,
    draining: CancellationToken,
    roster: Mutex<Roster>,
}

#[derive(Default)]
struct Roster {
    /// By a number of their own, since a run may be resumed before its last drive is cleared away.
    live: HashMap<u64, Run>,
    drives: u64,
    observers: Vec<Observer>,
}

impl Host {
    /// Begins to drive the store's waiting runs, at most `max_runs` at a time and the oldest first: those that
    /// are queued or interrupted, those whose pending calls have all been decided, and those whose wait for
    /// a provider is over. It takes only runs whose worker this host has.
    ///
    /// It fails if the store, the signing key, the sandbox or the host's own lane cannot be used.
    pub async fn scheduler(&self, max_runs: usize) -> Result<Scheduler, Error> {
        if !(1..=RUNS_MAX).contains(&max_runs) {
            return Err(invalid(format!(
                "the limit on live runs is {max_runs}; give one from 1 to {RUNS_MAX}"
            )));
        }
        let (store, lane) = (self.store().await?.clone(), self.0.settings.lane.clone()?);
        tokio::try_join!(self.key(), self.sandbox_level(None), self.0.launcher.prepare(&lane))?;
        let core = Arc::new(Core {
            host: self.clone(),
            max_runs: max_runs as u32,
            slots: Arc::new(Semaphore::new(max_runs)),
            nudged: Notify::new(),
            draining: CancellationToken::new(),
            roster: Mutex::default(),
        });
        let claiming = core.draining.child_token();
        tokio::spawn(claiming.clone().run_until_cancelled_owned(claims::keep_claiming(core.clone(), store)));
        Ok(Scheduler { core, _claiming: Arc::new(claiming.drop_guard()) })
    }
}

impl Scheduler {
    /// Starts a turn at once if there is room, and otherwise stores it as `queued` for any host to take.
    ///
    /// An error means that nothing was stored. The queue takes 64 runs for each that may be live, and at most
    /// 10,000; past that the error is `queue_full`. A run that has been queued is not attended.
    pub async fn submit(&self, turn: impl Into<Turn>) -> Result<Run, Error> {
        let core = &self.core;
        let Some(slot) = core.free_slot() else {
            let queue_max = core.max_runs.saturating_mul(QUEUED_PER_SLOT).min(QUEUED_MAX);
            return core
                .host
                .admit(turn.into(), Admission::Queued { queue_max })
                .await
                .inspect(|_| self.nudge());
        };
        Ok(core.adopt(core.host.admit(turn.into(), Admission::Scheduled).await?, slot))
    }

    /// Resumes a run at once if there is room and this host has its worker, and otherwise queues it.
    ///
    /// A finished run is left alone. So is one that is being driven, which is the error `run_held` only if
    /// `options` would have changed something.
    pub async fn resume(&self, run: RunId, options: Resume) -> Result<(), Error> {
        let (core, host) = (&self.core, &self.core.host);
        let asked = options.limits.over(Budget { cost_usd: None, ..host.0.settings.budget })?;
        let summary = host.show(run).await?;
        if summary.outcome.status.is_finished() {
            return Ok(());
        }
        let (info, changes) = (summary.info, options.changes_anything());
        // Options that no host could take must not reach the queue, where they would stay.
        if asked.cost_usd.is_some() {
            check_price(&asked, &host.model_info(Some(&info.model))?)?;
        }
        let lane = other_lane(&info, options.worker.as_deref(), options.isolation)?.to_string();

        let slot = if claims::has_lane(host, &lane).await { core.free_slot() } else { None };
        // What a queued run was asked to go on with must not be lost.
        let resumed = match slot.filter(|_| changes || summary.outcome.status != RunStatus::Queued) {
            Some(slot) => host.resume_with(run, options).await.map(|run| drop(core.adopt(run, slot))),
            None => {
                let request = Request { lane, options: options.to_json() };
                let is_queued = host.store().await?.enqueue(run, changes.then_some(request)).await?;
                self.nudge();
                if is_queued { Ok(()) } else { Err(held(run)) }
            }
        };
        resumed
            .or_else(|error| if error.code == ErrorCode::RunHeld && !changes { Ok(()) } else { Err(error) })
    }

    /// Looks for waiting runs now, and not only at the next poll.
    fn nudge(&self) {
        self.core.nudged.notify_one();
    }

    /// How many runs it is driving.
    pub fn live(&self) -> usize {
        self.core.roster().live.len()
    }

    /// Shows `observer` each run that is live now, and from now on each that it starts or resumes.
    ///
    /// The observer must not block. If a run is handed back or its lease is lost, its events end without
    /// `run.stopped`, so that no two hosts show the same event.
    pub fn observe(&self, observer: impl Fn(Run) + Send + Sync + 'static) {
        let observer: Observer = Arc::new(observer);
        let mut roster = self.core.roster();
        roster.observers.push(observer.clone());
        let live: Vec<_> = roster.live.values().map(Run::onlooker).collect();
        drop(roster);
        live.into_iter().for_each(&*observer);
    }

    /// Claims no more, and returns once each live run has stopped or has been handed back to the queue.
    ///
    /// Running tools finish first. A model call gets ten seconds, and is otherwise made again by the next
    /// host. From now on, whatever is submitted or resumed is queued.
    pub async fn drain(&self) {
        self.core.draining.cancel();
        drop(self.core.slots.acquire_many(self.core.max_runs).await);
    }
}

impl Core {
    fn free_slot(&self) -> Option<Slot> {
        self.slots.clone().try_acquire_owned().ok().filter(|_| !self.draining.is_cancelled())
    }

    /// Keeps `slot` for as long as this host drives `run`, if it does. Returns a handle that only watches.
    fn adopt(self: &Arc<Self>, run: Run, slot: Slot) -> Run {
        if !run.is_driven_here() {
            return run;
        }
        let onlooker = run.onlooker();
        let mut roster = self.roster();
        roster.drives += 1;
        let (drive, observers) = (roster.drives, roster.observers.clone());
        roster.live.insert(drive, run.onlooker());
        drop(roster);
        let core = self.clone();
        tokio::spawn(async move {
            core.see_through(run).await;
            core.roster().live.remove(&drive);
            drop(slot);
        });
        observers.iter().for_each(|observer| observer(onlooker.onlooker()));
        onlooker.follower()
    }

    async fn see_through(&self, run: Run) {
        let id = run.id();
        let mut stopped = std::pin::pin!(run.wait());
        let result = match self.draining.run_until_cancelled(&mut stopped).await {
            Some(result) => result,
            None => {
                self.host.0.live.feed(id).iter().for_each(|feed| feed.recalled.notify_one());
                stopped.await
            }
        };
        if let Err(error) = result {
            tracing::warn!(run = %id, "the run is interrupted, and will be resumed: {error}");
        }
    }

    fn roster(&self) -> MutexGuard<'_, Roster> {
        self.roster.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
