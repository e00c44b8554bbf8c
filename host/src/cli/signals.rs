//! SIGINT and SIGTERM, as requests to stop.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use turnhost::{Error, ErrorCode};

use super::{CANCELLED, keyboard};

/// Some programs signal both a process and its group. Signals this close together count as one.
const REPEAT_WINDOW: Duration = Duration::from_secs(2);

/// Fires at the first SIGINT or SIGTERM. A later one ends the process, and the run can then be resumed.
pub fn stop_at_signal() -> Result<CancellationToken, Error> {
    stop_at_signal_until(CancellationToken::new())
}

/// The same, until `done`. From then on, signals do nothing unless something else listens for them.
pub fn stop_at_signal_until(done: CancellationToken) -> Result<CancellationToken, Error> {
    let mut signals = signals().map_err(cannot_catch)?;
    let stop = CancellationToken::new();
    let on_signal = stop.clone();
    tokio::spawn(done.run_until_cancelled_owned(async move {
        signals.next().await;
        on_signal.cancel();
        let _ = tokio::time::timeout(REPEAT_WINDOW, async { while signals.next().await.is_some() {} }).await;
        signals.next().await;
        keyboard::by_line();
        std::process::exit(CANCELLED.into());
    }));
    Ok(stop)
}

pub fn cannot_catch(error: std::io::Error) -> Error {
    Error::new(ErrorCode::Internal, format!("cannot catch signals: {error}"))
}

fn signals() -> std::io::Result<impl futures_util::Stream<Item = ()> + Unpin> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(futures_util::stream::poll_fn(move |context| match interrupt.poll_recv(context) {
        std::task::Poll::Pending => terminate.poll_recv(context),
        ready => ready,
    }))
}
