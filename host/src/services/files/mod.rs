//! Moves one file into a sandbox's workspace or out of it, under the operator's rules on `read` and `write`.

mod download;
mod upload;

use std::{
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use turnhost_contracts::{Error, ErrorCode, SandboxId, limits::check_bytes};

pub use self::download::{Download, EntryKind, FolderEntry, SandboxFile};
pub(crate) use self::{download::download, upload::upload};
use super::{Services, invalid};
use crate::{
    policy::Policy,
    sandbox::{Access, FileError, Sandbox, WorkspaceFile},
};

const PATH_BYTES_MAX: usize = 2048;
const NAME_BYTES_MAX: usize = 255;

/// A path that the caller may use, with the session that reaches it. Dropping it stops the session.
struct OpenPath {
    file: WorkspaceFile,
    /// As the caller gave it.
    given: String,
    /// Where it leads, from the workspace.
    real: PathBuf,
    policy: Policy,
    access: Access,
    session: SessionGuard,
}

impl OpenPath {
    async fn open(services: &Services, id: SandboxId, path: &str, access: Access) -> Result<Self, Error> {
        let plain = plain_path(path, access)?;
        let record = services.sandboxes().load_for_files(id, access).await?;
        let policy = Policy::of_operator(&services.settings.rules, record.working_folder());
        // First, so that a refusal starts nothing and does not tell what exists.
        check_rules(&policy, path, &plain, access)?;

        let sandbox = Arc::new(services.sandboxes().open_files(&record, access));
        let session = SessionGuard(Some(sandbox.clone()));
        sandbox.reach().await.map_err(|error| services.masked(error))?;
        let failed = |error| file_error(path, access, error);
        let real = sandbox.resolve_in_workspace(&plain.to_string_lossy(), access).await.map_err(failed)?;
        let real = real.ok_or_else(|| outside(path))?;
        check_rules(&policy, path, &real, access)?;
        let file =
            WorkspaceFile::new(sandbox, &real).map_err(|error| invalid(format!("{path:.200?}: {error}")))?;
        Ok(Self { file, given: path.to_owned(), real, policy, access, session })
    }

    fn error(&self, error: FileError) -> Error {
        file_error(&self.given, self.access, error)
    }
}

struct SessionGuard(Option<Arc<Sandbox>>);

impl SessionGuard {
    async fn stop(&mut self) -> Result<(), Error> {
        match self.0.take() {
            Some(sandbox) => super::to_completion(async move { sandbox.stop().await }).await,
            None => Ok(()),
        }
    }
}

impl Drop for SessionGuard {
    /// Without a stop, a container that was started for this would stay up.
    fn drop(&mut self) {
        if let (Some(sandbox), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { sandbox.stop().await });
        }
    }
}

/// `path` as plain names from the workspace.
fn plain_path(path: &str, access: Access) -> Result<PathBuf, Error> {
    check_bytes("the path", path.len(), PATH_BYTES_MAX)?;
    if path.contains('\0') {
        return Err(invalid("the path has a NUL; leave that out"));
    }
    let mut plain = PathBuf::new();
    for component in Path::new(path).components() {
        match component {
            Component::Normal(name) if access == Access::Write && name.eq_ignore_ascii_case(".git") => {
                return Err(file_error(path, access, FileError::Git));
            }
            Component::Normal(name) => {
                check_bytes("a name in the path", name.len(), NAME_BYTES_MAX)?;
                plain.push(name);
            }
            Component::CurDir => {}
            Component::ParentDir if plain.pop() => {}
            _ => return Err(outside(path)),
        }
    }
    if access == Access::Write && (path.ends_with('/') || plain == Path::new("")) {
        return Err(invalid(format!("{path:.200?} names a folder; give the path of a file")));
    }
    Ok(plain)
}

fn tool(access: Access) -> &'static str {
    if access == Access::Read { "read" } else { "write" }
}

fn check_rules(policy: &Policy, given: &str, path: &Path, access: Access) -> Result<(), Error> {
    let tool = tool(access);
    if policy.allows_file(tool, path) {
        return Ok(());
    }
    let message = format!(
        "a rule of the operator's on `{tool}` asks about or denies {given:.200?}; use another path, or start a run"
    );
    Err(Error::new(ErrorCode::Forbidden, message))
}

fn outside(path: &str) -> Error {
    let message = format!("{path:.200?} leads out of the workspace; give a path in it, relative to its top");
    Error::new(ErrorCode::Forbidden, message)
}

fn file_error(path: &str, access: Access, error: FileError) -> Error {
    let code = match error {
        FileError::NotReadable | FileError::NotWritable => return outside(path),
        FileError::Git => ErrorCode::Forbidden,
        FileError::TooLarge => ErrorCode::LimitExceeded,
        FileError::Folder | FileError::Special | FileError::ReadOnly => ErrorCode::Conflict,
        FileError::Failed(_) | FileError::Lost(_) => ErrorCode::SandboxUnavailable,
    };
    Error::new(code, format!("cannot {} {path:.200?}: {error}", tool(access)))
}
