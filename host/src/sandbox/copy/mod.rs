//! Keeps a workspace that cannot be mounted in step with its copy in a place.
//!
//! The private folder holds the base: each path as it was when both sides last agreed on it. A side gets what the
//! other has changed since, unless it has changed that path too. The host's version then stands, and the place's is
//! set aside in the sandbox's rescue folder, which outlasts it. So neither side's work is lost.

mod commits;
mod plan;
mod recovery;
mod repositories;
mod state;
mod steps;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

pub(crate) use turnhost_executor::tree::is_beneath_dot_git;
use turnhost_executor::{
    Client, CopyInfo, FileError, Files,
    tree::{Entry, Tree, TreePath},
};

pub(super) use self::{
    plan::{Allowance, file_bytes_max},
    repositories::GitData,
    state::{clear_pending, forget, pending_marker},
    steps::{Copy, Side},
};
use self::{
    plan::{Plan, update_base},
    repositories::{ByFolder, Update},
};
pub(crate) use self::{
    recovery::{SnapshotReader, forget_snapshot},
    state::is_pending,
    steps::{Change, Source},
};
use super::{Spec, reach::Allowed, spec::blocking};
use crate::process::shortage;

/// Each step has a bound of its own, but an executor could drag out very many.
const COPY_WAIT_MAX: Duration = Duration::from_secs(60 * 60);
const PATHS_NAMED_MAX: usize = 5;

/// A workspace and its copy, for as long as one executor is attached.
pub(super) struct CopiedWorkspace<'a> {
    pub spec: &'a Arc<Spec>,
    pub client: &'a Client,
    pub info: &'a CopyInfo,
    /// Where to put what comes back and has no place in the workspace.
    pub rescue_folder: &'a Path,
}

impl CopiedWorkspace<'_> {
    /// Whether the workspace has been sent to this copy before.
    pub(super) fn was_sent(&self) -> bool {
        state::has_base_for(&self.spec.private, self.info.id)
    }

    /// Sends what has changed on the host.
    pub(super) async fn send(&self) -> Result<(), FileError> {
        with_timeout(self.send_changes()).await
    }

    async fn send_changes(&self) -> Result<(), FileError> {
        let private = &self.spec.private;
        self.adopt()?;
        let (source, target) = match tokio::join!(self.scan_host(), self.scan_place()) {
            // Only a command can repair a copy that has too many files, so the session must start.
            (_, Err(error)) if self.was_sent() && !is_fatal(&error) => return self.skip_send(&error).await,
            (source, target) => (source?, target?),
        };
        let Plan { mut base, changes, conflicts } =
            blocking(self.spec, move |spec| plan_send(spec, &source, &target)).await?;

        let copy = Copy { spec: self.spec, from: self.host(), to: Side::Place(self.client) };
        let failed = copy.apply_all(changes, &mut base).await;
        state::save_base(private, &base)?;
        let failed = unless_cut_short(failed)?;
        if !conflicts.is_empty() {
            let paths = name_paths(&conflicts);
            self.spec.warn(format!("not copied into the sandbox, since it has changes of its own: {paths}"));
        }
        if let Some((_, cause)) = failed.first() {
            let paths = name_paths(failed.iter().map(|(change, _)| change));
            self.spec.warn(format!("not copied into the sandbox ({cause}): {paths}"));
        }
        Ok(state::set_pending(private)?)
    }

    async fn skip_send(&self, cause: &FileError) -> Result<(), FileError> {
        self.spec.warn(format!(
            "nothing is copied into the sandbox or back until a command has repaired its copy or deleted files there: \
             {cause}"
        ));
        if !is_pending(&self.spec.private) {
            // The base cannot be checked against the place. Without one, nothing of the host's is replaced or deleted.
            let forget_files = |spec: &Spec| {
                let (git, mut base) = (GitData::of(&spec.workspace)?, state::load_base(&spec.private)?);
                base.0.retain(|path, _| git.contains(path.as_path()));
                state::save_base(&spec.private, &base)
            };
            blocking(self.spec, forget_files).await?;
        }
        Ok(state::set_pending(&self.spec.private)?)
    }

    /// Fetches what has changed in the place, apart from git's own data. After an error, some of that is only there.
    pub(super) async fn fetch(&self, allowance: Allowance) -> Result<(), FileError> {
        with_timeout(self.fetch_changes(allowance)).await
    }

    async fn fetch_changes(&self, allowance: Allowance) -> Result<(), FileError> {
        let (source, target) = tokio::try_join!(self.scan_place(), self.scan_host())?;
        let compare = move |spec: &Spec| {
            let git = GitData::of(&spec.workspace)?;
            let base = state::load_base(&spec.private)?;
            let mut plan = Plan::new(&source, &target, base, |path| git.contains(path.as_path()));
            let excess = plan.trim(allowance);
            let removals = plan.take_removals_that_can_wait();
            Ok((plan, excess, removals))
        };
        let (Plan { mut base, changes, conflicts }, excess, removals) = blocking(self.spec, compare).await?;

        let mut settled = self.bring_back(changes, conflicts, &mut base).await;
        // A removal may be half of a rename, so it waits until all else has arrived.
        if settled.is_ok() && excess.is_empty() {
            settled = self.bring_back(removals, Vec::new(), &mut base).await;
        }
        state::save_base(&self.spec.private, &base)?;
        if settled.is_ok() && !excess.is_empty() {
            let paths = name_paths(&excess);
            return Err(FileError::Failed(format!(
                "there is no room for {paths}; raise {}",
                Allowance::SETTINGS
            )));
        }
        settled
    }

    /// Applies `changes` to the workspace, and sets those that fail aside with the `conflicts`.
    async fn bring_back(
        &self,
        changes: Vec<Change>,
        mut conflicts: Vec<Change>,
        base: &mut Tree,
    ) -> Result<(), FileError> {
        let copy = Copy { spec: self.spec, from: Side::Place(self.client), to: self.host() };
        let failed = unless_cut_short(copy.apply_all(changes, base).await)?;
        conflicts.extend(failed.into_iter().map(|(change, _)| change));
        self.set_aside(conflicts, base).await
    }

    /// Saves the place's version of each path in the rescue folder. The next copy in then replaces it with the host's.
    async fn set_aside(&self, conflicts: Vec<Change>, base: &mut Tree) -> Result<(), FileError> {
        if conflicts.is_empty() {
            return Ok(());
        }
        let paths = name_paths(&conflicts);
        let (contents, others): (Vec<_>, Vec<_>) =
            conflicts.into_iter().partition(|change| !matches!(change.new, None | Some(Entry::Folder)));
        let mut news =
            format!("not copied back, since the host has changed them too, or cannot take them: {paths}");
        if !contents.is_empty() {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let folder = self.make_rescue_folder()?.join(format!("files-{}", now.as_millis()));
            fs::create_dir(&folder)?;
            let to = Side::Host(Files::new(folder.clone(), Allowed(self.spec.clone())));
            let copy = Copy { spec: self.spec, from: Side::Place(self.client), to };
            let as_new = contents.into_iter().map(|change| Change { old: None, ..change }).collect();
            let failed = copy.apply_all(as_new, base).await;
            // This works only if nothing was saved.
            if fs::remove_dir(&folder).is_err() {
                news += &format!(". The sandbox's versions are in {}", folder.display());
            }
            if let Some((change, cause)) = unless_cut_short(failed)?.pop() {
                self.spec.warn(news);
                return Err(FileError::Failed(format!("{}: {cause}", name_paths([&change]))));
            }
        }
        for change in others {
            update_base(base, change.path, change.new);
        }
        self.spec.warn(news);
        Ok(())
    }

    /// Gives its real path.
    fn make_rescue_folder(&self) -> io::Result<PathBuf> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.rescue_folder)?;
        self.rescue_folder.canonicalize()
    }

    fn host(&self) -> Side<'static> {
        Side::Host(Files::new(self.spec.workspace.clone(), Allowed(self.spec.clone())))
    }

    async fn scan_host(&self) -> Result<Tree, FileError> {
        self.host().scan(None, Some(state::scan_cache(&self.spec.private))).await
    }

    async fn scan_place(&self) -> Result<Tree, FileError> {
        Side::Place(self.client).scan(None, Some(self.info.scan_cache.clone())).await
    }
}

/// This blocks.
fn plan_send(spec: &Spec, host: &Tree, place: &Tree) -> io::Result<Plan> {
    let (git, private) = (GitData::of(&spec.workspace)?, &spec.private);
    let mut base = state::load_base(private)?;
    let mut bundles = state::load_bundles(private)?;
    let is_bundled =
        |folder: &Path, references: &str| bundles.iter().any(|bundle| bundle.holds(folder, references));
    let is_pending = is_pending(private);
    if !is_pending {
        rebase_on_place(&mut base, place, &git);
    }
    let updates = git.updates([host, place, &base], is_pending, is_bundled);
    let gets = |path: &Path, wanted| updates.holding(path).is_some_and(|(_, update)| *update == wanted);

    // With the place's files for a base, each difference is a change of the host's.
    let is_replaced = |path: &TreePath| gets(path.as_path(), Update::Replace);
    base.0.retain(|path, _| !is_replaced(path));
    base.0.extend(
        place
            .0
            .iter()
            .filter(|(path, _)| is_replaced(path))
            .map(|(path, entry)| (path.clone(), entry.clone())),
    );
    // A later bundle may lack these commits, so it must get another file.
    if bundles.extract_if(.., |bundle| gets(Path::new(&bundle.git_folder), Update::Replace)).count() > 0 {
        state::save_bundles(private, &bundles)?;
    }

    let mut plan = Plan::new(host, place, base, |path| gets(path.as_path(), Update::Defer));
    plan.conflicts.retain(|change| !git.contains(change.path.as_path()));

    // If this copy is cut short, the next must not take what it has replaced or deleted for the sandbox's work.
    if is_pending && plan.changes.iter().any(|change| change.old.is_some()) {
        let mut meanwhile = plan.base.clone();
        let replaced = plan.changes.iter().filter(|change| change.old.is_some());
        meanwhile.0.extend(replaced.map(|change| (change.path.clone(), Entry::Unknown)));
        state::save_base(private, &meanwhile)?;
    }
    Ok(plan)
}

/// For a place whose work has all come back. If it differs from the base, it has been damaged or a copy was cut short,
/// and that must not come back as a change. Git's data never comes back, so it may differ unless it is gone.
fn rebase_on_place(base: &mut Tree, place: &Tree, git: &GitData) {
    let repositories = ByFolder(git.repositories(place));
    let is_git_in_place = |path: &Path| {
        git.contains(path) && (place.0.contains_key(path) || repositories.holding(path).is_some())
    };
    base.0.retain(|path, _| place.hides(path) || is_git_in_place(path.as_path()));
    let files =
        place.0.iter().filter(|(path, entry)| **entry != Entry::Unknown && !git.contains(path.as_path()));
    base.0.extend(files.map(|(path, entry)| (path.clone(), entry.clone())));
}

async fn with_timeout(copy: impl Future<Output = Result<(), FileError>>) -> Result<(), FileError> {
    let copied = tokio::time::timeout(COPY_WAIT_MAX, copy).await;
    copied.unwrap_or_else(|_| Err(FileError::Failed("the copy took more than an hour".to_owned())))
}

/// Whether the pipe broke or the host ran short.
fn is_fatal(error: &FileError) -> bool {
    matches!(error, FileError::Lost(_)) || shortage::is_shortage(error)
}

/// Gives the changes that failed, if each did so for a reason of its own.
fn unless_cut_short(mut failed: Vec<(Change, FileError)>) -> Result<Vec<(Change, FileError)>, FileError> {
    match failed.iter().position(|(_, error)| is_fatal(error)) {
        Some(index) => Err(failed.swap_remove(index).1),
        None => Ok(failed),
    }
}

/// The first few paths, and the number of the rest.
fn name_paths<'a>(changes: impl IntoIterator<Item = &'a Change>) -> String {
    let mut changes = changes.into_iter();
    let named = changes.by_ref().take(PATHS_NAMED_MAX).map(|change| quote(change.path.as_path()));
    let named = named.collect::<Vec<_>>().join(", ");
    match changes.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// For a path that an executor has chosen.
fn quote(path: &Path) -> String {
    let start: String = path.to_string_lossy().chars().take(200).collect();
    shortage::disguise(&format!("{start:?}"))
}
