//! The calls that wait for a decision by the user of a run, at a terminal or in an editor.

use std::collections::VecDeque;

use serde_json::Value;
use turnhost::{Answer, ApprovalKind, CallId, Decision, EventKind, PendingCall};

/// In the model's order. The person is asked about the first.
#[derive(Default)]
pub struct Questions(VecDeque<PendingCall>);

impl Questions {
    pub fn new(pending: Vec<PendingCall>) -> Self {
        Self(pending.into_iter().filter(|call| call.kind != ApprovalKind::Result).collect())
    }

    pub fn first(&self) -> Option<&PendingCall> {
        self.0.front()
    }

    /// Updates the list. Returns whether the event decides the first call, as another process can.
    pub fn observe(&mut self, event: &EventKind) -> bool {
        match event {
            EventKind::ApprovalRequested { call, tool, arguments, kind, .. } => {
                if self.0.iter().all(|known| known.call != *call) {
                    self.0.push_back(PendingCall::new(*call, tool, arguments.clone(), *kind));
                }
                false
            }
            EventKind::ApprovalDecided { call, .. } | EventKind::ToolCompleted { call, .. } => {
                let was_first = self.first().is_some_and(|asked| asked.call == *call);
                self.forget(&[*call]);
                was_first
            }
            _ => false,
        }
    }

    pub fn forget(&mut self, decided: &[CallId]) {
        self.0.retain(|waiting| !decided.contains(&waiting.call));
    }

    /// Approves `asked` for the rest of the thread, and with it the calls that wait with the same question.
    pub fn always(&self, asked: &PendingCall) -> Answer {
        let alike = self.0.iter().filter(|call| (&call.tool, call.kind) == (&asked.tool, asked.kind));
        alike.fold(Answer::new(Decision::Approve).always(), |answer, call| answer.call(call.call))
    }
}

/// Every argument in full, one a line.
pub fn arguments(call: &PendingCall) -> String {
    let line = |(name, value): (&String, &Value)| {
        format!("{name}: {}", value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    };
    call.arguments.as_object().into_iter().flatten().map(line).collect::<Vec<_>>().join("\n")
}
