//! Decides what one side of a copy gets from the other.

use std::{collections::BTreeSet, path::Path};

use turnhost_executor::tree::{Entry, Tree, TreePath};

use super::Change;
use crate::sandbox::{Spec, spec::FILE_MIB_DEFAULT};

const COPY_MIB_DEFAULT: u64 = 8 * 1024;
const COPY_FILES_DEFAULT: u64 = 200_000;

pub(super) struct Plan {
    /// With the paths on which both sides have come to agree by themselves.
    pub base: Tree,
    /// What only the source has changed.
    pub changes: Vec<Change>,
    /// What both sides have changed, each in its own way.
    pub conflicts: Vec<Change>,
}

impl Plan {
    pub(super) fn new(
        source: &Tree,
        target: &Tree,
        base: Tree,
        is_guarded: impl Fn(&TreePath) -> bool,
    ) -> Self {
        let is_changed = |path: &&TreePath| source.0.get(*path) != base.0.get(*path);
        let changed: BTreeSet<_> = source.0.keys().chain(base.0.keys()).filter(is_changed).cloned().collect();
        let mut plan = Self { base, changes: Vec::new(), conflicts: Vec::new() };
        for path in changed.into_iter().filter(|path| !source.hides(path) && !is_guarded(path)) {
            let new = source.0.get(&path).cloned();
            let old = target.0.get(&path).cloned();
            if old == new {
                update_base(&mut plan.base, path, new);
            } else if old.as_ref() == plan.base.0.get(&path) {
                plan.changes.push(Change { path, old, new });
            } else {
                plan.conflicts.push(Change { path, old, new });
            }
        }
        plan
    }

    /// Takes out and gives what does not fit. Folders and small files, which are likely the work itself, come first.
    pub(super) fn trim(&mut self, mut allowance: Allowance) -> Vec<Change> {
        let mut excess = Vec::new();
        for changes in [&mut self.changes, &mut self.conflicts] {
            changes.sort_by_key(|change| (change.new != Some(Entry::Folder), change.bytes()));
            excess.extend(
                changes.extract_if(.., |change| change.new.is_some() && !allowance.take(change.bytes())),
            );
        }
        excess
    }

    /// Takes out and gives the removals that are in no new entry's way, even on a disk that ignores case.
    pub(super) fn take_removals_that_can_wait(&mut self) -> Vec<Change> {
        let fold = |path: &Path| path.as_os_str().to_ascii_lowercase();
        let additions = self.changes.iter().filter(|change| change.new.is_some());
        let needed: BTreeSet<_> = additions.map(|change| fold(change.path.as_path())).collect();
        let is_in_the_way = |path: &Path| path.ancestors().any(|above| needed.contains(&fold(above)));
        self.changes
            .extract_if(.., |change| change.new.is_none() && !is_in_the_way(change.path.as_path()))
            .collect()
    }
}

/// What one copy back may still add to the host's disk.
pub(in crate::sandbox) struct Allowance {
    bytes: u64,
    files: u64,
    file_bytes_max: u64,
}

impl Allowance {
    pub(in crate::sandbox) const SETTINGS: &str =
        "the setting `sandbox.max_copy_mib`, `sandbox.max_copy_files` or `sandbox.max_file_mib`";

    pub(in crate::sandbox) fn new(spec: &Spec) -> Self {
        Self {
            bytes: spec.allowances.max_copy_mib.unwrap_or(COPY_MIB_DEFAULT).saturating_mul(1 << 20),
            files: spec.allowances.max_copy_files.unwrap_or(COPY_FILES_DEFAULT),
            file_bytes_max: file_bytes_max(spec),
        }
    }

    /// The size of the largest file that still fits.
    pub(super) fn room(&self) -> u64 {
        self.bytes.min(self.file_bytes_max)
    }

    /// Counts a file, a folder or a link, if it fits.
    pub(in crate::sandbox) fn take(&mut self, bytes: u64) -> bool {
        let fits = self.files > 0 && bytes <= self.room();
        if fits {
            self.files -= 1;
            self.bytes -= bytes;
        }
        fits
    }
}

pub(in crate::sandbox) fn file_bytes_max(spec: &Spec) -> u64 {
    spec.allowances.max_file_mib.unwrap_or(FILE_MIB_DEFAULT).saturating_mul(1 << 20)
}

pub(super) fn update_base(base: &mut Tree, path: TreePath, entry: Option<Entry>) {
    match entry {
        Some(entry) => base.0.insert(path, entry),
        None => base.0.remove(&path),
    };
}
