//! SIGINT and SIGTERM, as requests to stop.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use turnhost::{Error, ErrorCode};

use super::CANCELLED;

/// Fires at the first SIGINT or SIGTERM.
pub fn stop_at_signal() -> Result<CancellationToken, Error> {
    let (mut signalled, stop) = (watch_signals()?, CancellationToken::new());
    let on_signal = stop.clone();
    tokio::spawn(async move { signalled.wait_for(|signalled| *signalled).await.map(|_| on_signal.cancel()) });
    Ok(stop)
}

/// Turns true at the first SIGINT or SIGTERM. A later one ends the process, and the run can then be resumed.
pub fn watch_signals() -> Result<watch::Receiver<bool>, Error> {
    let (sender, receiver) = watch::channel(false);
    let mut signal = signals()
        .map_err(|error| Error::new(ErrorCode::Internal, format!("cannot catch signals: {error}")))?;
    tokio::spawn(async move {
        signal.next().await;
        sender.send_replace(true);
        // Some programs signal both a process and its group, which is one request and not two.
        let _ =
            tokio::time::timeout(Duration::from_secs(2), async { while signal.next().await.is_some() {} })
                .await;
        signal.next().await;
        std::process::exit(CANCELLED.into());
    });
    Ok(receiver)
}

#[cfg(unix)]
fn signals() -> std::io::Result<impl futures_util::Stream<Item = ()> + Unpin> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(futures_util::stream::poll_fn(move |context| match interrupt.poll_recv(context) {
        std::task::Poll::Pending => terminate.poll_recv(context),
        ready => ready,
    }))
}

#[cfg(windows)]
fn signals() -> std::io::Result<impl futures_util::Stream<Item = ()> + Unpin> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(futures_util::stream::poll_fn(move |context| interrupt.poll_recv(context)))
}
