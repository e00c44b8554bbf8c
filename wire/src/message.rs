//! How frames describe messages: by metadata for every worker, and by content for those that may read.

use serde::{Deserialize, Serialize};

use crate::{List, Reference, Text, Token};

/// Who a message is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Role {
    /// The user.
    User,
    /// The model.
    Assistant,
    /// A tool.
    Tool,
    /// The loop or the host, never the user.
    Note,
    /// The host, standing in for messages that compaction set aside.
    Summary,
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Status {
    /// It ran and succeeded.
    Ok,
    /// It ran and failed.
    Error,
    /// There is no such tool, or the arguments are wrong or cut off.
    Invalid,
    /// A rule or a person refused it.
    Denied,
    /// The run ended first.
    NotStarted,
    /// It began and was stopped.
    Interrupted,
    /// It began and ran out of time.
    TimedOut,
    /// It began, and the host died before it had the result.
    Unknown,
}

/// How a worker names a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Handle {
    /// The reference that the host issued.
    pub reference: Reference,
    /// The role that it was issued with.
    pub role: Role,
}

/// All that a blind worker learns about a message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Meta {
    /// The message's name in this run.
    pub reference: Reference,
    /// Who it is from.
    pub role: Role,
    /// Its stored size.
    pub bytes: u32,
    /// The host's estimate of its tokens.
    pub tokens: u32,
    /// A digest of its text, keyed for this run: equal texts have equal digests.
    pub digest: Token,
    /// The calls that it proposes, in the model's order.
    pub calls: List<CallMeta>,
    /// The call that it answers, if it is a tool's result.
    pub result: Option<ResultMeta>,
}

impl Meta {
    /// The name by which to refer to this message.
    pub fn handle(&self) -> Handle {
        Handle { reference: self.reference, role: self.role }
    }
}

/// All that a blind worker learns about a call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct CallMeta {
    /// The id that the host minted.
    pub call: Text,
    /// The tool's name, unless the model named a tool that it was not offered.
    pub tool: Option<Text>,
    /// A digest of the name and the arguments, keyed for this run.
    pub digest: Token,
}

/// All that a blind worker learns about a result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct ResultMeta {
    /// The call that it answers.
    pub call: Text,
    /// How the call ended.
    pub status: Status,
}

/// The content of a message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Content {
    /// What the user, model or tool said.
    pub text: Text,
    /// The readable part of the model's reasoning.
    pub reasoning: Text,
    /// The images.
    pub images: List<Image>,
    /// The calls that it proposes, in the model's order.
    pub calls: List<Call>,
}

/// An image.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Image {
    /// Such as `image/png`.
    pub media_type: Text,
    /// The image file in standard base64.
    pub base64: Text,
}

/// The content of a call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Call {
    /// The id that the host minted.
    pub call: Text,
    /// The tool's name as the model gave it.
    pub tool: Text,
    /// A JSON object, as text.
    pub arguments: Text,
}
