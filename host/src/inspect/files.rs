//! What a run has changed in its workspace, from its snapshots.

use turnhost_checkpoints::RunRow;
use turnhost_contracts::{Error, FileChange, RunId};

use crate::{
    run::{RunState, read_run},
    services::{Services, invalid},
    snapshot::{self, Changes, Patch},
};

pub(crate) const INCOMPLETE: &str =
    "some of the run's changes may be missing, since not all of its calls were followed by a snapshot";

/// Selects the changes that a [`Patch`] has. By default they are all of a run's.
#[must_use]
#[derive(Clone, Copy, Debug, Default)]
pub struct PatchQuery {
    step: Option<u32>,
}

impl PatchQuery {
    /// Only those of this step.
    pub fn step(self, step: u32) -> Self {
        Self { step: Some(step) }
    }
}

pub(crate) async fn changed_files(services: &Services, run: RunId) -> Result<Vec<FileChange>, Error> {
    let store = &**services.store().await?;
    let history = read_run(store, &services.row(run).await?).await?;
    Ok(Changes::of_spans(store, &history.snapshots.spans(..)).await?.files().collect())
}

pub(crate) async fn patch(services: &Services, run: RunId, query: PatchQuery) -> Result<Patch, Error> {
    let store = &**services.store().await?;
    let history = read_history(services, &services.row(run).await?, query.step).await?;
    let steps = query.step.map_or(0..=u32::MAX, |step| step..=step);
    let changes = Changes::of_spans(store, &history.snapshots.spans(steps)).await?;
    let mut patch = snapshot::patch(store, &changes).await?;
    // A value may have become a secret since it was stored.
    services.mask().apply(&mut patch.text);
    patch.notes.extend(history.snapshots.has_gap.then(|| INCOMPLETE.to_owned()));
    if let interposed @ [_, ..] = &changes.interposed()[..] {
        let paths = snapshot::name_paths(interposed);
        patch
            .notes
            .push(format!("someone else changed these during the run too, and that is included: {paths}"));
    }
    Ok(patch)
}

/// The state of a run that has `step`, and whose snapshots say what it did to files.
pub(crate) async fn read_history(
    services: &Services,
    row: &RunRow,
    step: Option<u32>,
) -> Result<RunState, Error> {
    let history = read_run(&**services.store().await?, row).await?;
    let (run, steps) = (row.id, history.meter.steps);
    if history.snapshots.latest().is_none() && (history.snapshots.has_gap || !history.setup.snapshots) {
        let cause = match history.setup.snapshots {
            true => "its warnings say why",
            false => "they were off; TURNHOST_SNAPSHOTS=on turns them on for later runs",
        };
        return Err(invalid(format!("run {run} has no snapshots of its files: {cause}")));
    }
    if step.is_some_and(|step| step > steps) {
        return Err(invalid(format!("run {run} has {steps} steps; give one from 0 to {steps}")));
    }
    Ok(history)
}
