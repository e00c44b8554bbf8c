//! Notices a model that is getting nowhere.

use std::collections::HashSet;

use turnhost_contracts::ToolStatus;

use super::catalog::{CallInfo, ContentHash, MessageInfo};

const STALLED_STEPS_NOTICE: u32 = 8;
const STALLED_STEPS_MAX: u32 = 16;

/// Counts the steps since the last one that made progress.
///
/// A step makes progress if one of its calls succeeds, and differs in its arguments or its output from
/// those of the last step that made progress. A loop with grants also makes progress with new text, and with new uses
/// of its own tools.
#[derive(Default)]
pub(crate) struct StallDetector {
    /// The hashes of that step's successful calls and their results.
    successes: Vec<(ContentHash, ContentHash)>,
    /// The hashes of such texts and uses so far.
    seen: HashSet<ContentHash>,
    pub(crate) stalled_steps: u32,
    /// Whether the latest step is among them. A loop with grants may settle its calls one at a time.
    is_counted: bool,
    /// Whether the model has been told of this stall.
    pub(super) notified: bool,
}

impl StallDetector {
    pub(super) fn observe<'a>(&mut self, step: impl Iterator<Item = (&'a CallInfo, &'a MessageInfo)>) {
        let successes: Vec<_> = step
            .filter(|(_, result)| matches!(result.result, Some((_, ToolStatus::Ok))))
            .map(|(call, result)| (call.hash, result.hash))
            .collect();
        if successes.iter().all(|success| self.successes.contains(success)) {
            self.stall();
        } else {
            self.successes = successes;
            self.progress();
        }
    }

    /// Takes a reply to a loop with grants. Its calls to the host's tools are judged by their results.
    pub(super) fn observe_reply(&mut self, reply: &MessageInfo) {
        let own_calls = reply.calls.iter().filter(|call| call.tool.is_none()).map(|call| call.hash);
        let is_new = self.observe_work(own_calls.chain(reply.calls.is_empty().then_some(reply.hash)));
        if !is_new && reply.calls.iter().all(|call| call.tool.is_none()) {
            self.stall();
        }
    }

    /// Takes the hashes of what a loop has done without the host's tools, and says whether any is new.
    pub(super) fn observe_work(&mut self, hashes: impl IntoIterator<Item = ContentHash>) -> bool {
        let known = self.seen.len();
        self.seen.extend(hashes);
        let is_new = self.seen.len() > known;
        if is_new {
            self.progress();
        }
        is_new
    }

    pub(super) fn begin_step(&mut self) {
        self.is_counted = false;
    }

    fn stall(&mut self) {
        self.stalled_steps += u32::from(!std::mem::replace(&mut self.is_counted, true));
    }

    fn progress(&mut self) {
        self.stalled_steps = 0;
        self.notified = false;
    }

    pub(crate) fn needs_notice(&self) -> bool {
        self.stalled_steps >= STALLED_STEPS_NOTICE && !self.notified
    }

    pub(crate) fn is_stuck(&self) -> bool {
        self.stalled_steps >= STALLED_STEPS_MAX
    }
}
