//! The frames that a worker sends.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Generate, Handle, List, Text};

/// A frame from a worker. Each one with an `id` is a request, and gets one `reply` with that id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum WorkerFrame {
    /// The first frame.
    Hello(Hello),
    /// Asks for a page of metadata.
    History {
        /// The request's id.
        id: u32,
        /// The list to page through.
        scope: Scope,
        /// The position of the first message wanted.
        from: u32,
    },
    /// Asks for the content of messages. For `resolved` workers only.
    Resolve {
        /// The request's id.
        id: u32,
        /// The messages.
        messages: List<Handle>,
    },
    /// Stores a note for the model, marked as the loop's.
    Author {
        /// The request's id.
        id: u32,
        /// The note.
        note: Note,
    },
    /// Calls the model on a list of messages, given as a change to the last list.
    Model {
        /// The request's id.
        id: u32,
        /// How many leading messages of the last list stay.
        keep: u32,
        /// The messages that follow them.
        append: List<Handle>,
    },
    /// Settles calls. The host uses its own copy of their arguments.
    Tools {
        /// The request's id.
        id: u32,
        /// The ids of the calls.
        calls: List<Text>,
    },
    /// Has the host replace messages of the live context with a summary.
    Compact {
        /// The request's id.
        id: u32,
        /// The messages to summarise.
        messages: List<Handle>,
    },
    /// Keeps private state for the next `start`. It gets no reply.
    Checkpoint {
        /// The schema named in `hello`.
        schema: Text,
        /// The state.
        payload: Bytes,
    },
    /// The last frame: a claim about the run, which the host checks against its journal.
    Finish {
        /// What the worker believes.
        claim: Claim,
        /// Why, if the worker itself gives up.
        reason: Option<Text>,
    },
    /// Asks for the tools' schemas, the models and the stored keys. It needs the feature `describe`.
    Describe {
        /// The request's id.
        id: u32,
    },
    /// Asks what the run has consumed. It needs the feature `describe`.
    Usage {
        /// The request's id.
        id: u32,
    },
    /// Has a placeholder sent in place of tools' results. It needs the feature `mask`.
    Mask {
        /// The request's id.
        id: u32,
        /// The results.
        messages: List<Handle>,
    },
    /// Calls a model on the loop's own conversation. It needs the grant `prompts` or `tools`.
    Generate(Box<Generate>),
    /// Proposes a call that no model made, for `tools` to settle. It needs the grant `calls`.
    Call {
        /// The request's id.
        id: u32,
        /// The loop's name for this call. A repeated key gets the same call.
        key: Text,
        /// The name of one of the host's tools.
        tool: Text,
        /// A JSON object, as text.
        arguments: Text,
    },
    /// Takes the unread input. It needs the grant `prompts` or `tools`.
    Receive {
        /// The request's id.
        id: u32,
        /// The loop's name for this request. A repeated key gets the same messages.
        key: Text,
    },
    /// Gives the run's answer. It needs a grant.
    Conclude {
        /// The request's id.
        id: u32,
        /// The answer.
        text: Text,
    },
}

/// A worker's introduction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Hello {
    /// The worker's name.
    pub name: Text,
    /// The worker's own version.
    pub version: Text,
    /// Names the form of its checkpoints. It is never given a checkpoint of another schema.
    pub checkpoint_schema: Text,
    /// The optional features that it understands. The host ignores names that it does not know.
    pub features: List<Text>,
}

/// A list of messages that `history` can page through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Scope {
    /// The last list, which at first is the live context.
    Context,
    /// Every message of the thread, including those that compaction set aside.
    Thread,
}

/// A note for the model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Note {
    /// One of the host's fixed texts.
    Notice(Notice),
    /// Free text. For `resolved` workers only.
    Text(Text),
}

/// The fixed texts that even a blind worker can send to the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Notice {
    /// Go on with the task.
    Continue,
    /// You are repeating yourself; try something else.
    Repeating,
    /// Check your work before you answer.
    Verify,
    /// Give your final answer now.
    WrapUp,
}

/// How a worker believes that its run ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Claim {
    /// The model has given its answer.
    Completed,
    /// The host said that the run must wait.
    Parked,
    /// The host sent `cancel`.
    Cancelled,
    /// The host said that the run has failed, or the worker gives up.
    Failed,
}
