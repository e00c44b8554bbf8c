//! The folder of results. It is valid after any crash, so that a benchmark can continue from it.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde::Serialize;
use turnhost::{Error, ErrorCode, SandboxId};

use super::{
    invalid,
    summary::{Summary, SummaryHead},
    trial::Trial,
};

pub(super) const TRIALS: &str = "trials.jsonl";
const SUMMARY: &str = "summary.json";
pub const REPORT: &str = "report.html";
/// Holds an empty file for each sandbox that is in use.
const OPEN: &str = ".open";

/// A folder that this process alone writes to.
pub(super) struct Results {
    folder: PathBuf,
    _lock: File,
}

impl Results {
    pub(super) fn open(folder: &Path) -> Result<Self, Error> {
        let name = folder.display();
        let unusable =
            |error| invalid(format!("cannot keep results in {name}: {error}; choose another --out"));
        let lock =
            fs::create_dir_all(folder.join(OPEN)).and_then(|()| File::open(folder)).map_err(unusable)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { folder: folder.to_owned(), _lock: lock }),
            Err(TryLockError::Error(error)) => Err(unusable(error)),
            Err(TryLockError::WouldBlock) => {
                let message =
                    format!("another benchmark is writing to {name}; wait for it, or choose another --out");
                Err(Error::new(ErrorCode::Conflict, message))
            }
        }
    }

    /// What earlier invocations left, if there were any.
    pub(super) fn earlier(&self) -> Result<Option<(SummaryHead, Vec<Trial>)>, Error> {
        let is_used = [TRIALS, SUMMARY].iter().any(|name| self.folder.join(name).exists());
        is_used.then(|| read(&self.folder)).transpose()
    }

    /// Makes these the only lines of a file of JSON lines.
    pub(super) fn rewrite(&self, name: &str, items: &[impl Serialize]) -> Result<(), Error> {
        self.replace(name, &items.iter().map(line).collect::<String>())
    }

    pub(super) fn append(&self, name: &str, item: &impl Serialize) -> Result<(), Error> {
        let file = File::options().append(true).open(self.folder.join(name));
        file.and_then(|mut file| file.write_all(line(item).as_bytes()).and_then(|()| file.sync_data()))
            .map_err(|error| self.write_error(name, &error))
    }

    pub(super) fn save_summary(&self, summary: &Summary) -> Result<(), Error> {
        self.replace(SUMMARY, &format!("{:#}\n", serde_json::json!(summary)))
    }

    pub(super) fn save_report(&self, html: &str) -> Result<(), Error> {
        self.replace(REPORT, html)
    }

    /// Saves a file of a trial's, if the trial has a `path` for it, and returns that.
    pub(super) fn save_file(&self, path: Option<String>, text: &str) -> Result<Option<String>, Error> {
        path.map(|path| self.replace(&path, text).map(|()| path)).transpose()
    }

    pub(super) fn file(&self, path: Option<String>) -> Option<String> {
        fs::read_to_string(self.folder.join(path?)).ok()
    }

    pub(super) fn discard_files(&self, trial: &Trial) {
        for path in [trial.trajectory_path(), trial.diff_path()].into_iter().flatten() {
            let _ = fs::remove_file(self.folder.join(path));
        }
    }

    pub(super) fn mark_open(&self, sandbox: SandboxId) -> Result<(), Error> {
        fs::write(self.folder.join(OPEN).join(sandbox.to_string()), "")
            .map_err(|error| self.write_error(OPEN, &error))
    }

    pub(super) fn mark_closed(&self, sandbox: SandboxId) {
        let _ = fs::remove_file(self.folder.join(OPEN).join(sandbox.to_string()));
    }

    pub(super) fn open_sandboxes(&self) -> Vec<SandboxId> {
        let marks = fs::read_dir(self.folder.join(OPEN)).into_iter().flatten().flatten();
        marks.filter_map(|mark| mark.file_name().to_str()?.parse().ok()).collect()
    }

    /// Writes a file atomically.
    fn replace(&self, name: &str, text: &str) -> Result<(), Error> {
        let path = self.folder.join(name);
        let draft = self.folder.join(".draft");
        let write = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let mut file = File::create(&draft)?;
            file.write_all(text.as_bytes())?;
            file.sync_data()?;
            fs::rename(&draft, &path)
        };
        write().map_err(|error| self.write_error(name, &error))
    }

    fn write_error(&self, name: &str, error: &io::Error) -> Error {
        let path = self.folder.join(name);
        let message =
            format!("cannot write {}: {error}. Mend that, and run this again to go on", path.display());
        Error::new(ErrorCode::OutputFailed, message)
    }
}

impl Drop for Results {
    fn drop(&mut self) {
        // This fails, as it should, if a sandbox is still open.
        let _ = fs::remove_dir(self.folder.join(OPEN));
    }
}

fn line(item: &impl Serialize) -> String {
    format!("{}\n", serde_json::json!(item))
}

pub(super) fn read(folder: &Path) -> Result<(SummaryHead, Vec<Trial>), Error> {
    let wrong = |name: &str, cause: &dyn std::fmt::Display| {
        let path = folder.join(name);
        invalid(format!(
            "cannot read {}: {cause}. Name a folder that `bench run` has written",
            path.display()
        ))
    };
    let summary = fs::read(folder.join(SUMMARY)).map_err(|error| wrong(SUMMARY, &error))?;
    let head = serde_json::from_slice(&summary).map_err(|error| wrong(SUMMARY, &error))?;
    let lines = match fs::read(folder.join(TRIALS)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        lines => lines.map_err(|error| wrong(TRIALS, &error))?,
    };
    // A last line with no newline was cut short by a crash.
    let complete_lines = &lines[..memchr::memrchr(b'\n', &lines).unwrap_or(0)];
    let trials = serde_json::Deserializer::from_slice(complete_lines).into_iter().collect::<Result<_, _>>();
    Ok((head, trials.map_err(|error| wrong(TRIALS, &error))?))
}
