//! Takes a run's snapshots, and tells what the run has changed.

use std::{fs, mem, path::PathBuf};

use turnhost_contracts::{
    Error,
    record::{FileReport, Snapshot},
};
use turnhost_executor::item::Item;

use super::{Changes, Index, Snapshotter, Span};
use crate::sandbox::Sandbox;

/// The bounds on each list of paths in a record.
const LISTED_FILES_MAX: usize = 10_000;
const LISTED_LEFT_OUT_MAX: usize = 100;
const LISTED_BYTES_MAX: usize = 1024 * 1024;

/// What a snapshot is to look at, and whose changes it will find.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// All files, before the run changes any. What has changed is someone else's work.
    Baseline,
    /// All files, after calls that may have changed any.
    Everything,
    /// After calls that changed only the files at these paths.
    Paths(Vec<String>),
}

/// A snapshot that has been taken.
#[derive(Debug)]
pub(crate) struct Captured {
    pub(crate) snapshot: Snapshot,
    /// Set if it shows changes of the run's: how many files the run has now changed.
    pub(crate) total: Option<u32>,
    pub(crate) report: FileReport,
    /// Whether background jobs may go on changing files.
    pub(crate) has_jobs: bool,
}

pub(crate) struct Recorder {
    snapshotter: Snapshotter,
    /// The run's last snapshot.
    latest: Option<Snapshot>,
    /// Where the run changed files before this start or resume, until that has been read into `own`.
    earlier: Vec<Span>,
    own: Changes,
    has_begun: bool,
}

impl Recorder {
    pub(crate) fn new(snapshotter: Snapshotter, latest: Option<Snapshot>, earlier: Vec<Span>) -> Self {
        Self { snapshotter, latest, earlier, own: Changes::default(), has_begun: false }
    }

    pub(crate) async fn capture(&mut self, sandbox: &Sandbox, scope: Scope) -> Result<Captured, Error> {
        let marker = if mem::replace(&mut self.has_begun, true) { None } else { self.make_cache_folder() };
        let is_own = scope != Scope::Baseline;
        let only = if let Scope::Paths(paths) = scope { Some(paths) } else { None };
        let (snapshot, changes) = self.snapshotter.take(sandbox, only).await?;

        let (store, index) = (self.snapshotter.store(), self.snapshotter.index());
        let (mut total, mut report) = (None, None);
        if let Some(before) = self.latest.filter(|before| is_own && before.root != snapshot.root) {
            let changes = match changes {
                Some(changes) => changes,
                None => Changes::of_spans(store, &[(before, snapshot)]).await?,
            };
            if !self.earlier.is_empty() {
                self.own = Changes::of_spans(store, &self.earlier).await?;
                self.earlier.clear();
            }
            report = Some(changes.report(index));
            self.own.then(changes);
            total = Some(self.own.count());
        }
        self.latest = Some(snapshot);
        let mut report = report.unwrap_or_else(|| Changes::default().report(index));
        let is_first_of_folder = marker.is_some_and(|marker| fs::File::create_new(marker).is_ok());
        report.notice = is_first_of_folder.then(|| notice(index));
        Ok(Captured { snapshot, total, report, has_jobs: sandbox.has_jobs() })
    }

    /// A folder of the user's has one. Gives the file in it whose presence says that the user has had the notice.
    fn make_cache_folder(&self) -> Option<PathBuf> {
        let subject = &self.snapshotter.subject;
        let folder = subject.cache.parent().filter(|_| subject.is_users_folder())?;
        fs::create_dir_all(folder).ok().map(|()| folder.join("announced"))
    }
}

impl Changes {
    /// The content of a record about them, after which the workspace is as in `index`.
    pub(crate) fn report(&self, index: &Index) -> FileReport {
        let mut bytes = 0;
        let mut fits = |path: &str| {
            bytes += path.len();
            bytes <= LISTED_BYTES_MAX
        };
        let left_out =
            index.withheld().into_iter().take(LISTED_LEFT_OUT_MAX).take_while(|path| fits(path)).collect();
        let files: Vec<_> = self.files().take(LISTED_FILES_MAX).take_while(|file| fits(&file.path)).collect();
        FileReport { unlisted: self.count() - files.len() as u32, files, left_out, notice: None }
    }
}

fn notice(index: &Index) -> String {
    let files = index.iter().filter(|(_, item)| matches!(item, Item::File { .. })).count();
    let size = match index.bytes {
        bytes @ ..1_000_000 => format!("{} KiB", bytes.div_ceil(1024)),
        bytes => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
    };
    format!(
        "this folder is copied into turnhost's store, so that changes can be shown and undone: {files} file{}, {size}, \
         without .git and ignored files. TURNHOST_SNAPSHOTS=off turns that off",
        if files == 1 { "" } else { "s" }
    )
}
