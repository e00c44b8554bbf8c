//! Frees the blobs that no snapshot needs. [`turnhost_checkpoints::SnapshotStore`] says why that is safe beside runs.

use std::collections::HashSet;

use turnhost_checkpoints::{Hash, Store};
use turnhost_contracts::{Error, ErrorCode, record::Snapshot};
use turnhost_executor::{item::Item, tree::CHUNK_BYTES};

use super::{
    blobs::chunks_of,
    trees::{NODES_AT_ONCE, Node},
    work_on,
};

/// Gives the bytes that it has freed.
pub(crate) async fn sweep(store: &dyn Store) -> Result<u64, Error> {
    let sweep = store.begin_sweep().await?;
    let needed = needed_by(store, &sweep.snapshots).await?;
    let (mut after, mut freed) = (None, 0);
    while let mut page = store.blob_hashes(after).await?
        && let Some(last) = page.last()
    {
        after = Some(*last);
        page.retain(|hash| !needed.contains(hash));
        if !page.is_empty() {
            freed += store.remove_blobs(sweep.number, page).await?;
        }
    }
    store.end_sweep(sweep.number).await.map(|()| freed)
}

/// Reads each node once, however many snapshots share it.
async fn needed_by(store: &dyn Store, snapshots: &[Snapshot]) -> Result<HashSet<Hash>, Error> {
    // Apart, since a file can have the bytes of a node.
    let (mut nodes, mut contents, mut chunked) = (HashSet::new(), HashSet::new(), HashSet::new());
    let roots = snapshots.iter().flat_map(|snapshot| [Hash(snapshot.root), Hash(snapshot.left_out)]);
    let mut unread: Vec<_> = roots.filter(|root| nodes.insert(*root)).collect();
    while !unread.is_empty() {
        let blobs = store.blobs(unread.split_off(unread.len().saturating_sub(NODES_AT_ONCE))).await?;
        for node in work_on(blobs.len(), move || Vec::from_iter(blobs.into_iter().map(Node::unpack))).await? {
            match node {
                Ok(Node::Branch(children)) => {
                    unread.extend(children.into_iter().filter(|child| nodes.insert(*child)))
                }
                Ok(Node::Leaf(items)) => {
                    for (_, item) in items {
                        if let Item::File { size, hash, .. } = item {
                            contents.insert(Hash(hash));
                            chunked.extend((size > CHUNK_BYTES as u64).then_some(Hash(hash)));
                        }
                    }
                }
                // What only a damaged node names is out of reach already.
                Err(error) if error.code == ErrorCode::StoreDamaged => tracing::warn!("{error}"),
                Err(error) => return Err(error),
            }
        }
    }
    for hash in chunked {
        contents.extend(chunks_of(store, hash).await?.unwrap_or_default());
    }
    contents.extend(nodes);
    Ok(contents)
}
