//! The part of the fold that needs only one run's own records.

use std::sync::Arc;

use turnhost_checkpoints::Entry;
use turnhost_contracts::{
    ApprovalKind, CallId, Decision, Message, Role, Usage,
    record::{Content, CutOff, Ordinal, Preamble, Record, Setup, Source, Spend, Total},
};

use super::{
    batch::Batch,
    catalog::{ContentLocation, tokens_of},
    context::{DENSITY_MAX, preamble_tokens},
    meter::Meter,
    program::ProgramState,
    snapshots::Snapshots,
};

const REPLY_TOKENS_USUAL_MAX: u64 = 16_384;

/// One run, up to its latest record.
pub(crate) struct RunState {
    pub(crate) setup: Setup,
    pub(crate) preamble: Arc<Preamble>,
    /// Where the latest record is.
    pub(crate) location: ContentLocation,
    pub(crate) batch: Batch,
    /// Whether the loop, and not the model, wrote the batch's reply.
    pub(crate) reply_by_loop: bool,
    /// The model's latest reply, with what it consumed and what cut it off.
    pub(crate) last_reply: Option<(Ordinal, Usage, Option<CutOff>)>,
    pub(crate) meter: Meter,
    pub(crate) program: ProgramState,
    pub(crate) snapshots: Snapshots,
    /// The latest question about each call that has asked for approval, oldest first.
    pub(crate) questions: Vec<Question>,
    /// Each call that has been deferred, oldest first.
    pub(crate) deferred_calls: Vec<CallId>,
    /// How often the model has been told that its answer does not fit the output schema.
    pub(crate) corrections: u32,
    /// The prompt and the steering input. Every summary quotes them.
    pub(crate) task: Vec<(Ordinal, Arc<Message>)>,
    /// The estimated tokens of further input that the window has room for, beside the task.
    pub(crate) input_room: u64,
    /// The model's window, which its provider may have shown to be smaller than the setup says.
    pub(crate) window: u64,
    /// The part of the window that is kept free for the reply, if the window has turned out smaller.
    limited_reply_tokens: Option<u64>,
    /// Checkpoints from before this sequence number were made in another lane.
    pub(crate) lane_since: u64,
    pub(crate) cancelling: bool,
    /// Why the model call that is due has had to wait.
    pub(crate) provider_failure: Option<String>,
    next_ordinal: Ordinal,
}

/// A request for a person's approval, and what became of it.
#[derive(Clone, Copy)]
pub(crate) struct Question {
    pub(crate) call: CallId,
    pub(crate) kind: ApprovalKind,
    /// The sequence number of the record that asks. An answer names it.
    pub(crate) seq: u64,
    /// The step that proposed the call.
    pub(crate) step: u32,
    pub(crate) decision: Option<Decision>,
    /// Whether the approval stands for the rest of the thread.
    pub(crate) always: bool,
    /// Whether the call got its result without a decision, as when the run was cancelled.
    pub(crate) withdrawn: bool,
}

impl RunState {
    /// The state after `entry`, if that is the first record of a run. The run is number `turn` in its thread,
    /// and its first message gets `first_ordinal`.
    pub(crate) fn start(entry: &Entry, turn: u32, first_ordinal: Ordinal) -> Option<Self> {
        let (Record::Started { setup }, Some(Content::Preamble(preamble))) = (&entry.record, &entry.content)
        else {
            return None;
        };
        let mut run = Self {
            setup: (**setup).clone(),
            preamble: preamble.clone(),
            location: ContentLocation { turn, seq: entry.seq },
            batch: Batch::default(),
            reply_by_loop: false,
            last_reply: None,
            meter: Meter::new(entry.at),
            program: ProgramState::default(),
            snapshots: Snapshots::default(),
            questions: Vec::new(),
            deferred_calls: Vec::new(),
            corrections: 0,
            task: Vec::new(),
            input_room: 0,
            window: setup.context_tokens,
            limited_reply_tokens: None,
            lane_since: 0,
            cancelling: false,
            provider_failure: None,
            next_ordinal: first_ordinal,
        };
        run.input_room = run.task_tokens_max().saturating_sub(preamble_tokens(preamble));
        Some(run)
    }

    /// Takes the run's next entry.
    pub(crate) fn apply(&mut self, entry: &Entry) {
        self.location.seq = entry.seq;
        self.meter.observe(entry, self.batch.waits_for_a_person());
        self.program.observe(&entry.record);
        self.snapshots.observe(&entry.record, self.meter.steps);
        if let Some(Content::Message(message)) = &entry.content {
            self.add_message(&entry.record, message);
        }
        match entry.record {
            Record::Resumed { ref setup, fresh } => {
                if setup.context_tokens != self.setup.context_tokens {
                    self.window = setup.context_tokens;
                    self.limited_reply_tokens = None;
                }
                if fresh {
                    self.lane_since = entry.seq;
                }
                self.setup = (**setup).clone();
                if let Some(Content::Preamble(preamble)) = &entry.content {
                    self.preamble = preamble.clone();
                }
                self.provider_failure = None;
            }
            Record::ModelRetry { ref reason, wait_ms: 1.., .. } => {
                self.provider_failure = Some(reason.clone())
            }
            Record::ModelCompleted { .. } | Record::ModelAnswered { .. } | Record::Compacted { .. } => {
                self.provider_failure = None
            }
            // An answer does not stand once the loop has taken more input.
            Record::InputDelivered { .. } => self.batch = Batch::default(),
            Record::WindowLimited { tokens, reply_tokens } => {
                self.window = tokens;
                self.limited_reply_tokens = reply_tokens;
            }
            Record::ApprovalRequested { call, kind, .. } => {
                self.batch.ask(call, kind, entry.seq);
                self.questions.retain(|earlier| earlier.call != call);
                let (seq, step) = (entry.seq, self.meter.steps);
                self.questions.push(Question {
                    call,
                    kind,
                    seq,
                    step,
                    decision: None,
                    always: false,
                    withdrawn: false,
                });
            }
            Record::ApprovalDecided { call, decision, ref reason, always, .. } => {
                self.batch.decide(call, decision, reason.as_deref());
                if let Some(question) = self.question_of_batch(call) {
                    question.decision = Some(decision);
                    question.always = always;
                }
            }
            Record::FilesObserved { ref files } => self.batch.observed_files = Some(files.clone()),
            Record::ToolStarted { call, .. } => self.batch.start(call),
            Record::ToolDeferred { call, .. } => {
                self.batch.defer(call);
                self.deferred_calls.push(call);
            }
            Record::MessageAdded { source: Source::OutputCheck } => self.corrections += 1,
            Record::Cancelling { .. } => self.cancelling = true,
            _ => {}
        }
    }

    /// The tokens that a request may have: the window, less the room for a reply.
    pub(crate) fn request_tokens_max(&self) -> u64 {
        self.window - self.limited_reply_tokens.unwrap_or(self.setup.reply_tokens).min(self.window / 2)
    }

    /// What to record with a step that consumed `spend`, and whose request was estimated at `estimated` tokens.
    pub(crate) fn total_after(&self, spend: &Spend, estimated: u64) -> Total {
        let counted =
            spend.usage.input_tokens.unwrap_or(0).clamp(estimated, estimated.saturating_mul(DENSITY_MAX));
        let task: u64 = self.task.iter().map(|(_, message)| tokens_of(message)).sum();
        let room = self.task_tokens_max().saturating_mul(estimated) / counted.max(1);
        let input_room = room.saturating_sub(preamble_tokens(&self.preamble) + task);
        Total { steps: self.meter.steps + 1, usage: self.meter.usage_after(spend), input_room }
    }

    /// What the preamble and the task may take of a request. The rest is left for a summary of all else.
    fn task_tokens_max(&self) -> u64 {
        self.request_tokens_max() / 8 * 7
    }

    fn add_message(&mut self, record: &Record, message: &Arc<Message>) {
        let ordinal = self.next_ordinal;
        self.next_ordinal += 1;
        match *record {
            Record::MessageAdded { source: Source::Prompt } | Record::InputReceived => {
                self.task.push((ordinal, message.clone()));
                self.input_room = self.input_room.saturating_sub(tokens_of(message));
            }
            Record::MessageAdded { source: source @ (Source::Worker | Source::Model) }
                if message.role() == Role::Assistant =>
            {
                self.batch = Batch::new(ordinal, message);
                self.reply_by_loop = source == Source::Worker;
            }
            Record::ModelAnswered { ref total, spend, cut, .. } => {
                self.last_reply = Some((ordinal, spend.usage, cut));
                self.input_room = total.as_ref().map_or(self.input_room, |total| total.input_room);
            }
            Record::ModelCompleted { ref total, spend, cut, .. } => {
                self.batch = Batch::new(ordinal, message);
                self.reply_by_loop = false;
                self.last_reply = Some((ordinal, spend.usage, cut));
                self.input_room = total.as_ref().map_or(self.input_room, |total| total.input_room);
            }
            Record::MessageAdded { source: Source::Program } => self.batch = Batch::new(ordinal, message),
            Record::ToolCompleted { call, .. } => {
                self.batch.settle(call, ordinal);
                if let Some(question) = self.question_of_batch(call) {
                    question.withdrawn = question.decision.is_none();
                }
            }
            _ => {}
        }
    }

    fn question_of_batch(&mut self, call: CallId) -> Option<&mut Question> {
        let mut latest = self.questions.iter_mut().rev().take(self.batch.calls().len());
        latest.find(|question| question.call == call)
    }
}

/// The part of `window` to keep free for the reply, which may have a `cap`.
pub(crate) fn reply_tokens(window: u64, cap: Option<u64>) -> u64 {
    cap.map_or((window / 8).min(REPLY_TOKENS_USUAL_MAX), |cap| cap.min(window / 2))
}
