//! The blind loop. It sees roles, sizes and call ids, and never a word of the conversation.

use serde::{Deserialize, Serialize};
use turnhost_wire::{
    Answer, Bytes, Claim, Handle, Hello, HostFrame, List, Meta, Note, Notice, Refusal, RefusalCode, Role,
    Scope, Start, Status, Text, WorkerFrame, binary, feature,
};

use crate::{Loop, lean};

const CHECKPOINT_SCHEMA: &str = "turnhost-rust/1";

/// Calls the model, settles its calls, and compacts when the host says that the window is full.
///
/// The default is the worker `rust`, which does only that. [`BlindLoop::lean`] is the worker `lean`.
#[derive(Debug, Default)]
pub struct BlindLoop {
    is_lean: bool,
    /// The tokens of results to mask at once, if this loop masks and the host can.
    mask_batch: Option<u64>,
    /// The conversation as the model should see it.
    context: Vec<Entry>,
    /// How much of `context` is the host's last list.
    sent: usize,
    /// A note for the next model call. Until that is answered the host's context lacks it, so no summary can cover it.
    note: Option<Entry>,
    /// Whether input waits for the next model call.
    unread: bool,
    saved: SavedState,
    phase: Phase,
    last_id: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) handle: Handle,
    pub(crate) tokens: u32,
    /// Whether it is the result of a call that went wrong. A refusal by a rule or a person is not that.
    pub(crate) failed: bool,
}

/// All that the transcript cannot tell a restarted loop. `lean` does not save it, and at worst compacts once more.
#[derive(Debug, Default, Serialize, Deserialize)]
struct SavedState {
    /// Whether the loop has compacted since the model last replied.
    compacted: bool,
}

/// What the loop waits for.
#[derive(Debug, Default)]
enum Phase {
    #[default]
    Start,
    History {
        open_calls: List<Text>,
    },
    Model,
    Tools,
    Mask,
    Notice,
    Summary {
        replaced: usize,
    },
    Nothing,
}

impl Loop for BlindLoop {
    fn hello(&self) -> Hello {
        let (name, schema, features) = if self.is_lean {
            ("lean", "", List(vec![feature::MASK.into()]))
        } else {
            ("rust", CHECKPOINT_SCHEMA, List::default())
        };
        Hello {
            name: name.into(),
            version: env!("CARGO_PKG_VERSION").into(),
            checkpoint_schema: schema.into(),
            features,
        }
    }

    fn handle(&mut self, frame: HostFrame) -> Vec<WorkerFrame> {
        match (std::mem::replace(&mut self.phase, Phase::Nothing), frame) {
            (Phase::Nothing, _) => Vec::new(),
            (_, HostFrame::Cancel {}) => vec![finish(Claim::Cancelled)],
            (Phase::Start, HostFrame::Start(start)) => self.start(*start),
            (phase, HostFrame::Reply { id, answer }) if id == self.last_id => self.on_answer(phase, answer),
            (phase, HostFrame::Input { unread }) => {
                self.phase = phase;
                self.unread = unread > 0;
                Vec::new()
            }
            _ => vec![fail("the host sent a frame out of turn")],
        }
    }
}

impl BlindLoop {
    /// The loop that sends fewer tokens. It has the host mask old results, and asks the model to check its work
    /// when it stops straight after a failed call.
    pub fn lean() -> Self {
        Self { is_lean: true, ..Self::default() }
    }

    fn start(&mut self, start: Start) -> Vec<WorkerFrame> {
        let may_mask = start.features.iter().any(|name| &**name == feature::MASK);
        self.mask_batch = may_mask.then(|| lean::batch_tokens(start.limits.context_tokens));
        self.saved = start.checkpoint.and_then(|state| binary::decode(&state.0).ok()).unwrap_or_default();
        self.unread = start.unread > 0;
        self.on_history_page(&start.context, start.context_total, start.open_calls)
    }

    fn on_answer(&mut self, phase: Phase, answer: Answer) -> Vec<WorkerFrame> {
        match (phase, answer) {
            (_, Answer::Refused(refusal)) => self.on_refusal(refusal),
            (Phase::History { open_calls }, Answer::History { messages, total }) => {
                self.on_history_page(&messages, total, open_calls)
            }
            (Phase::Model, Answer::Model { delivered, message }) => {
                self.context.extend(self.note.take());
                self.extend(&delivered);
                self.sent = self.context.len();
                self.unread &= delivered.is_empty();
                self.extend(std::slice::from_ref(&message));
                let mut frames = self.save(SavedState { compacted: false });
                frames.push(self.proceed(message.calls.0.into_iter().map(|call| call.call).collect()));
                frames
            }
            (Phase::Tools, Answer::Tools { waiting, .. }) if !waiting.is_empty() => self.park(),
            (Phase::Tools, Answer::Tools { results, .. }) => {
                self.extend(&results);
                vec![self.begin_step()]
            }
            (Phase::Mask, Answer::Mask { messages }) => {
                // They come in the context's order, as they were asked for.
                let mut masked = messages.iter().peekable();
                for entry in &mut self.context {
                    if let Some(meta) = masked.next_if(|meta| meta.handle() == entry.handle) {
                        entry.tokens = meta.tokens;
                    }
                }
                vec![self.call_model()]
            }
            (Phase::Notice, Answer::Author { message }) => {
                self.note = Some(Entry::from(&message));
                vec![self.begin_step()]
            }
            (Phase::Summary { replaced }, Answer::Compact { summary }) => {
                self.context.splice(..replaced, [Entry::from(&summary)]);
                self.sent = self.context.len();
                let mut frames = self.save(SavedState { compacted: true });
                frames.push(self.call_model());
                frames
            }
            _ => vec![fail("the host's answer does not fit the request")],
        }
    }

    fn on_refusal(&mut self, refusal: Refusal) -> Vec<WorkerFrame> {
        match refusal.code {
            RefusalCode::ContextOverflow => vec![self.compact()],
            RefusalCode::Parked => self.park(),
            RefusalCode::Failed => vec![finish(Claim::Failed)],
            _ => vec![fail(&refusal.message)],
        }
    }

    fn on_history_page(&mut self, page: &[Meta], total: u32, open_calls: List<Text>) -> Vec<WorkerFrame> {
        self.extend(page);
        self.sent = self.context.len();
        if self.sent < total as usize {
            let id = self.request(Phase::History { open_calls });
            return vec![WorkerFrame::History { id, scope: Scope::Context, from: self.sent as u32 }];
        }
        vec![self.proceed(open_calls)]
    }

    /// The whole policy: settle open calls, stop at an answer, and otherwise ask the model.
    fn proceed(&mut self, calls: List<Text>) -> WorkerFrame {
        let answered = self.context.last().is_some_and(|entry| entry.handle.role == Role::Assistant);
        if !calls.is_empty() {
            WorkerFrame::Tools { id: self.request(Phase::Tools), calls }
        } else if !answered || self.unread {
            self.begin_step()
        } else if self.is_lean && lean::should_verify(&self.context) {
            WorkerFrame::Author { id: self.request(Phase::Notice), note: Note::Notice(Notice::Verify) }
        } else {
            finish(Claim::Completed)
        }
    }

    /// Calls the model, after masking any results that are due.
    fn begin_step(&mut self) -> WorkerFrame {
        match self.mask_batch.map(|batch| lean::stale_results(&self.context, batch)) {
            Some(stale) if !stale.is_empty() => {
                WorkerFrame::Mask { id: self.request(Phase::Mask), messages: List(stale) }
            }
            _ => self.call_model(),
        }
    }

    fn call_model(&mut self) -> WorkerFrame {
        let append = self.context[self.sent..].iter().chain(&self.note).map(|entry| entry.handle).collect();
        WorkerFrame::Model { id: self.request(Phase::Model), keep: self.sent as u32, append }
    }

    /// Keeps the last quarter of the context, or none of it if that was tried and did not suffice.
    fn compact(&mut self) -> WorkerFrame {
        let total: u64 = self.context.iter().map(|entry| u64::from(entry.tokens)).sum();
        let allowance = if self.saved.compacted { 0 } else { total / 4 };
        let mut replaced = self.context.len();
        let mut tail = 0;
        for (index, entry) in self.context.iter().enumerate().skip(1).rev() {
            tail += u64::from(entry.tokens);
            if tail > allowance {
                break;
            }
            // A result must stay with its call.
            if entry.handle.role != Role::Tool {
                replaced = index;
            }
        }
        let messages = self.context[..replaced].iter().map(|entry| entry.handle).collect();
        WorkerFrame::Compact { id: self.request(Phase::Summary { replaced }), messages }
    }

    fn park(&mut self) -> Vec<WorkerFrame> {
        self.checkpoint().into_iter().chain([finish(Claim::Parked)]).collect()
    }

    /// Checkpoints `saved` if it has changed.
    fn save(&mut self, saved: SavedState) -> Vec<WorkerFrame> {
        let changed = self.saved.compacted != saved.compacted;
        self.saved = saved;
        if changed { Vec::from_iter(self.checkpoint()) } else { Vec::new() }
    }

    fn checkpoint(&self) -> Option<WorkerFrame> {
        if self.is_lean {
            return None;
        }
        let mut payload = Vec::new();
        binary::encode(&self.saved, &mut payload).expect("a flag always encodes");
        Some(WorkerFrame::Checkpoint { schema: CHECKPOINT_SCHEMA.into(), payload: Bytes(payload) })
    }

    fn extend(&mut self, messages: &[Meta]) {
        self.context.extend(messages.iter().map(Entry::from));
    }

    fn request(&mut self, awaiting: Phase) -> u32 {
        self.phase = awaiting;
        self.last_id = self.last_id.wrapping_add(1);
        self.last_id
    }
}

impl From<&Meta> for Entry {
    fn from(meta: &Meta) -> Self {
        let failed = (meta.result.as_ref())
            .is_some_and(|result| !matches!(result.status, Status::Ok | Status::Denied | Status::NotStarted));
        Self { handle: meta.handle(), tokens: meta.tokens, failed }
    }
}

fn finish(claim: Claim) -> WorkerFrame {
    WorkerFrame::Finish { claim, reason: None }
}

fn fail(reason: &str) -> WorkerFrame {
    WorkerFrame::Finish { claim: Claim::Failed, reason: Some(reason.into()) }
}
