//! Turns output of any size into what the model is shown.

use std::{io, sync::Arc};

use turnhost_contracts::limits::{RESULT_KEPT_BYTES_MAX, RESULT_SHOWN_BYTES_MAX};

use crate::{
    sandbox::{OutputWriter, Sandbox, SavedOutputs},
    secret::{Mask, MaskStream},
    tool::CallContext,
};

/// Room for the line that stands in for the middle.
const GAP_BYTES_MAX: usize = 256;

/// Masks secrets, holds only the head and the tail in memory, and keeps the rest for `read`.
pub(crate) struct Capture {
    outputs: Arc<SavedOutputs>,
    mask: MaskStream,
    head: Vec<u8>,
    /// The latest bytes after the head.
    tail: Vec<u8>,
    total: usize,
    /// `None` until the output is known to be too long.
    writer: Option<io::Result<OutputWriter>>,
}

impl Capture {
    pub(crate) fn new(context: &CallContext) -> Self {
        Self::in_sandbox(&context.sandbox, &context.mask)
    }

    pub(crate) fn in_sandbox(sandbox: &Sandbox, mask: &Mask) -> Self {
        Self {
            outputs: sandbox.saved_outputs().clone(),
            mask: mask.stream(),
            head: Vec::new(),
            tail: Vec::new(),
            total: 0,
            writer: None,
        }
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
        let saved = self.take_writer().and_then(OutputWriter::finish);
        let ending = [&self.head[..], &self.tail].concat();
        let ending = String::from_utf8_lossy(&ending);
        let half = (bytes_max - GAP_BYTES_MAX) / 2;
        let head = &head[..head.floor_char_boundary(half)];
        let tail = &ending[ending.ceil_char_boundary(ending.len() - half)..];
        let next_line = head.matches('\n').count() + 1;
        let paging = |part: &str, name: &str| {
            format!("To page through {part}, `read` the path {name} from offset {next_line}.")
        };
        let advice = match saved {
            Ok((name, bytes)) if bytes == self.total => paging("it", &name),
            Ok((name, RESULT_KEPT_BYTES_MAX)) => {
                paging(&format!("the first {} MiB", RESULT_KEPT_BYTES_MAX >> 20), &name)
            }
            Ok((_, 0)) => "It was not kept, since other output fills `sandbox.max_output_mib`.".into(),
            Ok((name, bytes)) => paging(
                &format!("the first {bytes} bytes, all that `sandbox.max_output_mib` had room for"),
                &name,
            ),
            Err(error) => format!("It was not kept: {:.120}.", error.to_string()),
        };
        format!("{head}\n[The output is {} bytes, so its middle is left out. {advice}]\n{tail}", self.total)
    }

    fn take(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(RESULT_SHOWN_BYTES_MAX - self.head.len()));
        self.head.extend_from_slice(first);
        self.total += first.len();
        if rest.is_empty() {
            return;
        }
        let writer = self.take_writer().and_then(|mut writer| writer.write(rest).map(|()| writer));
        self.writer = Some(writer);
        self.total += rest.len();
        self.tail.extend_from_slice(&rest[rest.len().saturating_sub(RESULT_SHOWN_BYTES_MAX)..]);
        // Trimming only now and then keeps small chunks cheap.
        if self.tail.len() > 2 * RESULT_SHOWN_BYTES_MAX {
            self.tail.drain(..self.tail.len() - RESULT_SHOWN_BYTES_MAX);
        }
    }

    /// The writer, which starts with the head. An error costs the model its paging, but not the result.
    fn take_writer(&mut self) -> io::Result<OutputWriter> {
        self.writer.take().unwrap_or_else(|| {
            let mut writer = self.outputs.create()?;
            writer.write(&self.head)?;
            Ok(writer)
        })
    }
}
