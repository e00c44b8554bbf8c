//! Looks through one batch of files.

use std::{ffi::OsStr, fs::File, io, path::Path};

use grep_regex::RegexMatcher;
use grep_searcher::{
    BinaryDetection, Searcher, SearcherBuilder, Sink, SinkContext, SinkContextKind, SinkMatch,
};
use rustix::fs::Mode;

use super::{
    Search,
    findings::Findings,
    glob::FilePaths,
    walk::{Batch, Folder, Kind},
};
use crate::{Access, FileError, files::EXISTING_FILE, shortage::optional};

/// A file is searched only up to a line that is longer than this.
const LINE_BYTES_MAX: usize = 16 * 1024 * 1024;

/// One thread's part of a search.
pub(super) struct Scanner<'a> {
    search: &'a Search<'a>,
    /// Its own copy, since threads that share one contend for its caches.
    pattern: Option<RegexMatcher>,
    searcher: Searcher,
    findings: Findings,
}

impl<'a> Scanner<'a> {
    pub(super) fn new(search: &'a Search) -> Self {
        let context = if search.files_only { 0 } else { search.context };
        let searcher = SearcherBuilder::new()
            .binary_detection(BinaryDetection::quit(0))
            .heap_limit(Some(LINE_BYTES_MAX))
            .before_context(context)
            .after_context(context)
            .build();
        Self { search, pattern: search.pattern.clone(), searcher, findings: Findings::default() }
    }

    /// It fails only of a shortage.
    pub(super) fn scan(&mut self, batch: &Batch) -> Result<Findings, FileError> {
        for (name, kind) in &batch.entries {
            if self.findings.exceed(self.search.limit) || self.search.cancel.is_cancelled() {
                break;
            }
            let path = batch.folder.path.join(name);
            match kind {
                Kind::UnreadFolder => self.findings.unread += 1,
                Kind::IgnoredFolder => self.skip(&path, "/"),
                _ if !self.is_selected(&path) => {}
                _ if batch.folder.ignores(&path, false) => self.skip(&path, ""),
                _ => self.file(&batch.folder, name, &path, *kind)?,
            }
        }
        Ok(std::mem::take(&mut self.findings))
    }

    fn is_selected(&self, path: &Path) -> bool {
        let Search { origin, selection, .. } = self.search;
        selection.as_ref().is_none_or(|selection| {
            selection.selects(FilePaths {
                shown: &origin.shown(path),
                inner: origin.inner(path),
                absolute: path,
            })
        })
    }

    fn skip(&mut self, path: &Path, suffix: &str) {
        self.findings.skip(format!("{}{suffix}", self.search.origin.shown(path).display()));
    }

    fn file(&mut self, folder: &Folder, name: &OsStr, path: &Path, kind: Kind) -> Result<(), FileError> {
        let origin = &self.search.origin;
        let handle = folder.handle.as_ref().filter(|_| kind == Kind::RegularFile);
        let mut location = None;
        if handle.is_none() {
            let Some(found) = optional(origin.files.locate(path, Access::Read))? else { return Ok(()) };
            if found.real().is_dir() {
                self.skip(path, "/");
                return Ok(());
            }
            location = Some(found);
        }
        self.findings.has_selected = true;
        let Some(pattern) = &self.pattern else {
            self.findings.add_result(&origin.shown(path).to_string_lossy(), b"");
            return Ok(());
        };
        let opened = match (handle, location) {
            (Some(handle), _) => rustix::fs::openat(handle, name, EXISTING_FILE, Mode::empty())
                .map(File::from)
                .map_err(Into::into),
            (_, Some(location)) if location.real().is_file() => location.open().map(|(file, _)| file),
            _ => return Ok(()),
        };
        let mut sink = FileSink {
            search: self.search,
            findings: &mut self.findings,
            path,
            shown: None,
            is_binary: false,
        };
        let searched = optional(opened)?.map(|file| self.searcher.search_file(pattern, &file, &mut sink));
        if sink.is_binary {
            self.skip(path, "");
        }
        self.findings.unread += u64::from(!matches!(searched, Some(Ok(()))));
        Ok(())
    }
}

/// Takes the lines that are found in one file.
struct FileSink<'a> {
    search: &'a Search<'a>,
    findings: &'a mut Findings,
    path: &'a Path,
    /// Made for the first line, since most files have none.
    shown: Option<String>,
    is_binary: bool,
}

impl FileSink<'_> {
    fn prefix(&mut self, separator: char, number: Option<u64>) -> String {
        if self.shown.is_none() && self.search.context > 0 {
            self.findings.add_line("--", b"");
        }
        let shown =
            self.shown.get_or_insert_with(|| self.search.origin.shown(self.path).display().to_string());
        format!("{shown}{separator}{}{separator}", number.unwrap_or_default())
    }
}

impl Sink for FileSink<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, line: &SinkMatch<'_>) -> io::Result<bool> {
        if self.search.files_only {
            self.findings.add_result(&self.search.origin.shown(self.path).to_string_lossy(), b"");
            return Ok(false);
        }
        let prefix = self.prefix(':', line.line_number());
        self.findings.add_result(&prefix, without_ending(line.bytes()));
        Ok(!self.findings.exceed(self.search.limit) && !self.search.cancel.is_cancelled())
    }

    fn context(&mut self, _: &Searcher, line: &SinkContext<'_>) -> io::Result<bool> {
        let (prefix, text) = (self.prefix('-', line.line_number()), without_ending(line.bytes()));
        match line.kind() {
            SinkContextKind::After => self.findings.extend_result(&prefix, text),
            _ => self.findings.add_line(&prefix, text),
        }
        Ok(true)
    }

    fn context_break(&mut self, _: &Searcher) -> io::Result<bool> {
        self.findings.add_line("--", b"");
        Ok(true)
    }

    fn binary_data(&mut self, _: &Searcher, _: u64) -> io::Result<bool> {
        self.is_binary = true;
        Ok(false)
    }
}

fn without_ending(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}
