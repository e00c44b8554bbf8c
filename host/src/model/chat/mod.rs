//! Chat Completions, as OpenAI defined it and as compatible servers speak it.

mod request;
mod stream;

use std::collections::BTreeMap;

pub(super) use request::{cap_field, fields, input, reply};
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub(super) use stream::ChatDecoder;

/// This API's provider data: what servers have added to the standard, and want back.
#[derive(Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
struct Extensions {
    /// The field that the readable reasoning came in.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_field: Option<String>,
    /// Set if the reasoning came as a part of the content, as Mistral's does. It is empty if that was not signed.
    #[serde(skip_serializing_if = "Option::is_none")]
    thinking_signature: Option<String>,
    /// OpenRouter's signed or encrypted reasoning.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    reasoning_details: Vec<Value>,
    /// Gemini's signature on the reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    extra_content: Option<Value>,
    /// Gemini's signatures on calls, by their position.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    calls: BTreeMap<usize, Value>,
}
