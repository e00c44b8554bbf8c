//! Time, as the journal and the state machine count it.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;
use turnhost_contracts::record::Millis;

/// The time of day.
pub(crate) fn now() -> Millis {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as Millis)
}

/// The time of day when a drive began, plus steady time since. Setting the system's clock moves no deadline.
pub(super) struct Clock {
    origin: Instant,
    origin_ms: Millis,
}

impl Clock {
    pub(super) fn start() -> Self {
        Self { origin: Instant::now(), origin_ms: now() }
    }

    pub(super) fn now(&self) -> Millis {
        self.origin_ms + self.origin.elapsed().as_millis() as Millis
    }

    pub(super) fn instant(&self, at: Millis) -> Instant {
        self.origin + Duration::from_millis(at.saturating_sub(self.origin_ms))
    }
}
