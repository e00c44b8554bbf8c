//! Accepts connections and speaks HTTP/1.1 on them. `axum::serve` would wait for ever on a silent peer.

use std::{io, net::SocketAddr, pin::pin, time::Duration};

use axum::{Router, serve::Listener};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    task::JoinSet,
};
use tokio_io_timeout::TimeoutStream;
use tokio_util::sync::CancellationToken;

const BACKLOG_MAX: u32 = 4096;
const HEAD_BYTES_MAX: usize = 64 * 1024;
/// Also how long an idle connection stays open. Proxies usually close theirs after 60 s, and must be first.
const HEAD_WAIT_MAX: Duration = Duration::from_secs(75);
/// A client that accepts no bytes for this long is disconnected, which frees whatever its response holds.
const WRITE_WAIT_MAX: Duration = Duration::from_secs(30);
/// Bounds what the kernel holds for a stalled client. A socket is writable again only once a good part of its buffer
/// has drained, so with the usual megabytes a slow client would look stalled.
const SEND_BUFFER_BYTES: u32 = 128 * 1024;
const CLOSE_WAIT_MAX: Duration = Duration::from_secs(5);

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Accepted sockets inherit it.
    socket.set_send_buffer_size(SEND_BUFFER_BYTES)?;
    socket.bind(address)?;
    socket.listen(BACKLOG_MAX)
}

/// Serves on the current `LocalSet` until `closing`, and then gives responses in flight a moment to finish.
pub async fn accept(mut listener: TcpListener, router: Router, closing: CancellationToken) {
    let mut open = JoinSet::new();
    loop {
        tokio::select! {
            // Unlike the listener's own method, this one waits out errors such as a lack of descriptors.
            (stream, _) = Listener::accept(&mut listener) => {
                open.spawn_local(serve_connection(stream, router.clone(), closing.clone()));
            }
            Some(_) = open.join_next() => {}
            () = closing.cancelled() => break,
        }
    }
    drop(listener);
    _ = tokio::time::timeout(CLOSE_WAIT_MAX, async { while open.join_next().await.is_some() {} }).await;
}

async fn serve_connection(stream: TcpStream, router: Router, closing: CancellationToken) {
    // A delta is a few bytes, and must not wait for more.
    _ = stream.set_nodelay(true);
    let mut stream = TimeoutStream::new(stream);
    stream.set_write_timeout(Some(WRITE_WAIT_MAX));
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_WAIT_MAX)
            .max_buf_size(HEAD_BYTES_MAX)
            .serve_connection(TokioIo::new(Box::pin(stream)), TowerToHyperService::new(router))
    );
    match closing.run_until_cancelled(connection.as_mut()).await {
        Some(Ok(())) => {}
        Some(Err(error)) => tracing::debug!(?error, "dropped a connection"),
        None => {
            connection.as_mut().graceful_shutdown();
            _ = connection.await;
        }
    }
}
