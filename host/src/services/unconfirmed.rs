//! Remembers the drivers that may still make a place for a sandbox that is gone.
//!
//! A request to make a place can outlive the host that sent it. If its sandbox is removed before the place appears,
//! nothing else may name that driver any more, and `gc` would not ask it.

use std::{fs, io, path::PathBuf, time::Duration};

use super::Sandboxes;
use crate::paths;

/// Far longer than any request lasts, so that a `gc` comes in time.
const NOTE_AGE_MAX: Duration = Duration::from_secs(7 * 24 * 60 * 60);

impl Sandboxes<'_> {
    /// For a sandbox that is removed, and whose driver lists no place for it.
    pub(super) fn note_unconfirmed(self, driver: &str) -> io::Result<()> {
        let folder = self.unconfirmed_folder();
        fs::create_dir_all(&folder)?;
        let name = hex::encode(&turnhost_checkpoints::Hash::of(&[], driver).0[..8]);
        fs::write(folder.join(name), driver)
    }

    /// The drivers that have been noted. An old note is given one last time, and removed.
    pub(super) fn unconfirmed_drivers(self) -> Vec<String> {
        let read = |note: fs::DirEntry| {
            let age = note.metadata().and_then(|metadata| metadata.modified()).ok()?.elapsed();
            if age.is_ok_and(|age| age > NOTE_AGE_MAX) {
                _ = fs::remove_file(note.path());
            }
            fs::read_to_string(note.path()).ok().filter(|name| self.0.settings.drivers.settings(name).is_ok())
        };
        paths::entries(&self.unconfirmed_folder()).unwrap_or_default().into_iter().filter_map(read).collect()
    }

    fn unconfirmed_folder(self) -> PathBuf {
        self.0.settings.namespace().join("unconfirmed")
    }
}
