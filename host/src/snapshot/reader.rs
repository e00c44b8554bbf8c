//! Reads snapshots for a sandbox whose place was lost.

use std::sync::Arc;

use async_trait::async_trait;
use turnhost_checkpoints::{Hash, Store};
use turnhost_contracts::{Error, record::Snapshot};
use turnhost_executor::tree::Tree;

use super::{Index, blobs::read_chunk};
use crate::sandbox::SnapshotReader;

pub(crate) struct StoreReader(pub(crate) Arc<dyn Store>);

#[async_trait]
impl SnapshotReader for StoreReader {
    async fn tree(&self, snapshot: Snapshot) -> Result<Tree, Error> {
        let index = Index::load(&*self.0, snapshot).await?;
        Ok(Tree(index.iter().map(|(path, item)| (path.clone(), item.entry())).collect()))
    }

    async fn chunk(&self, hash: [u8; 32], offset: u64) -> Result<Vec<u8>, Error> {
        read_chunk(&*self.0, Hash(hash), offset).await
    }
}
