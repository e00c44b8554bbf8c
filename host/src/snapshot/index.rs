//! One snapshot in memory.

use turnhost_checkpoints::{Hash, Store};
use turnhost_contracts::{Error, record::Snapshot};
use turnhost_executor::{
    item::{Item, Update},
    tree::TreePath,
};

use super::{
    Changes,
    changes::shown,
    trees::{self, HashTree},
    work_on,
};

/// What is at each path of a workspace.
#[derive(Default)]
pub(crate) struct Index {
    captured: HashTree,
    left_out: HashTree,
    /// The size of the captured files.
    pub(super) bytes: u64,
    /// How many paths have been set since it was last sealed.
    pub(super) unsealed: usize,
}

impl Index {
    pub(super) async fn load(store: &dyn Store, snapshot: Snapshot) -> Result<Self, Error> {
        let (captured, left_out) =
            (trees::load(store, snapshot.root).await?, trees::load(store, snapshot.left_out).await?);
        work_on(captured.len(), move || {
            let mut index = Self::default();
            captured.into_iter().chain(left_out).for_each(|(path, item)| index.set(&path, Some(item)));
            index
        })
        .await
    }

    pub(super) fn len(&self) -> usize {
        self.captured.len() + self.left_out.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &(TreePath, Item)> {
        self.captured.iter().chain(self.left_out.iter())
    }

    /// What lies beneath a path that was left out counts as left out too, whether or not it exists.
    pub(super) fn get(&self, path: &TreePath) -> Option<&Item> {
        (self.captured.get(path))
            .or_else(|| self.left_out.get(path))
            .or_else(|| path.parents().find_map(|above| self.left_out.get(&above)))
    }

    pub(super) fn set(&mut self, path: &TreePath, item: Option<Item>) {
        let size = |item: &Option<Item>| item.as_ref().map_or(0, Item::size);
        let (captured, left_out) =
            if matches!(item, Some(Item::LeftOut(_))) { (None, item) } else { (item, None) };
        self.bytes += size(&captured);
        self.bytes -= size(&self.captured.set(path, captured));
        self.left_out.set(path, left_out);
        self.unsealed += 1;
    }

    /// Takes a scan's updates, and gives what they have changed.
    pub(super) fn update(&mut self, updates: Vec<Update>) -> Changes {
        let before: Vec<_> = updates.iter().map(|(path, _)| self.get(path).cloned()).collect();
        for (path, item) in &updates {
            self.set(path, item.clone());
        }
        let edit = |((path, _), old): (Update, _)| {
            let new = self.get(&path).cloned();
            (path, old, new)
        };
        updates.into_iter().zip(before).map(edit).collect()
    }

    /// What would make it like `other`.
    pub(super) fn changes_to(&self, other: &Self) -> Changes {
        let paths = self.captured.iter().chain(other.captured.iter());
        paths.map(|(path, _)| (path.clone(), self.get(path).cloned(), other.get(path).cloned())).collect()
    }

    /// Gives its snapshot, and the nodes of that which it has not given before.
    pub(super) fn seal(&mut self) -> (Snapshot, Vec<(Hash, Vec<u8>)>) {
        let mut nodes = Vec::new();
        self.unsealed = 0;
        let (root, left_out) = (self.captured.root(&mut nodes).0, self.left_out.root(&mut nodes).0);
        (Snapshot { root, left_out }, nodes)
    }

    /// The paths that are left out although they are neither ignored nor git's, in order.
    pub(super) fn withheld(&self) -> Vec<String> {
        let mut paths: Vec<_> = self
            .left_out
            .iter()
            .filter(|(_, item)| trees::is_withheld(item))
            .map(|(path, _)| shown(path))
            .collect();
        paths.sort();
        paths
    }
}
