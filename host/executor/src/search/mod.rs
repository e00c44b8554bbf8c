//! Finds lines and lists files.
//!
//! One [`Walk`] hands out batches of files in the order of their paths. Several threads scan them, and their
//! findings are joined in that same order, so the result never depends on timing.

mod findings;
mod glob;
mod scan;
mod walk;

use std::{
    num::NonZero,
    sync::{
        LazyLock, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use tokio_util::sync::CancellationToken;

pub use self::findings::{LINE_SHOWN_BYTES_MAX, Line, lines};
use self::{
    findings::{Findings, Joiner},
    glob::Selection,
    scan::Scanner,
    walk::{Origin, Walk},
};
use crate::{FileError, FileReply, Files, Query, SearchSummary, shortage};

/// A search that ends sooner starts no thread.
const BATCHES_ALONE: usize = 8;
const THREADS_MAX: usize = 12;
/// How many files a summary names, of each kind.
const NAMES_MAX: usize = 5;

/// The further threads that all of this process's searches together may still start.
static SPARE_THREADS: LazyLock<AtomicUsize> = LazyLock::new(|| {
    AtomicUsize::new(thread::available_parallelism().map_or(1, NonZero::get).min(THREADS_MAX) - 1)
});

pub(crate) fn search(
    files: &Files,
    query: &Query,
    cancel: &CancellationToken,
) -> Result<(FileReply, Vec<u8>), FileError> {
    let mut search = Search {
        origin: Origin::new(files, &query.path)?,
        pattern: query.pattern.as_deref().map(compile_pattern).transpose()?,
        selection: query.glob.as_deref().map(Selection::new).transpose().map_err(malformed)?,
        context: query.context as usize,
        files_only: query.files_only,
        limit: query.limit as usize,
        cancel,
    };
    let Findings { bytes, has_selected, unread, skipped, mut skipped_names, is_cut, .. } = search.run()?;
    let mut near_names = Vec::new();
    if let Some(glob) = &query.glob {
        skipped_names.sort_by_key(|name| !glob.contains(name.trim_end_matches('/')));
        if let Some(loose) = Selection::loose(glob).filter(|_| !has_selected) {
            search = Search { pattern: None, selection: Some(loose), limit: NAMES_MAX, ..search };
            let name = |line: Line| String::from_utf8_lossy(line.prefix).into_owned();
            near_names = lines(&search.run()?.bytes).map(name).collect();
        }
    }
    skipped_names.truncate(NAMES_MAX);
    let summary = SearchSummary { is_cut, has_selected, unread, skipped, skipped_names, near_names };
    Ok((FileReply::Search(summary), bytes))
}

/// The error quotes the model's text, which must not read like a shortage.
fn malformed(error: impl ToString) -> FileError {
    FileError::Failed(shortage::disguise(&error.to_string()))
}

fn compile_pattern(pattern: &str) -> Result<RegexMatcher, FileError> {
    let mut builder = RegexMatcherBuilder::new();
    builder.multi_line(true).crlf(true).line_terminator(Some(b'\n'));
    builder.build(pattern).map_err(malformed)
}

/// A query, ready to run.
struct Search<'a> {
    origin: Origin<'a>,
    pattern: Option<RegexMatcher>,
    selection: Option<Selection>,
    context: usize,
    files_only: bool,
    limit: usize,
    cancel: &'a CancellationToken,
}

impl Search<'_> {
    fn run(&self) -> Result<Findings, FileError> {
        let walk = Mutex::new(Walk::new(&self.origin)?.enumerate());
        let joiner = Mutex::new(Joiner::new(self.limit));
        let work = |batches_max: usize| {
            let mut scanner = Scanner::new(self);
            for _ in 0..batches_max {
                // All earlier batches have been handed out, so nothing that belongs in the result is missed.
                if lock(&joiner).has_enough() || self.cancel.is_cancelled() {
                    return false;
                }
                let Some((number, batch)) = lock(&walk).next() else { return false };
                let findings = batch.and_then(|batch| scanner.scan(&batch));
                lock(&joiner).add(number, findings);
            }
            true
        };
        if work(BATCHES_ALONE) {
            let helpers = SpareThreads::take();
            thread::scope(|scope| {
                for _ in 0..helpers.0 {
                    // Without the thread, the search only takes longer.
                    _ = thread::Builder::new().spawn_scoped(scope, || work(usize::MAX));
                }
                work(usize::MAX);
            });
        }
        joiner.into_inner().unwrap_or_else(PoisonError::into_inner).finish()
    }
}

/// A number of threads, which go back to [`SPARE_THREADS`] when this is dropped.
struct SpareThreads(usize);

impl SpareThreads {
    fn take() -> Self {
        Self(SPARE_THREADS.swap(0, Ordering::Relaxed))
    }
}

impl Drop for SpareThreads {
    fn drop(&mut self) {
        SPARE_THREADS.fetch_add(self.0, Ordering::Relaxed);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
