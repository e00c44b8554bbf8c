//! What a run asked of its model, in terms that do not depend on its ids, its timing or its lane.

use std::{collections::HashMap, fmt, sync::Arc};

use turnhost_checkpoints::Entry;
use turnhost_contracts::{
    Message, RunStatus, ToolCall, Usage,
    record::{Content, Ordinal, Record},
};

use crate::model::DEFECT_HEADING;

/// Names a message by the part that it plays.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Label {
    /// One from before the run's first model call.
    Opening(Ordinal),
    Reply {
        step: usize,
    },
    Result {
        step: usize,
        call: usize,
    },
    Summary {
        number: usize,
    },
    Input {
        number: usize,
        text: String,
    },
    Note(String),
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum RecordedRequest {
    /// As a change to the live context, which is the same in two runs for as long as their requests are.
    Step {
        keep: u32,
        append: Vec<Label>,
    },
    Summary {
        replaced: Vec<Label>,
    },
}

pub(super) struct Exchange {
    pub(super) request: RecordedRequest,
    pub(super) reply: Arc<Message>,
    pub(super) usage: Usage,
    /// How much input had come by the last reply or result before it. The rest came while the loop was away.
    pub(super) early_inputs: usize,
    /// What the model was told of the replies before this one that could not be used.
    pub(super) advice: Vec<String>,
}

#[derive(Default)]
pub(super) struct Recording {
    opening: Ordinal,
    labels: Vec<Label>,
    steps: usize,
    summaries: usize,
    inputs: usize,
    early_inputs: usize,
    calls: Vec<ToolCall>,
    /// That of the step which is to come.
    pub(super) advice: Vec<String>,
    pub(super) exchanges: Vec<Exchange>,
    /// By step and call.
    pub(super) results: HashMap<(usize, usize), Arc<Message>>,
    pub(super) status: Option<RunStatus>,
}

impl Recording {
    /// Begins after the first `opening` messages of a thread.
    pub(super) fn new(opening: usize) -> Self {
        Self { opening: opening as Ordinal, ..Self::default() }
    }

    /// The step and the index of a call of the latest reply.
    pub(super) fn position_of(&self, call: turnhost_contracts::CallId) -> Option<(usize, usize)> {
        Some((self.steps, 1 + self.calls.iter().position(|known| known.call == call)?))
    }

    pub(super) fn observe(&mut self, entry: &Entry) {
        if let Record::Stopped { stop } = &entry.record {
            self.status = Some(stop.status);
        }
        let Some(Content::Message(message)) = &entry.content else { return };
        let early_inputs = self.early_inputs;
        if matches!(entry.record, Record::ModelCompleted { .. } | Record::ToolCompleted { .. }) {
            self.early_inputs = self.inputs;
        }
        let label = match &entry.record {
            Record::ModelCompleted { keep, append, spend, .. } => {
                let request = RecordedRequest::Step { keep: *keep, append: self.label(append) };
                self.exchanges.push(Exchange {
                    request,
                    reply: message.clone(),
                    usage: spend.usage,
                    early_inputs,
                    advice: std::mem::take(&mut self.advice),
                });
                (self.steps, self.calls) = (self.steps + 1, message.calls().to_vec());
                Label::Reply { step: self.steps }
            }
            Record::Compacted { replaced, spend } => {
                let request = RecordedRequest::Summary { replaced: self.label(replaced) };
                self.exchanges.push(Exchange {
                    request,
                    reply: message.clone(),
                    usage: spend.usage,
                    early_inputs,
                    advice: Vec::new(),
                });
                self.summaries += 1;
                Label::Summary { number: self.summaries }
            }
            Record::ToolCompleted { call, .. } => {
                let (step, call) = self.position_of(*call).unwrap_or_default();
                self.results.insert((step, call), message.clone());
                Label::Result { step, call }
            }
            Record::InputReceived => {
                self.inputs += 1;
                Label::Input { number: self.inputs, text: message.text().to_owned() }
            }
            _ => {
                self.advice.extend(message.text().strip_prefix(DEFECT_HEADING).map(str::to_owned));
                Label::Note(message.text().to_owned())
            }
        };
        self.labels.push(label);
    }

    fn label(&self, ordinals: &[Ordinal]) -> Vec<Label> {
        let own = |ordinal: &Ordinal| self.labels.get(ordinal.checked_sub(self.opening)? as usize).cloned();
        ordinals.iter().map(|ordinal| own(ordinal).unwrap_or(Label::Opening(*ordinal))).collect()
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Opening(ordinal) => write!(f, "message {ordinal} of the thread"),
            Self::Reply { step } => write!(f, "reply {step}"),
            Self::Result { step, call } => write!(f, "result {call} of step {step}"),
            Self::Summary { number } => write!(f, "summary {number}"),
            Self::Input { number, .. } => write!(f, "input {number}"),
            Self::Note(text) => write!(f, "the note {:?}", text.chars().take(200).collect::<String>()),
        }
    }
}

impl fmt::Display for RecordedRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |labels: &[Label]| labels.iter().map(Label::to_string).collect::<Vec<_>>().join(", ");
        match self {
            Self::Step { keep, append } if append.is_empty() => {
                write!(f, "a step on the context's first {keep} messages")
            }
            Self::Step { keep, append } => {
                write!(f, "a step on the context's first {keep} messages, then {}", list(append))
            }
            Self::Summary { replaced } => write!(f, "a summary of {}", list(replaced)),
        }
    }
}
