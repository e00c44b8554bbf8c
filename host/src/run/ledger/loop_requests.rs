//! The model requests that a loop with grants has made in this run: what it wrote, and what each key got.

use std::collections::{HashMap, VecDeque};

use sha2::{Digest, Sha256};
use turnhost_contracts::{
    Usage,
    record::{CutOff, LoopRequest, Ordinal, Part, Piece},
};

/// A request may be recorded as a change to the latest one of so many conversations.
const CONVERSATIONS_MAX: usize = 16;

/// What a key was answered with.
pub(crate) enum Stored {
    Reply { message: Ordinal, usage: Usage, cut: Option<CutOff> },
    Input(Vec<Ordinal>),
}

/// A request in full.
struct Conversation {
    model: Option<String>,
    header: Vec<u32>,
    messages: Vec<Part>,
    /// How many leading messages were produced after a different prefix than they have here.
    rebased: usize,
}

#[derive(Default)]
pub(crate) struct LoopRequests {
    /// The number of each piece, by its hash. The loop sends the pieces again, so they need not be kept.
    pieces: HashMap<[u8; 32], u32>,
    /// In the order of their answers.
    pub(crate) keys: Vec<String>,
    stored: HashMap<String, Stored>,
    /// The run's replies to such requests.
    pub(crate) replies: Vec<Ordinal>,
    /// The request that awaits its reply, with its key.
    pending: Option<(String, Conversation)>,
    /// Each with its reply, the latest first.
    conversations: VecDeque<(Ordinal, Conversation)>,
    /// How often keys have been forgotten, so that one which is used again gives other call ids.
    pub(crate) generation: u32,
    /// Whether any key of this generation has given a call its id.
    pub(super) has_minted: bool,
    /// How long the live context was when the loop began.
    pub(crate) opening: usize,
}

impl LoopRequests {
    pub(crate) fn stored(&self, key: &str) -> Option<&Stored> {
        self.stored.get(key)
    }

    /// Gives the number of `piece`, and adds it to `new` unless the journal or that list has it.
    pub(crate) fn number(&self, piece: Piece, new: &mut NewPieces) -> u32 {
        let hash = hash(&piece);
        let next = (self.pieces.len() + new.pieces.len()) as u32;
        self.pieces.get(&hash).copied().unwrap_or_else(|| {
            *new.numbers.entry(hash).or_insert_with(|| {
                new.pieces.push(piece);
                next
            })
        })
    }

    /// The request as a change to the conversation with which it shares the most.
    pub(crate) fn describe(&self, model: Option<String>, header: Vec<u32>, messages: &[Part]) -> LoopRequest {
        let shared = self.conversations.iter().map(|(reply, earlier)| {
            (earlier.messages.iter().zip(messages).take_while(|(a, b)| a == b).count(), *reply)
        });
        let (keep, extends) = shared.filter(|(keep, _)| *keep > 0).max().unzip();
        let keep = keep.unwrap_or(0);
        LoopRequest { model, header, extends, keep: keep as u32, append: messages[keep..].to_vec() }
    }

    /// How many leading messages of the pending request are rebased.
    pub(crate) fn rebased(&self) -> usize {
        self.pending.as_ref().map_or(0, |(_, request)| request.rebased)
    }

    pub(super) fn requested(&mut self, request: &LoopRequest, key: &str, pieces: &[Piece]) {
        for piece in pieces {
            self.pieces.insert(hash(piece), self.pieces.len() as u32);
        }
        let earlier = self.conversations.iter().position(|(reply, _)| Some(*reply) == request.extends);
        let kept =
            earlier.and_then(|index| self.conversations[index].1.messages.get(..request.keep as usize));
        let messages = [kept.unwrap_or_default(), &request.append].concat();
        // A conversation that goes on from its reply takes the place of its earlier state.
        let continued = earlier.filter(|index| {
            let (reply, earlier) = &self.conversations[*index];
            earlier.messages.len() == request.keep as usize
                && request.append.first() == Some(&Part::Stored(*reply))
        });
        let rebased = match continued.map(|index| &self.conversations[index].1) {
            Some(earlier) if (&earlier.model, &earlier.header) == (&request.model, &request.header) => {
                earlier.rebased
            }
            _ => messages.len(),
        };
        if let Some(earlier) = continued.and_then(|index| self.conversations.remove(index)) {
            self.conversations.push_back(earlier);
        }
        let (model, header) = (request.model.clone(), request.header.clone());
        self.pending = Some((key.to_owned(), Conversation { model, header, messages, rebased }));
    }

    pub(super) fn answered(&mut self, message: Ordinal, usage: Usage, cut: Option<CutOff>) {
        let Some((key, request)) = self.pending.take() else { return };
        self.store(key, Stored::Reply { message, usage, cut });
        self.replies.push(message);
        self.has_minted = true;
        self.conversations.truncate(CONVERSATIONS_MAX - 1);
        self.conversations.push_front((message, request));
    }

    pub(super) fn store(&mut self, key: String, answer: Stored) {
        self.keys.push(key.clone());
        self.stored.insert(key, answer);
    }

    /// Another worker goes on from the live context, which has so many `messages`.
    pub(super) fn forget_keys(&mut self, messages: usize) {
        self.generation += u32::from(std::mem::take(&mut self.has_minted));
        self.keys.clear();
        self.stored.clear();
        self.replies.clear();
        self.opening = messages;
    }
}

/// The pieces of one request that the journal does not have yet.
#[derive(Default)]
pub(crate) struct NewPieces {
    numbers: HashMap<[u8; 32], u32>,
    pub(crate) pieces: Vec<Piece>,
}

fn hash(piece: &Piece) -> [u8; 32] {
    Sha256::digest(serde_json::to_vec(piece).expect("a piece always serialises")).into()
}
