//! Output that was too long to show, kept for the model to page through.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, BufWriter, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use turnhost_contracts::limits::RESULT_KEPT_BYTES_MAX;

use super::Spec;

/// Names are counted and not random, so that the same run gives the same results.
const NAME_PREFIX: &str = "output://";

const TOTAL_MIB_DEFAULT: u64 = 128;

/// A sandbox's saved outputs. The oldest are deleted to keep all of them within `sandbox.max_output_mib`.
pub(crate) struct SavedOutputs {
    folder: PathBuf,
    total_bytes_max: u64,
    /// Every file in the folder, by number. Only one run at a time holds a sandbox, so none is missed.
    files: Mutex<BTreeMap<u64, DiskUse>>,
}

struct DiskUse {
    bytes: u64,
    is_open: bool,
}

impl SavedOutputs {
    pub(super) fn new(spec: &Spec) -> Self {
        let total_bytes_max =
            spec.allowances.max_output_mib.unwrap_or(TOTAL_MIB_DEFAULT).saturating_mul(1 << 20);
        Self { folder: spec.private.join("output"), total_bytes_max, files: Mutex::default() }
    }

    /// Starts a new output.
    pub(crate) fn create(self: &Arc<Self>) -> io::Result<OutputWriter> {
        if self.total_bytes_max == 0 {
            return Err(io::Error::other("the setting `sandbox.max_output_mib` is 0"));
        }
        let mut files = self.files();
        if files.is_empty() {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
            *files = self.list()?;
        }
        let number = files.last_key_value().map_or(1, |(newest, _)| newest + 1);
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(self.path(number))?;
        files.insert(number, DiskUse { bytes: 0, is_open: true });
        Ok(OutputWriter {
            outputs: self.clone(),
            number,
            file: BufWriter::new(file),
            bytes: 0,
            is_cut: false,
        })
    }

    /// Opens a saved output, or gives `None` if `name` is not that kind of name.
    pub(crate) fn open(&self, name: &str) -> Option<io::Result<File>> {
        let number: u64 = name.strip_prefix(NAME_PREFIX)?.parse().ok()?;
        let has_newer = || self.list().is_ok_and(|files| files.keys().any(|other| *other > number));
        Some(match File::open(self.path(number)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && number > 0 && has_newer() => {
                Err(io::Error::other(
                    "it was deleted to make room for newer output. The user can raise the setting \
                     `sandbox.max_output_mib`",
                ))
            }
            opened => opened,
        })
    }

    /// Makes room for up to `wanted` more bytes of an open output, and returns for how many.
    ///
    /// Only older outputs are deleted. So the newest always stays, and no number is used twice.
    fn reserve(&self, number: u64, wanted: u64) -> u64 {
        let mut files = self.files();
        let mut total: u64 = files.values().map(|usage| usage.bytes).sum();
        files.retain(|&other, usage| {
            let must_go = total + wanted > self.total_bytes_max && other < number && !usage.is_open;
            if must_go {
                _ = fs::remove_file(self.path(other));
                total -= usage.bytes;
            }
            !must_go
        });
        let granted = wanted.min(self.total_bytes_max.saturating_sub(total));
        files.entry(number).and_modify(|usage| usage.bytes += granted);
        granted
    }

    fn list(&self) -> io::Result<BTreeMap<u64, DiskUse>> {
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            if let Ok(number) = entry.file_name().to_string_lossy().parse() {
                files.insert(number, DiskUse { bytes: entry.metadata()?.len(), is_open: false });
            }
        }
        Ok(files)
    }

    fn path(&self, number: u64) -> PathBuf {
        self.folder.join(number.to_string())
    }

    fn files(&self) -> MutexGuard<'_, BTreeMap<u64, DiskUse>> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Saves as much of the start of one output as the limits allow.
pub(crate) struct OutputWriter {
    outputs: Arc<SavedOutputs>,
    number: u64,
    file: BufWriter<File>,
    bytes: usize,
    /// Set once a byte did not fit. Nothing after it is saved, even if room is made later.
    is_cut: bool,
}

impl OutputWriter {
    pub(crate) fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.is_cut {
            return Ok(());
        }
        let wanted = bytes.len().min(RESULT_KEPT_BYTES_MAX - self.bytes);
        let granted = self.outputs.reserve(self.number, wanted as u64) as usize;
        self.is_cut = granted < bytes.len();
        self.bytes += granted;
        self.file.write_all(&bytes[..granted])
    }

    /// Returns the name by which [`SavedOutputs::open`] finds the output, and how many bytes were saved.
    pub(crate) fn finish(mut self) -> io::Result<(String, usize)> {
        self.file.flush()?;
        Ok((format!("{NAME_PREFIX}{}", self.number), self.bytes))
    }
}

impl Drop for OutputWriter {
    fn drop(&mut self) {
        self.outputs.files().entry(self.number).and_modify(|usage| usage.is_open = false);
    }
}
