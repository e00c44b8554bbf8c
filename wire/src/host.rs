//! The frames that a host sends.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Content, Description, List, Meta, ReplyUsage, Stop, Text, Usage};

/// A frame from the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum HostFrame {
    /// The answer to `hello`.
    Start(Box<Start>),
    /// The answer to a request.
    Reply {
        /// The request's id.
        id: u32,
        /// The answer.
        answer: Answer,
    },
    /// New input waits for the model. The next `model` request delivers it.
    Input {
        /// How many messages wait.
        unread: u32,
    },
    /// Stop now. Open requests get no reply.
    Cancel {},
}

/// Where the run stands when a worker joins it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Start {
    /// The run's id.
    pub run: Text,
    /// What the operator lets this worker learn.
    pub visibility: Visibility,
    /// The features from `hello` that are in force.
    pub features: List<Text>,
    /// The limits in force.
    pub limits: Limits,
    /// The names of the tools that the model is offered.
    pub tools: List<Text>,
    /// The first page of the live context.
    pub context: List<Meta>,
    /// The length of the whole live context. `history` gives the rest.
    pub context_total: u32,
    /// The calls of the context's last message, if their results are not in the context yet.
    pub open_calls: List<Text>,
    /// How many messages wait for the next model call.
    pub unread: u32,
    /// The payload of this worker's last checkpoint. It may be older than the context.
    pub checkpoint: Option<Bytes>,
}

/// What a worker may learn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Visibility {
    /// References and metadata only.
    Blind,
    /// Content too.
    Resolved,
}

/// The limits that a worker must keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Limits {
    /// A frame's payload.
    pub frame_bytes: u32,
    /// A checkpoint's payload.
    pub checkpoint_bytes: u32,
    /// Messages in one `resolve`.
    pub resolve_references: u32,
    /// The sum of their `bytes`.
    pub resolve_bytes: u32,
    /// Requests that await their reply.
    pub open_requests: u32,
    /// Silence while no request is open.
    pub silence_ms: u32,
    /// The model's window.
    pub context_tokens: u32,
}

/// The answer to a request: the variant of the same name, or `refused`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Answer {
    /// The request was not carried out, and the last list is unchanged.
    Refused(Refusal),
    /// A page of metadata.
    History {
        /// The messages from the position asked for.
        messages: List<Meta>,
        /// The length of the whole list.
        total: u32,
    },
    /// Content.
    Resolve {
        /// One for each message asked for, in that order.
        messages: List<Content>,
    },
    /// The note is stored. It reaches the model when a `model` request names it.
    Author {
        /// The note.
        message: Meta,
    },
    /// The model replied.
    Model {
        /// Unread input that the host put at the end of the list. It is part of the last list now.
        delivered: List<Meta>,
        /// The reply. It is not part of the last list yet.
        message: Meta,
    },
    /// Every call asked for has either its result or a reason to wait.
    Tools {
        /// The results, in the model's order.
        results: List<Meta>,
        /// The calls that must wait. If there are any, the run is to park.
        waiting: List<Text>,
    },
    /// The summary has replaced the messages, and the live context is the last list now.
    Compact {
        /// The summary. It stands where the last of the replaced messages stood.
        summary: Meta,
    },
    /// The tools, the models and the stored keys.
    Describe(Box<Description>),
    /// What has been consumed.
    Usage {
        /// By the whole run.
        total: Usage,
        /// By its latest reply.
        last: Option<ReplyUsage>,
    },
    /// The results are masked.
    Mask {
        /// The results, with the tokens of their placeholders.
        messages: List<Meta>,
    },
    /// The model replied to the loop's own conversation.
    Generate {
        /// The reply. It does not join the live context.
        message: Meta,
        /// What it consumed.
        usage: Usage,
        /// Why it ended.
        stop: Stop,
        /// The ids of its calls that were cut off, or whose arguments were no JSON object.
        malformed: List<Text>,
    },
    /// The call is stored, and has not begun.
    Call {
        /// The message of the live context that holds it.
        message: Meta,
    },
    /// Input, which is in the live context now.
    Receive {
        /// The messages, oldest first.
        messages: List<Meta>,
    },
    /// The answer is stored.
    Conclude {
        /// The message of the live context that holds it.
        message: Meta,
    },
}

/// Why a request was not carried out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Refusal {
    /// The reason, for the worker.
    pub code: RefusalCode,
    /// An explanation for the worker's author. It never depends on stored content.
    pub message: Text,
}

/// The reasons for a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum RefusalCode {
    /// A reference is empty, guessed, another run's, or has the wrong role.
    InvalidReference,
    /// A blind worker asked to read or write text, or the request needs a feature that is not in force.
    NotPermitted,
    /// The list of messages is not a conversation that a model accepts.
    InvalidContext,
    /// A call id is not one of this run's, or skips an earlier call.
    InvalidCall,
    /// The model is busy, or the latest reply's calls are not settled.
    OutOfTurn,
    /// The request is over a limit.
    TooLarge,
    /// The list does not fit the model's window. Compact, and ask again.
    ContextOverflow,
    /// The run must wait. Finish with the claim `parked`.
    Parked,
    /// The run has failed. Finish with the claim `failed`.
    Failed,
    /// A feature's request is malformed.
    InvalidRequest,
}
