//! A set of paths as a hash tree. `docs/snapshots.md` is the normative description.
//!
//! Its nodes split paths by their SHA-256, and not by their folders. So a change costs a few small nodes however wide
//! or deep its folder is, and the same set always has the same root.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    os::unix::ffi::OsStrExt,
    sync::LazyLock,
};

use turnhost_checkpoints::{Blob, Hash, Store};
use turnhost_contracts::{Error, ErrorCode, record::Snapshot};
use turnhost_executor::{
    item::{self, Item, Reason},
    tree::TreePath,
};

use super::{
    Span,
    blobs::{Content, hash_of},
    changes::shown,
    damaged, work_on,
};

/// Each node starts with its kind and the format's version.
const LEAF: &[u8] = b"L1";
const BRANCH: &[u8] = b"B1";
const LEAF_ITEMS_MAX: usize = 32;
/// Each branch takes one hexadecimal digit of the paths' hashes.
const DEPTH_MAX: usize = 15;
pub(super) const NODES_AT_ONCE: usize = 512;

/// The leaf with no items, which is never stored.
pub(super) static EMPTY: LazyLock<Hash> = LazyLock::new(|| hash_of(LEAF));

/// The snapshot of an empty folder.
pub(crate) fn empty() -> Snapshot {
    Snapshot { root: EMPTY.0, left_out: EMPTY.0 }
}

/// A tree in memory. It hashes again only the nodes above what has changed.
#[derive(Default)]
pub(super) struct HashTree {
    items: BTreeMap<Hash, (TreePath, Item)>,
    /// By depth, and by the digits that lead there.
    hashes: HashMap<(usize, u64), Hash>,
}

impl HashTree {
    pub(super) fn len(&self) -> usize {
        self.items.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &(TreePath, Item)> {
        self.items.values()
    }

    pub(super) fn get(&self, path: &TreePath) -> Option<&Item> {
        if self.items.is_empty() { None } else { self.items.get(&key_of(path)).map(|(_, item)| item) }
    }

    /// Gives what was there before.
    pub(super) fn set(&mut self, path: &TreePath, item: Option<Item>) -> Option<Item> {
        if self.items.is_empty() && item.is_none() {
            return None;
        }
        let key = key_of(path);
        let old = match &item {
            Some(item) => self.items.insert(key, (path.clone(), item.clone())),
            None => self.items.remove(&key),
        };
        let old = old.map(|(_, old)| old);
        if old != item && !self.hashes.is_empty() {
            let digits = u64::from_be_bytes(std::array::from_fn(|index| key.0[index]));
            for depth in 0..=DEPTH_MAX {
                self.hashes.remove(&(depth, digits & !free_bits(depth)));
            }
        }
        old
    }

    /// Adds the nodes that it has not given before to `new`.
    pub(super) fn root(&mut self, new: &mut Vec<(Hash, Vec<u8>)>) -> Hash {
        self.node(0, 0, new)
    }

    fn node(&mut self, depth: usize, digits: u64, new: &mut Vec<(Hash, Vec<u8>)>) -> Hash {
        if let Some(hash) = self.hashes.get(&(depth, digits)) {
            return *hash;
        }
        let bound = |digits: u64, rest| {
            Hash(std::array::from_fn(|at| *digits.to_be_bytes().get(at).unwrap_or(&rest)))
        };
        let items = self.items.range(bound(digits, 0)..=bound(digits | free_bits(depth), u8::MAX));
        let mut bytes;
        if depth < DEPTH_MAX && items.clone().nth(LEAF_ITEMS_MAX).is_some() {
            bytes = BRANCH.to_vec();
            for digit in 0..16 {
                bytes.extend(self.node(depth + 1, digits | digit << (60 - 4 * depth), new).0);
            }
        } else {
            bytes = LEAF.to_vec();
            items.for_each(|(_, (path, item))| item::encode(path, Some(item), &mut bytes));
        }
        let hash = hash_of(&bytes);
        self.hashes.insert((depth, digits), hash);
        if hash != *EMPTY {
            new.push((hash, bytes));
        }
        hash
    }
}

fn key_of(path: &TreePath) -> Hash {
    hash_of(path.as_path().as_os_str().as_bytes())
}

/// The bits of a key's first 64 that do not lead to a node at this depth.
fn free_bits(depth: usize) -> u64 {
    u64::MAX >> (4 * depth)
}

pub(super) type Items = BTreeMap<TreePath, Item>;

pub(super) enum Node {
    Leaf(Vec<(TreePath, Item)>),
    Branch(Vec<Hash>),
}

impl Node {
    pub(super) fn unpack(blob: Blob) -> Result<Self, Error> {
        let hash = blob.hash.0;
        let Content::Bytes(bytes) = Content::unpack(blob)? else { return Err(damaged("is no tree", &hash)) };
        match bytes.split_at_checked(LEAF.len()) {
            Some((BRANCH, rest)) => Ok(Self::Branch(rest.as_chunks().0.iter().copied().map(Hash).collect())),
            Some((LEAF, rest)) if let Some(items) = item::decode(rest, usize::MAX) => {
                Ok(Self::Leaf(items.into_iter().filter_map(|(path, item)| Some((path, item?))).collect()))
            }
            // The hash is valid but parsing failed, so a newer version wrote it.
            _ => Err(Error::new(
                ErrorCode::FormatTooNew,
                "a newer turnhost took this snapshot; upgrade turnhost",
            )),
        }
    }
}

/// All items of a stored tree.
pub(super) async fn load(store: &dyn Store, root: [u8; 32]) -> Result<Items, Error> {
    let [_, items] = load_differences(store, [EMPTY.0, root]).await?;
    Ok(items)
}

/// The items of each of two stored trees, without those of the nodes that they share.
pub(super) async fn load_differences(store: &dyn Store, roots: [[u8; 32]; 2]) -> Result<[Items; 2], Error> {
    let mut levels = roots.map(|root| HashSet::from([Hash(root)]));
    let mut items = [Items::new(), Items::new()];
    while levels.iter().any(|level| !level.is_empty()) {
        let [old, new] = std::mem::take(&mut levels);
        for (side, (own, other)) in [(&old, &new), (&new, &old)].into_iter().enumerate() {
            let hashes: Vec<_> = own.difference(other).copied().filter(|hash| *hash != *EMPTY).collect();
            for batch in hashes.chunks(NODES_AT_ONCE) {
                for node in load_nodes(store, batch).await? {
                    match node {
                        Node::Leaf(found) => items[side].extend(found),
                        Node::Branch(children) => levels[side].extend(children),
                    }
                }
            }
        }
    }
    Ok(items)
}

async fn load_nodes(store: &dyn Store, hashes: &[Hash]) -> Result<Vec<Node>, Error> {
    let blobs = store.blobs(hashes.to_vec()).await?;
    if blobs.len() < hashes.len()
        && let Some(missing) = hashes.iter().find(|hash| blobs.iter().all(|blob| blob.hash != **hash))
    {
        return Err(damaged("is missing", &missing.0));
    }
    work_on(blobs.len(), move || blobs.into_iter().map(Node::unpack).collect()).await?
}

/// The paths that `snapshot` has left out, in order.
pub(crate) async fn left_out_of(store: &dyn Store, snapshot: Snapshot) -> Result<Vec<String>, Error> {
    Ok(load(store, snapshot.left_out).await?.keys().map(shown).collect())
}

/// Those of them that are neither ignored nor git's.
pub(crate) async fn withheld_of(store: &dyn Store, snapshot: Snapshot) -> Result<Vec<String>, Error> {
    let left_out = load(store, snapshot.left_out).await?;
    Ok(left_out.iter().filter(|(_, item)| is_withheld(item)).map(|(path, _)| shown(path)).collect())
}

pub(super) fn is_withheld(item: &Item) -> bool {
    !matches!(item, Item::LeftOut(Reason::Git | Reason::Ignored))
}

/// The paths that were left out of `before`, and that no longer exist in `after`.
pub(crate) async fn removed_unseen(store: &dyn Store, (before, after): Span) -> Result<Vec<String>, Error> {
    let [mut removed, _] = load_differences(store, [before.left_out, after.left_out]).await?;
    if !removed.is_empty() {
        let [_, captured] = load_differences(store, [before.root, after.root]).await?;
        let left_out = load(store, after.left_out).await?;
        let is_hidden =
            |path: &TreePath| path.as_path().ancestors().any(|above| left_out.contains_key(above));
        removed.retain(|path, _| !captured.contains_key(path) && !is_hidden(path));
    }
    Ok(removed.keys().map(shown).collect())
}
