//! What a thread's journal says. This is the only fold over it, so a live run, a recovered one and a
//! description of either cannot differ.

mod batch;
mod catalog;
mod context;
mod loop_requests;
mod meter;
mod program;
mod run_state;
mod snapshots;
mod stall;
mod used_tools;

use std::{collections::BTreeSet, sync::Arc};

use turnhost_checkpoints::Entry;
use turnhost_contracts::{
    Decision, Message, ParkReason, Role,
    record::{Content, Millis, Ordinal, Piece, Record, Source},
};

pub(crate) use self::{
    batch::Stage,
    catalog::{
        BYTES_PER_TOKEN, Catalog, ContentLocation, MessageInfo, READ_TOOL, RESULT_SCHEME, json_bytes,
        placeholder, tokens_of,
    },
    context::Context,
    loop_requests::{LoopRequests, NewPieces, Stored},
    run_state::{Question, RunState, reply_tokens},
    stall::StallDetector,
    used_tools::UsedTools,
};

/// A thread up to the latest record of its latest run.
pub(crate) struct Ledger {
    pub(crate) catalog: Catalog,
    pub(crate) context: Context,
    /// Messages that wait for the next model call.
    pub(crate) unread: Vec<Ordinal>,
    /// The tools that a person has approved for the whole thread.
    pub(crate) granted: BTreeSet<String>,
    /// The tasks of earlier runs, without the messages that have images.
    pub(crate) earlier_user_messages: Vec<(Ordinal, Arc<Message>)>,
    pub(crate) stall: StallDetector,
    pub(crate) used_tools: UsedTools,
    pub(crate) loop_requests: LoopRequests,
    /// The notes that the latest run's worker has written and not sent to the model.
    pub(crate) unsent_notes: BTreeSet<Ordinal>,
    pub(crate) unsent_note_bytes: usize,
    /// The latest run.
    pub(crate) run: RunState,
}

impl Ledger {
    /// Folds the next entry of a thread into `ledger`, which the thread's first entry creates.
    pub(crate) fn fold(ledger: &mut Option<Self>, entry: &Entry) {
        match ledger {
            Some(ledger) => ledger.apply(entry),
            None => *ledger = RunState::start(entry, 0, 0).map(Self::new),
        }
    }

    fn new(run: RunState) -> Self {
        Self {
            catalog: Catalog::default(),
            context: Context::new(&run.preamble),
            unread: Vec::new(),
            granted: BTreeSet::new(),
            earlier_user_messages: Vec::new(),
            stall: StallDetector::default(),
            used_tools: UsedTools::default(),
            loop_requests: LoopRequests::default(),
            unsent_notes: BTreeSet::new(),
            unsent_note_bytes: 0,
            run,
        }
    }

    /// Drops the content that is outside the live context, and says roughly how much memory it holds then.
    pub(crate) fn shrink(&mut self) -> usize {
        const ITEM_BYTES: usize = 160;
        self.catalog.release_recent(&[]);
        let quoted = self.earlier_user_messages.iter().chain(&self.run.task).map(|(ordinal, _)| *ordinal);
        let held: Vec<_> = quoted.chain(self.context.messages().iter().copied()).collect();
        (self.catalog.len() + self.loop_requests.keys.len()) * ITEM_BYTES + self.catalog.bytes(&held)
    }

    /// Makes the run's next entry, and folds it in.
    pub(crate) fn record(&mut self, at: Millis, record: Record, content: Option<Content>) -> Entry {
        let entry = Entry { seq: self.run.location.seq + 1, at, record, content };
        self.apply(&entry);
        entry
    }

    fn apply(&mut self, entry: &Entry) {
        self.used_tools.observe(entry);
        if let Some(mut next) =
            RunState::start(entry, self.run.location.turn + 1, self.catalog.len() as Ordinal)
        {
            if next.setup.snapshots && next.setup.sandbox == self.run.setup.sandbox {
                next.snapshots.take_missed_calls(&mut self.run.snapshots);
            }
            return self.begin_run(next);
        }
        // Nothing compacts the context of a loop that brings its own calls, so only the latest stay in memory.
        if let (
            Record::MessageAdded { source: Source::Worker | Source::Model },
            Some(Content::Message(message)),
        ) = (&entry.record, &entry.content)
            && message.role() == Role::Assistant
            && let Some((reply, results)) = self.run.batch.results()
        {
            self.catalog.release(results.into_iter().chain([reply]));
        }
        self.run.apply(entry);
        if let Record::Resumed { fresh: true, .. } = entry.record {
            self.loop_requests.forget_keys(self.context.messages().len());
        }
        match (&entry.record, &entry.content) {
            (record, Some(Content::Message(message))) => self.add_message(record, message),
            (_, Some(Content::Preamble(preamble))) => self.context.change_preamble(preamble),
            (Record::ApprovalDecided { call, decision: Decision::Approve, always: true, .. }, _) => {
                let approved = self.run.batch.calls().iter().find(|proposed| proposed.call == *call);
                self.granted.extend(approved.map(|call| call.tool.clone()));
            }
            (Record::Omitted { images, reasoning }, _) => {
                self.context.omitted.extend(images.iter().chain(reasoning))
            }
            (Record::Masked { messages }, _) => {
                self.context.mask(messages, &mut self.catalog, &self.run.preamble)
            }
            (Record::ModelRequested { request }, Some(Content::Written { key, pieces })) => {
                self.loop_requests.requested(request, key, pieces);
                self.stall.observe_work(pieces.iter().filter_map(|piece| match piece {
                    Piece::Message(result) if result.role() == Role::Tool => {
                        Some(MessageInfo::of(result, &self.run.preamble).hash)
                    }
                    _ => None,
                }));
            }
            (Record::InputDelivered { messages }, Some(Content::Written { key, .. })) => {
                self.unread.retain(|waiting| !messages.contains(waiting));
                for input in messages {
                    self.context.push(*input, &mut self.catalog);
                }
                self.loop_requests.store(key.clone(), Stored::Input(messages.clone()));
            }
            // Whoever resumes such a run gives the model another chance.
            (Record::Stopped { stop }, _) if stop.reason == Some(ParkReason::NoProgress) => {
                self.stall = StallDetector::default();
            }
            _ => {}
        }
    }

    fn begin_run(&mut self, next: RunState) {
        // Input that the last run ended without delivering still belongs to the conversation.
        for ordinal in std::mem::take(&mut self.unread) {
            if self.catalog.info(ordinal).role == Role::User {
                self.context.push(ordinal, &mut self.catalog);
            }
        }
        if next.preamble != self.run.preamble || next.setup.model != self.run.setup.model {
            self.context.change_preamble(&next.preamble);
        }
        if next.setup.model != self.run.setup.model {
            self.context.omitted.clear();
        }
        self.context.pinned.clear();
        self.catalog.release_recent(&[]);
        self.loop_requests = LoopRequests::default();
        self.unsent_notes.clear();
        self.unsent_note_bytes = 0;
        self.stall = StallDetector::default();
        let task = std::mem::replace(&mut self.run, next).task;
        self.earlier_user_messages
            .extend(task.into_iter().filter(|(_, message)| message.images().is_empty()));
    }

    fn add_message(&mut self, record: &Record, message: &Arc<Message>) {
        let Self { catalog, context, unread, stall, run, .. } = self;
        let ordinal = catalog.add(message, run.location, &run.preamble);
        match record {
            Record::MessageAdded { source: source @ (Source::History | Source::Prompt) } => {
                context.push(ordinal, catalog);
                context.pinned.extend((*source == Source::Prompt).then_some(ordinal));
                self.loop_requests.opening = context.messages().len();
            }
            Record::MessageAdded { source: Source::Worker | Source::Model }
                if message.role() == Role::Assistant =>
            {
                context.push(ordinal, catalog);
                context.rebase();
                self.loop_requests.has_minted = true;
            }
            // A program gets what is unread with its prompt, and has no later chance to.
            Record::MessageAdded { source: Source::Program } => {
                unread.drain(..).chain([ordinal]).for_each(|ordinal| context.push(ordinal, catalog));
            }
            Record::MessageAdded { source: Source::Host } => {
                unread.push(ordinal);
                stall.notified |= stall.needs_notice();
            }
            Record::MessageAdded { source: Source::OutputCheck } => unread.push(ordinal),
            Record::MessageAdded { source: Source::Worker } => {
                self.unsent_notes.insert(ordinal);
                self.unsent_note_bytes += catalog.bytes(&[ordinal]);
            }
            Record::InputReceived => {
                unread.push(ordinal);
                context.pinned.push(ordinal);
                *stall = StallDetector::default();
            }
            Record::ModelCompleted { keep, append, spend, .. } => {
                stall.begin_step();
                context.advance(*keep as usize, append, spend.usage.input_tokens, catalog);
                context.push(ordinal, catalog);
                unread.retain(|waiting| !append.contains(waiting));
                for sent in append.iter().filter(|sent| self.unsent_notes.remove(sent)) {
                    self.unsent_note_bytes -= catalog.bytes(&[*sent]);
                }
                catalog.release_recent(unread);
                if message.calls().is_empty() && !run.setup.grants.is_empty() {
                    stall.observe_reply(catalog.info(ordinal));
                } else {
                    self.close_step();
                }
            }
            Record::ModelAnswered { spend, cut, .. } => {
                self.loop_requests.answered(ordinal, spend.usage, *cut);
                stall.begin_step();
                stall.observe_reply(catalog.info(ordinal));
            }
            Record::ToolCompleted { .. } => self.close_step(),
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
        let calls = self.catalog.info(reply).calls.iter();
        self.stall.observe(calls.zip(results.iter().map(|result| self.catalog.info(*result))));
    }
}
