//! Finds the git repositories in a tree, and decides what a copy into a place does to each.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};
use turnhost_executor::tree::{Entry, Tree, TreePath, is_beneath_dot_git};

use crate::{paths, sandbox::repository::read_pointer};

/// Tells git's own data from the rest of a workspace.
pub(in crate::sandbox) struct GitData {
    /// The workspace's own git folder, if that lies inside it. `.git` may be a link or a pointer file.
    own_folder: Option<PathBuf>,
}

/// What a git folder says of its commits.
#[derive(PartialEq)]
pub(super) struct Repository {
    /// A hash of all its references, if it has any.
    pub references: Option<String>,
    head: Entry,
}

/// What a copy into a place does to one git folder there.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Update {
    /// As for any other files.
    Merge,
    /// It becomes the host's. A part of that would pair one side's index with the other's branch.
    Replace,
    /// Nothing, until its commits have come back.
    Defer,
}

/// A value for each git folder.
pub(super) struct ByFolder<T>(pub BTreeMap<PathBuf, T>);

impl<T> ByFolder<T> {
    /// The innermost git folder that holds `path`, since a submodule's lies in another.
    pub(super) fn holding(&self, path: &Path) -> Option<(&PathBuf, &T)> {
        path.ancestors().find_map(|folder| self.0.get_key_value(folder))
    }
}

impl GitData {
    /// This blocks.
    pub(in crate::sandbox) fn of(workspace: &Path) -> io::Result<Self> {
        let dot_git = workspace.join(".git");
        let folder = read_pointer(&dot_git, "gitdir: ")?.unwrap_or(dot_git);
        Ok(Self { own_folder: paths::real(&folder).strip_prefix(workspace).ok().map(Path::to_owned) })
    }

    pub(in crate::sandbox) fn own_folder(self) -> Option<TreePath> {
        self.own_folder?.into_os_string().into_encoded_bytes().try_into().ok()
    }

    pub(super) fn contains(&self, path: &Path) -> bool {
        is_beneath_dot_git(path) || self.is_workspaces_own(path)
    }

    /// Whether it belongs to the workspace's repository or a submodule. Another may be a tool's cache or a fixture.
    pub(super) fn is_workspaces_own(&self, path: &Path) -> bool {
        self.own_folder.as_ref().is_some_and(|folder| path.starts_with(folder))
    }

    pub(super) fn repositories(&self, tree: &Tree) -> BTreeMap<PathBuf, Repository> {
        let heads = tree.0.iter().filter(|(path, _)| path.as_path().ends_with("HEAD"));
        let heads = heads.filter_map(|(path, head)| Some((path.as_path().parent()?.to_owned(), head)));
        let is_git_folder =
            |folder: &Path| self.contains(folder) && tree.0.contains_key(&*folder.join("objects"));
        let heads = ByFolder(heads.filter(|(folder, _)| is_git_folder(folder)).collect());

        let mut hashes = BTreeMap::<_, Sha256>::new();
        for (path, entry) in &tree.0 {
            if let Entry::File { size, hash, .. } = entry
                && let Some((folder, _)) = heads.holding(path.as_path())
                && let Ok(name) = path.as_path().strip_prefix(folder)
                && is_reference(name, *size)
            {
                hashes.entry(folder).or_default().update(format!("{name:?} {hash}\n"));
            }
        }
        let describe = |(folder, head): (&PathBuf, &&Entry)| {
            let references = hashes.remove(folder).map(|hash| hex::encode(hash.finalize()));
            (folder.clone(), Repository { references, head: (*head).clone() })
        };
        heads.0.iter().map(describe).collect()
    }

    /// The host's repository replaces the place's once its references or its `HEAD` have changed, unless that would lose
    /// commits. `is_pending` says that the place may have any, and `is_bundled` that a bundle has these references.
    pub(super) fn updates(
        &self,
        [host, place, base]: [&Tree; 3],
        is_pending: bool,
        is_bundled: impl Fn(&Path, &str) -> bool,
    ) -> ByFolder<Update> {
        let [host, place, base] = [host, place, base].map(|tree| self.repositories(tree));
        let decide = |folder: &PathBuf| {
            let sent = base.get(folder).and_then(|sent| sent.references.as_deref());
            let found = place.get(folder).and_then(|found| found.references.as_deref());
            let has_nothing_to_lose = self.is_workspaces_own(folder)
                || found.is_none_or(|found| Some(found) == sent || is_bundled(folder, found));
            if host.get(folder) == base.get(folder) {
                Update::Merge
            } else if has_nothing_to_lose && !is_pending {
                Update::Replace
            } else if base.contains_key(folder) {
                Update::Defer
            } else {
                Update::Merge
            }
        };
        ByFolder(host.keys().chain(place.keys()).map(|folder| (folder.clone(), decide(folder))).collect())
    }
}

/// What a fetch from elsewhere has changed is not the sandbox's own work.
fn is_reference(name: &Path, size: u64) -> bool {
    // The size of a line that holds a commit's id, and not a branch's name.
    let is_detached_head = name.ends_with("HEAD") && matches!(size, 41 | 65) && !name.starts_with("refs");
    let is_local = name.starts_with("refs") && !name.starts_with("refs/remotes");
    is_local || is_detached_head || ["packed-refs", "reftable/tables.list"].map(Path::new).contains(&name)
}
