//! What a sandbox's private folder remembers of its copy.
//!
//! These files have the version of the store, through which alone they are found. A new form needs a new store version.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use turnhost_executor::tree::Tree;

const BASE: &str = "tree";
/// The id of the copy that the base describes.
const ID: &str = "copy-id";
const BUNDLES: &str = "bundles.json";

/// It is there from when commands could change the copy until that has come back.
pub(in crate::sandbox) fn pending_marker(private: &Path) -> PathBuf {
    private.join("uncopied")
}

/// Whether the place may hold changes that the host's folder lacks.
pub(crate) fn is_pending(private: &Path) -> bool {
    pending_marker(private).exists()
}

pub(super) fn set_pending(private: &Path) -> io::Result<()> {
    fs::write(pending_marker(private), "")
}

/// For when the last session has fetched, or the place is about to be destroyed.
pub(in crate::sandbox) fn clear_pending(private: &Path) {
    _ = fs::remove_file(pending_marker(private));
}

/// For a copy that is new or about to be destroyed, whose missing files must not be taken for deletions.
pub(in crate::sandbox) fn forget(private: &Path) -> io::Result<()> {
    for name in [BASE, BUNDLES] {
        if_present(fs::remove_file(private.join(name)))?;
    }
    Ok(())
}

/// Makes this the copy that the state describes.
pub(super) fn adopt(private: &Path, id: u64) -> io::Result<()> {
    let id = id.to_string();
    if if_present(fs::read(private.join(ID)))?.is_some_and(|known| known == id.as_bytes()) {
        return Ok(());
    }
    forget(private)?;
    replace(&private.join(ID), id.as_bytes())
}

pub(super) fn describes_another(private: &Path, id: u64) -> bool {
    fs::read(private.join(ID)).is_ok_and(|known| known != id.to_string().as_bytes())
}

pub(super) fn base_file(private: &Path) -> PathBuf {
    private.join(BASE)
}

pub(super) fn has_base_for(private: &Path, id: u64) -> bool {
    fs::read_to_string(private.join(ID)).is_ok_and(|known| known == id.to_string())
        && private.join(BASE).exists()
}

pub(super) fn scan_cache(private: &Path) -> PathBuf {
    private.join("hashes")
}

pub(super) fn load_base(private: &Path) -> io::Result<Tree> {
    Tree::decode(&if_present(fs::read(private.join(BASE)))?.unwrap_or_default())
}

pub(super) fn save_base(private: &Path, base: &Tree) -> io::Result<()> {
    replace(&private.join(BASE), &base.encode()?)
}

/// The bundle that holds the commits of one of the copy's repositories.
#[derive(Deserialize, Serialize)]
pub(super) struct SavedBundle {
    pub git_folder: String,
    /// A hash of the references that it was made from.
    pub references: String,
    pub file: PathBuf,
}

impl SavedBundle {
    pub(super) fn holds(&self, git_folder: &Path, references: &str) -> bool {
        Path::new(&self.git_folder) == git_folder && self.references == references
    }
}

pub(super) fn load_bundles(private: &Path) -> io::Result<Vec<SavedBundle>> {
    let json = if_present(fs::read(private.join(BUNDLES)))?;
    Ok(json.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default())
}

pub(super) fn save_bundles(private: &Path, bundles: &[SavedBundle]) -> io::Result<()> {
    replace(&private.join(BUNDLES), &serde_json::to_vec(bundles)?)
}

/// Only the holder of the sandbox's attach lock writes, so one name does for the draft.
fn replace(file: &Path, content: &[u8]) -> io::Result<()> {
    let draft = file.with_extension("draft");
    fs::write(&draft, content)?;
    fs::rename(draft, file)
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_golden_state_keeps_its_meaning_and_its_bytes() {
        let golden = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/golden/copy-2");
        let id = fs::read_to_string(golden.join("copy-id")).unwrap().parse().unwrap();
        let (base, bundles) = (load_base(&golden).unwrap(), load_bundles(&golden).unwrap());
        assert!(is_pending(&golden) && has_base_for(&golden, id) && describes_another(&golden, !id));
        assert_eq!((base.0.len(), bundles.len(), &*bundles[0].git_folder), (11, 1, ".git"));

        let private = tempfile::tempdir().unwrap();
        let private = private.path();
        adopt(private, id).unwrap();
        set_pending(private).unwrap();
        save_base(private, &base).unwrap();
        save_bundles(private, &bundles).unwrap();
        for entry in fs::read_dir(&golden).unwrap().map(Result::unwrap) {
            assert_eq!(fs::read(private.join(entry.file_name())).unwrap(), fs::read(entry.path()).unwrap());
        }
    }
}
