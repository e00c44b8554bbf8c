//! The calls of the model's latest reply, and how far each has come.

use std::sync::Arc;

use turnhost_contracts::{ApprovalKind, CallId, Decision, Message, PendingCall, ToolCall, record::Ordinal};

/// How far one call has come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Proposed,
    /// `question` is the sequence number of the record that asks.
    Asked {
        kind: ApprovalKind,
        question: u64,
    },
    /// An approval that has not been used.
    Approved {
        kind: ApprovalKind,
    },
    Refused {
        kind: ApprovalKind,
        reason: Option<String>,
    },
    /// Starting uses the approval up.
    Started {
        was_approved: bool,
    },
    /// It is the caller's to run. Only its result or the end of the run settles it.
    Deferred,
    Settled {
        result: Ordinal,
    },
}

impl Stage {
    /// Whether the call may have had an effect.
    pub(crate) fn began(&self) -> bool {
        match self {
            Self::Proposed => false,
            Self::Asked { kind, .. } | Self::Approved { kind } | Self::Refused { kind, .. } => {
                *kind == ApprovalKind::UnknownOutcome
            }
            Self::Started { .. } | Self::Deferred | Self::Settled { .. } => true,
        }
    }
}

#[derive(Default)]
pub(crate) struct Batch {
    reply: Option<(Ordinal, Arc<Message>)>,
    stages: Vec<Stage>,
    /// The state of the files that its calls would change, if no call has started since that was recorded.
    pub(crate) observed_files: Option<Vec<(CallId, String)>>,
}

impl Batch {
    pub(super) fn new(ordinal: Ordinal, reply: &Arc<Message>) -> Self {
        Self {
            reply: Some((ordinal, reply.clone())),
            stages: vec![Stage::Proposed; reply.calls().len()],
            observed_files: None,
        }
    }

    /// The latest reply of this run.
    pub(crate) fn reply(&self) -> Option<&Arc<Message>> {
        self.reply.as_ref().map(|(_, reply)| reply)
    }

    pub(crate) fn ordinal(&self) -> Option<Ordinal> {
        self.reply.as_ref().map(|(ordinal, _)| *ordinal)
    }

    /// The latest reply's text, if it proposes no calls.
    pub(crate) fn answer(&self) -> Option<&str> {
        self.reply().filter(|_| self.stages.is_empty()).map(|reply| reply.text())
    }

    pub(crate) fn calls(&self) -> &[ToolCall] {
        self.reply().map_or(&[], |reply| reply.calls())
    }

    pub(crate) fn stage(&self, index: usize) -> &Stage {
        &self.stages[index]
    }

    pub(crate) fn result(&self, index: usize) -> Option<Ordinal> {
        match self.stages[index] {
            Stage::Settled { result } => Some(result),
            _ => None,
        }
    }

    /// The calls that have no result yet, each with its index.
    pub(crate) fn open_calls(&self) -> impl Iterator<Item = (usize, &ToolCall)> {
        self.calls().iter().enumerate().filter(|(index, _)| self.result(*index).is_none())
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.stages.iter().all(|stage| matches!(stage, Stage::Settled { .. }))
    }

    pub(crate) fn has_question(&self) -> bool {
        self.stages.iter().any(|stage| matches!(stage, Stage::Asked { .. }))
    }

    /// Whether a question is open and nothing runs.
    pub(crate) fn waits_for_a_person(&self) -> bool {
        self.has_question() && !self.stages.iter().any(|stage| matches!(stage, Stage::Started { .. }))
    }

    /// Whether `call` waits for a person's answer to the question with this sequence number.
    pub(crate) fn is_asked(&self, call: CallId, seq: u64) -> bool {
        let asks = |stage: &Stage| matches!(*stage, Stage::Asked { question, .. } if question == seq);
        self.calls().iter().zip(&self.stages).any(|(asked, stage)| asked.call == call && asks(stage))
    }

    /// The calls that wait for a person, or for their results from outside.
    pub(crate) fn pending(&self) -> impl Iterator<Item = PendingCall> {
        self.calls().iter().zip(&self.stages).filter_map(|(call, stage)| {
            let kind = match *stage {
                Stage::Asked { kind, .. } => kind,
                Stage::Deferred => ApprovalKind::Result,
                _ => return None,
            };
            Some(PendingCall::new(call.call, &call.tool, call.arguments.clone(), kind))
        })
    }

    /// The calls that wait for their results from outside.
    pub(crate) fn deferred(&self) -> impl Iterator<Item = &ToolCall> {
        self.calls()
            .iter()
            .zip(&self.stages)
            .filter(|(_, stage)| **stage == Stage::Deferred)
            .map(|(call, _)| call)
    }

    pub(crate) fn has_deferred(&self) -> bool {
        self.stages.contains(&Stage::Deferred)
    }

    /// The reply and all its results, once there are all.
    pub(super) fn results(&self) -> Option<(Ordinal, Vec<Ordinal>)> {
        let results = (0..self.stages.len()).map(|index| self.result(index)).collect::<Option<_>>()?;
        Some((self.reply.as_ref()?.0, results))
    }

    pub(super) fn ask(&mut self, call: CallId, kind: ApprovalKind, question: u64) {
        self.change(call, |_| Some(Stage::Asked { kind, question }));
    }

    pub(super) fn decide(&mut self, call: CallId, decision: Decision, reason: Option<&str>) {
        self.change(call, |stage| match (stage, decision) {
            (&Stage::Asked { kind, .. }, Decision::Approve) => Some(Stage::Approved { kind }),
            (&Stage::Asked { kind, .. }, _) => {
                Some(Stage::Refused { kind, reason: reason.map(str::to_owned) })
            }
            _ => None,
        });
    }

    pub(super) fn start(&mut self, call: CallId) {
        self.observed_files = None;
        self.change(call, |stage| {
            Some(Stage::Started { was_approved: matches!(stage, Stage::Approved { .. }) })
        });
    }

    pub(super) fn defer(&mut self, call: CallId) {
        self.change(call, |_| Some(Stage::Deferred));
    }

    pub(super) fn settle(&mut self, call: CallId, result: Ordinal) {
        self.change(call, |_| Some(Stage::Settled { result }));
    }

    /// Moves a call that has no result yet to the `next` stage, if there is one.
    fn change(&mut self, id: CallId, next: impl FnOnce(&Stage) -> Option<Stage>) {
        if let Some(index) = self.calls().iter().position(|call| call.call == id)
            && self.result(index).is_none()
            && let Some(stage) = next(&self.stages[index])
        {
            self.stages[index] = stage;
        }
    }
}
