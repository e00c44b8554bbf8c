//! The order of a reply's parts, so that signed reasoning goes back exactly where it stood.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use turnhost_contracts::{Assistant, ToolCall};

use super::{encoding::is_blank, endpoint::Endpoint};

/// One part, as provider data stores it. Text and calls are in the message itself.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum StoredPart {
    Reasoning(Value),
    Text {
        bytes: usize,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        phase: Option<String>,
    },
    Call,
    /// A call, with the id that its provider gave it.
    CallWithId(String),
}

/// One part, as a request needs it.
pub(super) enum Part<'a> {
    Reasoning(Value),
    Text { text: &'a str, phase: Option<String> },
    Call(&'a ToolCall),
}

/// The provider data for these parts, unless they hold nothing that the message does not.
pub(super) fn store(stored_parts: &[StoredPart]) -> Option<String> {
    let matters = |part: &StoredPart| {
        matches!(part, StoredPart::Reasoning(_) | StoredPart::Text { phase: Some(_), .. })
    };
    if stored_parts.iter().any(matters) { serde_json::to_string(stored_parts).ok() } else { None }
}

/// The provider data of `reply`, if `endpoint` made it.
pub(super) fn own_data<T: for<'de> Deserialize<'de>>(endpoint: &Endpoint, reply: &Assistant) -> Option<T> {
    let data = reply.provider_data.as_ref().filter(|data| data.origin == endpoint.origin)?;
    serde_json::from_str(&data.data).ok()
}

/// The ids that `endpoint` gave the calls of `reply`, if that has signed reasoning.
pub(super) fn provider_ids(endpoint: &Endpoint, reply: &Assistant) -> Vec<String> {
    let stored_parts: Vec<StoredPart> = own_data(endpoint, reply).unwrap_or_default();
    let id = |part| if let StoredPart::CallWithId(id) = part { Some(id) } else { None };
    stored_parts.into_iter().filter_map(id).collect()
}

/// All of the text and calls of `reply`, even if they have changed since its layout was stored.
pub(super) fn parts<'a>(endpoint: &Endpoint, reply: &'a Assistant, rebased: bool) -> Vec<Part<'a>> {
    let stored_parts: Vec<StoredPart> = own_data(endpoint, reply).unwrap_or_default();
    let last_text = stored_parts.iter().rposition(|part| matches!(part, StoredPart::Text { .. }));
    let mut rest = reply.text.as_str();
    let mut calls = reply.calls.iter();
    let mut parts = Vec::new();
    for (index, part) in stored_parts.into_iter().enumerate() {
        match part {
            StoredPart::Reasoning(_) if rebased => {}
            StoredPart::Reasoning(block) => parts.push(Part::Reasoning(block)),
            StoredPart::Text { bytes, phase } => {
                let end = if Some(index) == last_text { rest.len() } else { rest.floor_char_boundary(bytes) };
                parts.push(Part::Text { text: &rest[..end], phase });
                rest = &rest[end..];
            }
            StoredPart::Call | StoredPart::CallWithId(_) => parts.extend(calls.next().map(Part::Call)),
        }
    }
    parts.push(Part::Text { text: rest, phase: None });
    parts.extend(calls.map(Part::Call));
    parts.retain(|part| !matches!(part, Part::Text { text, .. } if is_blank(text)));
    // Providers refuse reasoning with nothing after it, as in a reply that was cut off.
    while parts.pop_if(|part| matches!(part, Part::Reasoning(_))).is_some() {}
    parts
}
