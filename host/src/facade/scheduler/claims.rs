//! Finds the runs that are due, and takes as many as there is room for.

use std::{iter, sync::Arc};

use turnhost_checkpoints::{Lease, News, Store};
use turnhost_contracts::Error;

use super::{Core, Slot};
use crate::{
    facade::{Host, Resume, Run, blocking},
    launch::Lane,
};

/// Small enough that the hosts of a cluster share a backlog.
const CLAIMS_AT_ONCE_MAX: usize = 32;

pub(super) async fn keep_claiming(core: Arc<Core>, store: Arc<dyn Store>) {
    let mut was_failing = false;
    loop {
        let claimed = claim(&core, &store).await;
        if let (Err(error), false) = (&claimed, was_failing) {
            tracing::warn!("cannot look for waiting runs, and will keep trying: {error}");
        }
        was_failing = claimed.is_err();
        if claimed != Ok(true) {
            tokio::select! {
                () = core.nudged.notified() => {}
                () = store.news(News::Work) => {}
            }
        }
    }
}

/// Says whether to look again at once.
async fn claim(core: &Arc<Core>, store: &Arc<dyn Store>) -> Result<bool, Error> {
    for lane in store.due_lanes().await? {
        if !has_lane(&core.host, &lane).await {
            continue;
        }
        // While this waits, a slot that comes free goes to the queue and not to a newer submission.
        let first = core.slots.clone().acquire_owned().await.ok();
        let slots: Vec<_> =
            first.into_iter().chain(iter::from_fn(|| core.free_slot())).take(CLAIMS_AT_ONCE_MAX).collect();
        let leases = store.claim_due(&lane, slots.len() as u32).await?;
        if !leases.is_empty() {
            for (lease, slot) in leases.into_iter().zip(slots) {
                tokio::spawn(take_up(core.clone(), store.clone(), lease, slot));
            }
            return Ok(true);
        }
    }
    Ok(false)
}

/// The claim has made the run due again only after a pause, so one that is refused cannot spin.
async fn take_up(core: Arc<Core>, store: Arc<dyn Store>, lease: Lease, slot: Slot) {
    let run = lease.run;
    match resume(&core.host, lease).await {
        Ok(resumed) => drop(core.adopt(resumed, slot)),
        Err(error) => {
            tracing::warn!(%run, "cannot resume the run, and will try again later: {error}");
            let _ = store.note_refusal(run, &core.host.masked(error)).await;
        }
    }
}

async fn resume(host: &Host, lease: Lease) -> Result<Run, Error> {
    let row = host.row(lease.run).await?;
    // Options that a newer host wrote and this one cannot read are no reason to hold the run up.
    let options = row.options.as_deref().and_then(Resume::from_json);
    host.resume_claimed(row, lease, options.unwrap_or_default()).await
}

/// Whether the host can run `lane` with no download.
pub(super) async fn has_lane(host: &Host, lane: &str) -> bool {
    if host.0.settings.lane.as_ref().is_ok_and(|own| own.to_string() == lane) {
        return true;
    }
    let (host, lane) = (host.clone(), lane.to_owned());
    blocking(move || Ok(host.0.launcher.is_installed(&Lane::resolve(&lane, None)?))).await.unwrap_or(false)
}
