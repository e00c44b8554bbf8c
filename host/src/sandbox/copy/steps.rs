//! Carries changes from one folder to another, wherever each is.

use std::{cmp::Reverse, collections::BTreeMap, io, path::PathBuf, sync::Arc};

use futures_util::{StreamExt, stream};
use turnhost_executor::{
    Client, FileError, FileRequest, Files,
    tree::{CHUNK_BYTES, Entry, Tree, TreePath, TreeRequest},
};

use super::plan::{file_bytes_max, update_base};
use crate::{
    sandbox::{Sandbox, Spec},
    thread_pool,
};

const CHANGES_AT_ONCE: usize = 16;

pub(in crate::sandbox) enum Side<'a> {
    /// A folder as a session's tools find it.
    Folder(&'a Sandbox, &'a str),
    Host(Arc<Files>),
    Place(&'a Client),
}

impl Side<'_> {
    pub(in crate::sandbox) async fn ask(
        &self,
        step: TreeRequest,
        content: Vec<u8>,
    ) -> Result<Vec<u8>, FileError> {
        let root = if let Self::Folder(_, root) = self { root } else { "." };
        let request = FileRequest::Tree { root: root.to_owned(), step };
        let (_, bytes) = match self {
            Self::Folder(sandbox, _) => sandbox.session.file(request, content).await?,
            Self::Host(files) => files.serve(request, content).await?,
            Self::Place(client) => client.file(request, content).await?,
        };
        Ok(bytes)
    }

    /// As [`TreeRequest::Scan`].
    pub(in crate::sandbox) async fn scan(
        &self,
        only: Option<TreePath>,
        cache: Option<PathBuf>,
    ) -> Result<Tree, FileError> {
        let bytes = self.ask(TreeRequest::Scan { only, cache }, Vec::new()).await?;
        let decoded = thread_pool::spawn(move || Tree::decode_scan(&bytes)).await;
        Ok(decoded.map_err(io::Error::from)??)
    }
}

/// Where the contents of files come from.
pub(crate) trait Source: Sync {
    /// Up to [`CHUNK_BYTES`] of a file.
    fn chunk(&self, path: &TreePath, offset: u64) -> impl Future<Output = Result<Vec<u8>, FileError>> + Send;
}

impl Source for Side<'_> {
    async fn chunk(&self, path: &TreePath, offset: u64) -> Result<Vec<u8>, FileError> {
        self.ask(TreeRequest::Get { path: path.clone(), offset }, Vec::new()).await
    }
}

pub(crate) struct Change {
    pub path: TreePath,
    pub old: Option<Entry>,
    pub new: Option<Entry>,
}

impl Change {
    /// The bytes that it writes.
    pub(in crate::sandbox) fn bytes(&self) -> u64 {
        match &self.new {
            Some(Entry::File { size, .. }) => *size,
            Some(Entry::Link { target }) => target.len() as u64,
            _ => 0,
        }
    }
}

/// The order of changes. A folder is emptied before it is removed or replaced, and made before it is filled.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Removal { depth: Reverse<usize> },
    Folder { depth: usize },
    Content,
}

impl Stage {
    fn of(change: &Change) -> Self {
        let depth = change.path.as_path().iter().count();
        match change.new {
            None => Self::Removal { depth: Reverse(depth) },
            Some(Entry::Folder) => Self::Folder { depth },
            Some(_) => Self::Content,
        }
    }
}

/// One direction.
pub(in crate::sandbox) struct Copy<'a, S> {
    pub spec: &'a Spec,
    pub from: S,
    pub to: Side<'a>,
}

impl<S: Source> Copy<'_, S> {
    /// Enters each change that succeeds in `base`, and gives the others.
    pub(in crate::sandbox) async fn apply_all(
        &self,
        changes: Vec<Change>,
        base: &mut Tree,
    ) -> Vec<(Change, FileError)> {
        let mut stages = BTreeMap::<_, Vec<_>>::new();
        for change in changes {
            stages.entry(Stage::of(&change)).or_default().push(change);
        }
        let mut failed = Vec::new();
        for stage in stages.into_values() {
            let mut applied =
                stream::iter(stage).map(|change| self.try_change(change)).buffer_unordered(CHANGES_AT_ONCE);
            while let Some((change, result)) = applied.next().await {
                match result {
                    Ok(()) => update_base(base, change.path, change.new),
                    Err(error) => failed.push((change, error)),
                }
            }
        }
        failed
    }

    async fn try_change(&self, change: Change) -> (Change, Result<(), FileError>) {
        let result = self.apply(&change.path, &change).await;
        (change, result)
    }

    /// A file's content comes from `source`.
    pub(in crate::sandbox) async fn apply(
        &self,
        source: &TreePath,
        Change { path, old, new }: &Change,
    ) -> Result<(), FileError> {
        if let Some(Entry::File { size, .. }) = new
            && let Err(error) = self.draft(source, path, *size).await
        {
            _ = self.to.ask(TreeRequest::Discard { path: path.clone() }, Vec::new()).await;
            return Err(error);
        }
        let change = TreeRequest::Change { path: path.clone(), old: old.clone(), new: new.clone() };
        self.to.ask(change, Vec::new()).await.map(drop)
    }

    /// Writes exactly `size` bytes, whatever the source sends.
    async fn draft(&self, source: &TreePath, path: &TreePath, size: u64) -> Result<(), FileError> {
        if size > file_bytes_max(self.spec) {
            return Err(FileError::Failed("it is larger than `sandbox.max_file_mib`".to_owned()));
        }
        for offset in (0..size.max(1)).step_by(CHUNK_BYTES) {
            let chunk = self.from.chunk(source, offset).await?;
            if chunk.len() as u64 != (size - offset).min(CHUNK_BYTES as u64) {
                return Err(FileError::Failed("its size changed while it was being copied".to_owned()));
            }
            self.to.ask(TreeRequest::Draft { path: path.clone(), offset }, chunk).await?;
        }
        Ok(())
    }
}
