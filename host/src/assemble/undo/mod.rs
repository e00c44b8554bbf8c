//! Puts back what a run changed.
//!
//! An undo is a run of its own in the same thread, with no model. So it holds the thread and the sandbox, the next turn
//! reads its note, and it can be undone in turn. It records the snapshot that it will leave before it touches a file,
//! and any host can finish it from that.

mod history;
mod journal;
mod workspace;

use std::sync::Arc;

use serde::Serialize;
use turnhost_checkpoints::{Lease, RunFilter, RunRow};
use turnhost_contracts::{Error, ErrorCode, FileChange, Remedy, RunId, record::UndoTarget};

use self::{
    history::{changes_since, last_snapshot_before_gap, left_out, warnings},
    journal::UndoRun,
    workspace::{Workspace, find_sandbox},
};
use super::{resume::run_held, start::thread_busy};
use crate::{
    inspect::read_history,
    run::{JournalWriter, read_run},
    services::Services,
    snapshot::{Changes, name_paths, note},
};

/// How much of a run to undo. By default that is all of it.
#[must_use]
#[derive(Clone, Copy, Debug, Default)]
pub struct Undo {
    step: u32,
    is_forced: bool,
}

impl Undo {
    /// Keeps what the run changed up to and including this step.
    pub fn to(self, step: u32) -> Self {
        Self { step, ..self }
    }

    /// Replaces files that have changed since, too. Undoing the undo brings those back.
    pub fn force(self) -> Self {
        Self { is_forced: true, ..self }
    }
}

/// What an undo did.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Undone {
    /// The run that records it, and that can be undone in turn. There is none if nothing was left to do.
    pub run: Option<RunId>,
    /// What it did to files.
    pub files: Vec<FileChange>,
    /// The paths that snapshots left out before the run or after it, which are as they were.
    pub left_out: Vec<String>,
    /// What its caller should know, such as which files were left as someone else had changed them.
    pub notes: Vec<String>,
}

pub(crate) async fn undo(services: Arc<Services>, run: RunId, options: Undo) -> Result<Undone, Error> {
    let store = services.store().await?;
    let row = services.row(run).await?;
    let target = UndoTarget { run, step: options.step };
    let mut runs = store.runs(RunFilter::Thread(row.thread)).await?;
    if let Some(last) = runs.first().filter(|last| !last.status.is_finished()) {
        let unfinished = read_run(&**store, last).await?;
        match unfinished.setup.undoes {
            Some(earlier) if earlier.run == run => {
                let lease = store.claim(last.id).await?.ok_or_else(|| run_held(last.id))?;
                let finished = finish(&services, &services.row(last.id).await?, lease).await;
                if earlier == target && !unfinished.snapshots.spans(..).is_empty() {
                    return finished;
                }
            }
            _ if last.id == run => {
                let message = format!("run {run} has not finished; cancel it, and then undo it");
                return Err(Error::new(ErrorCode::ThreadBusy, message).remedy(Remedy::Cancel { run }));
            }
            _ => return Err(thread_busy(last.id)),
        }
        runs = store.runs(RunFilter::Thread(row.thread)).await?;
    }
    let history = read_history(&services, &row, Some(options.step)).await?;
    let changes = changes_since(&services, &row, &history, &runs, options.step).await?;

    let mut undone =
        Undone { left_out: left_out(&services, &history, options.step).await?, ..Undone::default() };
    undone.notes = warnings(&services, &history, &changes, options).await?;
    let mut wanted = changes.reversed(options.is_forced);
    let last_seen = last_snapshot_before_gap(&services, &row, &history, &runs, options.step).await?;
    if wanted.is_empty() && last_seen.is_none() {
        return Ok(undone);
    }
    let mut record = find_sandbox(&services, &row, &history).await?;
    let mut workspace = Workspace::open(&services, &mut record, &history).await?;
    let done = async {
        workspace.scan().await?;
        if let Some(snapshot) = last_seen {
            let mut unseen = workspace.snapshotter.changes_to(snapshot).await?;
            unseen.limit_to_rest(&changes);
            let remark = "the run ended before a snapshot of its last calls, so only `force` puts back what they, \
                          or someone else, have done to these";
            match note(remark, &unseen.paths()) {
                _ if options.is_forced => wanted.then(unseen),
                Some(note) if changes.is_empty() => {
                    return Err(Error::new(ErrorCode::Conflict, note).option("force"));
                }
                note => undone.notes.extend(note),
            }
        }
        let plan = workspace.plan(wanted, options.is_forced, &mut undone);
        if !plan.conflicts.is_empty() && !options.is_forced {
            let message = format!(
                "nothing was undone, because these have changed since run {run}: {}. With `force` they are replaced, \
                 which can itself be undone",
                name_paths(&plan.conflicts)
            );
            return Err(Error::new(ErrorCode::Conflict, message).option("force"));
        }
        if plan.changes.is_empty() {
            return Ok(undone);
        }
        let mut own = UndoRun::create(&services, runs.first().unwrap_or(&row), &record, target).await?;
        undone.run = Some(own.row.id);
        let applied = async {
            own.record_intent(&mut workspace.snapshotter, &plan, target).await?;
            workspace.apply(&services, &plan).await
        };
        let applied = applied.await;
        own.stop(applied).await.map(|()| undone)
    };
    let done = done.await;
    workspace.close(&services, done).await
}

/// Finishes an undo that was interrupted. Files that have changed since stay as they are.
pub(super) async fn finish(services: &Services, row: &RunRow, lease: Lease) -> Result<Undone, Error> {
    let store = services.store().await?;
    let mut undone = Undone { run: Some(row.id), ..Undone::default() };
    if row.status.is_finished() {
        return Ok(undone);
    }
    let (ledger, chain) = services.threads.recover(&**store, row).await?;
    let spans = ledger.run.snapshots.spans(..);
    undone.left_out = left_out(services, &ledger.run, 0).await?;
    let outbox = services.outbox(store, row.id, &ledger.run.setup);
    let own = UndoRun {
        row: row.clone(),
        ledger,
        journal: JournalWriter::new(store.clone(), lease, chain, outbox),
    };
    if spans.is_empty() {
        let cause = "the undo was interrupted before it changed anything; undo the run again";
        return own.stop(Err(Error::new(ErrorCode::LeaseLost, cause))).await.map(|()| undone);
    }
    let wanted = Changes::of_spans(&**store, &spans).await?;
    let mut record = services.sandboxes().load(row.sandbox, Some(row.id)).await?;
    let mut workspace = Workspace::open(services, &mut record, &own.ledger.run).await?;
    let done = async {
        workspace.scan().await?;
        let plan = workspace.plan(wanted.clone(), false, &mut undone);
        undone.files =
            wanted.files().filter(|file| plan.conflicts.binary_search(&file.path).is_err()).collect();
        undone.notes.extend(note("these have changed since, and stay", &plan.conflicts));
        own.stop(workspace.apply(services, &plan).await).await.map(|()| undone)
    };
    let done = done.await;
    workspace.close(services, done).await
}
