//! The optional features, and what their frames carry. `docs/grants.md` is the normative description.

use serde::{Deserialize, Serialize};

use crate::{Call, Image, List, Text};

/// The names that `hello` and `start` list. Those of grants are in force only if the operator gives them.
pub mod feature {
    /// `describe` and `usage`.
    pub const DESCRIBE: &str = "describe";
    /// `mask`.
    pub const MASK: &str = "mask";
    /// The grant to write the model's requests.
    pub const PROMPTS: &str = "prompts";
    /// The grant to have tools, and an answer, of the loop's own.
    pub const TOOLS: &str = "tools";
    /// The grant to propose calls that no model made.
    pub const CALLS: &str = "calls";
}

/// A whole model request that the loop has put together.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Generate {
    /// The request's id.
    pub id: u32,
    /// The loop's name for this request. A repeated key is answered from the journal.
    pub key: Text,
    /// One of the other models that the operator lists, in place of the run's.
    pub model: Option<Text>,
    /// The system text, in place of the host's.
    pub system: Option<Text>,
    /// Whether the project's instructions and the host's notes on the sandbox follow `system`.
    pub briefing: bool,
    /// The conversation.
    pub messages: List<Message>,
    /// The names of the host's tools to offer, in place of all.
    pub host_tools: Option<List<Text>>,
    /// The tools that the loop answers itself.
    pub own_tools: List<Tool>,
    /// A JSON object, as text, with the tool choice, the output schema and the sampling settings.
    pub settings: Option<Text>,
}

/// A message as a loop gives it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Message {
    /// What the model is to take as its user's.
    User {
        /// The text.
        text: Text,
        /// The images.
        images: List<Image>,
    },
    /// What the model is to take as its own.
    Assistant {
        /// The text.
        text: Text,
        /// The calls.
        calls: List<Call>,
    },
    /// The result of a call.
    Tool {
        /// The call's id.
        call: Text,
        /// The output.
        text: Text,
        /// The images.
        images: List<Image>,
        /// Whether the call failed.
        failed: bool,
    },
}

/// A tool as the model is told of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Tool {
    /// The name that the model calls it by.
    pub name: Text,
    /// What it does.
    pub description: Text,
    /// The JSON Schema of its arguments, as text.
    pub schema: Text,
}

/// What a loop may know of its run beyond `start`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Description {
    /// The host's tools.
    pub tools: List<Tool>,
    /// The run's model.
    pub model: Text,
    /// The other models that `generate` may name.
    pub models: List<Text>,
    /// How many leading messages of the live context were there before this loop began.
    pub opening: u32,
    /// The stored keys of `generate` and `receive`, in the order of their answers.
    pub keys: List<Text>,
}

/// What model calls have consumed, as far as it is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Usage {
    /// All input, cached or not.
    pub input_tokens: Option<u32>,
    /// The input that a cache served.
    pub cached_tokens: Option<u32>,
    /// The output, with reasoning.
    pub output_tokens: Option<u32>,
    /// Millionths of a US dollar.
    pub cost_microusd: Option<u32>,
}

/// What one reply consumed, and why it ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct ReplyUsage {
    /// What it consumed.
    pub usage: Usage,
    /// Why it ended.
    pub stop: Stop,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Stop {
    /// The model had said all.
    End,
    /// The model wants its calls made.
    Calls,
    /// It reached the output cap.
    Length,
    /// The provider's content filter cut it off.
    Filter,
}
