//! Where a run stands, and what it waits for.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::{CallId, Error, Usage};

named_enum! {
    /// Where a run stands.
    #[non_exhaustive]
    RunStatus {
        /// Accepted, and waiting for a host to drive it.
        Queued = "queued",
        /// Being driven, or interrupted by a crash and ready to resume.
        Running = "running",
        /// Stopped with work left. It holds no process and no memory.
        Parked = "parked",
        /// Over, with a reply.
        Completed = "completed",
        /// Over, with an error.
        Failed = "failed",
        /// Over, because someone cancelled it.
        Cancelled = "cancelled",
    } else Unrecognized
}

impl RunStatus {
    /// Whether the run is over for good.
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Cancelled)
    }
}

named_enum! {
    /// Why a run is parked.
    #[non_exhaustive]
    ParkReason {
        /// A call waits for a decision.
        Approval = "approval",
        /// An approved call began, and nobody knows how it ended.
        UnknownOutcome = "unknown_outcome",
        /// A budget is spent.
        Budget = "budget",
        /// The provider stays unavailable.
        Provider = "provider",
        /// The model keeps making calls that get nowhere.
        NoProgress = "no_progress",
        /// The sandbox's container, machine or other place cannot be reached.
        Sandbox = "sandbox",
        /// A call to a caller's tool waits for its result.
        ToolResult = "tool_result",
    } else Unrecognized
}

named_enum! {
    /// What is asked about a pending call.
    #[non_exhaustive]
    ApprovalKind {
        /// Whether it may run.
        Approval = "approval",
        /// Whether it may run again, although it may have had its effect already.
        UnknownOutcome = "unknown_outcome",
        /// Its result, from the caller whose tool it is. There is nothing to decide.
        Result = "result",
    } else Unrecognized
}

named_enum! {
    /// A person's answer about a call.
    #[non_exhaustive]
    Decision {
        /// Run it.
        Approve = "approve",
        /// Do not run it.
        Deny = "deny",
    }
}

/// A call that waits for a decision, or for its result from outside.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PendingCall {
    /// The call's id.
    pub call: CallId,
    /// The tool that would run.
    pub tool: String,
    /// The exact arguments that it would run with.
    pub arguments: Value,
    /// What is asked.
    pub kind: ApprovalKind,
}

impl PendingCall {
    /// The question of this kind about `call`.
    pub fn new(call: CallId, tool: impl Into<String>, arguments: Value, kind: ApprovalKind) -> Self {
        Self { call, tool: tool.into(), arguments, kind }
    }
}

/// How a run stopped or, for one that has not, where it stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// Where the run stands.
    pub status: RunStatus,
    /// Why it is parked.
    pub reason: Option<ParkReason>,
    /// The model's answer, if the run completed.
    pub reply: Option<String>,
    /// Whether the loop wrote `reply` in the model's place, as the grant `tools` lets it.
    #[serde(default, skip_serializing_if = "crate::record::is_default")]
    pub reply_by_loop: bool,
    /// That answer as JSON, if the run has an output schema. The host has checked it against that.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub output: Option<Value>,
    /// The calls that wait for a decision or a result, in the model's order.
    pub pending: Vec<PendingCall>,
    /// What the whole run has consumed, across parks and crashes.
    pub usage: Usage,
    /// The model calls that it has completed.
    pub steps: u32,
    /// How many files it had changed when it stopped, as far as snapshots show.
    #[serde(default, skip_serializing_if = "crate::record::is_default")]
    pub files_changed: u32,
    /// Why it failed, or the detail of why it is parked.
    pub error: Option<Error>,
}

impl Outcome {
    /// An outcome with this status and nothing else to report.
    pub fn new(status: RunStatus) -> Self {
        let usage = Usage::default();
        Self {
            status,
            reason: None,
            reply: None,
            reply_by_loop: false,
            output: None,
            pending: Vec::new(),
            usage,
            steps: 0,
            files_changed: 0,
            error: None,
        }
    }
}

/// Parses a field for which `null` is a value like any other.
pub(crate) fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(input).map(Some)
}
