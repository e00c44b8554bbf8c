//! The cache folder. An entry is named by a digest of what it is made from, and appears atomically.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

use sha2::{Digest, Sha256};

/// Told what is being installed or compiled.
pub(crate) type InstallReporter = Arc<dyn Fn(&str) + Send + Sync>;

#[derive(Clone)]
pub(super) struct Cache {
    pub folder: PathBuf,
    pub progress: InstallReporter,
}

impl Cache {
    /// Gives what `open` makes of the entry `name`. If that is nothing, the entry is missing or damaged, and
    /// `make` writes a new one at the path that it is given, in a scratch folder of its own.
    ///
    /// A valid entry needs no lock, so a cache may be read-only. This blocks.
    pub(super) fn entry<T>(
        &self,
        name: &str,
        open: impl Fn(&Path) -> Option<T>,
        make: impl FnOnce(&Path) -> Result<(), String>,
    ) -> Result<T, String> {
        let path = self.folder.join(name);
        if let Some(entry) = open(&path) {
            return Ok(entry);
        }
        let _lock = self.lock(name).map_err(|error| self.unwritable(error))?;
        if let Some(entry) = open(&path) {
            return Ok(entry);
        }
        let scratch = self.scratch(name).map_err(|error| self.unwritable(error))?;
        let made = scratch.path().join("entry");
        make(&made)?;
        // A folder cannot be renamed over a damaged one.
        let _ = fs::rename(&path, scratch.path().join("damaged"));
        fs::rename(&made, &path).map_err(|error| self.unwritable(error))?;
        open(&path).ok_or_else(|| self.unwritable(io::Error::other("what was written does not read back")))
    }

    pub(super) fn unwritable(&self, error: io::Error) -> String {
        let folder = self.folder.display();
        format!("the cache {folder} cannot be written: {error}; make it writable, or set TURNHOST_CACHE")
    }

    /// The kernel releases the lock however its holder ends.
    fn lock(&self, name: &str) -> io::Result<File> {
        let mut builder = fs::DirBuilder::new();
        // The cache holds native code, which the host runs.
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&self.folder)?;
        let file = File::create(self.folder.join(format!("{name}.lock")))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                (self.progress)("Waiting for another turnhost that is preparing this worker");
                file.lock()?;
            }
            other => other?,
        }
        Ok(file)
    }

    /// Each attempt has a new folder, because an interrupted one's installer may still be writing to its own.
    fn scratch(&self, name: &str) -> io::Result<tempfile::TempDir> {
        let prefix = format!("{name}.partial-");
        for stale in fs::read_dir(&self.folder)?.flatten() {
            if stale.file_name().to_string_lossy().starts_with(&prefix) {
                let _ = fs::remove_dir_all(stale.path());
            }
        }
        tempfile::Builder::new().prefix(&prefix).tempdir_in(&self.folder)
    }
}

/// A name for whatever is made from `parts`.
pub(super) fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_le_bytes());
        hasher.update(part);
    }
    hex::encode(&hasher.finalize()[..16])
}

/// Shows accidental damage, and is fast enough for every start. Tools cannot reach the cache to do worse.
pub(super) fn checksum(mut bytes: impl Read) -> io::Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    let mut chunk = vec![0; 64 * 1024];
    loop {
        match bytes.read(&mut chunk)? {
            0 => return Ok(hasher.finalize()),
            count => hasher.update(&chunk[..count]),
        }
    }
}
