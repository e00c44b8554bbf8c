//! What the requests of all three APIs are made from.

use std::borrow::Cow;

use serde_json::Value;
use turnhost_contracts::{Image, Message};

use super::endpoint::Endpoint;
use crate::tool::TOOL_NAME_BYTES_MAX;

/// Whether `text` is all white space, by the broadest of the providers' definitions.
pub(super) fn is_blank(text: &str) -> bool {
    text.chars().all(|c| c.is_whitespace() || c.is_control() || c == '\u{feff}')
}

/// The text and images to send for a message that is not the model's. The text is never blank.
pub(super) fn content<'a>(endpoint: &Endpoint, message: &'a Message) -> (Cow<'a, str>, &'a [Image]) {
    let text = match message {
        _ if !is_blank(message.text()) => message.text(),
        _ if !message.images().is_empty() => "(image)",
        Message::Tool(_) => "(no output)",
        _ => "(empty message)",
    };
    if endpoint.info.images || message.images().is_empty() {
        return (text.into(), message.images());
    }
    (format!("{text}\n[An image was left out: this model does not take images.]").into(), &[])
}

pub(super) fn data_url(image: &Image) -> String {
    format!("data:{};base64,{}", image.media_type, image.base64)
}

/// A model can call a tool by any name, and its provider then refuses that name in the history.
pub(super) fn tool_name(name: &str) -> String {
    let fit = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    if name.is_empty() {
        "unnamed".to_owned()
    } else {
        name.chars().take(TOOL_NAME_BYTES_MAX).map(fit).collect()
    }
}

/// Drops an object's null fields, which strict servers refuse.
pub(super) fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

/// `items`, or nothing in place of an empty list, which strict servers refuse too.
pub(super) fn non_empty(items: impl Iterator<Item = Value>) -> Option<Vec<Value>> {
    Some(items.collect::<Vec<_>>()).filter(|items| !items.is_empty())
}
