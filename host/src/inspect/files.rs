//! What a run has changed in its workspace, from its snapshots.

use turnhost_checkpoints::RunRow;
use turnhost_contracts::{Error, FileChange, RunId};

use crate::{
    run::{RunState, read_run},
    services::{Services, invalid},
    snapshot::{self, Changes, Patch, note},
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
    let mut patch = snapshot::patch(store, &changes, services.mask().clone()).await?;
    let mut unseen = changes.hidden();
    if let Some(latest) = history.snapshots.latest() {
        unseen.extend(snapshot::withheld_of(store, latest).await?);
        unseen.sort();
        unseen.dedup();
    }
    patch.notes.extend(history.snapshots.has_gap.then(|| INCOMPLETE.to_owned()));
    patch.notes.extend(note("snapshots leave these out, so their changes are missing", &unseen));
    patch.notes.extend(note(
        "someone else changed these during the run too, and that is included",
        &changes.interposed(),
    ));
    patch.notes.extend(crash_note(services, &history, &changes).await?);
    Ok(patch)
}

/// Names those of a run's `changes` that were found only at the resume after a crash.
pub(crate) async fn crash_note(
    services: &Services,
    history: &RunState,
    changes: &Changes,
) -> Result<Option<String>, Error> {
    let mut found = Changes::of_spans(&**services.store().await?, &history.snapshots.across_crashes).await?;
    found.limit_to(changes);
    Ok(note(
        "the run was interrupted, so anyone's changes to these before its resume count as its own",
        &found.paths(),
    ))
}

/// The state of a run that has `step`, and whose snapshots say what it did to files.
pub(crate) async fn read_history(
    services: &Services,
    row: &RunRow,
    step: Option<u32>,
) -> Result<RunState, Error> {
    let history = read_run(&**services.store().await?, row).await?;
    let (run, steps) = (row.id, history.meter.steps.max(history.snapshots.last_step()));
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
