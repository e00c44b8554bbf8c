//! A sandbox's files, as tools reach them. A path means the same here as to a command.

use turnhost_executor::{Access, Excerpt, FileError, FileReply, FileRequest, Query, SearchSummary};

use super::Sandbox;

/// Most files are smaller, and a read of this much needs no other thread.
pub(crate) const FIRST_READ_BYTES: u32 = 256 * 1024;

impl Sandbox {
    /// Where `path` leads, and whether anything is there.
    pub(crate) async fn locate(&self, path: &str, access: Access) -> Result<(String, bool), FileError> {
        match self.session.file(FileRequest::Locate { path: path.into(), access }, Vec::new()).await? {
            (FileReply::Locate { real, exists }, _) => Ok((real, exists)),
            _ => Err(wrong_reply()),
        }
    }

    /// Up to `length` bytes of a regular file. There are fewer only at its end.
    pub(crate) async fn read(
        &self,
        path: &str,
        access: Access,
        offset: u64,
        length: u32,
    ) -> Result<(Excerpt, Vec<u8>), FileError> {
        let request = FileRequest::Read { path: path.into(), access, offset, length };
        match self.session.file(request, Vec::new()).await? {
            (FileReply::Read(excerpt), bytes) => Ok((excerpt, bytes)),
            _ => Err(wrong_reply()),
        }
    }

    /// A file's first `bytes_max` bytes, all from one opening of it.
    pub(crate) async fn read_start(
        &self,
        path: &str,
        access: Access,
        bytes_max: u32,
    ) -> Result<(Excerpt, Vec<u8>), FileError> {
        let first = self.read(path, access, 0, bytes_max.min(FIRST_READ_BYTES)).await?;
        if first.1.len() < FIRST_READ_BYTES as usize {
            return Ok(first);
        }
        self.read(path, access, 0, bytes_max).await
    }

    /// Makes a file and its folders, or replaces it in one step and keeps its mode and owner.
    pub(crate) async fn write(&self, path: &str, content: Vec<u8>) -> Result<(), FileError> {
        match self.session.file(FileRequest::Write { path: path.into() }, content).await? {
            (FileReply::Write, _) => Ok(()),
            _ => Err(wrong_reply()),
        }
    }

    /// The names in a folder, in order. That of a folder ends with a slash.
    pub(crate) async fn list(&self, path: &str) -> Result<Vec<String>, FileError> {
        match self.session.file(FileRequest::List { path: path.into() }, Vec::new()).await? {
            (FileReply::List, bytes) => {
                let names = bytes.split(|byte| *byte == 0).filter(|name| !name.is_empty());
                Ok(names.map(|name| String::from_utf8_lossy(name).into_owned()).collect())
            }
            _ => Err(wrong_reply()),
        }
    }

    /// The bytes are for [`turnhost_executor::lines`].
    pub(crate) async fn search(&self, query: Query) -> Result<(SearchSummary, Vec<u8>), FileError> {
        match self.session.file(FileRequest::Search(query), Vec::new()).await? {
            (FileReply::Search(summary), bytes) => Ok((summary, bytes)),
            _ => Err(wrong_reply()),
        }
    }
}

fn wrong_reply() -> FileError {
    FileError::Lost("the executor answered another request".to_owned())
}
