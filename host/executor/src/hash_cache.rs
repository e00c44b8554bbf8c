//! Remembers files' hashes by their metadata, so that a scan reads only the files that have changed.

use std::{
    collections::HashMap,
    fs,
    io::Read,
    path::Path,
    time::{Duration, SystemTime},
};

use rustix::fs::Stat;
use sha2::{Digest, Sha256};

use crate::{FileError, files::Location};

/// A file's device, inode, size and both times. A program can put the time of modification back, but not the time of
/// the last change.
pub(crate) type Stamp = [u8; STAMP_BYTES];
pub(crate) type Hash = [u8; HASH_BYTES];

const STAMP_BYTES: usize = 7 * 8;
const HASH_BYTES: usize = 32;

/// Two changes can get the same time if they are this close, where times have fractions and where they have none.
const FINE_TICK: Duration = Duration::from_millis(50);
const COARSE_TICK: Duration = Duration::from_secs(2);

/// The hashes of one scan, and of the one before it. It is only a cache: a file that is lost or damaged costs time.
pub(crate) struct HashCache {
    earlier: HashMap<Stamp, Hash>,
    current: HashMap<Stamp, Hash>,
    /// When the scan began, since the Unix epoch.
    began: Duration,
}

impl HashCache {
    pub(crate) fn load(file: Option<&Path>) -> Self {
        let bytes = file.and_then(|file| fs::read(file).ok()).unwrap_or_default();
        let records = bytes.chunks_exact(STAMP_BYTES + HASH_BYTES);
        Self {
            earlier: records
                .filter_map(|record| Some((*record.first_chunk()?, *record.last_chunk()?)))
                .collect(),
            current: HashMap::new(),
            began: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        }
    }

    /// There is none for what has only just changed, since its next change might not show.
    pub(crate) fn stamp(&self, stat: &Stat) -> Option<Stamp> {
        let tick = if stat.st_ctime_nsec == 0 { COARSE_TICK } else { FINE_TICK };
        let changed = Duration::new(stat.st_ctime.max(0) as _, stat.st_ctime_nsec as _);
        (changed + tick < self.began).then(|| stamp_of(stat))
    }

    pub(crate) fn get(&self, stat: &Stat) -> Option<Hash> {
        self.earlier.get(&stamp_of(stat)).copied()
    }

    /// `stat` was taken before the file was read.
    pub(crate) fn insert(&mut self, stat: &Stat, hash: Hash) {
        self.current.extend(self.stamp(stat).map(|stamp| (stamp, hash)));
    }

    pub(crate) fn save(self, file: &Path) {
        if self.current == self.earlier {
            return;
        }
        let bytes: Vec<u8> =
            self.current.iter().flat_map(|(stamp, hash)| stamp.iter().chain(hash)).copied().collect();
        // Another session may be saving too.
        let draft = file.with_extension(self.began.as_nanos().to_string());
        if fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, file)).is_err() {
            _ = fs::remove_file(draft);
        }
    }
}

/// Gives the file's metadata from before it was read, with the size that was read, and its hash.
pub(crate) fn hash_file(location: &Location) -> Result<(Stat, Hash), FileError> {
    let (file, mut stat) = location.open()?;
    // A file that grows as fast as it is read would have no end.
    let mut file = file.take(stat.st_size as u64);
    let mut chunk = vec![0; (stat.st_size as usize).min(64 * 1024)];
    let mut hash = Sha256::new();
    stat.st_size = 0;
    while let count @ 1.. = file.read(&mut chunk)? {
        hash.update(&chunk[..count]);
        stat.st_size += count as i64;
    }
    Ok((stat, hash.finalize().into()))
}

fn stamp_of(stat: &Stat) -> Stamp {
    let numbers: [u64; 7] = [
        stat.st_dev as _,
        stat.st_ino as _,
        stat.st_size as _,
        stat.st_mtime as _,
        stat.st_mtime_nsec as _,
        stat.st_ctime as _,
        stat.st_ctime_nsec as _,
    ];
    let mut stamp = [0; STAMP_BYTES];
    stamp.copy_from_slice(numbers.map(u64::to_le_bytes).as_flattened());
    stamp
}
