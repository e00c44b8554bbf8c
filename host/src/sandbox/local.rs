//! A session on this machine. Commands get pipes, and file requests are served in this process, so that a run with
//! no command starts no process.

use std::{
    io,
    os::fd::OwnedFd,
    path::Path,
    pin::pin,
    sync::{Arc, LazyLock},
    time::Duration,
};

use async_trait::async_trait;
use tokio::{
    io::{AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::unix::pipe,
};
use tokio_util::sync::CancellationToken;
use turnhost_contracts::{Error, ErrorCode};
use turnhost_executor::{
    Ending, Exit, FileError, FileReply, FileRequest, Files, Invocation, Program, Session, Streams,
};

use super::{
    Spec,
    errors::unavailable,
    platform,
    spawner::{Descriptors, Spawner},
};
use crate::process::{search, shortage};

const CHUNK_BYTES: usize = 64 * 1024;

static SHELL: LazyLock<&str> = LazyLock::new(|| {
    let mut candidates = ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash"].into_iter();
    candidates.find(|path| search::is_executable(Path::new(path))).unwrap_or("/bin/sh")
});

/// Carries a script to its shell. On the shell's command line, `pgrep -f` and `pkill -f` would find their own words.
const SCRIPT_VARIABLE: &str = "TURNHOST_0";

pub(super) struct LocalSession {
    pub(super) spawner: Box<dyn Spawner>,
    pub(super) files: Arc<Files>,
}

#[async_trait]
impl Session for LocalSession {
    async fn start(&self) -> Result<(), Error> {
        shortage::retry("a sandbox", || self.spawner.start()).await
    }

    async fn execute(
        &self,
        invocation: &Invocation,
        streams: Streams<'_>,
        timeout: Duration,
        kill: &CancellationToken,
    ) -> Result<Ending, Error> {
        let Streams { stdin, stdout, stderr } = streams;
        let kill = &kill.child_token();
        shortage::retry_until(kill, "a sandbox", || self.spawner.start()).await?;
        let exited = CancellationToken::new();
        let (has_stdin, has_stderr) = (stdin.is_some(), stderr.is_some());
        let make_pipes = || async {
            let (input, stdin) = has_stdin.then(input_pipe).transpose()?.unzip();
            let (output, stdout) = OutputPipe::new(&exited)?;
            let (errors, stderr) = has_stderr.then(|| OutputPipe::new(&exited)).transpose()?.unzip();
            Ok::<_, Error>((input, output, errors, Descriptors { stdin, stdout, stderr }))
        };
        let (input, output, errors, descriptors) =
            shortage::retry_until(kill, "a command", make_pipes).await?;
        let feed = async move {
            if let Some((stdin, mut input)) = stdin.zip(input) {
                // A command is free to leave its input unread.
                _ = tokio::io::copy(stdin, &mut input).await;
            }
        };
        let forward_errors = async {
            match errors.zip(stderr) {
                Some((errors, stderr)) => errors.forward(stderr, kill).await,
                None => Ok(()),
            }
        };
        let (ending, _, wrote_output, wrote_errors) = tokio::join!(
            self.run(invocation, descriptors, timeout, kill, &exited),
            exited.run_until_cancelled(feed),
            output.forward(stdout, kill),
            forward_errors,
        );
        wrote_output.map_err(|error| Streams::undelivered("stdout", error))?;
        wrote_errors.map_err(|error| Streams::undelivered("stderr", error))?;
        ending
    }

    async fn file(&self, request: FileRequest, content: Vec<u8>) -> Result<(FileReply, Vec<u8>), FileError> {
        self.files.serve(request, content).await
    }

    fn explain(&self, output: &str) -> Option<String> {
        self.spawner.explain(output)
    }

    async fn stop(&self) -> Result<(), Error> {
        self.spawner.stop().await
    }
}

impl LocalSession {
    pub(super) fn new(spec: Arc<Spec>) -> Self {
        Self { spawner: platform::spawner(spec.clone()), files: platform::files(spec) }
    }

    /// Runs the program once there is room for it, and fires `exited` when it has ended.
    async fn run(
        &self,
        invocation: &Invocation,
        streams: Descriptors,
        timeout: Duration,
        cancel: &CancellationToken,
        exited: &CancellationToken,
    ) -> Result<Ending, Error> {
        let mut variables = invocation.variables.clone();
        let argv = match &invocation.program {
            Program::Words(words) => words.clone(),
            Program::Script(script) => {
                // With a trap set, a shell does not `exec` its last command, and so goes on reaping orphans.
                let script = format!("unset {SCRIPT_VARIABLE}; trap : EXIT; {script}");
                variables.insert(SCRIPT_VARIABLE.into(), script);
                vec![SHELL.to_string(), "-c".into(), format!("eval \"${SCRIPT_VARIABLE}\"")]
            }
        };
        let attempt = || async {
            let kill = cancel.child_token();
            let mut running = pin!(self.spawner.execute(&argv, &variables, &streams, &kill));
            let ending = match tokio::time::timeout(timeout, &mut running).await {
                Ok(ending) => ending?,
                Err(_) => {
                    kill.cancel();
                    running.await?
                }
            };
            match ending.exit {
                Exit::NotStarted { reason, .. } if shortage::is_shortage(&reason) => {
                    Err(Error::new(ErrorCode::SandboxUnavailable, reason))
                }
                _ => Ok(ending),
            }
        };
        let ending = shortage::retry_until(cancel, "a command", attempt).await;
        exited.cancel();
        ending
    }
}

/// What a command writes until it exits. A background job may hold the pipe open for much longer.
struct OutputPipe {
    /// Gone once every writer has closed it.
    pipe: Option<pipe::Receiver>,
    exited: CancellationToken,
    /// How much of what the pipe held at the exit is still unread.
    unread: Option<usize>,
    chunk: Vec<u8>,
}

impl OutputPipe {
    fn new(exited: &CancellationToken) -> Result<(Self, OwnedFd), Error> {
        let (reader, writer) = io::pipe().map_err(no_pipe)?;
        let pipe = Some(pipe::Receiver::from_owned_fd(reader.into()).map_err(no_pipe)?);
        let chunk = Vec::with_capacity(CHUNK_BYTES);
        Ok((Self { pipe, exited: exited.clone(), unread: None, chunk }, writer.into()))
    }

    async fn next(&mut self) -> Option<&[u8]> {
        let pipe = self.pipe.as_mut()?;
        self.chunk.clear();
        let read = loop {
            match self.unread {
                Some(0) => return None,
                Some(_) => break pipe.read_buf(&mut self.chunk).await,
                None => tokio::select! {
                    biased;
                    () = self.exited.cancelled() => {
                        self.unread = Some(rustix::io::ioctl_fionread(&*pipe).unwrap_or(0) as usize);
                    }
                    read = pipe.read_buf(&mut self.chunk) => break read,
                },
            }
        };
        let Ok(count @ 1..) = read else {
            self.pipe = None;
            return None;
        };
        self.unread = self.unread.map(|unread| unread.saturating_sub(count));
        Some(&self.chunk)
    }

    /// Copies the output to `writer`, and fires `kill` if that fails.
    async fn forward(
        mut self,
        writer: &mut (dyn AsyncWrite + Send + Unpin),
        kill: &CancellationToken,
    ) -> io::Result<()> {
        let on_failure = kill.clone().drop_guard();
        while let Some(chunk) = self.next().await {
            writer.write_all(chunk).await?;
            writer.flush().await?;
        }
        on_failure.disarm();
        Ok(())
    }
}

impl Drop for OutputPipe {
    /// A background job would die of a closed pipe, and stall on a full one.
    fn drop(&mut self) {
        if let (Some(mut pipe), Ok(runtime)) = (self.pipe.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
        }
    }
}

/// The host's end of a command's stdin, and the command's.
fn input_pipe() -> Result<(pipe::Sender, OwnedFd), Error> {
    let (reader, writer) = io::pipe().map_err(no_pipe)?;
    Ok((pipe::Sender::from_owned_fd(writer.into()).map_err(no_pipe)?, reader.into()))
}

fn no_pipe(error: io::Error) -> Error {
    unavailable("cannot make a pipe for the command", error)
}
