//! Output that was too long to show, kept for the model to page through.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicUsize, Ordering},
};

/// Names are counted and not random, so that the same run gives the same results.
const NAME_PREFIX: &str = "output://";

/// A sandbox's kept outputs, which last as long as it does.
pub(crate) struct Kept {
    folder: PathBuf,
    last: AtomicUsize,
}

impl Kept {
    pub(super) fn new(private: &Path) -> Self {
        Self { folder: private.join("output"), last: AtomicUsize::new(0) }
    }

    /// Makes an empty file, and gives the name by which [`Kept::open`] finds it.
    pub(crate) fn create(&self) -> io::Result<(String, File)> {
        if self.last.load(Ordering::Relaxed) == 0 {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
            self.last.fetch_max(fs::read_dir(&self.folder)?.count(), Ordering::Relaxed);
        }
        loop {
            let number = self.last.fetch_add(1, Ordering::Relaxed) + 1;
            let path = self.folder.join(number.to_string());
            match OpenOptions::new().write(true).create_new(true).mode(0o600).open(path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                created => return Ok((format!("{NAME_PREFIX}{number}"), created?)),
            }
        }
    }

    /// Opens a kept output, or gives `None` if `name` is not that kind of name.
    pub(crate) fn open(&self, name: &str) -> Option<io::Result<File>> {
        let number: usize = name.strip_prefix(NAME_PREFIX)?.parse().ok()?;
        Some(File::open(self.folder.join(number.to_string())))
    }
}
