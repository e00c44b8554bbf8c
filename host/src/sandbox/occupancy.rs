//! Counts the sessions that a place has on this machine, by locks that end with their process.

use std::{
    fs::{File, TryLockError},
    io,
    path::{Path, PathBuf},
    time::Duration,
};

const PAUSE: Duration = Duration::from_millis(20);

/// Held alone while a session attaches or detaches.
const ATTACH_LOCK_FILE: &str = "attach.lock";
/// Shared by all sessions.
const SESSION_LOCK_FILE: &str = "session.lock";

/// A file that is unlocked when it is dropped.
struct LockFile(File);

impl Drop for LockFile {
    fn drop(&mut self) {
        // A child that is being started has the descriptor too, so closing it is not enough.
        _ = self.0.unlock();
    }
}

/// The right to attach to a place, to detach from it, or to look for its sessions.
pub(super) struct AttachLock {
    _lock: LockFile,
    private: PathBuf,
}

impl AttachLock {
    pub(super) async fn wait(private: &Path) -> io::Result<Self> {
        let lock = LockFile(File::create(private.join(ATTACH_LOCK_FILE))?);
        loop {
            match lock.0.try_lock() {
                Ok(()) => return Ok(Self { _lock: lock, private: private.to_owned() }),
                Err(TryLockError::WouldBlock) => tokio::time::sleep(PAUSE).await,
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }

    /// Whether the place has a session. This briefly takes the sessions' lock, so two that looked at once would take
    /// each other for a session.
    pub(super) fn is_occupied(&self) -> bool {
        let Ok(lock) = File::open(self.private.join(SESSION_LOCK_FILE)).map(LockFile) else { return false };
        lock.0.try_lock().is_err()
    }
}

/// Counts as a session until it is dropped.
pub(super) struct SessionLock {
    _lock: LockFile,
}

impl SessionLock {
    pub(super) fn new(private: &Path) -> io::Result<Self> {
        let lock = LockFile(File::create(private.join(SESSION_LOCK_FILE))?);
        lock.0.lock_shared()?;
        Ok(Self { _lock: lock })
    }
}

/// Whether the place has a session, or one is attaching or detaching. This does not wait.
pub(super) fn is_in_use(private: &Path) -> bool {
    let Ok(lock) = File::open(private.join(ATTACH_LOCK_FILE)).map(LockFile) else { return false };
    if lock.0.try_lock().is_err() {
        return true;
    }
    AttachLock { _lock: lock, private: private.to_owned() }.is_occupied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn one_who_only_looks_is_never_taken_for_a_session() {
        let folder = tempfile::tempdir().unwrap();
        let private = folder.path();
        assert!(!is_in_use(private));
        let attaching = AttachLock::wait(private).await.unwrap();
        let session = SessionLock::new(private).unwrap();
        assert!(attaching.is_occupied());
        drop(attaching);
        assert!(is_in_use(private));

        let detaching = AttachLock::wait(private).await.unwrap();
        drop(session);
        std::thread::scope(|scope| {
            scope.spawn(|| assert!((0..10_000).all(|_| is_in_use(private))));
            assert!((0..10_000).all(|_| !detaching.is_occupied()));
        });
        drop(detaching);
        assert!(!is_in_use(private));
    }
}
