//! The differences between snapshots.

use std::collections::{BTreeMap, btree_map::Entry};

use turnhost_checkpoints::Store;
use turnhost_contracts::{Change, Error, FileChange};
use turnhost_executor::{item::Item, tree::TreePath};

use super::{
    Span,
    trees::{self, Items},
};

/// What has become of each path that differs.
#[derive(Clone, Default)]
pub(crate) struct Changes(pub(super) BTreeMap<TreePath, Edit>);

#[derive(Clone)]
pub(super) struct Edit {
    pub(super) old: Option<Item>,
    pub(super) new: Option<Item>,
    /// What someone else last put there between two of the changes, if anyone did.
    interposed: Option<Option<Item>>,
}

impl Edit {
    /// Whether both sides are known, and differ.
    pub(super) fn is_known(&self) -> bool {
        self.old != self.new && !is_left_out(&self.old) && !is_left_out(&self.new)
    }

    /// What it does to a file or a link. Folders do not count, as in git.
    pub(super) fn change(&self) -> Option<Change> {
        match (as_file(&self.old), as_file(&self.new)) {
            _ if !self.is_known() => None,
            (None, None) => None,
            (None, Some(_)) => Some(Change::Added),
            (Some(_), None) => Some(Change::Deleted),
            (Some(_), Some(_)) => Some(Change::Modified),
        }
    }
}

pub(super) fn is_left_out(item: &Option<Item>) -> bool {
    matches!(item, Some(Item::LeftOut(_)))
}

pub(super) fn is_folder(item: &Option<Item>) -> bool {
    matches!(item, Some(Item::Folder { .. }))
}

pub(super) fn as_file(item: &Option<Item>) -> Option<&Item> {
    item.as_ref().filter(|item| matches!(item, Item::File { .. } | Item::Link { .. }))
}

pub(super) fn shown(path: &TreePath) -> String {
    path.as_path().to_string_lossy().into_owned()
}

/// From paths, each with what it was and what it is.
impl FromIterator<(TreePath, Option<Item>, Option<Item>)> for Changes {
    fn from_iter<I: IntoIterator<Item = (TreePath, Option<Item>, Option<Item>)>>(edits: I) -> Self {
        let differing = edits.into_iter().filter(|(_, old, new)| old != new);
        Self(differing.map(|(path, old, new)| (path, Edit { old, new, interposed: None })).collect())
    }
}

impl Changes {
    /// All that happened in these spans, which are in order. It reads only the nodes that differ.
    pub(crate) async fn of_spans(store: &dyn Store, spans: &[Span]) -> Result<Self, Error> {
        let mut all = Self::default();
        for (before, after) in spans {
            let [old, new] = trees::load_differences(store, [before.root, after.root]).await?;
            let old_left_out = trees::load(store, before.left_out).await?;
            let new_left_out = trees::load(store, after.left_out).await?;
            let find = |captured: &Items, left_out: &Items, path: &TreePath| {
                let hidden = || path.as_path().ancestors().find_map(|above| left_out.get(above));
                captured.get(path).or_else(hidden).cloned()
            };
            let edit = |path: &TreePath| {
                (path.clone(), find(&old, &old_left_out, path), find(&new, &new_left_out, path))
            };
            all.then(old.keys().chain(new.keys()).map(edit).collect());
        }
        Ok(all)
    }

    /// Adds what happened later.
    pub(crate) fn then(&mut self, later: Self) {
        for (path, edit) in later.0 {
            match self.0.entry(path) {
                Entry::Vacant(entry) => _ = entry.insert(edit),
                Entry::Occupied(entry) => {
                    let earlier = entry.into_mut();
                    if earlier.new != edit.old {
                        earlier.interposed = Some(edit.old);
                    }
                    earlier.new = edit.new;
                }
            }
        }
    }

    /// Leaves out the paths that `others` do not have.
    pub(crate) fn limit_to(&mut self, others: &Self) {
        self.0.retain(|path, _| others.0.contains_key(path));
    }

    /// Keeps only what is known, and at paths that `others` do not have.
    pub(crate) fn limit_to_rest(&mut self, others: &Self) {
        self.0.retain(|path, edit| edit.is_known() && !others.0.contains_key(path));
    }

    /// The files that have come to be left out, as when an ignore file has begun to name them.
    pub(crate) fn hidden(&self) -> Vec<String> {
        let is_hidden = |edit: &Edit| as_file(&edit.old).is_some() && is_left_out(&edit.new);
        self.0.iter().filter(|(_, edit)| is_hidden(edit)).map(|(path, _)| shown(path)).collect()
    }

    /// The paths of the files and links, in order.
    pub(crate) fn paths(&self) -> Vec<String> {
        self.files().map(|file| file.path).collect()
    }

    /// What takes them back. Unless it is `forced`, a path goes back only as far as someone else's change to it.
    pub(crate) fn reversed(&self, forced: bool) -> Self {
        let reverse = |(path, edit): (&TreePath, &Edit)| {
            let wanted = edit.interposed.as_ref().filter(|_| !forced).unwrap_or(&edit.old);
            (path.clone(), edit.new.clone(), wanted.clone())
        };
        self.0.iter().filter(|(_, edit)| edit.old != edit.new).map(reverse).collect()
    }

    /// The paths that someone else has changed between two of these changes.
    pub(crate) fn interposed(&self) -> Vec<String> {
        let is_interposed = |edit: &Edit| edit.interposed.as_ref().is_some_and(|item| *item != edit.old);
        self.0
            .iter()
            .filter(|(_, edit)| edit.is_known() && is_interposed(edit))
            .map(|(path, _)| shown(path))
            .collect()
    }

    /// The files and links, in order.
    pub(crate) fn files(&self) -> impl Iterator<Item = FileChange> {
        self.0
            .iter()
            .filter_map(|(path, edit)| edit.change().map(|change| FileChange::new(shown(path), change)))
    }

    pub(crate) fn count(&self) -> u32 {
        self.0.values().filter(|edit| edit.change().is_some()).count() as u32
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
