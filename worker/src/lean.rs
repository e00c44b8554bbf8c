//! What `lean` does beyond the plain loop. Each decision follows from the context alone, so a restart repeats it.

use turnhost_wire::{Handle, Role};

use crate::blind::Entry;

/// The part of a window that the system prompt, the task, the latest step and the reply are taken to need.
const RESERVED_TOKENS: u32 = 8000;
/// A batch is this share of the rest, within the bounds below.
const BATCHES_PER_WINDOW: u32 = 6;
const BATCH_TOKENS_MIN: u32 = 1000;
const BATCH_TOKENS_MAX: u32 = 16_000;
/// A placeholder is smaller than this, so a result is never masked twice, or for next to no gain.
const RESULT_TOKENS_MIN: u32 = 100;

/// How many tokens of results always stay, and how many are masked at once, in a window of this size.
pub(crate) fn batch_tokens(window: u32) -> u64 {
    let share = window.saturating_sub(RESERVED_TOKENS) / BATCHES_PER_WINDOW;
    share.clamp(BATCH_TOKENS_MIN, BATCH_TOKENS_MAX).into()
}

/// The results to mask before the next model call.
///
/// The newest batch stays, and so does whatever the model has not seen yet. A mask spoils the provider's cache,
/// so older results wait until they make a whole batch.
pub(crate) fn stale_results(context: &[Entry], batch_tokens: u64) -> Vec<Handle> {
    let seen = context.iter().rposition(|entry| entry.handle.role == Role::Assistant).unwrap_or(0);
    let mut stale = Vec::new();
    let mut stale_tokens = 0;
    let mut tail_tokens = 0;
    for (index, entry) in context.iter().enumerate().rev() {
        if entry.handle.role != Role::Tool || entry.tokens < RESULT_TOKENS_MIN {
            continue;
        }
        tail_tokens += u64::from(entry.tokens);
        if index < seen && tail_tokens > batch_tokens {
            stale.push(entry.handle);
            stale_tokens += u64::from(entry.tokens);
        }
    }
    if stale_tokens < batch_tokens {
        stale.clear();
    }
    stale.reverse();
    stale
}

/// Whether the answer that ends `context` came straight after a failed call, and is the first since the user
/// spoke to be questioned.
pub(crate) fn should_verify(context: &[Entry]) -> bool {
    let mut last_results = context.iter().rev().skip(1).take_while(|entry| entry.handle.role == Role::Tool);
    let turn = context.rsplit(|entry| entry.handle.role == Role::User).next().unwrap_or_default();
    let was_questioned = turn
        .windows(2)
        .any(|pair| pair[0].handle.role == Role::Assistant && pair[1].handle.role == Role::Note);
    last_results.any(|result| result.failed) && !was_questioned
}
