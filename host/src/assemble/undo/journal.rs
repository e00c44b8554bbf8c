//! The run that records an undo.

use std::sync::Arc;

use turnhost_checkpoints::{Chain, Created, Entry, NewRun, RunRow, RunSecret, guard, random};
use turnhost_contracts::{
    Change, Error, Message, Passage, RunId, RunStatus,
    record::{Content, Record, Source, UndoTarget},
};

use crate::{
    assemble::{
        labels,
        request::PrivateData,
        start::{fold_and_chain, refusal_of},
    },
    run::{HOST_NOTE_HEADING, JournalWriter, Ledger, Machine, MachineConfig, finish_undo, now},
    services::{SandboxRecord, Services},
    snapshot::{Changes, Plan, Snapshotter, name_paths},
};

/// The step under which an undo records its changes.
const STEP: u32 = 1;

pub(super) struct UndoRun {
    pub(super) row: RunRow,
    pub(super) ledger: Ledger,
    pub(super) journal: JournalWriter,
}

impl UndoRun {
    /// It has the setup and the grants of the thread's `last` turn, for the next to inherit.
    pub(super) async fn create(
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
        // A cancellation would leave an interrupted undo half applied.
        let private = PrivateData { cancel_if_interrupted: false, ..PrivateData::from_row(last)? };
        let at = now();
        let row = RunRow {
            id: RunId::from_random(random()),
            thread: last.thread,
            turn: last.turn + 1,
            sandbox: sandbox.id,
            status: RunStatus::Running,
            head: 1,
            opened: 1,
            secret: RunSecret::new(random()),
            private: guard(&private),
            idempotency: None,
            options: None,
            refusal: None,
            created: at,
            updated: at,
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

    pub(super) async fn record_intent(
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
    pub(super) async fn stop(self, result: Result<(), Error>) -> Result<(), Error> {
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
