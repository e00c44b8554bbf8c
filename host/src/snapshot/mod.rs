//! A workspace's history: content-addressed trees in the store, the changes between them, and restores from them.
//!
//! The executor scans, and reports what may have changed. A [`Snapshotter`] stores the new contents, keeps an
//! [`Index`] of the whole workspace in step, and lists each snapshot. A run's [`Recorder`] adds which changes are the
//! run's. All else reads snapshots back: [`Changes`] between them make a [`Patch`], or a [`Plan`] to put files back.

mod blobs;
mod changes;
#[cfg(test)]
pub(crate) mod fuzz;
mod index;
mod patch;
mod reader;
mod recorder;
mod restore;
mod scan;
mod snapshotter;
mod sweep;
mod trees;

use crate::thread_pool;
use turnhost_contracts::{Error, ErrorCode, record::Snapshot};

pub use self::patch::{FileStat, Patch};
pub(crate) use self::{
    changes::Changes,
    index::Index,
    patch::patch,
    reader::StoreReader,
    recorder::{Captured, Recorder, Scope},
    restore::Plan,
    scan::{Limits, snapshot_of_folder},
    snapshotter::{Snapshotter, Subject},
    sweep::sweep,
    trees::{empty, left_out_of, removed_unseen, withheld_of},
};

/// Two snapshots, between which only one run changed the workspace.
pub(crate) type Span = (Snapshot, Snapshot);

/// The first few of `paths` for a message, and the number of the rest.
pub(crate) fn name_paths(paths: &[String]) -> String {
    const NAMED_MAX: usize = 20;
    let named: Vec<_> =
        paths.iter().take(NAMED_MAX).map(|path| format!("{:?}", format!("{path:.200}"))).collect();
    match paths.len().saturating_sub(NAMED_MAX) {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

/// A remark about `paths`, if there are any.
pub(crate) fn note(remark: &str, paths: &[String]) -> Option<String> {
    (!paths.is_empty()).then(|| format!("{remark}: {}", name_paths(paths)))
}

/// Does `work` on this many items. On a few it takes less time than a hop to another thread.
async fn work_on<T: Send + 'static>(
    items: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    const IN_PLACE_ITEMS_MAX: usize = 16;
    if items <= IN_PLACE_ITEMS_MAX {
        return Ok(work());
    }
    thread_pool::spawn(work).await.map_err(|crash| Error::new(ErrorCode::Internal, crash.to_string()))
}

fn damaged(what: &str, hash: &[u8; 32]) -> Error {
    let message =
        format!("the blob {:.16} of a snapshot {what}; restore the store from a backup", hex::encode(hash));
    Error::new(ErrorCode::StoreDamaged, message)
}
