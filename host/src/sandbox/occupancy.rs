//! Counts the sessions that a place has on this machine, by locks that end with their process.

use std::{
    fs::{File, TryLockError},
    io,
    path::Path,
    time::Duration,
};

const PAUSE: Duration = Duration::from_millis(20);

/// Held alone while a session attaches or detaches.
const ATTACH_LOCK_FILE: &str = "attach.lock";
/// Shared by all sessions.
const SESSION_LOCK_FILE: &str = "session.lock";

/// The right to attach to a place or to detach from it.
pub(super) struct AttachLock {
    _lock: File,
}

impl AttachLock {
    pub(super) async fn wait(private: &Path) -> io::Result<Self> {
        let lock = File::create(private.join(ATTACH_LOCK_FILE))?;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Self { _lock: lock }),
                Err(TryLockError::WouldBlock) => tokio::time::sleep(PAUSE).await,
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }
}

/// Counts as a session until it is dropped.
pub(super) struct SessionLock(File);

impl SessionLock {
    pub(super) fn new(private: &Path) -> io::Result<Self> {
        let lock = File::create(private.join(SESSION_LOCK_FILE))?;
        lock.lock_shared()?;
        Ok(Self(lock))
    }
}

impl Drop for SessionLock {
    fn drop(&mut self) {
        // A child that is being started has the descriptor too, so closing it is not enough.
        _ = self.0.unlock();
    }
}

pub(super) fn is_occupied(private: &Path) -> bool {
    let Ok(lock) = File::open(private.join(SESSION_LOCK_FILE)) else { return false };
    let is_held = lock.try_lock().is_err();
    _ = lock.unlock();
    is_held
}
