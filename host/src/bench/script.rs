//! Runs a task's own shell commands, which are untrusted, in a sandbox.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::io::{AsyncWrite, empty, sink};
use turnhost::{Error, ErrorCode, SandboxSession};

use super::{abridge, invalid};

const KEPT_BYTES_MAX: usize = 64 * 1024;
pub(super) const SHOWN_CHARS_MAX: usize = 4_000;
/// Runs its first argument with Bash, or else with `sh`, and with stderr in stdout.
const SHELL: &str = r#"exec 2>&1; command -v bash >/dev/null && exec bash -c "$1"; eval "$1""#;

pub(super) struct Script<'a> {
    /// Such as "the verifier".
    pub(super) name: &'a str,
    pub(super) text: &'a str,
    pub(super) limit: Duration,
}

impl Script<'_> {
    /// Gives its exit code, and the end of its output.
    pub(super) async fn run(&self, session: &SandboxSession) -> Result<(i32, String), Error> {
        let words = ["sh", "-c", SHELL, "sh", self.text].map(str::to_owned);
        let mut output = Tail(Vec::new());
        let ran = tokio::time::timeout(self.limit, session.exec(&words, empty(), &mut output, sink())).await;
        let code = ran.map_err(|_| {
            let (name, limit) = (self.name, humantime::format_duration(self.limit));
            let message = format!("{name} ran for over {limit}; mend it, or raise --timeout-multiplier");
            Error::new(ErrorCode::LimitExceeded, message)
        })??;
        Ok((code, String::from_utf8_lossy(&output.0).into_owned()))
    }

    /// Gives its output, and fails unless it succeeds.
    pub(super) async fn check(&self, session: &SandboxSession) -> Result<String, Error> {
        match self.run(session).await? {
            (0, output) => Ok(output),
            (code, output) => {
                let output = abridge(output.trim(), SHOWN_CHARS_MAX);
                Err(invalid(format!("{} exited with {code}. {output}", self.name).trim_end()))
            }
        }
    }
}

/// Keeps the end of what is written.
struct Tail(Vec<u8>);

impl AsyncWrite for Tail {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let kept = &mut self.get_mut().0;
        kept.extend(bytes);
        kept.drain(..kept.len().saturating_sub(KEPT_BYTES_MAX));
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.poll_flush(context)
    }
}
