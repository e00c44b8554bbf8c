//! Writes a file of a workspace a chunk at a time. It takes the old one's place only once all of it is there.

use tokio::io::{AsyncRead, AsyncReadExt};
use turnhost_contracts::{Error, ErrorCode, SandboxId};
use turnhost_executor::{Found, tree::CHUNK_BYTES};

use super::OpenPath;
use crate::{
    sandbox::{Access, FileError},
    services::{Services, invalid},
};

/// Gives the size of the file. `expected` is what the caller says that it will be.
pub(crate) async fn upload(
    services: &Services,
    id: SandboxId,
    path: &str,
    content: impl AsyncRead + Unpin,
    expected: Option<u64>,
) -> Result<u64, Error> {
    let mut upload = Upload(Some(OpenPath::open(services, id, path, Access::Write).await?));
    let open = upload.0.as_mut().expect("it is taken only below");
    check_size(open, expected.unwrap_or(0))?;
    match open.file.describe().await.map_err(|error| open.error(error))? {
        Found::Nothing | Found::File(_) => {}
        Found::Folder => return Err(open.error(FileError::Folder)),
        Found::Link | Found::Special => return Err(open.error(FileError::Special)),
        Found::NoFolder => {
            let message =
                format!("cannot write {path:.200?}: a name on its way is a file; choose another path");
            return Err(Error::new(ErrorCode::Conflict, message));
        }
    }
    let bytes = write_draft(open, content).await?;
    if let Some(expected) = expected.filter(|expected| *expected != bytes) {
        return Err(invalid(format!("the content has {bytes} bytes in place of {expected}; send it again")));
    }
    // A run may have taken the sandbox meanwhile.
    let record = services.sandboxes().load_for_files(id, Access::Write).await?;
    open.file.replace().await.map_err(|error| open.error(error))?;
    if let Some(session) = &open.session.0 {
        services.sandboxes().share_changes(&record, session).await?;
    }
    let stopped = open.session.stop().await;
    upload.0 = None;
    stopped.map(|()| bytes)
}

/// Dropping it before its end removes the draft.
struct Upload(Option<OpenPath>);

impl Drop for Upload {
    fn drop(&mut self) {
        if let (Some(mut open), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move {
                _ = open.file.discard_draft().await;
                open.session.stop().await
            });
        }
    }
}

async fn write_draft(open: &OpenPath, mut content: impl AsyncRead + Unpin) -> Result<u64, Error> {
    let mut bytes = 0;
    loop {
        let mut chunk = Vec::new();
        let read = (&mut content).take(CHUNK_BYTES as u64).read_to_end(&mut chunk).await;
        let length =
            read.map_err(|error| invalid(format!("the content is cut off: {error}; send it again")))?;
        check_size(open, bytes + length as u64)?;
        open.file.write_draft(bytes, chunk).await.map_err(|error| open.error(error))?;
        bytes += length as u64;
        if length < CHUNK_BYTES {
            return Ok(bytes);
        }
    }
}

fn check_size(open: &OpenPath, bytes: u64) -> Result<(), Error> {
    let limit = open.file.bytes_max();
    if bytes <= limit {
        return Ok(());
    }
    let message = format!(
        "the file is over its limit of {} MiB; make it smaller, or raise the setting `sandbox.max_file_mib`",
        limit >> 20
    );
    Err(Error::new(ErrorCode::LimitExceeded, message))
}
