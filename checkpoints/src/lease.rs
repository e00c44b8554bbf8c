//! The right to drive a run.

use std::sync::{Mutex, PoisonError};

use turnhost_contracts::{Error, ErrorCode, RunId};

/// The right to drive one run. It ends with the commit that stops or queues the run, or when it is dropped.
pub struct Lease {
    /// The run.
    pub run: RunId,
    /// Rises with each claim. Every write proves that it has the latest.
    pub(crate) epoch: i64,
    pub(crate) release: Release,
}

impl Lease {
    pub(crate) fn lost(&self) -> Error {
        let message = format!(
            "this host has lost its hold on run {0}, and has let go of it. Another host may have taken over; \
             see `turnhost show {0}`",
            self.run
        );
        Error::new(ErrorCode::LeaseLost, message)
    }
}

/// Tells the store, when it is dropped, that a run has no driver any more.
pub(crate) struct Release(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Release {
    pub(crate) fn new(tell: impl FnOnce() + Send + 'static) -> Self {
        Self(Mutex::new(Some(Box::new(tell))))
    }

    /// The store knows already.
    pub(crate) fn dismiss(&self) {
        self.take();
    }

    fn take(&self) -> Option<Box<dyn FnOnce() + Send>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        if let Some(tell) = self.take() {
            tell();
        }
    }
}
