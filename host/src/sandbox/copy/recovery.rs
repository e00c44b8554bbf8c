//! Brings a copy back from its last snapshot, when its place was lost with changes that the host's folder lacks.
//!
//! The changes go into the new copy, and come back from there as any others. So a path that the host has changed
//! meanwhile keeps the host's version.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use turnhost_contracts::{Error, ErrorCode, record::Snapshot};
use turnhost_executor::{
    FileError,
    tree::{Entry, Tree, TreePath},
};

use super::{
    Change, CopiedWorkspace, Copy, GitData, Plan, Side, Source, blocking, name_paths, state,
    unless_cut_short, with_timeout,
};
use crate::{
    paths,
    sandbox::{Location, Sandbox, Spec},
};

/// In the private folder. It holds a link to the base as it was at the last snapshot, named for that snapshot.
const FOLDER: &str = "recovery";
/// It is there from when a loss is found until the snapshot has been applied.
const DUE_MARKER: &str = "recovery-due";
/// It is there from when a place was replaced until a model has been told.
const REPLACED_MARKER: &str = "replaced";

/// Reads snapshots from the store.
#[async_trait]
pub(crate) trait SnapshotReader: Send + Sync {
    /// What it left out is [`Entry::Unknown`].
    async fn tree(&self, snapshot: Snapshot) -> Result<Tree, Error>;

    /// As [`Source::chunk`], for the content with this hash.
    async fn chunk(&self, hash: [u8; 32], offset: u64) -> Result<Vec<u8>, Error>;
}

impl Sandbox {
    /// Takes note of a snapshot that this session has just taken.
    pub(crate) fn note_snapshot(&self, snapshot: Snapshot) {
        if matches!(&self.spec.location, Location::Place(place) if place.record.is_copied)
            && let Err(error) = save_last_snapshot(&self.spec.private, snapshot)
        {
            tracing::warn!(
                "if the sandbox's place is lost, it will not come back from this snapshot: {error}"
            );
        }
    }

    /// Whether the place has been replaced by a new one. It says so only once.
    pub(crate) fn take_news_of_replacement(&self) -> bool {
        matches!(self.spec.location, Location::Place(_))
            && fs::remove_file(self.spec.private.join(REPLACED_MARKER)).is_ok()
    }
}

fn save_last_snapshot(private: &Path, snapshot: Snapshot) -> io::Result<()> {
    let folder = private.join(FOLDER);
    let link = folder.join(format!("{}-{}", hex::encode(snapshot.root), hex::encode(snapshot.left_out)));
    fs::create_dir_all(&folder)?;
    _ = fs::remove_file(&link);
    // A base is only ever replaced, so the link keeps this version.
    let base = state::base_file(private);
    fs::hard_link(&base, &link).or_else(|_| fs::copy(&base, &link).map(drop))?;
    let older = paths::entries(&folder)?.into_iter().map(|entry| entry.path());
    older.filter(|path| *path != link).try_for_each(fs::remove_file)
}

/// The last snapshot, and the file with the base of its time.
fn last_snapshot(private: &Path) -> Option<(Snapshot, PathBuf)> {
    let link = paths::entries(&private.join(FOLDER)).ok()?.pop()?.path();
    let (root, left_out) = link.file_name()?.to_str()?.split_once('-')?;
    Some((Snapshot { root: decode_hash(root)?, left_out: decode_hash(left_out)? }, link))
}

fn decode_hash(text: &str) -> Option<[u8; 32]> {
    hex::decode(text).ok()?.try_into().ok()
}

/// For when the host's folder has all that the last snapshot has, or something newer.
pub(crate) fn forget_snapshot(private: &Path) {
    _ = fs::remove_dir_all(private.join(FOLDER));
    _ = fs::remove_file(private.join(DUE_MARKER));
}

impl CopiedWorkspace<'_> {
    /// Comes before each copy in, and finds out whether the place is a new one.
    pub(super) fn adopt(&self) -> io::Result<()> {
        let private = &self.spec.private;
        let is_replaced = state::describes_another(private, self.info.id);
        if is_replaced {
            fs::write(private.join(REPLACED_MARKER), "")?;
        }
        if is_replaced && state::is_pending(private) {
            let has_snapshot = last_snapshot(private).is_some();
            self.spec.warn(format!(
                "the sandbox's place has lost its copy of the workspace, with the changes that had not come back; \
                 it gets the host's files again{}",
                if has_snapshot { ", and those changes as far as its last snapshot has them" } else { "" }
            ));
            fs::write(private.join(DUE_MARKER), "")?;
            state::clear_pending(private);
        }
        if !state::is_pending(private) && !private.join(DUE_MARKER).exists() {
            forget_snapshot(private);
        }
        state::adopt(private, self.info.id)
    }

    /// Follows each copy in. One that is cut short is repeated after the next.
    pub(in crate::sandbox) async fn recover(&self, reader: &dyn SnapshotReader) -> Result<(), FileError> {
        let marker = self.spec.private.join(DUE_MARKER);
        if !marker.exists() {
            return Ok(());
        }
        if let Some((snapshot, base_file)) = last_snapshot(&self.spec.private) {
            match reader.tree(snapshot).await {
                Ok(tree) => with_timeout(self.apply_snapshot(Stored { reader, tree }, base_file)).await?,
                // `gc` may have freed it with its thread.
                Err(error) if error.code == ErrorCode::StoreDamaged => {
                    self.spec.warn(format!("the sandbox's last snapshot cannot be read: {error}"));
                }
                Err(error) => return Err(FileError::Failed(error.message)),
            }
        }
        Ok(fs::remove_file(marker)?)
    }

    async fn apply_snapshot(&self, from: Stored<'_>, base_file: PathBuf) -> Result<(), FileError> {
        let (source, target) = (from.tree.clone(), self.scan_place().await?);
        let compare = move |spec: &Spec| {
            let (git, base) = (GitData::of(&spec.workspace)?, Tree::decode(&fs::read(base_file)?)?);
            Ok(Plan::new(&source, &target, base, |path| git.contains(path.as_path())))
        };
        let Plan { mut base, mut changes, mut conflicts } = blocking(self.spec, compare).await?;
        let kept = from.spare_last_copies(&mut changes).await?;
        if !kept.is_empty() {
            let paths = name_paths(&kept);
            self.spec.warn(format!(
                "these were removed or renamed there, and stay since no snapshot has them: {paths}"
            ));
        }
        let copy = Copy { spec: self.spec, from, to: Side::Place(self.client) };
        let failed = unless_cut_short(copy.apply_all(changes, &mut base).await)?;
        conflicts.extend(failed.into_iter().map(|(change, _)| change));
        if !conflicts.is_empty() {
            let paths = name_paths(&conflicts);
            self.spec.warn(format!(
                "not taken from the snapshot, since the host has changed them too, or the place cannot take them: {paths}"
            ));
        }
        Ok(())
    }
}

struct Stored<'a> {
    reader: &'a dyn SnapshotReader,
    tree: Tree,
}

impl Stored<'_> {
    /// Takes out, and gives, the removals of files whose content the store lacks. Each may be half of a rename whose
    /// other half was never captured.
    async fn spare_last_copies(&self, changes: &mut Vec<Change>) -> Result<Vec<Change>, FileError> {
        let mut spared = BTreeSet::new();
        for change in changes.iter() {
            if let (Some(Entry::File { hash, .. }), None) = (&change.old, &change.new) {
                match self.content(hash, 0).await {
                    Err(error @ FileError::Lost(_)) => return Err(error),
                    Err(_) => spared.extend(change.path.parents().chain([change.path.clone()])),
                    Ok(_) => {}
                }
            }
        }
        let kept = changes.extract_if(.., |change| change.new.is_none() && spared.contains(&change.path));
        Ok(kept.filter(|change| change.old != Some(Entry::Folder)).collect())
    }

    /// A store that is away is no fault of one file's, so the recovery is tried again.
    async fn content(&self, hash: &str, offset: u64) -> Result<Vec<u8>, FileError> {
        let hash = decode_hash(hash).ok_or(FileError::Special)?;
        self.reader.chunk(hash, offset).await.map_err(|error| match error.code {
            ErrorCode::StoreDamaged => FileError::Failed(error.message),
            _ => FileError::Lost(error.message),
        })
    }
}

impl Source for Stored<'_> {
    async fn chunk(&self, path: &TreePath, offset: u64) -> Result<Vec<u8>, FileError> {
        let Some(Entry::File { hash, .. }) = self.tree.0.get(path) else { return Err(FileError::Special) };
        self.content(hash, offset).await
    }
}
