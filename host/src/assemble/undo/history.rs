//! Reads from a thread's journals what an undo is to take back, and what it cannot.

use std::collections::{BTreeSet, HashSet};

use turnhost_checkpoints::RunRow;
use turnhost_contracts::{
    Error, RunStatus,
    record::{Record, Snapshot, UndoTarget},
};

use super::Undo;
use crate::{
    inspect::{INCOMPLETE, crash_note, entries},
    run::{RunState, read_run},
    services::Services,
    snapshot::{Changes, left_out_of, note, removed_unseen},
};

/// What `run` changed after `step`, and then what its undos and theirs did. `runs` are those of its thread, newest first.
pub(super) async fn changes_since(
    services: &Services,
    run: &RunRow,
    history: &RunState,
    runs: &[RunRow],
    step: u32,
) -> Result<Changes, Error> {
    let store = &**services.store().await?;
    let (mut spans, mut related) = (history.snapshots.spans(step + 1..), HashSet::from([run.id]));
    let mut steps = BTreeSet::from([step]);
    for later in
        runs.iter().rev().filter(|later| later.turn > run.turn && later.status == RunStatus::Completed)
    {
        if let Some(target) = target_of(services, later).await?.filter(|target| related.contains(&target.run))
        {
            steps.extend((target.run == run.id).then_some(target.step));
            related.insert(later.id);
            spans.extend(read_run(store, later).await?.snapshots.spans(..));
        }
    }
    let mut changes = Changes::of_spans(store, &spans).await?;
    if related.len() > 1 {
        // A forced undo also removes what is in its way, which was never the run's.
        let own: Vec<_> = steps.into_iter().flat_map(|step| history.snapshots.spans(step + 1..)).collect();
        changes.limit_to(&Changes::of_spans(store, &own).await?);
    }
    Ok(changes)
}

/// What `run` undoes, if it is an undo.
async fn target_of(services: &Services, run: &RunRow) -> Result<Option<UndoTarget>, Error> {
    Ok(match entries(services, run, 1, 1).await?.pop().map(|entry| entry.record) {
        Some(Record::Started { setup }) => setup.undoes,
        _ => None,
    })
}

/// The last snapshot of a run whose calls after `step` were followed by none, as when it crashed and was cancelled.
/// There is none if a later turn has worked on the files since.
pub(super) async fn last_snapshot_before_gap(
    services: &Services,
    run: &RunRow,
    history: &RunState,
    runs: &[RunRow],
    step: u32,
) -> Result<Option<Snapshot>, Error> {
    // An agent program's call begins before its first step.
    if !history.snapshots.uncovered_calls().any(|call| call.step.max(1) > step) {
        return Ok(None);
    }
    for later in runs.iter().filter(|later| later.turn > run.turn) {
        if target_of(services, later).await?.is_none() {
            return Ok(None);
        }
    }
    Ok(history.snapshots.latest())
}

/// Where undoing these `changes` of a run may do less, or more, than its caller expects.
pub(super) async fn warnings(
    services: &Services,
    history: &RunState,
    changes: &Changes,
    options: Undo,
) -> Result<Vec<String>, Error> {
    let mut notes = Vec::from_iter(history.snapshots.has_gap.then(|| INCOMPLETE.to_owned()));
    if !options.is_forced {
        let remark = "these go back only to what someone else made of them during the run";
        notes.extend(note(remark, &changes.interposed()));
    }
    notes.extend(crash_note(services, history, changes).await?);
    if let Some(span) = history.snapshots.at(options.step).zip(history.snapshots.latest()) {
        let remark = "these were removed or renamed during the run, and are in no snapshot. If the undo deletes one \
                      under its new name, undo the undo";
        notes.extend(note(remark, &removed_unseen(&**services.store().await?, span).await?));
    }
    Ok(notes)
}

/// The paths that the snapshot at `step` or the last one leaves out.
pub(super) async fn left_out(
    services: &Services,
    history: &RunState,
    step: u32,
) -> Result<Vec<String>, Error> {
    let mut paths = Vec::new();
    for snapshot in [history.snapshots.at(step), history.snapshots.latest()].into_iter().flatten() {
        paths.extend(left_out_of(&**services.store().await?, snapshot).await?);
    }
    paths.sort();
    paths.dedup();
    Ok(paths)
}
