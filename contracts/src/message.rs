//! The content of a conversation.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{CallId, Error, ErrorCode, strict::known};

named_enum! {
    /// Who a message is from.
    #[non_exhaustive]
    Role {
        /// The user.
        User = "user",
        /// The model.
        Assistant = "assistant",
        /// A tool.
        Tool = "tool",
        /// The loop or the host, never the user.
        Note = "note",
        /// The host, standing in for messages that compaction set aside.
        Summary = "summary",
    } else Unrecognized
}

named_enum! {
    /// How a call ended.
    #[non_exhaustive]
    ToolStatus {
        /// It ran and succeeded.
        Ok = "ok",
        /// It ran and failed.
        Error = "error",
        /// It did not run: there is no such tool, or the arguments are wrong or cut off.
        Invalid = "invalid",
        /// It did not run: a rule or a person refused it.
        Denied = "denied",
        /// It did not run: the run ended first.
        NotStarted = "not_started",
        /// It began and was stopped, so it may have had an effect.
        Interrupted = "interrupted",
        /// It began and ran out of time, so it may have had an effect.
        TimedOut = "timed_out",
        /// It began, and the host died or lost its sandbox before it had the result.
        Unknown = "unknown",
    } else Unrecognized
}

/// One message of a conversation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Message {
    /// A prompt, or steering input.
    User(Passage),
    /// A reply of the model.
    Assistant(Assistant),
    /// The result of one call.
    Tool(ToolResult),
    /// A note for the model. Its text says who wrote it.
    Note(Passage),
    /// A summary of earlier messages.
    Summary(Passage),
}

impl Message {
    /// A user's message with only text.
    pub fn user(text: impl Into<String>) -> Self {
        Self::User(Passage::new(text, Vec::new()))
    }

    /// A model's reply with only text.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::Assistant(Assistant { text: text.into(), ..Assistant::default() })
    }

    /// Who the message is from.
    pub fn role(&self) -> Role {
        match self {
            Self::User(_) => Role::User,
            Self::Assistant(_) => Role::Assistant,
            Self::Tool(_) => Role::Tool,
            Self::Note(_) => Role::Note,
            Self::Summary(_) => Role::Summary,
        }
    }

    /// The message's text, without reasoning.
    pub fn text(&self) -> &str {
        match self {
            Self::User(passage) | Self::Note(passage) | Self::Summary(passage) => &passage.text,
            Self::Assistant(reply) => &reply.text,
            Self::Tool(result) => &result.output,
        }
    }

    /// The images that the message carries.
    pub fn images(&self) -> &[Image] {
        match self {
            Self::User(passage) | Self::Note(passage) | Self::Summary(passage) => &passage.images,
            Self::Assistant(_) => &[],
            Self::Tool(result) => &result.images,
        }
    }

    /// The text and the images of a message that is not the model's.
    #[doc(hidden)]
    pub fn parts_mut(&mut self) -> Option<(&mut String, &mut Vec<Image>)> {
        match self {
            Self::User(passage) | Self::Note(passage) | Self::Summary(passage) => {
                Some((&mut passage.text, &mut passage.images))
            }
            Self::Assistant(_) => None,
            Self::Tool(result) => Some((&mut result.output, &mut result.images)),
        }
    }

    /// The calls that the message proposes.
    pub fn calls(&self) -> &[ToolCall] {
        match self {
            Self::Assistant(reply) => &reply.calls,
            _ => &[],
        }
    }
}

/// Text with any images.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Passage {
    /// The text.
    #[serde(alias = "content")]
    pub text: String,
    /// The images, shown after the text.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<Image>,
}

impl Passage {
    /// A passage with this text and these images.
    pub fn new(text: impl Into<String>, images: Vec<Image>) -> Self {
        Self { text: text.into(), images }
    }
}

/// A reply of the model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Assistant {
    /// What the model said.
    #[serde(default, alias = "content", skip_serializing_if = "String::is_empty")]
    pub text: String,
    /// The readable part of its reasoning.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reasoning: String,
    /// The calls that it proposed, in its order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<ToolCall>,
    /// What its provider wants back with this reply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provider_data: Option<ProviderData>,
}

/// Data that only its own provider understands, such as signed reasoning. No worker ever sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProviderData {
    /// Who made it. It is replayed to no one else.
    pub origin: String,
    /// The data, in a form that its origin chooses.
    pub data: String,
}

impl ProviderData {
    /// Data to replay to `origin`.
    pub fn new(origin: impl Into<String>, data: impl Into<String>) -> Self {
        Self { origin: origin.into(), data: data.into() }
    }
}

/// A call that the model proposed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// The id that the host minted.
    pub call: CallId,
    /// The tool's name as the model gave it.
    pub tool: String,
    /// A JSON object. It is empty when the call has a `defect`.
    pub arguments: Value,
    /// Why the model's arguments could not be used. Such a call never runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub defect: Option<String>,
}

impl ToolCall {
    /// A call of `tool` with these arguments.
    pub fn new(call: CallId, tool: impl Into<String>, arguments: Value) -> Self {
        Self { call, tool: tool.into(), arguments, defect: None }
    }
}

/// The result of one call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolResult {
    /// The call that this answers.
    pub call: CallId,
    /// The tool's name.
    pub tool: String,
    /// How the call ended.
    #[serde(deserialize_with = "known")]
    pub status: ToolStatus,
    /// The text that the model is shown.
    pub output: String,
    /// The images that the model is shown.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<Image>,
}

impl ToolResult {
    /// The result of `call`, with only text.
    pub fn new(call: &ToolCall, status: ToolStatus, output: impl Into<String>) -> Self {
        Self { call: call.call, tool: call.tool.clone(), status, output: output.into(), images: Vec::new() }
    }
}

/// A tool as the model is told of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolSpec {
    /// The name that the model calls it by.
    pub name: String,
    /// What it does.
    pub description: String,
    /// The JSON Schema of its arguments.
    pub schema: Value,
}

impl ToolSpec {
    /// A tool with this name, description and schema.
    pub fn new(name: impl Into<String>, description: impl Into<String>, schema: Value) -> Self {
        Self { name: name.into(), description: description.into(), schema }
    }
}

/// A PNG, JPEG, GIF or WebP image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Image {
    /// Such as `image/png`.
    pub media_type: String,
    /// The image file in standard base64, the form that every provider takes.
    pub base64: String,
}

impl Image {
    /// An image that is in base64 already.
    #[doc(hidden)]
    pub fn encoded(media_type: impl Into<String>, base64: impl Into<String>) -> Self {
        Self { media_type: media_type.into(), base64: base64.into() }
    }

    /// Wraps an image file's bytes, and tells its type from them.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let media_type = match bytes {
            [0x89, b'P', b'N', b'G', b'\r', b'\n', 0x1a, b'\n', ..] => "image/png",
            [0xff, 0xd8, 0xff, ..] => "image/jpeg",
            [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => "image/gif",
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => "image/webp",
            _ => {
                let message = "this is not a PNG, JPEG, GIF or WebP image; convert it to one of those";
                return Err(Error::new(ErrorCode::InvalidInput, message));
            }
        };
        Ok(Self { media_type: media_type.to_owned(), base64: STANDARD.encode(bytes) })
    }
}
