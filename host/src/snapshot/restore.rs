//! Puts files back. It never touches what a snapshot has left out, nor removes a folder that holds any of that.

use std::collections::{BTreeMap, BTreeSet};

use turnhost_checkpoints::{Hash, Store};
use turnhost_contracts::{Error, ErrorCode};
use turnhost_executor::{item::Item, tree::TreePath};

use super::{
    Changes, Index,
    blobs::read_chunk,
    changes::{as_file, is_folder, is_left_out, shown},
    name_paths,
};
use crate::sandbox::{Change, FileError, Sandbox, Source};

/// For a folder that someone has removed, and that a restored file needs.
const FOLDER_MODE: u16 = 0o755;
const OWNER_RWX: u16 = 0o700;

/// What a restore does to a workspace as it is now.
#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) changes: Changes,
    /// What is not as it was expected, or is in the way. It stays, unless the plan is forced.
    pub(crate) conflicts: Vec<String>,
    /// What stays in any case, since some of it is not captured.
    pub(crate) uncaptured: Vec<String>,
}

/// What each path is to become.
type Goals = BTreeMap<TreePath, Option<Item>>;

impl Plan {
    /// `wanted` says what each path is expected to be, and what it is to become. One that is so already is no conflict,
    /// so a restore that was interrupted can be planned again.
    pub(crate) fn new(wanted: Changes, current: &Index, forced: bool) -> Self {
        let (mut plan, mut goals) = (Self::default(), Goals::new());
        for (path, edit) in wanted.0 {
            let found = current.get(&path).cloned();
            if found == edit.new {
                continue;
            }
            // It was ignored first, and deleted later.
            if found.is_none() && is_left_out(&edit.old) && !is_left_out(&edit.new) {
                goals.insert(path, edit.new);
                continue;
            }
            if is_left_out(&found) || !edit.is_known() {
                plan.uncaptured.push(shown(&path));
                continue;
            }
            // A file becomes a folder, or the reverse, in more than one step. A folder's mode is nothing to lose.
            let changes_kind = is_folder(&edit.old) != is_folder(&edit.new);
            let is_expected = found == edit.old || changes_kind && as_file(&found).is_none();
            if is_expected || plan.overrides(&path, forced) {
                goals.insert(path, edit.new);
            }
        }
        plan.make_parents(&mut goals, current, forced);
        plan.spare_full_folders(&mut goals, current, forced);
        plan.changes =
            goals.into_iter().map(|(path, new)| (path.clone(), current.get(&path).cloned(), new)).collect();
        plan.conflicts.sort();
        plan.conflicts.dedup();
        plan
    }

    /// Notes a conflict, and says whether to go ahead all the same.
    fn overrides(&mut self, path: &TreePath, forced: bool) -> bool {
        self.conflicts.push(shown(path));
        forced
    }

    /// Sees to it that all that is to exist will lie in folders.
    fn make_parents(&mut self, goals: &mut Goals, current: &Index, forced: bool) {
        let existing = goals.iter().filter(|(_, goal)| goal.is_some());
        let parents: BTreeSet<_> = existing.flat_map(|(path, _)| path.parents()).collect();
        for parent in parents {
            let found = current.get(&parent).cloned();
            if goals.get(&parent).is_some_and(is_folder) {
                continue;
            } else if is_folder(&found) {
                goals.remove(&parent);
            } else if found.is_none() || goals.contains_key(&parent) || self.overrides(&parent, forced) {
                goals.insert(parent, Some(Item::Folder { mode: FOLDER_MODE }));
            } else {
                goals.retain(|path, _| !path.as_path().starts_with(parent.as_path()));
            }
        }
    }

    /// A folder that would not be empty is not removed. If a file is to take its place, what it holds is in the way.
    fn spare_full_folders(&mut self, goals: &mut Goals, current: &Index, forced: bool) {
        let is_removed = |(path, goal): &(&TreePath, &Option<Item>)| {
            !is_folder(goal) && matches!(current.get(path), Some(Item::Folder { .. }))
        };
        let removed: BTreeMap<_, _> =
            goals.iter().filter(is_removed).map(|(path, goal)| (path.clone(), goal.is_some())).collect();
        if removed.is_empty() {
            return;
        }
        let mut staying = Vec::new();
        for (path, item) in current.iter() {
            let mut above =
                path.as_path().ancestors().skip(1).filter_map(|above| removed.get(above)).peekable();
            if above.peek().is_none() || goals.contains_key(path) {
                continue;
            }
            let is_in_the_way = above.any(|is_replaced| *is_replaced);
            if is_in_the_way && matches!(item, Item::LeftOut(_)) {
                self.uncaptured.push(shown(path));
            } else if is_in_the_way && self.overrides(path, forced) {
                goals.insert(path.clone(), None);
                continue;
            }
            staying.push(path);
        }
        for parent in staying.into_iter().flat_map(TreePath::parents) {
            if goals.get(&parent).is_some_and(|goal| !is_folder(goal)) {
                goals.remove(&parent);
            }
        }
    }

    /// Each file is replaced in one step, and only if it still is as `current` has it.
    pub(crate) async fn apply(
        &self,
        store: &dyn Store,
        sandbox: &Sandbox,
        current: &Index,
    ) -> Result<(), Error> {
        let edits = &self.changes.0;
        let mut modes = BTreeMap::new();
        let parents: BTreeSet<_> = edits.keys().filter_map(|path| path.parents().next()).collect();
        for folder in parents {
            if let Some(&Item::Folder { mode }) = current.get(&folder)
                && mode & OWNER_RWX != OWNER_RWX
                && sandbox.set_folder_mode(folder.clone(), mode | OWNER_RWX).await.is_ok()
                && !edits.contains_key(&folder)
            {
                modes.insert(folder, mode);
            }
        }
        let mut steps = Vec::new();
        for (path, edit) in edits {
            if let Some(Item::Folder { mode }) = edit.new {
                modes.insert(path.clone(), mode);
            }
            let [old, new] = [&edit.old, &edit.new].map(|item| item.as_ref().map(Item::entry));
            if old != new {
                steps.push(Change { path: path.clone(), old, new });
            }
        }
        let failed = sandbox.apply(steps, Stored { store, changes: &self.changes }).await;
        let mut failed: Vec<_> = failed.into_iter().map(|(change, error)| (change.path, error)).collect();
        for (path, mode) in modes.into_iter().rev() {
            failed.extend(sandbox.set_folder_mode(path.clone(), mode).await.err().map(|error| (path, error)));
        }
        let Some((_, cause)) = failed.first() else { return Ok(()) };
        let paths = name_paths(&Vec::from_iter(failed.iter().map(|(path, _)| shown(path))));
        Err(Error::new(ErrorCode::SandboxUnavailable, format!("cannot restore {paths}: {cause}")))
    }
}

/// The new contents of some changes.
struct Stored<'a> {
    store: &'a dyn Store,
    changes: &'a Changes,
}

impl Source for Stored<'_> {
    async fn chunk(&self, path: &TreePath, offset: u64) -> Result<Vec<u8>, FileError> {
        let Some(Some(Item::File { hash, .. })) = self.changes.0.get(path).map(|edit| &edit.new) else {
            return Err(FileError::Special);
        };
        read_chunk(self.store, Hash(*hash), offset).await.map_err(|error| FileError::Failed(error.message))
    }
}
