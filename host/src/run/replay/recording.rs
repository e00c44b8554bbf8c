//! What a run asked of its model, in terms that do not depend on its ids, its timing or its lane.

use std::{collections::HashMap, fmt, sync::Arc};

use turnhost_checkpoints::Entry;
use turnhost_contracts::{
    CallId, Message, Role, RunStatus, ToolCall, Usage,
    record::{Content, CutOff, Ordinal, Part, Piece, Record, Source},
};

use crate::model::DEFECT_HEADING;

/// Names a message by the part that it plays.
#[derive(Clone, Debug, PartialEq)]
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
    /// Calls, or the answer, that a loop with grants brought. Their ids follow from its keys.
    Contribution {
        text: String,
        calls: Vec<ToolCall>,
    },
    /// What such a loop wrote for a request.
    Written(Arc<Piece>),
    /// Why an answer did not fit the output schema.
    Correction {
        number: usize,
    },
}

#[derive(Debug, PartialEq)]
pub(super) enum RecordedRequest {
    /// As a change to the live context, which is the same in two runs for as long as their requests are.
    Step {
        keep: u32,
        append: Vec<Label>,
        /// Since the step before.
        masked: Vec<Label>,
    },
    Summary {
        replaced: Vec<Label>,
    },
    /// A loop's own request, as a change to an earlier one.
    Loop {
        key: String,
        model: Option<String>,
        header: Vec<Label>,
        keep: u32,
        append: Vec<Label>,
    },
}

pub(super) struct Exchange {
    pub(super) request: RecordedRequest,
    pub(super) reply: Arc<Message>,
    pub(super) usage: Usage,
    pub(super) cut: Option<CutOff>,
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
    pub(super) corrections: usize,
    /// The latest calls to be settled, and how many such batches there have been.
    calls: Vec<ToolCall>,
    batches: usize,
    masked: Vec<Label>,
    pieces: Vec<Arc<Piece>>,
    /// The loop's own request that awaits its reply.
    pub(super) requested: Option<RecordedRequest>,
    /// Its requests that got no reply, each after so many exchanges.
    pub(super) unanswered: Vec<(usize, RecordedRequest)>,
    /// The calls and answers that a loop with grants brought.
    pub(super) contributions: Vec<Label>,
    /// The steering input that such a loop took, each after so many exchanges.
    pub(super) received: Vec<(usize, Label)>,
    /// That of the step which is to come.
    pub(super) advice: Vec<String>,
    pub(super) exchanges: Vec<Exchange>,
    /// By batch and call.
    pub(super) results: HashMap<(usize, usize), Arc<Message>>,
    pub(super) status: Option<RunStatus>,
}

impl Recording {
    /// Begins after the first `opening` messages of a thread.
    pub(super) fn new(opening: usize) -> Self {
        Self { opening: opening as Ordinal, ..Self::default() }
    }

    /// The batch and the index of one of the latest calls.
    pub(super) fn position_of(&self, call: CallId) -> Option<(usize, usize)> {
        Some((self.batches, 1 + self.calls.iter().position(|known| known.call == call)?))
    }

    pub(super) fn observe(&mut self, entry: &Entry) {
        match (&entry.record, &entry.content) {
            (record, Some(Content::Message(message))) => self.observe_message(record, message),
            (Record::Stopped { stop }, _) => self.status = Some(stop.status),
            (Record::Masked { messages }, _) => self.masked.extend(self.label(messages)),
            (Record::InputDelivered { messages }, _) => {
                let after = self.exchanges.len();
                self.received.extend(self.label(messages).into_iter().map(|input| (after, input)));
            }
            (Record::ModelRequested { request }, Some(Content::Written { key, pieces })) => {
                self.unanswered.extend(self.requested.take().map(|request| (self.exchanges.len(), request)));
                self.pieces.extend(pieces.iter().cloned().map(Arc::new));
                let written = |number: &u32| self.pieces.get(*number as usize).cloned().map(Label::Written);
                let part = |part: &Part| match part {
                    Part::Stored(ordinal) => self.label(&[*ordinal]).pop(),
                    Part::Written(number) => written(number),
                };
                self.requested = Some(RecordedRequest::Loop {
                    key: key.clone(),
                    model: request.model.clone(),
                    header: request.header.iter().filter_map(written).collect(),
                    keep: request.keep,
                    append: request.append.iter().filter_map(part).collect(),
                });
            }
            _ => {}
        }
    }

    fn observe_message(&mut self, record: &Record, message: &Arc<Message>) {
        let early_inputs = self.early_inputs;
        if matches!(record, Record::ModelCompleted { .. } | Record::ToolCompleted { .. }) {
            self.early_inputs = self.inputs;
        }
        let exchange = |request, usage, cut, advice| Exchange {
            request,
            reply: message.clone(),
            usage,
            cut,
            early_inputs,
            advice,
        };
        let label = match record {
            Record::ModelCompleted { keep, append, spend, cut, .. } => {
                let masked = std::mem::take(&mut self.masked);
                let request = RecordedRequest::Step { keep: *keep, append: self.label(append), masked };
                self.exchanges.push(exchange(request, spend.usage, *cut, std::mem::take(&mut self.advice)));
                self.begin_batch(message);
                self.steps += 1;
                Label::Reply { step: self.steps }
            }
            Record::ModelAnswered { spend, cut, .. } => {
                let request = self.requested.take();
                self.exchanges
                    .extend(request.map(|request| exchange(request, spend.usage, *cut, Vec::new())));
                self.steps += 1;
                Label::Reply { step: self.steps }
            }
            Record::MessageAdded { .. } if message.role() == Role::Assistant => {
                self.begin_batch(message);
                // Without their defects, which a replayed reply lacks.
                let calls =
                    self.calls.iter().map(|it| ToolCall::new(it.call, &it.tool, it.arguments.clone()));
                let label = Label::Contribution { text: message.text().to_owned(), calls: calls.collect() };
                self.contributions.push(label.clone());
                label
            }
            Record::Compacted { replaced, spend } => {
                let request = RecordedRequest::Summary { replaced: self.label(replaced) };
                self.exchanges.push(exchange(request, spend.usage, None, Vec::new()));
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
            Record::MessageAdded { source: Source::OutputCheck } => {
                self.corrections += 1;
                Label::Correction { number: self.corrections }
            }
            _ => {
                self.advice.extend(message.text().strip_prefix(DEFECT_HEADING).map(str::to_owned));
                Label::Note(message.text().to_owned())
            }
        };
        self.labels.push(label);
    }

    fn begin_batch(&mut self, reply: &Message) {
        self.batches += 1;
        self.calls = reply.calls().to_vec();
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
            Self::Correction { number } => write!(f, "correction {number}"),
            Self::Note(text) => write!(f, "the note {:?}", text.chars().take(200).collect::<String>()),
            Self::Contribution { text, calls } => match &calls[..] {
                [] => write!(f, "the answer {:.200}", serde_json::json!(text).to_string()),
                [call, ..] => write!(f, "a call of {} with {:.200}", call.tool, call.arguments.to_string()),
            },
            Self::Written(piece) => write!(f, "{:.200}", serde_json::json!(piece).to_string()),
        }
    }
}

impl fmt::Display for RecordedRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |labels: &[Label]| labels.iter().map(Label::to_string).collect::<Vec<_>>().join(", ");
        match self {
            Self::Step { keep, append, masked } => {
                write!(f, "a step on the context's first {keep} messages")?;
                if !append.is_empty() {
                    write!(f, ", then {}", list(append))?;
                }
                if masked.is_empty() { Ok(()) } else { write!(f, ", masking {}", list(masked)) }
            }
            Self::Loop { key, model, header, keep, append } => write!(
                f,
                "the request {key:?} to {}, with [{}], on {keep} earlier messages, then {}",
                model.as_deref().unwrap_or("the run's model"),
                list(header),
                list(append)
            ),
            Self::Summary { replaced } => write!(f, "a summary of {}", list(replaced)),
        }
    }
}
