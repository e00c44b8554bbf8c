//! Reads a file of a workspace a chunk at a time, or lists a folder.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use serde::Serialize;
use turnhost_contracts::{Error, ErrorCode, SandboxId};
use turnhost_executor::{Excerpt, Found, tree::CHUNK_BYTES};

use super::OpenPath;
use crate::{
    sandbox::{Access, FileError},
    secret::{Mask, MaskStream},
    services::Services,
};

/// What a path of a workspace holds.
#[non_exhaustive]
pub enum SandboxFile {
    /// A regular file.
    File(Download),
    /// A folder's entries, in the order of their names. Those that may not be read are left out.
    Folder(Vec<FolderEntry>),
}

/// One entry of a folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FolderEntry {
    /// Its name, with U+FFFD for bytes that are not UTF-8.
    pub name: String,
    /// What it is.
    pub kind: EntryKind,
    /// Its size, if it is a file.
    pub bytes: Option<u64>,
}

/// What an entry of a folder is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EntryKind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link.
    Link,
    /// A socket, a FIFO or a device.
    Other,
}

/// A file's bytes, in chunks. It ends with an error if the file changes meanwhile, so two versions never pass for one.
pub struct Download {
    bytes: u64,
    chunks: BoxStream<'static, Result<Vec<u8>, Error>>,
}

impl Download {
    /// The size of the file.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The next chunk, if there is one. Cancel-safe.
    pub async fn next(&mut self) -> Option<Result<Vec<u8>, Error>> {
        self.chunks.next().await
    }
}

impl Stream for Download {
    type Item = Result<Vec<u8>, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.chunks.poll_next_unpin(context)
    }
}

pub(crate) async fn download(services: &Services, id: SandboxId, path: &str) -> Result<SandboxFile, Error> {
    let mut open = OpenPath::open(services, id, path, Access::Read).await?;
    match open.file.describe().await.map_err(|error| open.error(error))? {
        Found::File(version) => Reader::start(open, version, services.mask()).await.map(SandboxFile::File),
        Found::Folder => {
            let found = open.file.list().await.map_err(|error| open.error(error))?;
            open.session.stop().await?;
            let readable =
                found.into_iter().filter(|(name, _)| open.policy.allows_file("read", &open.real.join(name)));
            Ok(SandboxFile::Folder(readable.filter_map(entry).collect()))
        }
        Found::Nothing | Found::NoFolder => Err(Error::new(
            ErrorCode::NotFound,
            format!("there is no {path:.200?} in sandbox {id}; list its folder"),
        )),
        Found::Link | Found::Special => Err(open.error(FileError::Special)),
    }
}

fn entry((name, found): (String, Found)) -> Option<FolderEntry> {
    let (kind, bytes) = match found {
        Found::File(Excerpt { size, .. }) => (EntryKind::File, Some(size)),
        Found::Folder => (EntryKind::Folder, None),
        Found::Link => (EntryKind::Link, None),
        Found::Special => (EntryKind::Other, None),
        Found::Nothing | Found::NoFolder => return None,
    };
    Some(FolderEntry { name, kind, bytes })
}

struct Reader {
    open: OpenPath,
    version: Excerpt,
    offset: u64,
    /// It holds back what may be the start of a secret.
    mask: MaskStream,
}

impl Reader {
    /// Reads the first chunk now, so that most files are either refused or given in full.
    async fn start(open: OpenPath, version: Excerpt, mask: &Mask) -> Result<Download, Error> {
        let mut reader = Self { open, version, offset: 0, mask: mask.stream() };
        let first = reader.read().await?;
        let bytes = reader.version.size;
        let rest = stream::try_unfold(reader, |mut reader| async move {
            if reader.offset == reader.version.size {
                return Ok(None);
            }
            Ok(Some((reader.read().await?, reader)))
        });
        Ok(Download { bytes, chunks: stream::iter([Ok(first)]).chain(rest).fuse().boxed() })
    }

    async fn read(&mut self) -> Result<Vec<u8>, Error> {
        let chunk = self.open.file.read(self.offset).await.map_err(|error| self.open.error(error))?;
        let length = chunk.len() as u64;
        // What one read has given from start to end needs no check.
        let is_all = self.offset == 0 && chunk.len() < CHUNK_BYTES;
        if is_all {
            self.version.size = length;
        } else if length != (self.version.size - self.offset).min(CHUNK_BYTES as u64) {
            return Err(self.changed());
        }
        self.offset += length;
        let mut safe = self.mask.push(&chunk).into_owned();
        if self.offset == self.version.size {
            safe.extend(self.mask.finish());
            if !is_all {
                let now = self.open.file.describe().await.map_err(|error| self.open.error(error))?;
                if !matches!(now, Found::File(version) if version == self.version) {
                    return Err(self.changed());
                }
            }
            self.open.session.stop().await?;
        }
        if self.mask.has_masked() {
            let message = format!(
                "{:.200?} holds one of the host's own secrets, so it is not given out",
                self.open.given
            );
            return Err(Error::new(ErrorCode::Forbidden, message));
        }
        Ok(safe)
    }

    fn changed(&self) -> Error {
        Error::new(
            ErrorCode::Conflict,
            format!("{:.200?} changed while it was read; ask again", self.open.given),
        )
    }
}
