//! The host's own reasons to stop a run.

use turnhost_contracts::{Error, ParkReason, record::Millis};
use turnhost_wire::RefusalCode;

#[derive(Clone)]
pub(super) enum Halt {
    Park { reason: ParkReason, error: Error, retry_at: Option<Millis> },
    Fail(Error),
    Cancel,
}

impl Halt {
    pub(super) fn refusal(&self) -> RefusalCode {
        if self.is_final() { RefusalCode::Failed } else { RefusalCode::Parked }
    }

    pub(super) fn is_final(&self) -> bool {
        !matches!(self, Self::Park { .. })
    }

    /// A halt is replaced only by a more severe one.
    pub(super) fn severity(&self) -> u8 {
        match self {
            Self::Park { .. } => 0,
            Self::Fail(_) => 1,
            Self::Cancel => 2,
        }
    }
}
