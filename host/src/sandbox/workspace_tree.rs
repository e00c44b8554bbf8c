//! The workspace as snapshots read it and restore it, with the steps that copies use.

use std::{
    io,
    path::{Path, PathBuf},
    sync::atomic::Ordering,
};

use turnhost_executor::{
    FileError, Files, Filter, IGNORE_FILE_BYTES_MAX, IGNORE_FILES,
    tree::{Tree, TreePath, TreeRequest},
};

use super::{
    Location, Sandbox, Spec,
    copy::{Change, Copy, GitData, Side, Source},
    reach::Allowed,
    repository_root,
    spec::blocking,
};
use crate::{paths, text};

impl Sandbox {
    /// As [`TreeRequest::Watch`]. `cache` is a file of the host's, and so serves only a workspace that is there too.
    pub(crate) async fn watch(&self, filter: Filter, cache: Option<PathBuf>) -> Result<Vec<u8>, FileError> {
        let is_on_host = matches!(self.spec.location, Location::Host) || self.is_mounted();
        self.ask(TreeRequest::Watch { filter, cache: cache.filter(|_| is_on_host) }).await
    }

    /// As [`TreeRequest::Updates`].
    pub(crate) async fn updates(&self, only: Option<Vec<String>>) -> Result<Vec<u8>, FileError> {
        self.ask(TreeRequest::Updates { only }).await
    }

    /// As [`TreeRequest::Get`].
    pub(crate) async fn chunk(&self, path: &TreePath, offset: u64) -> Result<Vec<u8>, FileError> {
        self.workspace_side().chunk(path, offset).await
    }

    pub(crate) async fn set_folder_mode(&self, path: TreePath, mode: u16) -> Result<(), FileError> {
        self.ask(TreeRequest::SetMode { path, mode }).await.map(drop)
    }

    /// Makes `changes` with the contents that `from` gives, and returns those that failed.
    pub(crate) async fn apply(&self, changes: Vec<Change>, from: impl Source) -> Vec<(Change, FileError)> {
        Copy { spec: &self.spec, from, to: self.workspace_side() }
            .apply_all(changes, &mut Tree::default())
            .await
    }

    /// Whether the last script left background jobs, which may go on changing files.
    pub(crate) fn has_jobs(&self) -> bool {
        self.has_jobs.load(Ordering::Relaxed)
    }

    /// `filter`, with the workspace's git folder. `has_outer_rules` adds the user's own ignore file, and those that lie
    /// above the workspace in its repository.
    pub(crate) async fn complete_filter(
        &self,
        mut filter: Filter,
        has_outer_rules: bool,
    ) -> io::Result<Filter> {
        blocking(&self.spec, move |spec| {
            filter.git_folder = GitData::of(&spec.workspace)?.own_folder();
            if has_outer_rules { add_outer_rules(spec, filter) } else { Ok(filter) }
        })
        .await
    }

    async fn ask(&self, request: TreeRequest) -> Result<Vec<u8>, FileError> {
        self.workspace_side().ask(request, Vec::new()).await
    }

    fn is_mounted(&self) -> bool {
        matches!(&self.spec.location, Location::Place(place) if place.record.mounts_workspace())
    }

    /// A folder that is mounted is reached without its container, which is quicker and outlasts the pipe.
    fn workspace_side(&self) -> Side<'_> {
        if !self.is_mounted() {
            return Side::Folder(self, ".");
        }
        let open = || Files::new(self.spec.workspace.clone(), Allowed(self.spec.clone()));
        Side::Host(self.mounted_files.get_or_init(open).clone())
    }
}

fn add_outer_rules(spec: &Spec, mut filter: Filter) -> io::Result<Filter> {
    let root = repository_root(&spec.workspace).unwrap_or(&spec.workspace);
    let prefix = spec.workspace.strip_prefix(root).unwrap_or(Path::new(""));
    let mut above: Vec<_> = prefix.ancestors().skip(1).collect();
    above.reverse();
    let own =
        above.into_iter().flat_map(|folder| IGNORE_FILES.map(|name| (folder, root.join(folder).join(name))));
    let users = ignore::gitignore::gitconfig_excludes_path().map(|file| (Path::new(""), file));
    for (folder, file) in users.into_iter().chain(own) {
        let rules = text::decode(&paths::read_start(&file, IGNORE_FILE_BYTES_MAX)?).0.into_owned();
        filter.outer_rules.push((folder.to_string_lossy().into_owned(), rules));
    }
    filter.prefix = prefix.to_string_lossy().into_owned();
    Ok(filter)
}
