//! Every message of a thread: its metadata, and its content while that is in memory.

use std::{io, sync::Arc};

use serde::Serialize;
use sha2::{Digest, Sha256};
use turnhost_contracts::{
    CallId, Message, Role, ToolStatus,
    record::{Ordinal, Preamble},
};

/// Prose has about four bytes to a token and code about three. Erring high keeps requests in the window.
pub(crate) const BYTES_PER_TOKEN: u64 = 3;
const MESSAGE_OVERHEAD_TOKENS: u64 = 16;
const CALL_OVERHEAD_TOKENS: u64 = 28;
const IMAGE_TOKENS: u64 = 1600;

/// The tool that gives a masked result back, and how its path begins.
pub(crate) const READ_TOOL: &str = "read";
pub(crate) const RESULT_SCHEME: &str = "result://";

/// Equal for equal content. It is not keyed, so a worker is only ever given a value derived from it.
pub(crate) type ContentHash = [u8; 16];

/// Where a record is in its thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ContentLocation {
    /// Which run, from 0.
    pub(crate) turn: u32,
    pub(crate) seq: u64,
}

/// What is known of a message without its content.
pub(crate) struct MessageInfo {
    pub(crate) role: Role,
    /// Its size as JSON.
    pub(crate) bytes: u32,
    pub(crate) tokens: u32,
    pub(crate) hash: ContentHash,
    pub(crate) calls: Box<[CallInfo]>,
    /// The call that it is the result of.
    pub(crate) result: Option<(CallId, ToolStatus)>,
}

impl MessageInfo {
    pub(crate) fn of(message: &Message, preamble: &Preamble) -> Self {
        let calls = message.calls().iter().map(|call| CallInfo {
            id: call.call,
            tool: preamble.tools.iter().any(|tool| tool.name == call.tool).then(|| call.tool.as_str().into()),
            hash: hash([call.tool.as_str(), &call.arguments.to_string()]),
            has_defect: call.defect.is_some(),
        });
        let images = message.images().iter().map(|image| image.base64.as_str());
        Self {
            role: message.role(),
            bytes: json_bytes(message) as u32,
            tokens: tokens_of(message) as u32,
            hash: hash([message.text()].into_iter().chain(images)),
            calls: calls.collect(),
            result: match message {
                Message::Tool(result) => Some((result.call, result.status)),
                _ => None,
            },
        }
    }

    /// Equal for messages that a provider is sent alike, apart from their reasoning and status.
    pub(crate) fn fingerprint(&self) -> impl Eq + std::hash::Hash + use<> {
        let calls: Vec<_> = self.calls.iter().map(|call| (call.id, call.hash)).collect();
        (self.role == Role::Assistant, self.hash, calls, self.result.map(|(call, _)| call))
    }
}

pub(crate) struct CallInfo {
    pub(crate) id: CallId,
    /// Set only for a tool that was offered. Any other name is the model's own text.
    pub(crate) tool: Option<Box<str>>,
    pub(crate) hash: ContentHash,
    pub(crate) has_defect: bool,
}

/// The messages of a thread, by ordinal.
#[derive(Default)]
pub(crate) struct Catalog {
    items: Vec<Item>,
    /// Messages that were added or loaded since the last step, and may never join the live context.
    recent: Vec<Ordinal>,
}

struct Item {
    info: MessageInfo,
    location: ContentLocation,
    /// Dropped once the message is outside the live context, so that memory stays flat on long runs.
    content: Option<Arc<Message>>,
    live: bool,
}

impl Catalog {
    pub(crate) fn len(&self) -> usize {
        self.items.len()
    }

    pub(super) fn add(
        &mut self,
        message: &Arc<Message>,
        location: ContentLocation,
        preamble: &Preamble,
    ) -> Ordinal {
        let info = MessageInfo::of(message, preamble);
        let ordinal = self.items.len() as Ordinal;
        self.items.push(Item { info, location, content: Some(message.clone()), live: false });
        self.recent.push(ordinal);
        ordinal
    }

    /// The stored result of a call that run `turn` made.
    pub(crate) fn result_of(&self, call: &str, turn: u32) -> Option<Ordinal> {
        let answers = |item: &Item| item.info.result.is_some_and(|(id, _)| id.as_str() == call);
        let found = self.items.iter().rposition(|item| item.location.turn == turn && answers(item));
        found.map(|index| index as Ordinal)
    }

    /// The latest message of run `turn` that has `call`.
    pub(crate) fn proposer_of(&self, call: CallId, turn: u32) -> Option<Ordinal> {
        let own = self.items.iter().enumerate().rev().take_while(|(_, item)| item.location.turn == turn);
        let mut proposers = own.filter(|(_, item)| item.info.calls.iter().any(|info| info.id == call));
        proposers.next().map(|(index, _)| index as Ordinal)
    }

    /// Counts a result as its placeholder from now on.
    pub(super) fn mask(&mut self, ordinal: Ordinal, preamble: &Preamble) {
        let info = &mut self.items[ordinal as usize].info;
        if let Some((call, _)) = info.result {
            info.tokens = tokens_of(&Message::user(placeholder(call, preamble))) as u32;
        }
    }

    pub(crate) fn info(&self, ordinal: Ordinal) -> &MessageInfo {
        &self.items[ordinal as usize].info
    }

    pub(crate) fn tokens(&self, ordinals: &[Ordinal]) -> u64 {
        ordinals.iter().map(|ordinal| u64::from(self.info(*ordinal).tokens)).sum()
    }

    pub(crate) fn bytes(&self, ordinals: &[Ordinal]) -> usize {
        ordinals.iter().map(|ordinal| self.info(*ordinal).bytes as usize).sum()
    }

    /// The content of all `ordinals`, or else where the store has those that are not in memory.
    pub(crate) fn contents(
        &self,
        ordinals: &[Ordinal],
    ) -> Result<Vec<Arc<Message>>, Vec<(Ordinal, ContentLocation)>> {
        let (mut found, mut missing) = (Vec::with_capacity(ordinals.len()), Vec::new());
        for &ordinal in ordinals {
            let item = &self.items[ordinal as usize];
            match &item.content {
                Some(message) => found.push(message.clone()),
                None => missing.push((ordinal, item.location)),
            }
        }
        if missing.is_empty() { Ok(found) } else { Err(missing) }
    }

    /// Takes content that was loaded from the store.
    pub(crate) fn restore(&mut self, messages: Vec<(Ordinal, Arc<Message>)>) {
        for (ordinal, message) in messages {
            self.items[ordinal as usize].content = Some(message);
            self.recent.push(ordinal);
        }
    }

    /// Drops the content of `ordinals`. The store has it.
    pub(crate) fn release(&mut self, ordinals: impl IntoIterator<Item = Ordinal>) {
        for ordinal in ordinals {
            self.items[ordinal as usize].content = None;
        }
    }

    /// Does so for all that was added or loaded recently, but the live context and the `unread`, which the next
    /// request needs.
    pub(super) fn release_recent(&mut self, unread: &[Ordinal]) {
        let (kept, mut released): (Vec<_>, Vec<_>) =
            self.recent.iter().partition(|ordinal| unread.contains(ordinal));
        self.recent = kept;
        released.retain(|ordinal| !self.is_live(*ordinal));
        self.release(released);
    }

    /// The messages whose content is in memory and outside the live context.
    #[cfg(test)]
    pub(crate) fn held_outside_context(&self) -> impl Iterator<Item = Ordinal> {
        let held = self.items.iter().zip(0..).filter(|(item, _)| !item.live && item.content.is_some());
        held.map(|(_, ordinal)| ordinal)
    }

    pub(crate) fn is_live(&self, ordinal: Ordinal) -> bool {
        self.items[ordinal as usize].live
    }

    pub(super) fn set_live(&mut self, ordinal: Ordinal, live: bool) {
        let item = &mut self.items[ordinal as usize];
        item.live = live;
        if !live {
            item.content = None;
        }
    }
}

/// What the model is sent in place of a masked result.
pub(crate) fn placeholder(call: CallId, preamble: &Preamble) -> String {
    if preamble.tools.iter().any(|tool| tool.name == READ_TOOL) {
        format!("[Left out. To see it again, {READ_TOOL} {RESULT_SCHEME}{call}]")
    } else {
        "[Left out.]".to_owned()
    }
}

fn hash<'a>(parts: impl IntoIterator<Item = &'a str>) -> ContentHash {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_be_bytes());
        hasher.update(part);
    }
    let digest = hasher.finalize();
    std::array::from_fn(|index| digest[index])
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
