//! Keeps a call from beginning while the sandbox's place is out of reach.
//!
//! The run parks instead. The call has then neither failed nor used up its approval, and begins when the run resumes.

use turnhost_contracts::{Error, ErrorCode, ParkReason};

use super::{Action, Machine};
use crate::tool::Effect;

/// What is known of the way to the sandbox.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum SandboxCheck {
    /// Nothing, since the pipe may have broken during the last call or after it.
    #[default]
    Due,
    InFlight,
    Passed,
}

impl Machine {
    /// Whether a call may start as far as the sandbox goes. If that takes a check, this asks for one.
    pub(super) fn sandbox_is_in_reach(&mut self, effect: Effect) -> bool {
        if self.ledger.run.setup.driver.is_none() || effect == Effect::Outside {
            return true;
        }
        if self.sandbox_check == SandboxCheck::Due {
            self.sandbox_check = SandboxCheck::InFlight;
            self.act(Action::ReachSandbox);
        }
        self.sandbox_check == SandboxCheck::Passed
    }

    /// A run that is to stop does not wait for that.
    pub(super) fn waits_for_the_sandbox(&self) -> bool {
        self.sandbox_check == SandboxCheck::InFlight && self.halt.is_none()
    }

    /// The pipe may have broken during a call, so the next call needs a new check.
    pub(super) fn expire_sandbox_check(&mut self) {
        if self.sandbox_check == SandboxCheck::Passed {
            self.sandbox_check = SandboxCheck::Due;
        }
    }

    pub(super) fn on_sandbox_reached(&mut self, reached: Result<(), String>) {
        match reached {
            Ok(()) => self.sandbox_check = SandboxCheck::Passed,
            Err(cause) => {
                self.sandbox_check = SandboxCheck::Due;
                let message = format!("{cause}. Resume the run once its sandbox can be reached");
                self.park(ParkReason::Sandbox, Error::new(ErrorCode::SandboxUnavailable, message));
            }
        }
    }
}
