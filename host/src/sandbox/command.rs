//! Runs a command in a sandbox.

use std::{
    fs, io,
    pin::Pin,
    sync::atomic::Ordering,
    task::{Context, Poll},
    time::Duration,
};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::sync::CancellationToken;
use turnhost_contracts::{Error, ErrorCode};
use turnhost_executor::{Ending, Exit, Invocation, Program, Streams};

use super::Sandbox;

/// In the private folder, while the last script left background jobs. It outlasts them, and a crash.
const JOBS_MARKER: &str = "jobs";

impl Sandbox {
    /// The longest script. Linux takes at most 128 KiB in one argument.
    pub(crate) const SCRIPT_BYTES_MAX: usize = 127 * 1024;

    /// Runs a shell script with no input, and passes on its stdout and stderr as one stream.
    ///
    /// It is killed at `cancel`, or `timeout` after it starts. Only a cancel makes it return a shortage.
    pub(crate) async fn shell(
        &self,
        script: &str,
        timeout: Duration,
        cancel: &CancellationToken,
        sink: impl FnMut(&[u8]) + Send + Unpin,
    ) -> Result<Ending, Error> {
        self.check_commands_may_run()?;
        let invocation =
            Invocation { program: Program::Script(script.into()), variables: Default::default() };
        let streams = Streams { stdin: None, stdout: &mut Sink(sink), stderr: None };
        let ending = self.session.execute(&invocation, streams, timeout, cancel).await?;
        let had_jobs = self.has_jobs.swap(ending.leaves_jobs, Ordering::Relaxed);
        if !self.spec.keeps_jobs && had_jobs != ending.leaves_jobs {
            let marker = self.spec.private.join(JOBS_MARKER);
            // Without it the model only lacks a hint.
            _ = if ending.leaves_jobs { fs::write(marker, "") } else { fs::remove_file(marker) };
        }
        Ok(ending)
    }

    /// Runs a program with no shell until it exits or is killed at `cancel`, and passes on its two streams apart.
    pub(crate) async fn program(
        &self,
        words: Vec<String>,
        mut input: Option<&[u8]>,
        cancel: &CancellationToken,
        stdout: impl FnMut(&[u8]) + Send + Unpin,
        stderr: impl FnMut(&[u8]) + Send + Unpin,
    ) -> Result<Ending, Error> {
        self.check_commands_may_run()?;
        let invocation = Invocation { program: Program::Words(words), variables: Default::default() };
        let stdin = input.as_mut().map(|bytes| bytes as _);
        let streams = Streams { stdin, stdout: &mut Sink(stdout), stderr: Some(&mut Sink(stderr)) };
        self.session.execute(&invocation, streams, Duration::MAX, cancel).await
    }

    fn check_commands_may_run(&self) -> Result<(), Error> {
        if self.spec.refuses_commands {
            let message =
                "commands cannot be confined on this machine; use a container, or the profile contained";
            return Err(Error::new(ErrorCode::SandboxUnavailable, message));
        }
        Ok(())
    }

    /// Whether an earlier session's scripts left background jobs, which ended with it. It says so only once.
    pub(crate) fn take_news_of_ended_jobs(&self) -> bool {
        !self.has_looked_for_jobs.swap(true, Ordering::Relaxed)
            && fs::remove_file(self.spec.private.join(JOBS_MARKER)).is_ok()
    }

    /// Runs a program with no shell, passes its streams on unchanged, and returns its exit code.
    pub(crate) async fn exec(
        &self,
        argv: &[String],
        mut stdin: impl AsyncRead + Send + Unpin,
        mut stdout: impl AsyncWrite + Send + Unpin,
        mut stderr: impl AsyncWrite + Send + Unpin,
    ) -> Result<i32, Error> {
        let Some(program) = argv.first() else {
            return Err(Error::new(ErrorCode::InvalidInput, "there is no command to run; name one"));
        };
        let invocation = Invocation { program: Program::Words(argv.to_vec()), variables: Default::default() };
        let streams = Streams { stdin: Some(&mut stdin), stdout: &mut stdout, stderr: Some(&mut stderr) };
        let Ending { exit, limit, .. } =
            self.session.execute(&invocation, streams, Duration::MAX, &CancellationToken::new()).await?;
        let (code, note) = match exit {
            Exit::Code(code) => (code, limit),
            Exit::NotStarted { code, reason } => (code, Some(format!("cannot run {program}: {reason}"))),
            Exit::Killed { .. } => (128 + libc::SIGKILL, limit),
            Exit::Lost { reason } => {
                let message = format!("the sandbox was lost, so the command's outcome is unknown: {reason}");
                return Err(Error::new(ErrorCode::SandboxUnavailable, message));
            }
        };
        if let Some(note) = note {
            // This is not the command's output, so losing it does not change the outcome.
            _ = stderr.write_all(format!("turnhost: {note}\n").as_bytes()).await;
            _ = stderr.flush().await;
        }
        Ok(code)
    }
}

/// Hands what is written to a function.
struct Sink<F>(F);

impl<F: FnMut(&[u8]) + Unpin> AsyncWrite for Sink<F> {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().0(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
