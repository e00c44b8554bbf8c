//! The simulated store: a log of atomic writes, of which only the synced ones are sure to last.

use std::sync::Arc;

use turnhost_checkpoints::{Chain, Checkpoint, Entry, Mail, MailId, Row, RunSecret};
use turnhost_contracts::{
    CallId, Message, RunId, RunStatus,
    record::{Content, Preamble, Record, Setup, Source},
};

use super::{
    Rng,
    fixtures::{DENIED, PROMPT, TOOLS},
};
use crate::run::Ledger;

#[derive(Default)]
pub(super) struct Write {
    pub(super) entries: Vec<(Entry, Row)>,
    pub(super) read: Vec<MailId>,
    pub(super) checkpoint: Option<Checkpoint>,
    pub(super) mail: Option<Mail>,
}

pub(super) struct Disk {
    pub(super) run: RunId,
    pub(super) secret: RunSecret,
    pub(super) epoch: u64,
    log: Vec<Write>,
    synced: usize,
}

impl Disk {
    pub(super) fn new(setup: Setup, rng: &mut Rng) -> Self {
        let (run, secret) =
            (RunId::from_random([3; 16]), RunSecret::new([0; 32].map(|_| rng.below(256) as u8)));
        let tools = TOOLS.specs().filter(|tool| tool.name != DENIED).cloned().collect();
        let output_schema =
            (!setup.runs_a_program() && rng.one_in(3)).then(|| serde_json::json!({ "type": "array" }));
        let preamble = Preamble { tools, output_schema, ..Preamble::default() };
        let opening = [
            (Record::Started { setup: Box::new(setup) }, Content::Preamble(Arc::new(preamble))),
            (
                Record::MessageAdded { source: Source::Prompt },
                Content::Message(Arc::new(Message::user(PROMPT))),
            ),
        ];
        let mut chain = Chain::new(run, secret.clone());
        let entries = opening.into_iter().zip(1..).map(|((record, content), seq)| {
            let entry = Entry { seq, at: 0, record, content: Some(content) };
            let row = chain.append(&entry);
            (entry, row)
        });
        let first = Write { entries: entries.collect(), ..Write::default() };
        Self { run, secret, epoch: 0, log: vec![first], synced: 1 }
    }

    pub(super) fn write(&mut self, write: Write, sync: bool) {
        self.log.push(write);
        if sync {
            self.synced = self.log.len();
        }
    }

    pub(super) fn lose_unsynced(&mut self, rng: &mut Rng) {
        let kept = rng.below((self.log.len() - self.synced) as u64 + 1) as usize * usize::from(rng.one_in(2));
        self.log.truncate(self.synced + kept);
    }

    /// Says whether the inbox took it. Unlike the real one it takes repeated answers, so that the machine
    /// must cope with them by itself.
    pub(super) fn post(&mut self, mail: &Mail) -> bool {
        let is_open = !self.status().is_finished();
        if is_open {
            self.write(Write { mail: Some(mail.clone()), ..Write::default() }, true);
        }
        is_open
    }

    pub(super) fn unread(&self) -> Vec<(MailId, Mail)> {
        let mail = self.log.iter().zip(0..).filter_map(|(write, id)| Some((id, write.mail.clone()?)));
        let read: Vec<_> = self.log.iter().flat_map(|write| &write.read).collect();
        mail.filter(|(id, _)| !read.contains(&id)).collect()
    }

    pub(super) fn journal(&self) -> impl DoubleEndedIterator<Item = &(Entry, Row)> {
        self.log.iter().flat_map(|write| &write.entries)
    }

    pub(super) fn records(&self) -> impl DoubleEndedIterator<Item = &Record> {
        self.journal().map(|(entry, _)| &entry.record)
    }

    pub(super) fn status(&self) -> RunStatus {
        match self.records().next_back() {
            Some(Record::Stopped { stop }) => stop.status,
            _ => RunStatus::Running,
        }
    }

    pub(super) fn questions(&self) -> Vec<(CallId, u64)> {
        let asked = |(entry, _): &(Entry, Row)| match entry.record {
            Record::ApprovalRequested { call, .. } => Some((call, entry.seq)),
            _ => None,
        };
        self.journal().filter_map(asked).collect()
    }

    pub(super) fn deferred_calls(&self) -> Vec<CallId> {
        let deferred = |record: &Record| match *record {
            Record::ToolDeferred { call, .. } => Some(call),
            _ => None,
        };
        self.records().filter_map(deferred).collect()
    }

    pub(super) fn checkpoint(&self) -> Option<Checkpoint> {
        self.log.iter().rev().find_map(|write| write.checkpoint.clone())
    }

    /// Reads the stored rows back as a new host does.
    pub(super) fn recover(&self) -> (Ledger, Chain) {
        let (mut ledger, mut chain) = (None, Chain::new(self.run, self.secret.clone()));
        for (written, row) in self.journal() {
            let entry = chain.follow(row).expect("the chain is valid");
            assert_eq!(entry, *written, "a record reads back as it was written");
            Ledger::fold(&mut ledger, &entry);
        }
        (ledger.unwrap(), chain)
    }
}
