//! Lets commands commit to the user's repository, but not change what git would later run outside.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use turnhost_contracts::SandboxLevel;

use crate::{paths, sandbox::Spec};

/// The files that name programs to run, or that say where those files are.
const FROZEN: [&str; 5] = ["hooks", "config", "config.worktree", "commondir", "gitdir"];

/// What a commit writes in the repository that a linked worktree belongs to.
const COMMITTED_TO: [&str; 5] = ["objects", "refs", "logs", "reftable", "lfs"];

/// The folders of a git folder that are too large to search for others.
const LARGE: [&str; 2] = ["objects", "lfs"];

const POINTER_BYTES_MAX: u64 = 8 * 1024;

/// What the workspace's repository adds to a `Layout`, whose fields these are.
#[derive(Default)]
pub(super) struct RepositoryGrants {
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    pub pinned: Vec<PathBuf>,
    pub frozen: Vec<PathBuf>,
    /// The git folders that were guarded, with those of submodules.
    pub git_folders: Vec<PathBuf>,
}

pub(super) fn grants(spec: &Spec, changeable: &[PathBuf]) -> io::Result<RepositoryGrants> {
    let mut grants = RepositoryGrants::default();
    let has_own_mounts = matches!(spec.level, SandboxLevel::Full | SandboxLevel::Container);
    let is_writable =
        |folder: &Path| spec.allowances.writable.iter().any(|own| folder.starts_with(paths::real(own)));
    if spec.level == SandboxLevel::Full {
        // Each one above counts, since a command may have given the workspace a repository of its own.
        let mut above = Vec::new();
        for root in spec.workspace.ancestors().skip(1) {
            above.extend(git_folder_of(root)?.map(|git_folder| Enclosing { root: root.into(), git_folder }));
        }
        above.retain(|repository| is_writable(&repository.git_folder));
        if above.is_empty() {
            above.extend(enclosing(&spec.workspace)?.filter(|submodule| is_writable(&submodule.git_folder)));
        }
        for Enclosing { root, git_folder } in above {
            let dot_git = root.join(".git");
            grants.frozen.extend(is_plain(&dot_git).then_some(dot_git).filter(|path| path.is_file()));
            _ = fs::create_dir(git_folder.join("hooks"));
            grants.guard(git_folder)?;
        }
    }
    let dot_git = spec.workspace.join(".git");
    let shared = match dot_git.symlink_metadata() {
        Ok(found) if found.is_dir() => dot_git,
        Ok(found) if found.is_file() => {
            grants.frozen.push(dot_git.clone());
            let Some((own, shared)) = linked_worktree(&dot_git, changeable)? else { return Ok(grants) };
            if has_own_mounts {
                grants.writable.push(shared.clone());
            } else {
                grants.readable.push(shared.clone());
                grants.writable.extend(COMMITTED_TO.map(|name| shared.join(name)).into_iter().chain([own]));
            }
            shared
        }
        _ => return Ok(grants),
    };
    if has_own_mounts {
        // A folder that is missing cannot be frozen, and a command could then make it.
        _ = fs::create_dir(shared.join("hooks"));
        grants.guard(shared)?;
    }
    Ok(grants)
}

/// The repository of which a workspace is a folder or a submodule.
pub(super) struct Enclosing {
    /// The top of its work tree.
    pub root: PathBuf,
    /// The real folder that holds all that git writes for the workspace.
    pub git_folder: PathBuf,
}

pub(super) fn enclosing(workspace: &Path) -> io::Result<Option<Enclosing>> {
    let own = git_folder_of(workspace)?;
    for root in workspace.ancestors().skip(1) {
        let Some(git_folder) = git_folder_of(root)? else { continue };
        let root = root.to_owned();
        // A command may have written the workspace's pointer, so it counts only for a submodule.
        return Ok(match own {
            None => Some(Enclosing { root, git_folder }),
            Some(own) => (own.starts_with(&git_folder) && own != git_folder)
                .then_some(Enclosing { root, git_folder: own }),
        });
    }
    Ok(None)
}

/// The git folder of the work tree whose top is `root`. For a linked worktree, that of its repository.
fn git_folder_of(root: &Path) -> io::Result<Option<PathBuf>> {
    let dot_git = root.join(".git");
    let own = read_pointer(&dot_git, "gitdir: ")?.unwrap_or(dot_git);
    let shared = read_pointer(&own.join("commondir"), "")?.unwrap_or(own);
    Ok(shared.canonicalize().ok().filter(|folder| folder.join("HEAD").is_file()))
}

impl RepositoryGrants {
    /// Guards a git folder, and those of its worktrees and submodules.
    fn guard(&mut self, folder: PathBuf) -> io::Result<()> {
        for group in [folder.join("worktrees"), folder.join("modules")] {
            if is_plain(&group) {
                self.guard_beneath(&group, false)?;
                self.pinned.push(group);
            }
        }
        self.freeze(&folder);
        self.pinned.push(folder);
        Ok(())
    }

    /// Guards each git folder beneath `parent`, where a submodule's lies as deep as its path. Says whether there is one.
    fn guard_beneath(&mut self, parent: &Path, parent_is_git: bool) -> io::Result<bool> {
        let mut found = false;
        for folder in subfolders(parent)? {
            // A git folder's hooks are frozen whole.
            if parent_is_git && folder.ends_with("hooks") {
                continue;
            }
            let is_git = is_setting(&folder.join("config"))? || is_setting(&folder.join("commondir"))?;
            if is_git {
                self.freeze(&folder);
            } else if parent_is_git && LARGE.iter().any(|name| folder.ends_with(name)) {
                continue;
            }
            // The search goes on inside a git folder, since a command may have made one up to hide those in it.
            if self.guard_beneath(&folder, is_git)? || is_git {
                self.pinned.push(folder);
                found = true;
            }
        }
        Ok(found)
    }

    fn freeze(&mut self, folder: &Path) {
        self.git_folders.push(folder.to_owned());
        self.frozen.extend(FROZEN.map(|name| folder.join(name)).into_iter().filter(|path| is_plain(path)));
    }
}

/// The `.git` file of each linked worktree of the repositories in or directly beneath `writable`.
///
/// Git deletes the `HEAD` and index of a worktree whose `.git` file it cannot find.
pub(super) fn worktree_files(
    writable: &BTreeSet<PathBuf>,
    git_folders: &[PathBuf],
) -> io::Result<Vec<PathBuf>> {
    let mut candidates = git_folders.to_vec();
    for root in writable {
        for folder in subfolders(root)?.into_iter().chain([root.clone()]) {
            // The folder itself may be a bare repository.
            candidates.extend([folder.join(".git"), folder]);
        }
    }
    let mut files = Vec::new();
    for candidate in candidates {
        for record in subfolders(&candidate.join("worktrees"))? {
            files.extend(read_pointer(&record.join("gitdir"), "")?);
        }
    }
    Ok(files)
}

/// The folders in `parent`, without links to folders.
fn subfolders(parent: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = paths::entries(parent)?;
    let folders = entries.iter().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    Ok(folders.map(|entry| entry.path()).collect())
}

/// Whether `path` is a file, and not a branch of the same name or its log, which start with a commit's id.
fn is_setting(path: &Path) -> io::Result<bool> {
    const ID_DIGITS: usize = 40;
    let start = paths::read_start(path, ID_DIGITS as u64)?;
    let starts_with_id = start.len() == ID_DIGITS && start.iter().all(u8::is_ascii_hexdigit);
    Ok(path.is_file() && !starts_with_id)
}

fn is_plain(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| !found.is_symlink())
}

/// A linked worktree's own git folder, and the repository's.
///
/// A command may have written the `.git` file, so it is believed only if the repository points back at it
/// from a place where commands cannot write.
fn linked_worktree(dot_git: &Path, changeable: &[PathBuf]) -> io::Result<Option<(PathBuf, PathBuf)>> {
    let real = |pointer: Option<PathBuf>| pointer?.canonicalize().ok();
    let Some(own) = real(read_pointer(dot_git, "gitdir: ")?) else { return Ok(None) };
    let points_back = real(read_pointer(&own.join("gitdir"), "")?).is_some_and(|back| back == dot_git);
    if !points_back || paths::within(&own, changeable) {
        return Ok(None);
    }
    let shared = own.parent().filter(|group| group.ends_with("worktrees")).and_then(Path::parent);
    Ok(shared.map(|shared| (own.clone(), shared.to_owned())))
}

/// The path that follows `prefix` in one of git's pointer files.
pub(super) fn read_pointer(file: &Path, prefix: &str) -> io::Result<Option<PathBuf>> {
    let text = paths::read_start(file, POINTER_BYTES_MAX)?;
    let target = text.trim_ascii_end().strip_prefix(prefix.as_bytes()).filter(|target| !target.is_empty());
    Ok(target.map(|target| file.with_file_name(OsStr::from_bytes(target))))
}
