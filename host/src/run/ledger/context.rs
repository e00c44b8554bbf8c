//! The live context: which messages the model sees, whether a list is a conversation, and how large it is.

use std::{collections::HashSet, ops::Range};

use turnhost_contracts::{
    Role,
    record::{Ordinal, Preamble},
};

use super::catalog::{BYTES_PER_TOKEN, Catalog, json_bytes};
use crate::run::conversation::{Shape, check_conversation};

/// No tokeniser needs this many times fewer tokens than we estimate. A server that says so has cut the prompt.
const PLAUSIBLE_RATIO_MAX: u64 = 3;
/// Nor does any need more than this many times as many, so one wild count cannot spoil later estimates.
pub(super) const DENSITY_MAX: u64 = 3;
const TOOL_OVERHEAD_TOKENS: u64 = 12;

pub(crate) struct Context {
    messages: Vec<Ordinal>,
    /// What the user has said in this run, or the summaries that quote it. No list may drop these.
    pub(crate) pinned: Vec<Ordinal>,
    /// The messages that were produced after a different prefix than they have now.
    rebased: Range<usize>,
    /// The messages whose images or reasoning the model's provider has refused.
    pub(crate) omitted: HashSet<Ordinal>,
    /// The results for which a placeholder is sent.
    pub(crate) masked: HashSet<Ordinal>,
    preamble_tokens: u64,
    /// Our estimate of the latest request, and what the provider counted.
    measured: Option<(u64, u64)>,
}

impl Context {
    pub(super) fn new(preamble: &Preamble) -> Self {
        let mut context = Self {
            messages: Vec::new(),
            pinned: Vec::new(),
            rebased: 0..0,
            omitted: HashSet::new(),
            masked: HashSet::new(),
            preamble_tokens: 0,
            measured: None,
        };
        context.change_preamble(preamble);
        context
    }

    pub(crate) fn messages(&self) -> &[Ordinal] {
        &self.messages
    }

    pub(super) fn change_preamble(&mut self, preamble: &Preamble) {
        self.preamble_tokens = preamble_tokens(preamble);
        self.rebase();
        self.measured = None;
    }

    pub(super) fn mask(&mut self, results: &[Ordinal], catalog: &mut Catalog, preamble: &Preamble) {
        for result in results {
            self.masked.insert(*result);
            catalog.mask(*result, preamble);
        }
        // What comes before the first placeholder still has its prefix.
        let first = self.messages.iter().position(|message| self.masked.contains(message)).unwrap_or(0);
        let start = if self.rebased.is_empty() { first } else { self.rebased.start.min(first) };
        self.rebased = start..self.messages.len();
    }

    /// Notes that every message so far was produced after a different prefix than it has now.
    pub(super) fn rebase(&mut self) {
        self.rebased = 0..self.messages.len();
    }

    pub(super) fn push(&mut self, ordinal: Ordinal, catalog: &mut Catalog) {
        self.messages.push(ordinal);
        catalog.set_live(ordinal, true);
    }

    /// Takes the list of a model call that succeeded.
    pub(super) fn advance(
        &mut self,
        keep: usize,
        append: &[Ordinal],
        counted: Option<u64>,
        catalog: &mut Catalog,
    ) {
        self.rebased = self.rebased_in(keep, keep + append.len());
        let staying: HashSet<_> = append.iter().collect();
        for dropped in self.messages.drain(keep.min(self.messages.len())..) {
            if !staying.contains(&dropped) {
                catalog.set_live(dropped, false);
            }
        }
        for ordinal in append {
            self.push(*ordinal, catalog);
        }
        let estimated = self.preamble_tokens + catalog.tokens(&self.messages);
        self.measured =
            counted.filter(|counted| Self::is_plausible(estimated, *counted)).map(|n| (estimated, n));
    }

    pub(super) fn compact(&mut self, replaced: &[Ordinal], summary: Ordinal, catalog: &mut Catalog) {
        let (mut rest, position) = self.without(replaced);
        rest.insert(position, summary);
        for ordinal in replaced {
            catalog.set_live(*ordinal, false);
        }
        catalog.set_live(summary, true);
        if self.pinned.extract_if(.., |ordinal| replaced.contains(ordinal)).count() > 0 {
            self.pinned.push(summary);
        }
        self.measured =
            self.measured.map(|(estimated, counted)| (estimated, counted.min(estimated * DENSITY_MAX)));
        self.rebased = 0..rest.len();
        self.messages = rest;
    }

    /// What remains without `replaced`, and where in that the last of them stood.
    pub(crate) fn without(&self, replaced: &[Ordinal]) -> (Vec<Ordinal>, usize) {
        let replaced: HashSet<_> = replaced.iter().collect();
        let rest: Vec<_> =
            self.messages.iter().filter(|ordinal| !replaced.contains(ordinal)).copied().collect();
        let after = self.messages.iter().rev().take_while(|ordinal| !replaced.contains(ordinal)).count();
        let position = rest.len() - after;
        (rest, position)
    }

    /// Which messages are rebased in a list of `length` that shares `keep` with the context.
    pub(crate) fn rebased_in(&self, keep: usize, length: usize) -> Range<usize> {
        if keep < self.messages.len() { 0..length } else { self.rebased.clone() }
    }

    /// Whether `list`, which shares its first `keep` messages with the context, is a valid conversation.
    /// The context is one, so only what follows the last complete step in those is checked.
    pub(crate) fn accepts(&self, list: &[Ordinal], keep: usize, catalog: &Catalog) -> bool {
        let role = |ordinal: &Ordinal| catalog.info(*ordinal).role;
        let dropped: HashSet<_> = self.messages[keep..].iter().collect();
        let mut added = HashSet::new();

        let last_step = list[..keep].iter().rposition(|ordinal| role(ordinal) != Role::Tool).unwrap_or(0);
        list[keep..].iter().all(|new| added.insert(new) && (!catalog.is_live(*new) || dropped.contains(new)))
            && self.pinned.iter().all(|ordinal| !dropped.contains(ordinal) || added.contains(ordinal))
            && list.last().is_some_and(|last| role(last) != Role::Assistant)
            && Self::is_conversation(&list[last_step..], last_step == 0, catalog)
    }

    /// Whether `list` is a valid part of a conversation, and with `is_start` a valid first part.
    pub(crate) fn is_conversation(list: &[Ordinal], is_start: bool, catalog: &Catalog) -> bool {
        let shapes = list.iter().map(|ordinal| catalog.info(*ordinal)).map(|info| Shape {
            role: info.role,
            calls: info.calls.iter().map(|call| call.id),
            answers: info.result.map(|(call, _)| call),
        });
        check_conversation(shapes, is_start).is_ok()
    }

    /// Our own estimate of a request whose messages have `tokens`.
    pub(crate) fn estimate(&self, tokens: u64) -> u64 {
        self.preamble_tokens + tokens
    }

    /// That estimate, scaled by how the provider's latest count compared with ours.
    pub(crate) fn scaled(&self, tokens: u64) -> u64 {
        self.scale(self.estimate(tokens))
    }

    /// The provider's latest count.
    pub(crate) fn counted(&self) -> Option<u64> {
        self.measured.map(|(_, counted)| counted)
    }

    pub(crate) fn scale(&self, estimate: u64) -> u64 {
        let Some((estimated, counted)) = self.measured else { return estimate };
        estimate.saturating_mul(counted.min(estimated * DENSITY_MAX)) / estimated.max(1)
    }

    /// The size of a request that extends the latest one: the provider's count, and our estimate of the rest.
    /// New text may be denser than what was counted, so it gets no discount.
    pub(crate) fn size(&self, tokens: u64) -> u64 {
        let extended = self.measured.and_then(|(estimated, counted)| {
            Some(counted.saturating_add(self.estimate(tokens).checked_sub(estimated)?))
        });
        self.scaled(tokens).max(extended.unwrap_or(0))
    }

    pub(crate) fn is_plausible(estimated: u64, counted: u64) -> bool {
        counted >= estimated / PLAUSIBLE_RATIO_MAX
    }
}

pub(super) fn preamble_tokens(preamble: &Preamble) -> u64 {
    json_bytes(preamble) as u64 / BYTES_PER_TOKEN + TOOL_OVERHEAD_TOKENS * preamble.tools.len() as u64
}
