//! The executor's end of the pipe: it serves one session.

use std::{io, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpListener,
    sync::{mpsc, watch},
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;
use turnhost_contracts::Error;

use crate::{
    CopyInfo, FileRequest, GREETING, Invocation, Ready, Session, Start, Stream, Streams,
    pipe::{Arrival, Pipe},
    protocol::{CONTENT_BYTES_MAX, Request, receive_content, send},
};

/// How long an executor waits for its first heartbeat.
const FIRST_HEARTBEAT_WAIT: Duration = Duration::from_secs(60);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A session that has started.
pub struct Opened {
    pub session: Box<dyn Session>,
    /// Where commands connect to the proxy.
    pub listener: Option<TcpListener>,
    pub copy: Option<CopyInfo>,
}

/// Serves the session that `open` gives, until the pipe breaks or heartbeats stop. It then stops the session.
pub async fn serve(
    input: impl AsyncRead + Unpin,
    mut output: impl AsyncWrite + Unpin,
    open: impl AsyncFnOnce(Start) -> Result<Opened, Error>,
) -> io::Result<()> {
    output.write_all(GREETING.as_bytes()).await?;
    output.flush().await?;
    let pipe = Arc::new(Pipe::default());
    let (requests, mut inbox) = mpsc::unbounded_channel();
    let (deadline, expiry) = watch::channel(Instant::now() + FIRST_HEARTBEAT_WAIT);
    let carry = pipe.carry(input, output, |arrival| match arrival {
        Arrival::Heartbeat { ms } => {
            deadline.send_replace(Instant::now() + Duration::from_millis(ms.into()));
            pipe.send_heartbeat(ms);
            Ok(())
        }
        Arrival::Request(json, streams) => {
            let request: Request = serde_json::from_slice(json).map_err(|_| "a request is malformed")?;
            if streams.len() != usize::from(request.streams()) {
                return Err("a request has the wrong number of streams");
            }
            requests.send((request, streams)).map_err(|_| "the session is over")
        }
    });
    let mut started = None;
    let dispatch = async {
        let Some((Request::Start(start), mut streams)) = inbox.recv().await else {
            return Err(io::Error::other("the first request is not a start"));
        };
        let opened = match open(start).await {
            Ok(opened) => started.insert(Arc::new(opened)),
            Err(error) => {
                send(&mut streams[0], &Err::<Ready, _>(error.message)).await?;
                // The host closes the pipe once it has read that.
                return std::future::pending().await;
            }
        };
        let address = opened.listener.as_ref().map(TcpListener::local_addr).transpose()?;
        let ready = Ready { port: address.map(|address| address.port()), copy: opened.copy.clone() };
        send(&mut streams[0], &Ok::<_, String>(ready)).await?;
        while let Some((request, streams)) = inbox.recv().await {
            tokio::spawn(answer(opened.clone(), request, streams));
        }
        Ok(())
    };
    let served = tokio::select! {
        () = carry => Ok(()),
        () = expire(expiry) => Err(io::Error::other("the host's heartbeats stopped")),
        dispatched = dispatch => dispatched,
    };
    pipe.fail("the session is over".to_owned());
    if let Some(opened) = started {
        opened.session.stop().await.map_err(io::Error::other)?;
    }
    served
}

async fn expire(mut deadline: watch::Receiver<Instant>) {
    loop {
        let at = *deadline.borrow_and_update();
        tokio::select! {
            biased;
            Ok(()) = deadline.changed() => {}
            () = sleep_until(at) => return,
        }
    }
}

/// An error means that the host has given the request up.
async fn answer(opened: Arc<Opened>, request: Request, mut streams: Vec<Stream>) -> io::Result<()> {
    let session = &*opened.session;
    let mut first = streams.remove(0);
    match request {
        Request::Execute { invocation, has_stdin, has_stderr } => {
            let ending = execute(session, &invocation, &mut first, streams, has_stdin, has_stderr).await?;
            send(&mut first, &ending.map_err(|error| error.message)).await
        }
        Request::File(request) => {
            let content = receive_content(&mut first, CONTENT_BYTES_MAX).await?;
            // A search that nobody waits for any more would go on until the session ends.
            let is_search = matches!(request, FileRequest::Search(_));
            let served = tokio::select! {
                served = session.file(request, content) => served,
                () = first.closed(), if is_search => return Ok(()),
            };
            let (reply, bytes) = match served {
                Ok((reply, bytes)) => (Ok(reply), bytes),
                Err(error) => (Err(error), Vec::new()),
            };
            send(&mut first, &reply).await?;
            first.write_all(&bytes).await?;
            first.shutdown().await
        }
        Request::Accept => {
            let listener = opened.listener.as_ref().ok_or(io::ErrorKind::NotConnected)?;
            let mut connection = loop {
                match listener.accept().await {
                    Ok((connection, _)) => break connection,
                    // It is out of descriptors, or the client has already left.
                    Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
                }
            };
            _ = connection.set_nodelay(true);
            send(&mut first, &()).await?;
            // The host may close the stream right after its last bytes, which must still be delivered.
            let (mut from_host, mut to_host) = tokio::io::split(first);
            let (mut from_command, mut to_command) = connection.split();
            let upload = async {
                _ = tokio::io::copy(&mut from_command, &mut to_host).await;
                _ = to_host.shutdown().await;
                Ok(())
            };
            let download = async {
                tokio::io::copy(&mut from_host, &mut to_command).await?;
                to_command.shutdown().await
            };
            tokio::try_join!(upload, download).map(drop)
        }
        Request::Stop => send(&mut first, &session.stop().await.map_err(|error| error.message)).await,
        Request::Start(_) => Err(io::Error::other("the session has started already")),
    }
}

async fn execute(
    session: &dyn Session,
    invocation: &Invocation,
    control: &mut Stream,
    mut streams: Vec<Stream>,
    has_stdin: bool,
    has_stderr: bool,
) -> io::Result<Result<crate::Ending, Error>> {
    let (mut stdin, mut stdout) = tokio::io::split(streams.remove(0));
    let mut stderr = streams.remove(0);
    let streams = Streams {
        stdin: if has_stdin { Some(&mut stdin) } else { None },
        stdout: &mut stdout,
        stderr: if has_stderr { Some(&mut stderr) } else { None },
    };
    let kill = CancellationToken::new();
    let kill_on_request = async {
        _ = control.read_u8().await;
        kill.cancel();
        std::future::pending().await
    };
    let ending = tokio::select! {
        ending = session.execute(invocation, streams, Duration::MAX, &kill) => ending,
        never = kill_on_request => never,
    };
    stdout.shutdown().await?;
    stderr.shutdown().await?;
    Ok(ending)
}
