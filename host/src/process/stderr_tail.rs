//! The end of a program's stderr, kept to explain its failure.

use tokio::io::{AsyncRead, AsyncReadExt};

#[derive(Default)]
pub(crate) struct StderrTail<const BYTES_MAX: usize = 2048>(Vec<u8>);

impl<const BYTES_MAX: usize> StderrTail<BYTES_MAX> {
    /// Reads `stderr` to its end, and gives the tail.
    pub(crate) async fn read(mut stderr: impl AsyncRead + Unpin) -> String {
        let mut tail = Self::default();
        let mut chunk = [0; 1024];
        while let Ok(count @ 1..) = stderr.read(&mut chunk).await {
            tail.push(&chunk[..count]);
        }
        tail.text()
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(&bytes[bytes.len().saturating_sub(BYTES_MAX)..]);
        self.0.drain(..self.0.len().saturating_sub(BYTES_MAX));
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.0).into_owned()
    }
}
