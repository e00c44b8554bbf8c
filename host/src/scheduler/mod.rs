//! Drives runs in the background, a bounded number at a time, and queues the rest in the store.

mod capacity;
mod claims;
mod pool;

use std::{sync::Arc, time::Duration};

use tokio_util::sync::DropGuard;
use turnhost_checkpoints::{Request, Store};
use turnhost_contracts::{Error, ErrorCode, RunId, RunStatus, record::Budget};

use self::pool::RunPool;
use crate::{
    assemble::{self, Admission, Resume, Turn, check_price, check_turn, run_held},
    inspect::{Run, show},
    services::{Services, gc, invalid, to_completion},
};

const RUNS_MAX: usize = 1_000_000;
const QUEUED_PER_LIVE_RUN: u32 = 64;
const QUEUED_MAX: u32 = 10_000;
const CALL_CLAIM_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const GC_INTERVAL_MIN: Duration = Duration::from_secs(1);
const GC_INTERVAL_MAX: Duration = Duration::from_secs(3600);

/// Drives the runs of a store in the background. Begin with [`Host::scheduler`](crate::Host::scheduler).
///
/// Clones share everything. When the last is dropped it claims no more, and its live runs go on.
#[derive(Clone)]
pub struct Scheduler {
    pool: Arc<RunPool>,
    queue_max: u32,
    _background_tasks: Arc<DropGuard>,
}

impl Scheduler {
    pub(crate) async fn start(services: &Arc<Services>, max_runs: usize) -> Result<Self, Error> {
        if !(1..=RUNS_MAX).contains(&max_runs) {
            return Err(invalid(format!(
                "the limit on live runs is {max_runs}; give one from 1 to {RUNS_MAX}"
            )));
        }
        services.check_webhooks()?;
        let store = services.store().await?.clone();
        let lane = services.settings.lane.clone()?;
        tokio::try_join!(
            services.key(),
            services.sandboxes().default_level(),
            services.prepare_worker(&lane)
        )?;

        let pool = Arc::new(RunPool::new(
            services.clone(),
            capacity::runs_that_fit(services, &lane, max_runs as u32),
        ));
        services.start_webhooks(&store);
        let background = pool.draining.child_token();
        tokio::spawn(
            background.clone().run_until_cancelled_owned(claims::keep_claiming(pool.clone(), store.clone())),
        );
        tokio::spawn(background.clone().run_until_cancelled_owned(keep_expiring_call_claims(store)));
        if let Some(age) = services.settings.gc_after {
            tokio::spawn(
                background.clone().run_until_cancelled_owned(keep_collecting(services.clone(), age)),
            );
        }
        let queue_max = (max_runs as u32).saturating_mul(QUEUED_PER_LIVE_RUN).min(QUEUED_MAX);
        Ok(Self { pool, queue_max, _background_tasks: Arc::new(background.drop_guard()) })
    }

    /// Starts a turn at once if there is room, and otherwise stores it as `queued` for any host to take.
    ///
    /// An error means that nothing was stored. The queue takes 64 runs for each that may be live, and at most
    /// 10,000; past that the error is `queue_full`. A run that has been queued is not attended.
    pub async fn submit(&self, turn: impl Into<Turn>) -> Result<Run, Error> {
        let (pool, turn) = (&self.pool, turn.into());
        check_turn(&turn)?;
        if let Some(permit) = pool.free_permit() {
            let admission = Admission::Scheduled { drain: pool.draining.clone() };
            let pool = pool.clone();
            return to_completion(async move {
                Ok(pool.adopt(assemble::start(&pool.services, turn, admission).await?, permit))
            })
            .await;
        }
        let queued =
            assemble::start(&pool.services, turn, Admission::Queued { queue_max: self.queue_max }).await?;
        pool.work_queued.notify_one();
        Ok(queued)
    }

    /// Resumes a run at once if there is room and this host has its worker, and otherwise queues it.
    ///
    /// A finished run is left alone. So is one that is being driven, which is the error `run_held` only if
    /// `options` would have changed something.
    pub async fn resume(&self, run: RunId, options: Resume) -> Result<(), Error> {
        let changes_anything = options.changes_anything();
        match self.resume_or_queue(run, options).await {
            Err(error) if error.code == ErrorCode::RunHeld && !changes_anything => Ok(()),
            resumed => resumed,
        }
    }

    async fn resume_or_queue(&self, run: RunId, options: Resume) -> Result<(), Error> {
        let (pool, services) = (&self.pool, &self.pool.services);
        let asked = options.limits.over(Budget { cost_usd: None, ..services.settings.budget })?;
        let summary = show(services, run).await?;
        if summary.outcome.status.is_finished() {
            return Ok(());
        }
        // Options that no host could take must not reach the queue, where they would stay.
        if asked.cost_usd.is_some() {
            check_price(&asked, &services.model(Some(&summary.info.model))?.info())?;
        }
        let lane = options.lane(&summary.info)?.to_string();

        // A queued run keeps the options that it was queued with, unless these replace them.
        let stays_queued = summary.outcome.status == RunStatus::Queued && !options.changes_anything();
        if !stays_queued
            && claims::has_lane(services, &lane).await
            && let Some(permit) = pool.free_permit()
        {
            let pool = pool.clone();
            return to_completion(async move {
                pool.adopt(
                    assemble::resume(&pool.services, run, options, pool.draining.clone()).await?,
                    permit,
                );
                Ok(())
            })
            .await;
        }
        let request = options.changes_anything().then(|| Request { lane, options: options.to_json() });
        let is_queued = services.store().await?.enqueue(run, request).await?;
        pool.work_queued.notify_one();
        if is_queued { Ok(()) } else { Err(run_held(run)) }
    }

    /// How many runs it drives at most: `max_runs`, or as many as fit the process's limit on open files.
    pub fn capacity(&self) -> usize {
        self.pool.capacity as usize
    }

    /// How many runs it is driving.
    pub fn live(&self) -> usize {
        self.pool.live()
    }

    /// Shows `observer` each run that is live now, and from now on each that it starts or resumes.
    ///
    /// The observer must not block. If a run is handed back or its lease is lost, its events end without
    /// `run.stopped`, so that no two hosts show the same event.
    pub fn observe(&self, observer: impl Fn(Run) + Send + Sync + 'static) {
        self.pool.observe(Arc::new(observer));
    }

    /// Claims no more, and returns once each live run has stopped or has been handed back to the queue.
    ///
    /// Running tools finish first, and no other starts. A model call gets ten seconds, and is otherwise made again by the next
    /// host. From now on, whatever is submitted or resumed is queued.
    pub async fn drain(&self) {
        self.pool.drain().await;
    }
}

/// Wakes the runs whose deferred calls were claimed and then abandoned.
async fn keep_expiring_call_claims(store: Arc<dyn Store>) {
    loop {
        tokio::time::sleep(CALL_CLAIM_CHECK_INTERVAL).await;
        // The search for waiting runs already warns of a store that fails.
        if let Err(error) = store.expire_call_claims().await {
            tracing::debug!("cannot look for expired claims, and will keep trying: {error}");
        }
    }
}

/// Removes what has been unused for `age`, now and then every tenth of that time.
async fn keep_collecting(services: Arc<Services>, age: Duration) {
    loop {
        match gc(&services, age, false).await {
            Ok(removed) => tracing::debug!(
                threads = removed.threads.len(),
                sandboxes = removed.sandboxes.len(),
                "ran gc"
            ),
            Err(error) => tracing::warn!("gc failed, and will be tried again: {error}"),
        }
        tokio::time::sleep((age / 10).clamp(GC_INTERVAL_MIN, GC_INTERVAL_MAX)).await;
    }
}
