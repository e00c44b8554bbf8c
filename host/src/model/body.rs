//! Builds a request's body, encoding only what the last one did not hold.
//!
//! A body is the fixed fields, then the conversation as the last array. The conversation is encoded in turns:
//! one reply of the model, or everything between two replies.

use std::{ops::Range, sync::Arc};

use bytes::{BufMut, Bytes, BytesMut};
use serde_json::Value;
use turnhost_contracts::{Assistant, Message, ThreadId, ToolSpec};

use super::{
    ModelRequest, RequestSettings, chat,
    dialect::Dialect,
    encoding::{is_blank, without_nulls},
    endpoint::Endpoint,
    messages,
    presets::Api,
    responses,
};

/// The last request's body, and what it was made from.
struct Encoded {
    origin: String,
    dialect: Dialect,
    thread: ThreadId,
    window: u64,
    system: String,
    tools: Vec<ToolSpec>,
    settings: RequestSettings,
    rebased: Range<usize>,
    last_masked: Option<usize>,
    messages: Vec<Arc<Message>>,
    /// Where each turn starts: the index of its first message, and its offset in `body`.
    turns: Vec<(usize, usize)>,
    ids: messages::CallIds,
    body: Bytes,
}

impl Encoded {
    /// How many leading messages are encoded as `request` needs them, or `None` if the fixed fields differ.
    fn shared(&self, endpoint: &Endpoint, request: &ModelRequest<'_>) -> Option<usize> {
        let fixed = (&*self.origin, self.thread, self.window, &*self.system, &*self.tools);
        if fixed != (&*endpoint.origin, request.thread, request.window, request.system, request.tools)
            || self.settings != *request.settings
            || self.dialect != *endpoint.dialect()
        {
            return None;
        }
        let same = self.messages.iter().zip(request.messages).take_while(|(a, b)| Arc::ptr_eq(a, b)).count();
        let changes = [
            (self.rebased.start, request.rebased.start),
            (self.rebased.end, request.rebased.end),
            (self.last_masked.unwrap_or(same), request.last_masked.unwrap_or(same)),
        ];
        let unchanged = changes.into_iter().filter(|(old, new)| old != new).map(|(old, new)| old.min(new));
        // The last shared message may belong to a turn that has since grown.
        let reusable = unchanged.fold(same.saturating_sub(1), usize::min);
        Some(reusable.min(marked_from(endpoint, &self.messages)).min(marked_from(endpoint, request.messages)))
    }
}

pub(super) fn encode(endpoint: &Endpoint, request: &mut ModelRequest<'_>) -> Bytes {
    let last = request.cache.take().and_then(|cache| cache.downcast::<Encoded>().ok());
    let kept = last.and_then(|mut last| {
        let shared = last.shared(endpoint, request)?;
        last.turns.truncate(last.turns.partition_point(|(first, _)| *first <= shared));
        let (first, offset) = last.turns.pop()?;
        last.messages.truncate(first);
        last.ids.truncate(first);
        // This copies nothing, unless a connection still holds the last body.
        let mut body = BytesMut::from(std::mem::take(&mut last.body));
        body.truncate(offset);
        Some((last, body))
    });
    let (mut encoded, mut body) = kept.unwrap_or_else(|| start(endpoint, request));

    let marked_from = marked_from(endpoint, request.messages);
    let mut index = encoded.messages.len();
    let new = &request.messages[index..];
    for turn in turns(new) {
        encoded.turns.push((index, body.len()));
        let input = |turn: &[Arc<Message>], is_marked, ids: &messages::CallIds| match endpoint.api {
            Api::Chat => chat::input(endpoint, inputs(turn)),
            Api::Messages => messages::input(endpoint, inputs(turn), is_marked, ids),
            Api::Responses => responses::input(endpoint, inputs(turn)),
        };
        let mut items = Vec::new();
        if let Some(this) = reply(&turn[0]) {
            // A loop can add a reply of its own after the model's, and some providers refuse two in a row.
            if request.messages[..index].last().is_some_and(|last| reply(last).is_some()) {
                items = input(&[Arc::new(Message::user("(Go on.)"))], false, &encoded.ids);
            }
            let rebased = request.rebased.contains(&index);
            match endpoint.api {
                Api::Chat => items.push(chat::reply(endpoint, this, rebased)),
                Api::Messages => {
                    encoded.ids.add(endpoint, index, this);
                    items.push(messages::reply(endpoint, this, rebased, &encoded.ids));
                }
                Api::Responses => items.extend(responses::reply(endpoint, this, rebased)),
            }
        } else {
            // With a marker there, the cache still serves the earlier placeholders after the next mask.
            let ends_masks =
                request.last_masked.is_some_and(|last| (index..index + turn.len()).contains(&last));
            items = input(turn, index >= marked_from || ends_masks, &encoded.ids);
        }
        for item in &items {
            if body.last() != Some(&b'[') {
                body.put_u8(b',');
            }
            write(&mut body, item);
        }
        index += turn.len();
    }
    body.put_slice(b"]}");

    encoded.messages.extend_from_slice(new);
    encoded.rebased = request.rebased.clone();
    encoded.last_masked = request.last_masked;
    encoded.body = body.freeze();
    let body = encoded.body.clone();
    *request.cache = Some(encoded);
    body
}

/// Each reply of the model, and each stretch between two.
pub(super) fn turns(messages: &[Arc<Message>]) -> impl Iterator<Item = &[Arc<Message>]> {
    messages.chunk_by(|a, b| reply(a).is_none() && reply(b).is_none())
}

fn start(endpoint: &Endpoint, request: &ModelRequest<'_>) -> (Box<Encoded>, BytesMut) {
    let dialect = *endpoint.dialect();
    let fields = match endpoint.api {
        Api::Chat => chat::fields(endpoint, dialect, request),
        Api::Messages => messages::fields(endpoint, dialect, request),
        Api::Responses => responses::fields(endpoint, dialect, request),
    };
    let mut body = BytesMut::new();
    write(&mut body, &without_nulls(fields));
    body.truncate(body.len() - "]}".len());
    let encoded = Encoded {
        origin: endpoint.origin.clone(),
        dialect,
        thread: request.thread,
        window: request.window,
        system: request.system.to_owned(),
        tools: request.tools.to_vec(),
        settings: request.settings.clone(),
        rebased: request.rebased.clone(),
        last_masked: request.last_masked,
        messages: Vec::new(),
        turns: Vec::new(),
        ids: messages::CallIds::default(),
        body: Bytes::new(),
    };
    (Box::new(encoded), body)
}

fn write(body: &mut BytesMut, value: &Value) {
    body.put_slice(&serde_json::to_vec(value).expect("a JSON value always serialises"));
}

/// The first message of the turns that carry cache markers: the last two that are not the model's.
///
/// The earlier marker is where the last request ended, so its entry is found however long the new turn is.
fn marked_from(endpoint: &Endpoint, messages: &[Arc<Message>]) -> usize {
    if endpoint.api != Api::Messages {
        return messages.len();
    }
    let mut replies = messages.iter().enumerate().rev().filter(|(_, message)| reply(message).is_some());
    replies.nth(1).map_or(0, |(index, _)| index + 1)
}

/// Providers refuse a reply with neither text nor calls, so such a message is left out.
fn reply(message: &Message) -> Option<&Assistant> {
    match message {
        Message::Assistant(reply) if !is_blank(&reply.text) || !reply.calls.is_empty() => Some(reply),
        _ => None,
    }
}

fn inputs(turn: &[Arc<Message>]) -> impl Iterator<Item = &Message> {
    turn.iter().map(Arc::as_ref).filter(|message| !matches!(message, Message::Assistant(_)))
}
