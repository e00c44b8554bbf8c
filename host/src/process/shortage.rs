//! Waits when the host is short of descriptors, memory or processes.
//!
//! That is the host's own trouble, and neither a tool's result nor a worker's fault.

use std::{fmt::Display, time::Duration};

use tokio_util::sync::CancellationToken;
pub(crate) use turnhost_executor::shortage::{disguise, is_shortage, optional};

const PAUSE_MIN: Duration = Duration::from_millis(10);
pub(crate) const PAUSE_MAX: Duration = Duration::from_millis(250);

/// Repeats `attempt` to start `what` for as long as it fails of a shortage. A failed attempt must have no effect.
pub(crate) async fn retry<T, E: Display, F: Future<Output = Result<T, E>>>(
    what: &str,
    attempt: impl FnMut() -> F,
) -> Result<T, E> {
    retry_until(&CancellationToken::new(), what, attempt).await
}

/// Like [`retry`]. After `cancel` it returns the last shortage, and it never interrupts an attempt.
pub(crate) async fn retry_until<T, E: Display, F: Future<Output = Result<T, E>>>(
    cancel: &CancellationToken,
    what: &str,
    mut attempt: impl FnMut() -> F,
) -> Result<T, E> {
    let mut pause = PAUSE_MIN;
    loop {
        let error = match attempt().await {
            Err(error) if is_shortage(&error) => error,
            result => return result,
        };
        if pause == PAUSE_MIN {
            warn(what, &error);
        }
        if cancel.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
            return Err(error);
        }
        pause = PAUSE_MAX.min(pause * 2);
    }
}

/// Says that the host begins to wait.
pub(crate) fn warn(what: &str, error: &impl Display) {
    tracing::warn!(
        "the host is short of descriptors, memory or processes, and waits to start {what}; raise its limits, or \
         drive fewer runs at once: {error}"
    );
}
