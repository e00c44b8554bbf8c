//! A short name for the sandbox's temporary folder, since a socket's path holds only 107 bytes.
//!
//! The `full` level has a root of its own to put a link in. The other levels use one in the machine's `/tmp`.

use std::{
    fs::{self, File},
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};
use turnhost_contracts::SandboxLevel;

use super::Spec;
use crate::paths;

/// A folder with a path of this length leaves room for the sockets that programs make in it.
const SHORT_BYTES_MAX: usize = 48;
/// In the private folder. Shared by the sessions that use the link.
const LOCK: &str = "tmp-link.lock";

impl Spec {
    /// The link that stands for the temporary folder, if one is needed.
    pub(super) fn tmp_link(&self) -> Option<PathBuf> {
        match self.level {
            SandboxLevel::Full => Some("/.tmp".into()),
            _ => (self.tmp().as_os_str().len() > SHORT_BYTES_MAX).then(|| machine_link(&self.private)),
        }
    }

    /// The value of `TMPDIR`. It does without the link if no [`TmpLink`] has made it, or another user has taken that name.
    pub(super) fn short_tmp(&self) -> PathBuf {
        let folder = self.tmp();
        let is_ready = |link: &PathBuf| {
            let is_own =
                link.symlink_metadata().is_ok_and(|found| found.uid() == rustix::process::geteuid().as_raw());
            is_own && fs::read_link(link).is_ok_and(|target| target == folder)
        };
        self.tmp_link().filter(|link| self.level == SandboxLevel::Full || is_ready(link)).unwrap_or(folder)
    }
}

/// Keeps the link in the machine's `/tmp`. The last one to be dropped, in any process, removes it.
pub(super) struct TmpLink {
    path: PathBuf,
    lock: File,
}

impl TmpLink {
    /// Gives `None` if no link is needed, or the private folder cannot be locked.
    pub(super) fn new(spec: &Spec) -> Option<Self> {
        let path =
            spec.tmp_link().filter(|_| spec.level != SandboxLevel::Full && spec.shared_machine.is_none())?;
        let lock = File::create(spec.private.join(LOCK)).ok()?;
        lock.lock_shared().ok()?;
        _ = symlink(spec.tmp(), &path);
        Some(Self { path, lock })
    }
}

impl Drop for TmpLink {
    fn drop(&mut self) {
        // A child that is being started has the descriptor too, so closing it is not enough.
        if self.lock.unlock().is_ok() && self.lock.try_lock().is_ok() {
            _ = fs::remove_file(&self.path);
            _ = self.lock.unlock();
        }
    }
}

/// Removes the link that a killed host has left for the sandbox with this private folder.
pub(super) fn remove(private: &Path) {
    _ = fs::remove_file(machine_link(private));
}

/// It is the same in every session, so a path that the model has seen stays valid.
fn machine_link(private: &Path) -> PathBuf {
    let hash = Sha256::digest(paths::real(private).as_os_str().as_encoded_bytes());
    format!("/tmp/turnhost-{}", hex::encode(&hash[..6])).into()
}
