//! One path in a workspace, for moving a file of any size in or out a chunk at a time.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::de::DeserializeOwned;
use turnhost_checkpoints::random;
use turnhost_executor::{
    Access, FileError, Found,
    tree::{TreePath, TreeRequest},
};

use super::{
    Sandbox,
    copy::{Side, file_bytes_max},
    transfer::tree_path,
};

impl Sandbox {
    /// Where `path` really leads, relative to the workspace. It is `None` if that is outside.
    pub(crate) async fn resolve_in_workspace(
        &self,
        path: &str,
        access: Access,
    ) -> Result<Option<PathBuf>, FileError> {
        let (workspace, _) = self.locate(".", Access::Read).await?;
        // Behind the dot, `~` is a name like any other.
        match self.locate(&format!("./{path}"), access).await {
            Ok((real, _)) => Ok(Path::new(&real).strip_prefix(workspace).ok().map(Path::to_owned)),
            Err(FileError::NotReadable | FileError::NotWritable) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// A path whose links have been followed, and which lies in the workspace. No later step follows a link, so a command
/// that swaps one in gains nothing.
#[derive(Clone)]
pub(crate) struct WorkspaceFile {
    sandbox: Arc<Sandbox>,
    /// The workspace itself has none.
    path: Option<TreePath>,
    /// Names this upload's draft, so that two uploads of one file do not mix.
    draft: u64,
}

impl WorkspaceFile {
    /// `real` is what [`Sandbox::resolve_in_workspace`] gave.
    pub(crate) fn new(sandbox: Arc<Sandbox>, real: &Path) -> io::Result<Self> {
        let path = (real != Path::new("")).then(|| tree_path(real)).transpose()?;
        Ok(Self { sandbox, path, draft: u64::from_ne_bytes(random()) })
    }

    /// The setting `sandbox.max_file_mib`, in bytes.
    pub(crate) fn bytes_max(&self) -> u64 {
        file_bytes_max(&self.sandbox.spec)
    }

    pub(crate) async fn describe(&self) -> Result<Found, FileError> {
        self.ask_json(TreeRequest::Describe { path: self.path.clone() }).await
    }

    pub(crate) async fn list(&self) -> Result<Vec<(String, Found)>, FileError> {
        self.ask_json(TreeRequest::List { path: self.path.clone() }).await
    }

    /// Up to a chunk of its bytes.
    pub(crate) async fn read(&self, offset: u64) -> Result<Vec<u8>, FileError> {
        self.ask(TreeRequest::Get { path: self.file()?.clone(), offset }, Vec::new()).await
    }

    /// Adds a chunk to the draft, which starts afresh at offset 0.
    pub(crate) async fn write_draft(&self, offset: u64, chunk: Vec<u8>) -> Result<(), FileError> {
        self.ask(TreeRequest::Draft { path: self.draft()?, offset }, chunk).await.map(drop)
    }

    /// Puts the draft in the file's place, in one step.
    pub(crate) async fn replace(&self) -> Result<(), FileError> {
        let step = TreeRequest::Replace { path: self.file()?.clone(), draft: self.draft()? };
        self.ask(step, Vec::new()).await.map(drop)
    }

    pub(crate) async fn discard_draft(&self) -> Result<(), FileError> {
        self.ask(TreeRequest::Discard { path: self.draft()? }, Vec::new()).await.map(drop)
    }

    fn file(&self) -> Result<&TreePath, FileError> {
        self.path.as_ref().ok_or(FileError::Folder)
    }

    fn draft(&self) -> Result<TreePath, FileError> {
        Ok(tree_path(&self.file()?.as_path().with_file_name(self.draft.to_string()))?)
    }

    async fn ask(&self, step: TreeRequest, content: Vec<u8>) -> Result<Vec<u8>, FileError> {
        Side::Folder(&self.sandbox, ".").ask(step, content).await
    }

    async fn ask_json<T: DeserializeOwned>(&self, step: TreeRequest) -> Result<T, FileError> {
        let json = self.ask(step, Vec::new()).await?;
        serde_json::from_slice(&json)
            .map_err(|_| FileError::Lost("the executor's answer is malformed".to_owned()))
    }
}
