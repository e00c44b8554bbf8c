//! Turns output of any size into what the model is shown.

use std::{
    fs::File,
    io::{BufWriter, Write},
    sync::Arc,
};

use turnhost_contracts::limits::{RESULT_KEPT_BYTES_MAX, RESULT_SHOWN_BYTES_MAX};

use crate::{sandbox::Sandbox, secret::MaskStream, tool::CallContext};

/// Room for the line that stands in for the middle.
const GAP_BYTES_MAX: usize = 256;

/// Masks secrets, holds only the head and the tail in memory, and keeps the rest for `read`.
pub(crate) struct Capture {
    sandbox: Arc<Sandbox>,
    mask: MaskStream,
    head: Vec<u8>,
    /// The latest bytes after the head.
    tail: Vec<u8>,
    total: usize,
    kept: Keeping,
}

enum Keeping {
    NotYet,
    Open { name: String, file: BufWriter<File> },
    Failed,
}

impl Capture {
    pub(crate) fn new(context: &CallContext) -> Self {
        let (sandbox, mask) = (context.sandbox.clone(), context.mask.stream());
        Self { sandbox, mask, head: Vec::new(), tail: Vec::new(), total: 0, kept: Keeping::NotYet }
    }

    pub(crate) fn push(&mut self, chunk: &[u8]) {
        let masked = self.mask.push(chunk);
        self.take(&masked);
    }

    /// At most [`RESULT_SHOWN_BYTES_MAX`] bytes. Output that fits is unchanged.
    pub(crate) fn finish(self) -> String {
        self.finish_within(RESULT_SHOWN_BYTES_MAX)
    }

    /// Like [`Capture::finish`], for a caller that needs room for words of its own.
    pub(super) fn finish_within(mut self, bytes_max: usize) -> String {
        let rest = self.mask.finish();
        self.take(&rest);
        // Cutting comes after decoding, since a replaced byte grows to three.
        let head = String::from_utf8_lossy(&self.head).into_owned();
        if self.tail.is_empty() && head.len() <= bytes_max {
            return head;
        }
        self.start_keeping();
        let ending = [&self.head[..], &self.tail].concat();
        let ending = String::from_utf8_lossy(&ending);
        let half = (bytes_max - GAP_BYTES_MAX) / 2;
        let head = &head[..head.floor_char_boundary(half)];
        let tail = &ending[ending.ceil_char_boundary(ending.len() - half)..];
        let next_line = head.matches('\n').count() + 1;
        let kept = match self.kept {
            Keeping::Open { name, mut file } => file.flush().ok().map(|()| name),
            _ => None,
        };
        let advice = kept.map_or_else(String::new, |name| {
            let part = match self.total > RESULT_KEPT_BYTES_MAX {
                true => format!("the first {} MiB", RESULT_KEPT_BYTES_MAX >> 20),
                false => "it".into(),
            };
            format!(" To page through {part}, `read` the path {name} from offset {next_line}.")
        });
        format!("{head}\n[The output is {} bytes, so its middle is left out.{advice}]\n{tail}", self.total)
    }

    fn take(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(RESULT_SHOWN_BYTES_MAX - self.head.len()));
        self.head.extend_from_slice(first);
        self.total += first.len();
        if rest.is_empty() {
            return;
        }
        self.start_keeping();
        self.keep(&rest[..rest.len().min(RESULT_KEPT_BYTES_MAX.saturating_sub(self.total))]);
        self.total += rest.len();
        self.tail.extend_from_slice(&rest[rest.len().saturating_sub(RESULT_SHOWN_BYTES_MAX)..]);
        // Trimming only now and then keeps small chunks cheap.
        if self.tail.len() > 2 * RESULT_SHOWN_BYTES_MAX {
            self.tail.drain(..self.tail.len() - RESULT_SHOWN_BYTES_MAX);
        }
    }

    fn start_keeping(&mut self) {
        if let Keeping::NotYet = self.kept {
            let created = self.sandbox.kept().create();
            self.kept = created
                .map_or(Keeping::Failed, |(name, file)| Keeping::Open { name, file: BufWriter::new(file) });
            self.keep(&self.head.clone());
        }
    }

    /// A full disk costs the model its paging, but not the result.
    fn keep(&mut self, bytes: &[u8]) {
        if let Keeping::Open { file, .. } = &mut self.kept
            && file.write_all(bytes).is_err()
        {
            self.kept = Keeping::Failed;
        }
    }
}
