//! What a search has found, and the joining of its parts in order.

use std::collections::BTreeMap;

use turnhost_contracts::limits::RESULT_KEPT_BYTES_MAX;

use crate::FileError;

/// How much of a line the model is shown.
pub const LINE_SHOWN_BYTES_MAX: usize = 500;
/// The host masks secrets before it cuts a line, so it is sent more than it shows.
const LINE_SENT_BYTES_MAX: usize = 8 * 1024;
const SKIPPED_NAMES_MAX: usize = 256;

/// One line of a search's output.
pub struct Line<'a> {
    /// The file's path, and then `:NUMBER:` for a match or `-NUMBER-` for its context. `--` parts two groups.
    pub prefix: &'a [u8],
    pub text: &'a [u8],
    /// Whether the line may go on after `text`.
    pub is_cut: bool,
}

/// The lines in a search's bytes, where each prefix and each text ends with a NUL.
pub fn lines(bytes: &[u8]) -> impl Iterator<Item = Line<'_>> {
    let mut fields = bytes.split(|byte| *byte == 0);
    std::iter::from_fn(move || {
        let (prefix, text) = (fields.next()?, fields.next()?);
        Some(Line { prefix, text, is_cut: text.len() >= LINE_SENT_BYTES_MAX })
    })
}

/// A result is a file's name, or a matching line with its context. The other fields are the summary's.
#[derive(Default)]
pub(super) struct Findings {
    pub(super) bytes: Vec<u8>,
    /// Where each result ends in `bytes`.
    ends: Vec<usize>,
    pub(super) is_cut: bool,
    pub(super) has_selected: bool,
    pub(super) unread: u64,
    pub(super) skipped: u64,
    pub(super) skipped_names: Vec<String>,
}

impl Findings {
    /// Adds a line that ends a new result.
    pub(super) fn add_result(&mut self, prefix: &str, text: &[u8]) {
        self.add_line(prefix, text);
        self.ends.push(self.bytes.len());
    }

    /// Adds a line to the last result.
    pub(super) fn extend_result(&mut self, prefix: &str, text: &[u8]) {
        self.ends.pop();
        self.add_result(prefix, text);
    }

    /// Adds a line to the result that comes next.
    pub(super) fn add_line(&mut self, prefix: &str, text: &[u8]) {
        for field in [prefix.as_bytes(), text] {
            self.bytes.extend(field.iter().filter(|byte| **byte != 0).take(LINE_SENT_BYTES_MAX));
            self.bytes.push(0);
        }
    }

    pub(super) fn skip(&mut self, name: String) {
        self.skipped += 1;
        self.skipped_names.push(name);
    }

    /// Whether there is more than can be given.
    pub(super) fn exceed(&self, limit: usize) -> bool {
        is_too_much(self.ends.len(), self.bytes.len(), limit)
    }

    fn append(&mut self, mut later: Self) {
        self.ends.extend(later.ends.iter().map(|end| end + self.bytes.len()));
        self.bytes.append(&mut later.bytes);
        self.has_selected |= later.has_selected;
        self.unread += later.unread;
        self.skipped += later.skipped;
        self.skipped_names.append(&mut later.skipped_names);
        self.skipped_names.truncate(SKIPPED_NAMES_MAX);
    }
}

fn is_too_much(results: usize, bytes: usize, limit: usize) -> bool {
    results > limit || bytes > RESULT_KEPT_BYTES_MAX
}

/// Joins the findings of numbered batches, which may come in any order.
#[derive(Default)]
pub(super) struct Joiner {
    limit: usize,
    joined: Findings,
    next: usize,
    waiting: BTreeMap<usize, Findings>,
    /// Of the joined and the waiting together.
    results: usize,
    bytes: usize,
    error: Option<FileError>,
}

impl Joiner {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    pub(super) fn add(&mut self, number: usize, findings: Result<Findings, FileError>) {
        let findings = match findings {
            Ok(findings) => findings,
            Err(error) => return self.error = Some(error),
        };
        self.results += findings.ends.len();
        self.bytes += findings.bytes.len();
        self.waiting.insert(number, findings);
        while !self.joined.exceed(self.limit)
            && let Some(next) = self.waiting.remove(&self.next)
        {
            self.joined.append(next);
            self.next += 1;
        }
    }

    pub(super) fn has_enough(&self) -> bool {
        self.error.is_some() || is_too_much(self.results, self.bytes, self.limit)
    }

    pub(super) fn finish(self) -> Result<Findings, FileError> {
        let Self { mut joined, limit, error, .. } = self;
        if joined.exceed(limit) {
            let last = joined.ends.iter().take(limit).rfind(|end| **end <= RESULT_KEPT_BYTES_MAX);
            joined.bytes.truncate(last.copied().unwrap_or(0));
            joined.is_cut = true;
        }
        error.map_or(Ok(joined), Err)
    }
}
