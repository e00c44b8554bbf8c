//! Finds the runs that are due, and takes as many as there is room for.

use std::{
    collections::HashMap,
    iter,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::OwnedSemaphorePermit;
use turnhost_checkpoints::{Lease, News, Store};
use turnhost_contracts::{Error, ErrorCode, Remedy, RunStatus};

use super::pool::RunPool;
use crate::{
    assemble::{PrivateData, Resume, resume_claimed},
    control,
    launch::Lane,
    services::{Services, blocking},
};

/// Small enough that the hosts of a cluster share a backlog.
const CLAIMS_AT_ONCE_MAX: usize = 32;
/// How often the runs that wait for a lane which this host lacks are told so.
const MISSING_LANE_NOTE_INTERVAL: Duration = Duration::from_secs(1);

pub(super) async fn keep_claiming(pool: Arc<RunPool>, store: Arc<dyn Store>) {
    let mut was_failing = false;
    let mut missing_lanes_noted = HashMap::new();
    loop {
        let claimed = claim(&pool, &store, &mut missing_lanes_noted).await;
        if let (Err(error), false) = (&claimed, was_failing) {
            tracing::warn!("cannot look for waiting runs, and will keep trying: {error}");
        }
        was_failing = claimed.is_err();
        if claimed != Ok(true) {
            tokio::select! {
                () = pool.work_queued.notified() => {}
                () = store.news(News::Work) => {}
            }
        }
    }
}

/// Says whether to look again at once.
async fn claim(
    pool: &Arc<RunPool>,
    store: &Arc<dyn Store>,
    missing_lanes_noted: &mut HashMap<String, Instant>,
) -> Result<bool, Error> {
    for lane in store.due_lanes().await? {
        if !has_lane(&pool.services, &lane).await {
            if missing_lanes_noted.get(&lane).is_none_or(|at| at.elapsed() > MISSING_LANE_NOTE_INTERVAL) {
                missing_lanes_noted.insert(lane.clone(), Instant::now());
                let _ = store.note_lane_refusal(&lane, &missing_lane(&lane)).await;
            }
            continue;
        }
        // While this waits, a permit that comes free goes to the queue and not to a newer submission.
        let first = pool.permit().await;
        let permits: Vec<_> =
            first.into_iter().chain(iter::from_fn(|| pool.free_permit())).take(CLAIMS_AT_ONCE_MAX).collect();
        let leases = store.claim_due(&lane, permits.len() as u32).await?;
        if !leases.is_empty() {
            tracing::debug!(%lane, runs = leases.len(), "claimed waiting runs");
            for (lease, permit) in leases.into_iter().zip(permits) {
                tokio::spawn(resume(pool.clone(), lease, permit));
            }
            return Ok(true);
        }
    }
    Ok(false)
}

/// The claim has made the run due again only after a pause, so one that is refused cannot spin.
async fn resume(pool: Arc<RunPool>, lease: Lease, permit: OwnedSemaphorePermit) {
    let run = lease.run;
    let resumed = async {
        let row = pool.services.row(run).await?;
        let options = Resume::from_row(&row);
        if row.status == RunStatus::Running && PrivateData::from_row(&row)?.cancel_if_interrupted {
            drop(lease);
            return control::cancel(&pool.services, run).await.map(|()| None);
        }
        resume_claimed(&pool.services, row, lease, options, pool.draining.clone()).await.map(Some)
    };
    match resumed.await {
        Ok(None) => {}
        Ok(Some(resumed)) => {
            pool.adopt(resumed, permit);
        }
        Err(error) => {
            tracing::warn!(%run, "cannot resume the run, and will try again later: {error}");
            pool.note_why_it_waits(run, error).await;
        }
    }
}

fn missing_lane(lane: &str) -> Error {
    let message =
        format!("the run waits for a host that has the worker of the lane {lane}; install that on one");
    Error::new(ErrorCode::WorkerUnavailable, message).remedy(Remedy::InstallWorker { lane: lane.to_owned() })
}

/// Whether `lane` is the host's own, or needs no download.
pub(super) async fn has_lane(services: &Arc<Services>, lane: &str) -> bool {
    if services.settings.lane.as_ref().is_ok_and(|own| own.to_string() == lane) {
        return true;
    }
    let (services, lane) = (services.clone(), lane.to_owned());
    blocking(move || Ok(services.launcher.is_installed(&Lane::resolve(&lane, None)?))).await.unwrap_or(false)
}
