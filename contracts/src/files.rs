//! What a run did to its workspace.

use serde::{Deserialize, Serialize};

named_enum! {
    /// What became of a file.
    #[non_exhaustive]
    Change {
        /// It is new.
        Added = "added",
        /// It has other content or another mode, or has become a link or ceased to be one.
        Modified = "modified",
        /// It is gone.
        Deleted = "deleted",
    } else Unrecognized
}

/// A file or a link that has changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileChange {
    /// Its path in the workspace. Bytes that are not UTF-8 appear as U+FFFD.
    pub path: String,
    /// What became of it.
    pub change: Change,
}

impl FileChange {
    /// This `change` to the file at `path`.
    #[doc(hidden)]
    pub fn new(path: impl Into<String>, change: Change) -> Self {
        Self { path: path.into(), change }
    }
}
