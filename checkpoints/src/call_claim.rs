//! Claims on deferred calls, which keep two clients from running the same call.
//!
//! A claim is not in the journal. All that a run hears of one is [`Mail::expired_claim`](crate::Mail::expired_claim).

use turnhost_contracts::CallId;

/// A client's lease on running a deferred call.
#[derive(Clone, Debug)]
pub struct CallClaim {
    /// The call.
    pub call: CallId,
    /// The client's name for this claim. Claiming again with the same name renews it.
    pub name: String,
    /// How long it lasts, by the store's clock.
    pub duration_ms: u32,
    /// Whether the call is free again once the claim expires. Otherwise its outcome is unknown then.
    pub replay_safe: bool,
}

/// What became of a [`CallClaim`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallClaimed {
    /// It is on disk.
    Yes,
    /// The call has another claim.
    Taken,
    /// The call has its result.
    Answered,
    /// The run is over, or is being cancelled.
    Finished,
}
