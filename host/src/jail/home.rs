//! A worker's private folder, which is its `HOME` and `TMPDIR` and lasts as long as its process.
//!
//! It is a file system of a fixed size, where the machine lets a user mount one. Not every machine does. So the monitor
//! also measures the folder, as it does the worker's memory, and `seccomp::worker` closes the plain ways to hide a file
//! from it. What a worker can still hide is bounded by the kernel's count of its writes.

use std::{
    collections::HashSet,
    fs::{self, DirBuilder, File, Metadata, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, DirEntryExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::process::Pid;
use turnhost_contracts::limits::WORKER_FILES_BYTES_MAX;

use crate::confine::namespaces;

/// What a worker may write to a disk in its life. Writes to a folder with a quota reach none.
pub(super) const WRITTEN_BYTES_MAX: u64 = 256 << 20;

/// What a file or a folder costs beside its content. This also bounds their number, and the time to measure them.
const ENTRY_BYTES: u64 = 4096;

/// A file that is deleted and closed can still be mapped, and its size is then hidden. `RLIMIT_FSIZE` bounds each.
const HIDDEN_FILES_MAX: usize = 4;

/// Dropping it deletes the folder, so its worker must be dead by then.
pub(super) struct Home {
    /// Holds the folder itself. The worker has no right to it.
    holder: PathBuf,
    /// The holder's lock, which tells it from one that a killed host has left.
    _lock: File,
}

impl Home {
    /// Makes one in the folder `homes`. This blocks.
    pub(super) fn create(homes: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(homes)?;
        let _turn = remove_abandoned(homes)?;
        let holder = tempfile::Builder::new().prefix("worker-").tempdir_in(homes.canonicalize()?)?;
        let lock = File::open(&holder)?;
        lock.lock()?;
        let home = Self { holder: holder.keep(), _lock: lock };
        fs::create_dir(home.path())?;
        Ok(home)
    }

    pub(super) fn path(&self) -> PathBuf {
        self.holder.join("home")
    }

    /// Whether the files of the process `worker` are within their limit, with those that it has deleted and still uses.
    pub(super) fn is_within_limit(&self, worker: Pid) -> io::Result<bool> {
        let mut tally = Tally::default();
        // Only the worker has the folder's mount.
        let mut folders = vec![
            Path::new(&format!("/proc/{worker}/root")).join(self.path().iter().skip(1).collect::<PathBuf>()),
        ];
        while let Some(folder) = folders.pop() {
            for entry in unless_gone(fs::read_dir(folder))?.into_iter().flatten() {
                let Some(entry) = unless_gone(entry)? else { break };
                let Some(found) = unless_gone(entry.metadata())? else { continue };
                if !tally.add(&found) {
                    return Ok(false);
                }
                if found.is_dir() {
                    folders.push(entry.path());
                }
            }
        }
        for entry in fs::read_dir(format!("/proc/{worker}/fd"))? {
            let found = unless_gone(fs::metadata(entry?.path()))?;
            if found.is_some_and(|found| found.is_file() && found.nlink() == 0 && !tally.add(&found)) {
                return Ok(false);
            }
        }
        let maps = fs::read(format!("/proc/{worker}/maps"))?;
        let own_name = self.holder.file_name().unwrap_or_default().to_string_lossy();
        let hidden: HashSet<u64> = (String::from_utf8_lossy(&maps).lines())
            .filter(|line| line.ends_with(" (deleted)") && line.contains(&*own_name))
            .filter_map(|line| line.split_whitespace().nth(4)?.parse().ok())
            .collect();
        Ok(hidden.difference(&tally.inodes).count() <= HIDDEN_FILES_MAX)
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        remove(&self.holder);
    }
}

/// Gives the calling process, which must have one thread, a `folder` of a fixed size if this machine allows that.
pub(super) fn set_quota(folder: &Path) {
    let bytes = WORKER_FILES_BYTES_MAX as u64;
    _ = namespaces::mount_fixed_size(folder, bytes, bytes / ENTRY_BYTES);
}

/// What the process `worker` has written for a disk and not taken back in time, if the kernel counts that.
pub(super) fn written_bytes(worker: Pid) -> Option<u64> {
    let counts = fs::read_to_string(format!("/proc/{worker}/io")).ok()?;
    let count =
        |name: &str| counts.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok());
    Some(count("write_bytes:")?.saturating_sub(count("cancelled_write_bytes:")?))
}

#[derive(Default)]
struct Tally {
    inodes: HashSet<u64>,
    bytes: u64,
}

impl Tally {
    /// Counts one name of a file, and says whether the total is still within the limit.
    fn add(&mut self, file: &Metadata) -> bool {
        let is_new = self.inodes.insert(file.ino());
        self.bytes += ENTRY_BYTES + if is_new { file.len() } else { 0 };
        self.bytes <= WORKER_FILES_BYTES_MAX as u64
    }
}

/// The worker changes its files while they are measured.
fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        result => result.map(Some),
    }
}

/// Deletes what killed hosts have left in `homes`. Until the result is dropped, nobody else does. This blocks.
pub(super) fn remove_abandoned(homes: &Path) -> io::Result<File> {
    let turn = File::open(homes)?;
    turn.lock()?;
    for entry in fs::read_dir(homes)? {
        let holder = entry?.path();
        if File::open(&holder).is_ok_and(|lock| lock.try_lock().is_ok()) {
            remove(&holder);
        }
    }
    Ok(turn)
}

/// A worker chooses its folders' modes and depth. So each is first opened up, and moved to the top.
fn remove(holder: &Path) {
    let flatten = || -> io::Result<()> {
        let mut folders = vec![holder.to_owned()];
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()? {
                if entry.file_type()?.is_dir() {
                    let moved = holder.join(entry.ino().to_string());
                    fs::set_permissions(entry.path(), Permissions::from_mode(0o700))?;
                    fs::rename(entry.path(), &moved)?;
                    folders.push(moved);
                }
            }
        }
        Ok(())
    };
    if let Err(error) = unless_gone(flatten().and_then(|()| fs::remove_dir_all(holder))) {
        tracing::warn!("a worker's folder {} stays until the next one starts: {error}", holder.display());
    }
}
