//! Tells whether a file has changed.

use sha2::{Digest, Sha256};

use super::{FileToolError, content::FILE_BYTES_MAX, file_work};
use crate::{
    process::shortage::is_shortage,
    sandbox::{Access, Sandbox},
};

/// A hash of what `write` or `edit` would find at `path`: its content, or why it has none. It fails only
/// if the host is short of descriptors or memory.
pub(crate) async fn hash_file(sandbox: &Sandbox, path: &str) -> Result<[u8; 32], FileToolError> {
    let hash = async {
        let (file, _) = sandbox.read(path, Access::Write, 0, 0).await?;
        // A very large file is judged by its size and time, so that a look at it stays quick.
        let content = if file.size > FILE_BYTES_MAX as u64 {
            format!("{} {:?}", file.size, file.modified).into_bytes()
        } else {
            sandbox.read_start(path, Access::Write, FILE_BYTES_MAX as u32).await?.1
        };
        let bytes = content.len() as u64;
        file_work(bytes, move || Ok(Sha256::new().chain_update("file ").chain_update(content).finalize()))
            .await
    };
    match hash.await {
        Ok(hash) => Ok(hash.into()),
        Err(error) if is_shortage(&error) => Err(error),
        // The same error has the same hash, whether an executor or the host has met it.
        Err(error) => Ok(Sha256::digest(format!("error {error}").replace("(errno ", "(os error ")).into()),
    }
}
