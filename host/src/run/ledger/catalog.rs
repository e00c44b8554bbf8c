//! Every message of a thread: its metadata, its reference, and its content while it is live.

use std::{io, sync::Arc};

use serde::Serialize;
use turnhost_checkpoints::RunSecret;
use turnhost_contracts::{
    Message, Role, ToolStatus,
    record::{Ordinal, Preamble},
};
use turnhost_wire::{self as wire, CallMeta, Handle, Meta, ResultMeta, Token};

/// Prose has about four bytes to a token and code about three. Erring high keeps requests in the window.
pub(crate) const BYTES_PER_TOKEN: u64 = 3;
const MESSAGE_OVERHEAD_TOKENS: u64 = 16;
const CALL_OVERHEAD_TOKENS: u64 = 28;
const IMAGE_TOKENS: u64 = 1600;

/// Where a record is in its thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    /// Which run, from 0.
    pub(crate) turn: u32,
    pub(crate) seq: u64,
}

pub(crate) struct Catalog {
    secret: RunSecret,
    items: Vec<Item>,
}

struct Item {
    meta: Meta,
    place: Place,
    /// Dropped when the message leaves the live context, so that memory stays flat on long runs.
    content: Option<Arc<Message>>,
    live: bool,
}

impl Catalog {
    pub(super) fn new(secret: RunSecret) -> Self {
        Self { secret, items: Vec::new() }
    }

    pub(crate) fn secret(&self) -> &RunSecret {
        &self.secret
    }

    pub(crate) fn len(&self) -> usize {
        self.items.len()
    }

    pub(super) fn add(&mut self, message: &Arc<Message>, place: Place, preamble: &Preamble) -> Ordinal {
        let ordinal = self.items.len() as Ordinal;
        let role = wire_role(message.role());
        // The ordinal makes the look-up direct. The keyed 96 bits after it make the reference unguessable.
        let mut reference = self.secret.derive::<16>("reference", &[&ordinal.to_be_bytes(), &[role as u8]]);
        reference[..4].copy_from_slice(&ordinal.to_be_bytes());
        let calls = message.calls().iter().map(|call| CallMeta {
            call: call.call.as_str().into(),
            // Any other name is the model's own text.
            tool: preamble.tools.iter().any(|tool| tool.name == call.tool).then(|| call.tool.as_str().into()),
            digest: Token(
                self.secret.derive("call", &[call.tool.as_bytes(), call.arguments.to_string().as_bytes()]),
            ),
        });
        let mut shown = vec![message.text().as_bytes()];
        shown.extend(message.images().iter().map(|image| image.base64.as_bytes()));
        let meta = Meta {
            reference: Token(reference),
            role,
            bytes: json_bytes(message) as u32,
            tokens: tokens_of(message) as u32,
            digest: Token(self.secret.derive("text", &shown)),
            calls: calls.collect(),
            result: match &**message {
                Message::Tool(result) => {
                    Some(ResultMeta { call: result.call.as_str().into(), status: wire_status(result.status) })
                }
                _ => None,
            },
        };
        self.items.push(Item { meta, place, content: Some(message.clone()), live: false });
        ordinal
    }

    /// The message that `handle` names, if this run issued that reference with that role.
    pub(crate) fn look_up(&self, handle: &Handle) -> Option<Ordinal> {
        let ordinal = Ordinal::from_be_bytes(*handle.reference.0.first_chunk()?);
        let meta = &self.items.get(ordinal as usize)?.meta;
        // One wide comparison, so that timing does not tell how much of a guess was right.
        let difference = u128::from_ne_bytes(meta.reference.0) ^ u128::from_ne_bytes(handle.reference.0);
        (difference == 0 && meta.role == handle.role).then_some(ordinal)
    }

    /// The stored result of a call that run `turn` made.
    pub(crate) fn result_of(&self, call: &str, turn: u32) -> Option<Ordinal> {
        let answers = |item: &Item| item.meta.result.as_ref().is_some_and(|result| &*result.call == call);
        let found = self.items.iter().rposition(|item| item.place.turn == turn && answers(item));
        found.map(|index| index as Ordinal)
    }

    pub(crate) fn meta(&self, ordinal: Ordinal) -> &Meta {
        &self.items[ordinal as usize].meta
    }

    pub(crate) fn role(&self, ordinal: Ordinal) -> Option<Role> {
        self.content(ordinal).map(|message| message.role())
    }

    pub(crate) fn tokens(&self, ordinals: &[Ordinal]) -> u64 {
        ordinals.iter().map(|ordinal| u64::from(self.meta(*ordinal).tokens)).sum()
    }

    pub(crate) fn content(&self, ordinal: Ordinal) -> Option<&Arc<Message>> {
        self.items[ordinal as usize].content.as_ref()
    }

    /// The content of all `ordinals`, or else where the store has those that were set aside.
    pub(crate) fn contents(&self, ordinals: &[Ordinal]) -> Result<Vec<Arc<Message>>, Vec<(Ordinal, Place)>> {
        ordinals.iter().map(|ordinal| self.content(*ordinal).cloned()).collect::<Option<_>>().ok_or_else(
            || {
                let missing = ordinals.iter().filter(|ordinal| self.content(**ordinal).is_none());
                missing.map(|ordinal| (*ordinal, self.items[*ordinal as usize].place)).collect()
            },
        )
    }

    /// Takes back content that was set aside.
    pub(crate) fn restore(&mut self, ordinal: Ordinal, message: Arc<Message>) {
        self.items[ordinal as usize].content = Some(message);
    }

    pub(crate) fn is_live(&self, ordinal: Ordinal) -> bool {
        self.items[ordinal as usize].live
    }

    pub(super) fn set_live(&mut self, ordinal: Ordinal, live: bool) {
        let item = &mut self.items[ordinal as usize];
        item.live = live;
        item.content.take_if(|_| !live);
    }
}

/// Estimates what `message` adds to a request. Reasoning is left out, since providers differ in whether
/// they take it back, and their reported counts correct for those that do.
pub(crate) fn tokens_of(message: &Message) -> u64 {
    let arguments: usize = message.calls().iter().map(|call| json_bytes(&call.arguments)).sum();
    (json_bytes(&message.text()) + arguments) as u64 / BYTES_PER_TOKEN
        + MESSAGE_OVERHEAD_TOKENS
        + CALL_OVERHEAD_TOKENS * message.calls().len() as u64
        + IMAGE_TOKENS * message.images().len() as u64
}

/// The size of `value` as JSON.
pub(crate) fn json_bytes(value: &impl Serialize) -> usize {
    struct Counter(usize);

    impl io::Write for Counter {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.len();
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let mut counter = Counter(0);
    serde_json::to_writer(&mut counter, value).map_or(usize::MAX, |()| counter.0)
}

fn wire_role(role: Role) -> wire::Role {
    match role {
        Role::User => wire::Role::User,
        Role::Assistant => wire::Role::Assistant,
        Role::Tool => wire::Role::Tool,
        Role::Summary => wire::Role::Summary,
        _ => wire::Role::Note,
    }
}

fn wire_status(status: ToolStatus) -> wire::Status {
    match status {
        ToolStatus::Ok => wire::Status::Ok,
        ToolStatus::Invalid => wire::Status::Invalid,
        ToolStatus::Denied => wire::Status::Denied,
        ToolStatus::NotStarted => wire::Status::NotStarted,
        ToolStatus::Interrupted => wire::Status::Interrupted,
        ToolStatus::TimedOut => wire::Status::TimedOut,
        ToolStatus::Unknown => wire::Status::Unknown,
        _ => wire::Status::Error,
    }
}
