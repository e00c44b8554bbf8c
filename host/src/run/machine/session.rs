//! One worker's conversation with the host: its open requests, and the limits on what it may send.

use std::collections::HashSet;

use turnhost_contracts::{
    limits::{CHECKPOINT_BYTES_MAX, MESSAGE_BYTES_MAX, OPEN_REQUESTS_MAX, RESOLVE_REFERENCES_MAX},
    record::{Millis, Ordinal},
};
use turnhost_wire::{Answer, Refusal, RefusalCode, WorkerFrame};

/// What a worker may do between two replies of the model. Budgets bound the replies, and so the total.
const FRAMES_PER_STEP_MAX: usize = 4096;
const CHECKPOINTS_PER_STEP_MAX: usize = 64;
const NOTES_PER_STEP_MAX: usize = 64;
const REFUSALS_PER_STEP_MAX: usize = 64;
const SUMMARIES_PER_STEP_MAX: usize = 8;
const PROPOSALS_PER_STEP_MAX: usize = 256;
const ANSWERS_PER_STEP_MAX: usize = 8;

/// A call that a `tools` request names. They sort in the model's order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NamedCall {
    /// A call of an earlier reply, by the ordinal of its result.
    Earlier(Ordinal),
    /// A call of the latest reply, by its index.
    Latest(usize),
}

pub(super) struct WorkerSession {
    checkpoint_schema: String,
    /// The optional features that are in force.
    pub(super) features: Vec<&'static str>,
    /// The last list is always this much of the live context.
    pub(super) listed: usize,
    /// The open `model`, `compact` or `generate` request.
    pub(super) model_request: Option<u32>,
    pub(super) tool_requests: Vec<(u32, Vec<NamedCall>)>,
    /// Whether the worker has been told that the run must wait.
    pub(super) told_to_park: bool,
    /// Whether `start` told it of unread input that it has not had delivered yet.
    pub(super) owes_input: bool,
    /// When it last spoke or was answered.
    pub(super) active_at: Millis,
    /// Set once the host has decided to stop the run.
    pub(super) finish_by: Option<Millis>,
    step: StepCounts,
    /// The replies to `generate` that it has been given.
    generated: HashSet<Ordinal>,
}

#[derive(Default)]
struct StepCounts {
    frames: usize,
    checkpoints: usize,
    notes: usize,
    refusals: usize,
    summaries: usize,
    resolved: usize,
    proposals: usize,
    answers: usize,
    /// Of proposals and answers.
    written_bytes: usize,
}

impl WorkerSession {
    pub(super) fn new(
        checkpoint_schema: String,
        features: Vec<&'static str>,
        listed: usize,
        owes_input: bool,
        now: Millis,
    ) -> Self {
        Self {
            checkpoint_schema,
            features,
            listed,
            model_request: None,
            tool_requests: Vec::new(),
            told_to_park: false,
            owes_input,
            active_at: now,
            finish_by: None,
            step: StepCounts::default(),
            generated: HashSet::new(),
        }
    }

    pub(super) fn open_requests(&self) -> usize {
        self.tool_requests.len() + usize::from(self.model_request.is_some())
    }

    /// Counts a frame of a thread with this many `messages`. The error completes "the worker ...".
    pub(super) fn admit(&mut self, frame: &WorkerFrame, now: Millis, messages: usize) -> Result<(), String> {
        self.active_at = now;
        self.step.frames += 1;
        let id = match frame {
            WorkerFrame::Checkpoint { schema, .. } if **schema != self.checkpoint_schema => {
                return Err("sent a checkpoint of another schema than it named in hello".to_owned());
            }
            WorkerFrame::Checkpoint { payload, .. } if payload.0.len() > CHECKPOINT_BYTES_MAX => {
                return Err(format!("sent a checkpoint over the limit of {CHECKPOINT_BYTES_MAX} bytes"));
            }
            WorkerFrame::Checkpoint { .. } => {
                self.step.checkpoints += 1;
                None
            }
            WorkerFrame::Author { id, .. } => {
                self.step.notes += 1;
                Some(*id)
            }
            WorkerFrame::Compact { id, .. } => {
                self.step.summaries += 1;
                Some(*id)
            }
            WorkerFrame::Resolve { id, messages } => {
                self.step.resolved += messages.len().min(RESOLVE_REFERENCES_MAX);
                Some(*id)
            }
            WorkerFrame::Call { id, arguments, .. } => {
                self.step.proposals += 1;
                self.step.written_bytes += arguments.len();
                Some(*id)
            }
            WorkerFrame::Conclude { id, text } => {
                self.step.answers += 1;
                self.step.written_bytes += text.len();
                Some(*id)
            }
            WorkerFrame::Generate(request) => Some(request.id),
            WorkerFrame::History { id, .. }
            | WorkerFrame::Describe { id }
            | WorkerFrame::Usage { id }
            | WorkerFrame::Mask { id, .. }
            | WorkerFrame::Receive { id, .. }
            | WorkerFrame::Model { id, .. }
            | WorkerFrame::Tools { id, .. } => Some(*id),
            _ => None,
        };
        if let Some(id) = id {
            if self.model_request == Some(id) || self.tool_requests.iter().any(|(open, _)| *open == id) {
                return Err(format!("reused the id {id} of an open request"));
            }
            if self.open_requests() == OPEN_REQUESTS_MAX {
                return Err(format!("had more than {OPEN_REQUESTS_MAX} requests open"));
            }
        }
        let counts = [
            (self.step.frames, FRAMES_PER_STEP_MAX, "frames"),
            (self.step.checkpoints, CHECKPOINTS_PER_STEP_MAX, "checkpoints"),
            (self.step.notes, NOTES_PER_STEP_MAX, "notes"),
            (self.step.refusals, REFUSALS_PER_STEP_MAX, "refused requests"),
            (self.step.summaries, SUMMARIES_PER_STEP_MAX, "requests to compact"),
            (self.step.resolved, RESOLVE_REFERENCES_MAX + 2 * messages, "messages to resolve"),
            (self.step.proposals, PROPOSALS_PER_STEP_MAX, "calls of its own"),
            (self.step.answers, ANSWERS_PER_STEP_MAX, "answers"),
            (self.step.written_bytes, MESSAGE_BYTES_MAX, "bytes of calls and answers"),
        ];
        match counts.into_iter().find(|(count, limit, _)| count > limit) {
            Some((_, limit, what)) => Err(format!("flooded the host with over {limit} {what} in one step")),
            None => Ok(()),
        }
    }

    /// A loop that runs again from the top may do as much after each stored `reply` as it did the first time.
    pub(super) fn begin_step_once(&mut self, reply: Ordinal) {
        if self.generated.insert(reply) {
            self.step = StepCounts::default();
        }
    }

    pub(super) fn answered(&mut self, id: u32, answer: &Answer, now: Millis) {
        self.active_at = now;
        if self.model_request == Some(id) {
            self.model_request = None;
        }
        match answer {
            Answer::Model { .. } => {
                self.step = StepCounts::default();
                self.owes_input = false;
            }
            Answer::Tools { waiting, .. } => self.told_to_park |= !waiting.is_empty(),
            Answer::Refused(refusal) => {
                self.step.refusals += 1;
                self.told_to_park |= refusal.code == RefusalCode::Parked;
            }
            _ => {}
        }
    }
}

/// A refusal's text depends on its code alone, so it can reveal nothing.
pub(crate) fn refusal(code: RefusalCode) -> Refusal {
    let message = match code {
        RefusalCode::InvalidReference => "a reference was not issued in this run with that role",
        RefusalCode::NotPermitted => "a blind worker cannot read or write text",
        RefusalCode::InvalidContext => "the list of messages is not a valid conversation",
        RefusalCode::InvalidCall => "a call is not one of this run's, or skips an earlier one",
        RefusalCode::OutOfTurn => "the model is busy, or its latest calls are not settled",
        RefusalCode::TooLarge => "the request is over a limit",
        RefusalCode::ContextOverflow => "the list does not fit the model's window; compact, and ask again",
        RefusalCode::Parked => "the run must wait; finish with the claim parked",
        _ => "the run has failed; finish with the claim failed",
    };
    Refusal { code, message: message.into() }
}
