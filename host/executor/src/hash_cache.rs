//! Remembers files' hashes by their metadata, so that a scan reads only the files that have changed.

use std::{
    collections::HashMap,
    fs,
    path::Path,
    time::{Duration, SystemTime},
};

use rustix::fs::Stat;

/// A file's device, inode, size and both times. A program can put the time of modification back, but not the time of
/// the last change.
type Key = [u8; KEY_BYTES];
pub(crate) type Hash = [u8; HASH_BYTES];

const KEY_BYTES: usize = 7 * 8;
const HASH_BYTES: usize = 32;

/// Two changes can get the same time if they are this close, where times have fractions and where they have none.
const FINE_TICK: Duration = Duration::from_millis(50);
const COARSE_TICK: Duration = Duration::from_secs(2);

/// The hashes of one scan, and of the one before it. It is only a cache: a file that is lost or damaged costs time.
pub(crate) struct HashCache {
    earlier: HashMap<Key, Hash>,
    current: HashMap<Key, Hash>,
    /// When the scan began, since the Unix epoch.
    began: Duration,
}

impl HashCache {
    pub(crate) fn load(file: Option<&Path>) -> Self {
        let bytes = file.and_then(|file| fs::read(file).ok()).unwrap_or_default();
        let records = bytes.chunks_exact(KEY_BYTES + HASH_BYTES);
        Self {
            earlier: records
                .filter_map(|record| Some((*record.first_chunk()?, *record.last_chunk()?)))
                .collect(),
            current: HashMap::new(),
            began: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        }
    }

    pub(crate) fn get(&mut self, stat: &Stat) -> Option<Hash> {
        let key = key_of(stat);
        let hash = *self.earlier.get(&key)?;
        self.current.insert(key, hash);
        Some(hash)
    }

    /// `stat` was taken before the file was read. One that has just changed is left out, since its next change might
    /// not show.
    pub(crate) fn insert(&mut self, stat: &Stat, hash: Hash) {
        let tick = if stat.st_ctime_nsec == 0 { COARSE_TICK } else { FINE_TICK };
        let changed = Duration::new(stat.st_ctime.max(0) as _, stat.st_ctime_nsec as _);
        if changed + tick < self.began {
            self.current.insert(key_of(stat), hash);
        }
    }

    pub(crate) fn save(self, file: &Path) {
        if self.current == self.earlier {
            return;
        }
        let bytes: Vec<u8> =
            self.current.iter().flat_map(|(key, hash)| key.iter().chain(hash)).copied().collect();
        // Another session may be saving too.
        let draft = file.with_extension(self.began.as_nanos().to_string());
        if fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, file)).is_err() {
            _ = fs::remove_file(draft);
        }
    }
}

fn key_of(stat: &Stat) -> Key {
    let numbers: [u64; 7] = [
        stat.st_dev as _,
        stat.st_ino as _,
        stat.st_size as _,
        stat.st_mtime as _,
        stat.st_mtime_nsec as _,
        stat.st_ctime as _,
        stat.st_ctime_nsec as _,
    ];
    let mut key = [0; KEY_BYTES];
    key.copy_from_slice(numbers.map(u64::to_le_bytes).as_flattened());
    key
}
