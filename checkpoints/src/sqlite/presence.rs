//! Shows that a run's driver is alive, with a file lock that the kernel drops the moment it dies.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
};

/// An exclusive lock on a run's file. The file exists only while it is held, or after a crash.
pub(super) struct Presence {
    path: PathBuf,
    _lock: File,
}

impl Presence {
    pub(super) fn take(path: PathBuf) -> io::Result<Option<Self>> {
        loop {
            let file = File::options().write(true).create(true).truncate(false).open(&path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error),
                // The last holder may have removed the file between our open and our lock.
                Ok(()) if is_linked(&file)? => return Ok(Some(Self { path, _lock: file })),
                Ok(()) => {}
            }
        }
    }

    pub(super) fn is_taken(path: &Path) -> bool {
        File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(unix)]
fn is_linked(file: &File) -> io::Result<bool> {
    Ok(std::os::unix::fs::MetadataExt::nlink(&file.metadata()?) > 0)
}

/// Where this cannot be told, epochs still fence the loser's writes.
#[cfg(not(unix))]
fn is_linked(_: &File) -> io::Result<bool> {
    Ok(true)
}
