//! The host's end of the pipe. The executor runs in someone else's image, so every length and wait is bounded.

use std::{
    io,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use turnhost_contracts::{Error, ErrorCode};

use crate::{
    Ending, Exit, FileError, FileReply, FileRequest, GREETING, Invocation, Ready, Start, Stream, Streams,
    pipe::{Arrival, Pipe},
    protocol::{CONTENT_BYTES_MAX, Request, receive, receive_content},
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const HEARTBEAT_INTERVAL_MIN: Duration = Duration::from_millis(20);
/// How long either end bears the other's silence.
const SILENCE_MAX: Duration = Duration::from_secs(30);
/// For a start, a stop, and a request about one path.
const ANSWER_WAIT_MAX: Duration = Duration::from_secs(60);
/// For a search or a tree request, which may visit every file.
const LONG_WAIT_MAX: Duration = Duration::from_secs(600);
/// For the executor to confirm a kill.
const KILL_WAIT_MAX: Duration = Duration::from_secs(8);
const TEXT_BYTES_MAX: usize = 1024;
const CLOSED: &str = "the session is over";

/// A session at the other end of a pipe. Its methods are those of [`Session`](crate::Session).
///
/// An executor that breaks the protocol or a bound breaks the pipe, and so does dropping the client.
pub struct Client {
    pipe: Arc<Pipe>,
}

impl Client {
    /// Reads the greeting, for which the caller bounds the wait, and starts the session.
    ///
    /// `lease_left` says how much longer commands may live, should this process hang.
    pub async fn connect(
        mut input: impl AsyncRead + Send + Unpin + 'static,
        output: impl AsyncWrite + Send + Unpin + 'static,
        start: Start,
        lease_left: impl Fn() -> Duration + Send + 'static,
    ) -> Result<(Self, Ready), String> {
        read_greeting(&mut input).await?;
        let client = Self { pipe: Arc::default() };
        let pipe = client.pipe.clone();
        tokio::spawn(async move {
            let silent_ms = AtomicU32::new(0);
            let carry = pipe.carry(input, output, |arrival| match arrival {
                Arrival::Heartbeat { .. } => {
                    silent_ms.store(0, Ordering::Relaxed);
                    Ok(())
                }
                Arrival::Request(..) => Err("the executor made a request"),
            });
            tokio::select! {
                () = carry => {}
                reason = send_heartbeats(&pipe, &silent_ms, lease_left) => pipe.fail(reason.to_owned()),
            }
        });
        let ready: Result<Ready, String> = client.ask(&Request::Start(start)).await?;
        Ok((client, ready.map_err(sanitise)?))
    }

    /// Whether the pipe has broken.
    pub fn is_lost(&self) -> bool {
        self.pipe.broken.is_cancelled()
    }

    /// Breaks the pipe, upon which the executor ends.
    pub fn close(&self) {
        self.pipe.fail(CLOSED.to_owned());
    }

    /// Whether the pipe has broken for any reason but [`Client::close`].
    pub fn has_failed(&self) -> bool {
        self.pipe.failure().is_some_and(|reason| reason != CLOSED)
    }

    pub async fn execute(
        &self,
        invocation: Invocation,
        streams: Streams<'_>,
        time_max: Duration,
        kill: &CancellationToken,
    ) -> Result<Ending, Error> {
        let Streams { stdin, stdout, stderr } = streams;
        let request =
            Request::Execute { invocation, has_stdin: stdin.is_some(), has_stderr: stderr.is_some() };
        let [control, stdio, errors] = match self.open(&request) {
            Ok(streams) => streams,
            Err(error) => return Ok(Exit::not_started(&error).into()),
        };
        let (mut answer, mut kill_switch) = tokio::io::split(control);
        let (output, mut input) = tokio::io::split(stdio);
        let kill = kill.child_token();

        let feed = async {
            if let Some(stdin) = stdin {
                // A command is free to leave its input unread.
                _ = tokio::io::copy(stdin, &mut input).await;
                _ = input.shutdown().await;
            }
            std::future::pending().await
        };
        let enforce = async {
            _ = timeout(time_max, kill.cancelled()).await;
            _ = kill_switch.shutdown().await;
            sleep(KILL_WAIT_MAX).await;
            self.pipe.fail("the executor did not confirm a kill".to_owned());
            std::future::pending().await
        };
        let mut nowhere = tokio::io::sink();
        let finish = async {
            tokio::join!(
                receive::<Result<Ending, String>>(&mut answer),
                forward(output, stdout, &kill),
                forward(errors, stderr.unwrap_or(&mut nowhere), &kill),
            )
        };
        let (answered, wrote_output, wrote_errors) = tokio::select! {
            finished = finish => finished,
            never = feed => never,
            never = enforce => never,
        };
        let has_output = wrote_output.map_err(|error| Streams::undelivered("stdout", error))?;
        let has_errors = wrote_errors.map_err(|error| Streams::undelivered("stderr", error))?;
        let reason = match answered {
            Ok(Ok(ending)) if has_output && has_errors => return Ok(sanitise_ending(ending)),
            Ok(Ok(_)) => "the command's output was cut off".to_owned(),
            Ok(Err(message)) => sanitise(message),
            Err(error) => error.to_string(),
        };
        Ok(Exit::Lost { reason: self.lose(reason) }.into())
    }

    pub async fn file(
        &self,
        request: FileRequest,
        content: Vec<u8>,
    ) -> Result<(FileReply, Vec<u8>), FileError> {
        if content.len() > CONTENT_BYTES_MAX {
            return Err(io::Error::from(io::ErrorKind::FileTooLarge).into());
        }
        let (wait_max, bytes_max) = match &request {
            FileRequest::Search(_) => (LONG_WAIT_MAX, CONTENT_BYTES_MAX),
            FileRequest::Tree { step, .. } => (LONG_WAIT_MAX, step.answer_bytes_max()),
            FileRequest::List { .. } => (ANSWER_WAIT_MAX, CONTENT_BYTES_MAX),
            FileRequest::Read { length, .. } => (ANSWER_WAIT_MAX, CONTENT_BYTES_MAX.min(*length as usize)),
            FileRequest::Locate { .. } | FileRequest::Write { .. } => (ANSWER_WAIT_MAX, 0),
        };
        let [mut stream] = self.open(&Request::File(request))?;
        let exchange = async {
            stream.write_all(&content).await?;
            stream.shutdown().await?;
            let reply: Result<FileReply, FileError> = receive(&mut stream).await?;
            let bytes = receive_content(&mut stream, bytes_max).await?;
            Ok(reply.map(|reply| (reply, bytes)))
        };
        match self.within(wait_max, exchange).await.map_err(FileError::Lost)? {
            Err(FileError::Failed(text) | FileError::Lost(text)) => Err(FileError::Failed(sanitise(text))),
            answer => answer,
        }
    }

    /// Waits for a command's next connection to the proxy. Gives `None` once the pipe has broken.
    pub fn accept(
        &self,
    ) -> impl Fn() -> std::pin::Pin<Box<dyn Future<Output = Option<Stream>> + Send>> + use<> {
        let pipe = self.pipe.clone();
        move || {
            let opened = open(&pipe, &Request::Accept);
            Box::pin(async move {
                let [mut stream] = opened.ok()?;
                receive::<()>(&mut stream).await.ok().map(|()| stream)
            })
        }
    }

    /// Files can still be reached afterwards.
    pub async fn stop(&self) -> Result<(), Error> {
        let stopped = self.ask::<Result<(), String>>(&Request::Stop).await;
        let stopped = stopped.and_then(|stopped| stopped.map_err(sanitise));
        stopped.map_err(|reason| Error::new(ErrorCode::SandboxUnavailable, reason))
    }

    fn open<const COUNT: usize>(&self, request: &Request) -> io::Result<[Stream; COUNT]> {
        open(&self.pipe, request)
    }

    async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, String> {
        let exchange = async {
            let [mut stream] = self.open(request)?;
            receive(&mut stream).await
        };
        self.within(ANSWER_WAIT_MAX, exchange).await
    }

    async fn within<T>(
        &self,
        wait_max: Duration,
        exchange: impl Future<Output = io::Result<T>>,
    ) -> Result<T, String> {
        match timeout(wait_max, exchange).await {
            Ok(answer) => answer.map_err(|error| self.lose(error.to_string())),
            Err(_) => Err(self.lose(format!("the executor did not answer in {} s", wait_max.as_secs()))),
        }
    }

    /// Breaks the pipe, and gives the first reason for that.
    fn lose(&self, reason: String) -> String {
        self.pipe.fail(reason);
        sanitise(self.pipe.failure().unwrap_or_default())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.close();
    }
}

fn open<const COUNT: usize>(pipe: &Arc<Pipe>, request: &Request) -> io::Result<[Stream; COUNT]> {
    let streams = pipe.open(&serde_json::to_vec(request)?, request.streams())?;
    streams.try_into().map_err(|_| io::Error::other("a request has the wrong number of streams"))
}

async fn read_greeting(input: &mut (impl AsyncRead + Unpin)) -> Result<(), String> {
    const LINE_BYTES_MAX: usize = 200;
    let mut line = Vec::new();
    while line.len() < LINE_BYTES_MAX
        && line.last() != Some(&b'\n')
        && let Ok(byte) = input.read_u8().await
    {
        line.push(byte);
    }
    match &*String::from_utf8_lossy(&line) {
        GREETING => Ok(()),
        "" => Err("the executor did not start".to_owned()),
        other => Err(sanitise(format!("the executor's first line is {other:?}, and not {GREETING:?}"))),
    }
}

/// Returns why they end. Silence is counted in heartbeats, so that a pause of this process is not taken for it.
async fn send_heartbeats(
    pipe: &Pipe,
    silent_ms: &AtomicU32,
    lease_left: impl Fn() -> Duration,
) -> &'static str {
    loop {
        let life = lease_left().min(SILENCE_MAX);
        if life.is_zero() {
            return "the host's lease ran out";
        }
        pipe.send_heartbeat(life.as_millis() as u32);
        let pause = (life / 4).clamp(HEARTBEAT_INTERVAL_MIN, HEARTBEAT_INTERVAL);
        if u128::from(silent_ms.fetch_add(pause.as_millis() as u32, Ordering::Relaxed))
            > SILENCE_MAX.as_millis()
        {
            return "the executor fell silent";
        }
        sleep(pause).await;
    }
}

/// Copies a command's output, and says whether all of it came. If `to` fails, this fires `kill`.
async fn forward(
    from: impl AsyncRead,
    to: &mut (dyn AsyncWrite + Send + Unpin),
    kill: &CancellationToken,
) -> io::Result<bool> {
    const CHUNK_BYTES: usize = 64 * 1024;
    let mut from = pin!(from);
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    let mut delivered = Ok(());
    loop {
        chunk.clear();
        match from.read_buf(&mut chunk).await {
            Ok(1..) => {}
            end => return delivered.map(|()| end.is_ok()),
        }
        // After a failure the rest is still read, or the executor could not finish.
        if delivered.is_ok() {
            delivered = async { to.write_all(&chunk).await.and(to.flush().await) }.await;
        }
        if delivered.is_err() {
            kill.cancel();
        }
        // A flood must leave time for the timeout and for other runs.
        tokio::task::consume_budget().await;
    }
}

/// Truncates an executor's text, and keeps it from being taken for a shortage of the host's own.
fn sanitise(text: String) -> String {
    crate::shortage::disguise(&text[..text.floor_char_boundary(TEXT_BYTES_MAX)])
}

fn sanitise_ending(ending: Ending) -> Ending {
    let exit = match ending.exit {
        // A code that wraps to 0 as a byte must not pass for success.
        Exit::Code(code) => Exit::Code(if (0..=255).contains(&code) { code } else { 255 }),
        Exit::NotStarted { code, reason } => {
            Exit::NotStarted { code: code.clamp(126, 127), reason: sanitise(reason) }
        }
        Exit::Lost { reason } => Exit::Lost { reason: sanitise(reason) },
        killed @ Exit::Killed { .. } => killed,
    };
    Ending { exit, limit: ending.limit.map(sanitise), ..ending }
}
