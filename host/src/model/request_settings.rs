//! What a loop with the grant `prompts` may ask of one model request, beside its messages and tools.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Each part that is not given is left to the operator's settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RequestSettings {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) tool_choice: Option<ToolChoice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) parallel_tool_calls: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) output_schema: Option<OutputSchema>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) temperature: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) top_p: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) stop: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) max_output_tokens: Option<std::num::NonZeroU64>,
}

impl RequestSettings {
    /// Those of every request that the host puts together.
    pub(crate) const NONE: &Self = &Self {
        tool_choice: None,
        parallel_tool_calls: None,
        output_schema: None,
        temperature: None,
        top_p: None,
        stop: None,
        max_output_tokens: None,
    };
}

/// Whether the model must call a tool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ToolChoice {
    Auto,
    None,
    Required,
    /// It must call this one.
    Tool(String),
}

/// The form that the provider is to hold the reply's text to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct OutputSchema {
    #[serde(default = "default_name")]
    pub(crate) name: String,
    pub(crate) schema: Value,
    #[serde(default)]
    pub(crate) strict: bool,
}

fn default_name() -> String {
    "output".to_owned()
}
