//! Keeps a workspace that cannot be mounted in step with its copy in a place.
//!
//! The private folder holds the base: each path as it was when both sides last agreed on it. A side gets what the
//! other has changed since, unless it has changed that path too. The host's version then stands, and the place's is
//! set aside in the sandbox's rescue folder, which outlasts it. So neither side's work is lost.

mod commits;
mod plan;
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

use turnhost_executor::{
    Client, CopyInfo, FileError, Files,
    tree::{Entry, Tree, TreePath},
};

pub(crate) use self::state::is_pending;
pub(super) use self::{
    plan::Allowance,
    repositories::is_beneath_dot_git,
    state::{clear_pending, forget, pending_marker},
    steps::{Change, Copy, Side},
};
use self::{
    plan::{Plan, agree},
    repositories::{GitData, Update},
};
use super::{Spec, reach::Allowed, spec::blocking};
use crate::process::shortage;

/// Each step has a bound of its own, but an executor could drag out very many.
const FETCH_WAIT_MAX: Duration = Duration::from_secs(60 * 60);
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
    /// Sends what has changed on the host.
    pub(super) async fn send(&self) -> Result<(), FileError> {
        let private = &self.spec.private;
        if state::adopt(private, self.info.id)? && is_pending(private) {
            self.spec.warn(
                "the sandbox's place has lost its copy of the workspace, with the changes that had not come back; \
                 it gets the host's files again",
            );
            clear_pending(private);
        }
        let (source, target) = tokio::try_join!(self.scan_host(), self.scan_place())?;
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

    /// Fetches what has changed in the place, apart from git's own data. After an error, some of that is only there.
    pub(super) async fn fetch(&self, allowance: Allowance) -> Result<(), FileError> {
        in_time(self.fetch_changes(allowance)).await
    }

    async fn fetch_changes(&self, allowance: Allowance) -> Result<(), FileError> {
        let (source, target) = tokio::try_join!(self.scan_place(), self.scan_host())?;
        let compare = move |spec: &Spec| {
            let git = GitData::of(&spec.workspace)?;
            let base = state::load_base(&spec.private)?;
            let mut plan = Plan::new(&source, &target, base, |path| git.contains(path.as_path()));
            let excess = plan.trim(allowance);
            Ok((plan, excess))
        };
        let (Plan { mut base, changes, mut conflicts }, excess) = blocking(self.spec, compare).await?;

        let copy = Copy { spec: self.spec, from: Side::Place(self.client), to: self.host() };
        let failed = copy.apply_all(changes, &mut base).await;
        let settle = async {
            conflicts.extend(unless_cut_short(failed)?.into_iter().map(|(change, _)| change));
            self.set_aside(conflicts, &mut base).await
        };
        let settled = settle.await;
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
            agree(base, change.path, change.new);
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
    let updates = git.updates([host, place, &base], is_pending(private), is_bundled);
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
    Ok(plan)
}

async fn in_time(fetch: impl Future<Output = Result<(), FileError>>) -> Result<(), FileError> {
    let fetched = tokio::time::timeout(FETCH_WAIT_MAX, fetch).await;
    fetched.unwrap_or_else(|_| Err(FileError::Failed("the copy took more than an hour".to_owned())))
}

/// Gives the changes that failed for reasons of their own, unless the pipe broke or the host ran short.
fn unless_cut_short(mut failed: Vec<(Change, FileError)>) -> Result<Vec<(Change, FileError)>, FileError> {
    let is_general = |error: &FileError| matches!(error, FileError::Lost(_)) || shortage::is_shortage(error);
    match failed.iter().position(|(_, error)| is_general(error)) {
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
