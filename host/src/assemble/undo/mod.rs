//! Puts back what a run changed.
//!
//! An undo is a run of its own in the same thread, with no model. So it holds the thread and the sandbox, the next turn
//! reads its note, and it can be undone in turn. It records the snapshot that it will leave before it touches a file,
//! and any host can finish it from that.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

use serde::Serialize;
use turnhost_checkpoints::{Chain, Created, Entry, Lease, NewRun, RunFilter, RunRow, RunSecret, random};
use turnhost_contracts::{
    Change, Error, ErrorCode, FileChange, Message, Passage, Remedy, RunId, RunStatus,
    record::{Content, Record, Snapshot, Source, UndoTarget},
};

use super::{
    labels,
    resume::run_held,
    start::{fold_and_chain, refusal_of, thread_busy},
};
use crate::{
    inspect::{INCOMPLETE, crash_note, entries, read_history},
    run::{
        HOST_NOTE_HEADING, JournalWriter, Ledger, Machine, MachineConfig, RunState, finish_undo, now,
        read_run,
    },
    sandbox::{DriverChoice, Environment, LOCAL, Sandbox},
    services::{SandboxRecord, Services, invalid},
    snapshot::{Changes, Plan, Snapshotter, left_out_of, name_paths, note, removed_unseen},
};

/// The step under which an undo records its changes.
const STEP: u32 = 1;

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

/// What `run` changed after `step`, and then what its undos and theirs did. `runs` are those of its thread, newest first.
async fn changes_since(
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
async fn last_snapshot_before_gap(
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
async fn warnings(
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

async fn left_out(services: &Services, history: &RunState, step: u32) -> Result<Vec<String>, Error> {
    let mut paths = Vec::new();
    for snapshot in [history.snapshots.at(step), history.snapshots.latest()].into_iter().flatten() {
        paths.extend(left_out_of(&**services.store().await?, snapshot).await?);
    }
    paths.sort();
    paths.dedup();
    Ok(paths)
}

/// The run's sandbox, or another on the user's folder if that has outlasted it.
async fn find_sandbox(services: &Services, run: &RunRow, history: &RunState) -> Result<SandboxRecord, Error> {
    let sandboxes = services.sandboxes();
    match sandboxes.load(run.sandbox, None).await {
        Err(error) if error.code == ErrorCode::NotFound => {}
        loaded => return loaded,
    }
    // An undo has the setup of the thread's last turn, which may have worked in another folder.
    let mut setup = history.setup.clone();
    while let Some(target) = setup.undoes {
        setup = read_run(&**services.store().await?, &services.row(target.run).await?).await?.setup;
    }
    if setup.workspace_in_image || !setup.workspace.exists() {
        return Err(
            invalid("the run's sandbox is gone; to get its files, fork it with `files`").option("files")
        );
    }
    let local = DriverChoice { driver: Some(LOCAL.to_owned()), image: None };
    sandboxes.plan(Some(&setup.workspace), Environment::default(), &local).await
}

/// The files that an undo works on.
struct Workspace {
    session: Sandbox,
    snapshotter: Snapshotter,
}

impl Workspace {
    /// `history` is the run whose snapshots say which files hold secrets.
    async fn open(
        services: &Services,
        record: &mut SandboxRecord,
        history: &RunState,
    ) -> Result<Self, Error> {
        let sandboxes = services.sandboxes();
        sandboxes.fetch_uncopied_changes(record).await?;
        let mut snapshotter = sandboxes.snapshotter(record).await?;
        if let Some(latest) = history.snapshots.latest() {
            snapshotter.withhold_secrets_of(latest).await?;
        }
        Ok(Self { snapshotter, session: sandboxes.open_workspace(record).await? })
    }

    async fn scan(&mut self) -> Result<(), Error> {
        self.snapshotter.scan(&self.session, None).await.map(drop)
    }

    fn plan(&self, wanted: Changes, is_forced: bool, undone: &mut Undone) -> Plan {
        let plan = Plan::new(wanted, self.snapshotter.index(), is_forced);
        let remark = "these stay, since snapshots lack what they were or what they are";
        undone.notes.extend(note(remark, &plan.uncaptured));
        undone.files = plan.changes.files().collect();
        plan
    }

    async fn apply(&self, services: &Services, plan: &Plan) -> Result<(), Error> {
        let applied = plan.apply(&**services.store().await?, &self.session, self.snapshotter.index()).await;
        applied.map_err(|mut error| {
            error.message += ". The rest is undone; see to the cause, and undo the run again";
            services.masked(error)
        })
    }

    /// A clean-up failure never replaces an outcome.
    async fn close(self, services: &Services, done: Result<Undone, Error>) -> Result<Undone, Error> {
        if let Err(error) = self.session.stop().await {
            tracing::warn!("the sandbox did not stop cleanly: {}", services.masked(error));
        }
        done.map_err(|error| services.masked(error))
    }
}

/// The run that records an undo.
struct UndoRun {
    row: RunRow,
    ledger: Ledger,
    journal: JournalWriter,
}

impl UndoRun {
    /// It has the setup and the grants of the thread's `last` turn, for the next to inherit.
    async fn create(
        services: &Services,
        last: &RunRow,
        sandbox: &SandboxRecord,
        target: UndoTarget,
    ) -> Result<Self, Error> {
        let store = services.store().await?;
        let (ledger, _) = services.threads.recover(&**store, last).await?;
        let mut setup = ledger.run.setup.clone();
        (setup.snapshots, setup.undoes) = (true, Some(target));
        setup.caveats.clear();
        setup.labels.retain(|key, _| labels::is_passed_on(key));
        let lane = format!("{}:{}", setup.worker, setup.isolation);
        let at = now();
        let row = RunRow {
            id: RunId::from_random(random()),
            turn: last.turn + 1,
            sandbox: sandbox.id,
            status: RunStatus::Running,
            head: 1,
            opened: 1,
            secret: RunSecret::new(random()),
            idempotency: None,
            created: at,
            updated: at,
            ..last.clone()
        };
        let mut chain = Chain::new(row.id, row.secret.clone());
        let outbox = services.outbox(store, row.id, &setup);
        let content = Some(Content::Preamble(ledger.run.preamble.clone()));
        let started = Entry { seq: 1, at, record: Record::Started { setup: Box::new(setup) }, content };
        let deliveries = outbox.iter().flat_map(|outbox| outbox.deliveries(&started)).collect();
        let (ledger, rows) = fold_and_chain(&[started], Some(ledger), &mut chain)?;
        let new = NewRun {
            row: row.clone(),
            sandbox: sandbox.new_row(at),
            lane,
            queue_max: None,
            rows,
            deliveries,
        };
        match store.create(new).await? {
            Created::Yes(lease) => {
                Ok(Self { row, ledger, journal: JournalWriter::new(store.clone(), lease, chain, outbox) })
            }
            refused => Err(refusal_of(services, &row, refused)),
        }
    }

    async fn record_intent(
        &mut self,
        snapshotter: &mut Snapshotter,
        plan: &Plan,
        target: UndoTarget,
    ) -> Result<(), Error> {
        snapshotter.work_for(self.journal.lease().fence());
        let before = snapshotter.save().await?;
        let after = snapshotter.save_expected(&plan.changes).await?;
        let report = plan.changes.report(snapshotter.index());
        let note = Message::Note(Passage::new(note_for_model(&plan.changes, target), Vec::new()));
        let records = [
            (Record::FilesCaptured { step: STEP, snapshot: before }, None),
            (
                Record::FilesChanged { step: STEP, snapshot: after, total: plan.changes.count() },
                Some(Content::Files(report)),
            ),
            (Record::MessageAdded { source: Source::History }, Some(Content::Message(Arc::new(note)))),
        ];
        for (record, content) in records {
            self.journal.record(self.ledger.record(now(), record, content));
        }
        self.journal.persist(true).await
    }

    /// Records `result`, and gives it back.
    async fn stop(self, result: Result<(), Error>) -> Result<(), Error> {
        let machine = Machine::new(self.row.id, self.row.secret, self.ledger, MachineConfig::default());
        let stopped = finish_undo(machine, self.journal, result.clone()).await;
        result.and(stopped)
    }
}

fn note_for_model(changes: &Changes, target: UndoTarget) -> String {
    let what = match target.step {
        0 => "changes to files that were made earlier in this conversation".to_owned(),
        step => format!("the changes to files that an earlier turn made after its step {step}"),
    };
    let mut text = format!("{HOST_NOTE_HEADING}The user has undone {what}.");
    for (change, label) in
        [(Change::Deleted, "Removed"), (Change::Added, "Brought back"), (Change::Modified, "Reverted")]
    {
        let paths: Vec<_> =
            changes.files().filter(|file| file.change == change).map(|file| file.path).collect();
        if !paths.is_empty() {
            text += &format!(" {label}: {}.", name_paths(&paths));
        }
    }
    text + " Read files again before you rely on them, and do not redo those changes unless you are asked to."
}
