//! What a thread's journal says. One fold serves a live run and a recovered one, so they cannot differ.

mod batch;
mod catalog;
mod context;
mod meter;
mod progress;

use std::{collections::BTreeSet, sync::Arc};

use turnhost_checkpoints::{Entry, RunSecret};
use turnhost_contracts::{
    Decision, Message, ParkReason, Role,
    record::{Content, Millis, Ordinal, Preamble, Record, Setup, Source},
};

pub(crate) use self::{
    batch::{Batch, Stage},
    catalog::{BYTES_PER_TOKEN, Catalog, Place, json_bytes, tokens_of},
    context::Context,
    meter::Meter,
    progress::Progress,
};

/// A thread up to the latest record of its latest run.
pub(crate) struct Ledger {
    pub(crate) catalog: Catalog,
    pub(crate) context: Context,
    /// Messages that wait for the next model call.
    pub(crate) unread: Vec<Ordinal>,
    /// The tools that a person has approved for the whole thread.
    pub(crate) granted: BTreeSet<String>,
    /// What the user said in earlier runs, without any that has images.
    pub(crate) said: Vec<(Ordinal, Arc<Message>)>,
    pub(crate) run: Turn,
}

/// The part of a ledger that each run starts afresh.
pub(crate) struct Turn {
    pub(crate) setup: Setup,
    pub(crate) preamble: Arc<Preamble>,
    /// Where the latest record is.
    pub(crate) place: Place,
    pub(crate) batch: Batch,
    pub(crate) meter: Meter,
    pub(crate) progress: Progress,
    /// What the user said in this run. Every summary quotes it.
    pub(crate) task: Vec<(Ordinal, Arc<Message>)>,
    /// The model's window, which its provider may have shown to be smaller than the setup says.
    pub(crate) window: u64,
    /// Checkpoints from before this position were made in another lane.
    pub(crate) lane_since: u64,
    pub(crate) cancelling: bool,
}

impl Turn {
    fn new(turn: u32, at: Millis, setup: &Setup, preamble: &Arc<Preamble>) -> Self {
        Self {
            setup: setup.clone(),
            preamble: preamble.clone(),
            place: Place { turn, seq: 1 },
            batch: Batch::default(),
            meter: Meter::new(at),
            progress: Progress::default(),
            task: Vec::new(),
            window: setup.context_tokens,
            lane_since: 0,
            cancelling: false,
        }
    }
}

impl Ledger {
    /// Folds the next entry of a thread into `ledger`, which its first entry creates.
    /// References and digests are keyed with `secret`, that of the run to be driven.
    pub(crate) fn fold(ledger: &mut Option<Self>, entry: &Entry, secret: &RunSecret) {
        match (&mut *ledger, &entry.record, &entry.content) {
            (Some(ledger), ..) => ledger.apply(entry),
            (None, Record::Started { setup }, Some(Content::Preamble(preamble))) => {
                *ledger = Some(Self {
                    catalog: Catalog::new(secret.clone()),
                    context: Context::new(preamble),
                    unread: Vec::new(),
                    granted: BTreeSet::new(),
                    said: Vec::new(),
                    run: Turn::new(0, entry.at, setup, preamble),
                });
            }
            (None, ..) => {}
        }
    }

    /// Makes the run's next entry, and takes it into account.
    pub(crate) fn record(&mut self, at: Millis, record: Record, content: Option<Content>) -> Entry {
        let entry = Entry { seq: self.run.place.seq + 1, at, record, content };
        self.apply(&entry);
        entry
    }

    fn apply(&mut self, entry: &Entry) {
        self.run.place.seq = entry.seq;
        self.run.meter.observe(entry, self.run.batch.waits_for_a_person());
        match (&entry.record, &entry.content) {
            (Record::Started { setup }, Some(Content::Preamble(preamble))) => {
                self.next_run(entry.at, setup, preamble)
            }
            (Record::Resumed { setup, fresh }, _) => {
                if setup.context_tokens != self.run.setup.context_tokens {
                    self.run.window = setup.context_tokens;
                }
                if *fresh {
                    self.run.lane_since = entry.seq;
                }
                self.run.setup = (**setup).clone();
            }
            (record, Some(Content::Message(message))) => self.add(record, message),
            (Record::WindowLimited { tokens }, _) => self.run.window = *tokens,
            (Record::ApprovalRequested { call, kind, .. }, _) => self.run.batch.ask(*call, *kind, entry.seq),
            (Record::ApprovalDecided { call, decision, reason, always, .. }, _) => {
                let tool = self.run.batch.decide(*call, *decision, reason.as_deref());
                self.granted.extend(tool.filter(|_| *always && *decision == Decision::Approve));
            }
            (Record::ToolStarted { call, .. }, _) => self.run.batch.start(*call),
            (Record::Cancelling { .. }, _) => self.run.cancelling = true,
            // Resuming is a person's word that the model deserves another chance.
            (Record::Stopped { stop }, _) if stop.reason == Some(ParkReason::NoProgress) => {
                self.run.progress.reset()
            }
            _ => {}
        }
    }

    fn next_run(&mut self, at: Millis, setup: &Setup, preamble: &Arc<Preamble>) {
        // Input that the last run ended without delivering still belongs to the conversation.
        for ordinal in std::mem::take(&mut self.unread) {
            if self.catalog.role(ordinal) == Some(Role::User) {
                self.context.push(ordinal, &mut self.catalog);
            }
        }
        if *preamble != self.run.preamble || setup.model != self.run.setup.model {
            self.context.change_preamble(preamble);
        }
        self.context.anchors.clear();
        self.said.extend(self.run.task.drain(..).filter(|(_, message)| message.images().is_empty()));
        self.run = Turn::new(self.run.place.turn + 1, at, setup, preamble);
    }

    fn add(&mut self, record: &Record, message: &Arc<Message>) {
        let Self { catalog, context, unread, run, .. } = self;
        let ordinal = catalog.add(message, run.place, &run.preamble);
        match record {
            Record::MessageAdded { source: Source::History } => context.push(ordinal, catalog),
            Record::MessageAdded { source: Source::Prompt } => {
                context.push(ordinal, catalog);
                context.anchors.push(ordinal);
                run.task.push((ordinal, message.clone()));
            }
            Record::MessageAdded { source: Source::Host } => {
                unread.push(ordinal);
                run.progress.noticed = true;
            }
            Record::InputReceived => {
                unread.push(ordinal);
                context.anchors.push(ordinal);
                run.task.push((ordinal, message.clone()));
                run.progress.reset();
            }
            Record::ModelCompleted { keep, append, spend } => {
                context.advance(*keep as usize, append, spend.usage.input_tokens, catalog);
                context.push(ordinal, catalog);
                unread.retain(|waiting| !append.contains(waiting));
                run.batch = Batch::new(ordinal, message);
                self.close_step();
            }
            Record::ToolCompleted { call, .. } => {
                let was_open = run.batch.settle(*call, ordinal);
                was_open.then(|| self.close_step());
            }
            Record::Compacted { replaced, .. } => context.compact(replaced, ordinal, catalog),
            _ => {}
        }
    }

    /// Once every call of the latest reply has its result, the results join the context in the model's order.
    fn close_step(&mut self) {
        let Some((reply, results)) = self.run.batch.results() else { return };
        for result in &results {
            self.context.push(*result, &mut self.catalog);
        }
        let calls = self.catalog.meta(reply).calls.iter();
        self.run.progress.observe(calls.zip(results.iter().map(|result| self.catalog.meta(*result))));
    }
}
