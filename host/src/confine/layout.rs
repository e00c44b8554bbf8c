//! The files that confined commands have.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

/// Devices that hold nothing. Every command may read and write them.
pub(crate) const DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

pub(crate) const TMP: &str = "/tmp";

/// Real paths that exist, each with everything beneath it. The sets keep a folder before its contents.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Layout {
    #[serde(with = "super::raw_paths")]
    pub readable: BTreeSet<PathBuf>,
    #[serde(with = "super::raw_paths")]
    pub writable: BTreeSet<PathBuf>,
    /// Writable folders that cannot be renamed or removed. Only the `full` level can see to that.
    #[serde(with = "super::raw_paths")]
    pub pinned: BTreeSet<PathBuf>,
    /// Read-only parts of writable folders. Only the `full` level can see to that.
    #[serde(with = "super::raw_paths")]
    pub frozen: BTreeSet<PathBuf>,
    /// Files outside that must seem to exist. The `full` level puts an empty, read-only file in their place.
    #[serde(with = "super::raw_paths")]
    pub placeholders: BTreeSet<PathBuf>,
    /// Readable files that have this text instead of their own. Only the `full` level can see to that.
    pub replaced: BTreeMap<PathBuf, String>,
    /// The symbolic links on the way to all of these, with their targets.
    #[serde(with = "super::raw_paths::pairs")]
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// The writable folder that commands have as [`TMP`]. Only the `full` level can see to that.
    pub lasting_tmp: Option<PathBuf>,
}

impl Layout {
    /// Whether any of its paths is `folder`, or lies beneath it.
    pub(crate) fn has_anything_in(&self, folder: &Path) -> bool {
        let granted = self.readable.iter().chain(&self.writable).chain(&self.placeholders);
        granted.chain(self.links.keys()).any(|path| path.starts_with(folder))
    }
}

/// Whether `path` is one of `grants`, or lies beneath one.
pub(crate) fn covers(grants: &BTreeSet<PathBuf>, path: &Path) -> bool {
    path.ancestors().any(|ancestor| grants.contains(ancestor))
}
