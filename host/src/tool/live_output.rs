//! Passes a command's output on while it runs, at a rate that a person's terminal can take.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::sync::Notify;

use super::CallContext;
use crate::secret::MaskStream;

/// How long output is gathered before it is passed on. A command that ends sooner shows none.
const INTERVAL: Duration = Duration::from_millis(200);
/// The most that is passed on at a time. It is the latest.
const PIECE_BYTES_MAX: usize = 4096;
const GAP: &str = "\n[…]\n";

/// Takes pieces of a running call's output.
pub(crate) type OutputSink = Arc<dyn Fn(String) + Send + Sync>;

pub(super) struct LiveOutput {
    sink: OutputSink,
    pending: Mutex<Pending>,
    has_more: Notify,
}

struct Pending {
    mask: MaskStream,
    bytes: Vec<u8>,
    has_gap: bool,
}

impl LiveOutput {
    pub(super) fn new(context: &CallContext) -> Self {
        let pending = Pending { mask: context.mask.stream(), bytes: Vec::new(), has_gap: false };
        Self { sink: context.live_output.clone(), pending: Mutex::new(pending), has_more: Notify::new() }
    }

    pub(super) fn push(&self, chunk: &[u8]) {
        let mut pending = self.pending();
        let masked = pending.mask.push(chunk);
        pending.bytes.extend_from_slice(&masked);
        if let Some(excess @ 1..) = pending.bytes.len().checked_sub(PIECE_BYTES_MAX) {
            pending.bytes.drain(..excess);
            pending.has_gap = true;
        }
        self.has_more.notify_one();
    }

    /// Passes on what is pushed until `command` ends.
    pub(super) async fn during<T>(&self, command: impl Future<Output = T>) -> T {
        let mut has_begun = false;
        let passing_on = async {
            loop {
                self.has_more.notified().await;
                tokio::time::sleep(INTERVAL).await;
                has_begun = true;
                self.pass_on();
            }
        };
        let ending = tokio::select! {
            biased;
            ending = command => ending,
            never = passing_on => never,
        };
        if has_begun {
            let rest = self.pending().mask.finish();
            self.pending().bytes.extend(rest);
            self.pass_on();
        }
        ending
    }

    fn pass_on(&self) {
        let mut pending = self.pending();
        // The last character may be incomplete.
        let unfinished = pending.bytes.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        let end = pending.bytes.len() - unfinished;
        let mut text = String::from_utf8_lossy(pending.bytes.drain(..end).as_slice()).into_owned();
        if std::mem::take(&mut pending.has_gap) {
            text.replace_range(
                ..text.find('\n').filter(|at| at + 1 < text.len()).map_or(0, |at| at + 1),
                GAP,
            );
        }
        if !text.is_empty() {
            (self.sink)(text);
        }
    }

    fn pending(&self) -> MutexGuard<'_, Pending> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
