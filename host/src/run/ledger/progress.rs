//! Notices a model that is getting nowhere.

use turnhost_wire::{CallMeta, Meta, Status, Token};

const STALLED_STEPS_NOTICE: u32 = 8;
const STALLED_STEPS_MAX: u32 = 16;

/// A step makes progress if one of its calls succeeds, and differs in its arguments or its output from
/// those of the last step that made progress.
#[derive(Default)]
pub(crate) struct Progress {
    /// The digests of that step's successful calls and their results.
    successes: Vec<(Token, Token)>,
    pub(crate) stalled_steps: u32,
    /// Whether the model has been told of this stall.
    pub(super) noticed: bool,
}

impl Progress {
    pub(super) fn observe<'a>(&mut self, step: impl Iterator<Item = (&'a CallMeta, &'a Meta)>) {
        let succeeded = |meta: &Meta| meta.result.as_ref().is_some_and(|result| result.status == Status::Ok);
        let successes: Vec<_> = step
            .filter(|(_, result)| succeeded(result))
            .map(|(call, result)| (call.digest, result.digest))
            .collect();
        if successes.iter().all(|success| self.successes.contains(success)) {
            self.stalled_steps += 1;
        } else {
            *self = Self { successes, ..Self::default() };
        }
    }

    pub(super) fn reset(&mut self) {
        *self = Self::default();
    }

    pub(crate) fn needs_notice(&self) -> bool {
        self.stalled_steps >= STALLED_STEPS_NOTICE && !self.noticed
    }

    pub(crate) fn is_stuck(&self) -> bool {
        self.stalled_steps >= STALLED_STEPS_MAX
    }
}
