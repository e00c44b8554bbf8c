//! Says which folders may be a workspace.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use turnhost_contracts::{Error, ErrorCode};

use crate::paths::{Resolved, real, resolve_own};

/// Checks a folder that commands are to write in, and returns its canonical path.
pub(crate) fn check_workspace(
    path: &Path,
    protected: &[PathBuf],
    workspace_root: &Path,
) -> Result<PathBuf, Error> {
    let refuse = |fault: String| Error::new(ErrorCode::InvalidInput, format!("{} {fault}", path.display()));
    let folder = path
        .canonicalize()
        .map_err(|error| refuse(format!("cannot be opened: {error}; name a folder that exists")))?;
    if !folder.is_dir() {
        return Err(refuse("is not a folder; name one".into()));
    }
    let root = real(workspace_root);
    for guarded in protected {
        let Ok(Resolved { real, links }) = resolve_own(guarded) else { continue };
        // Whoever can replace a link on the way to turnhost's files can put their own in their place.
        let contains = real.starts_with(&folder) || links.iter().any(|(link, _)| link.starts_with(&folder));
        let is_own_workspace = folder.starts_with(&root) && folder != root && root != real;
        let is_inside = folder.starts_with(&real) && !(is_own_workspace && root.starts_with(&real));
        if !contains && !is_inside {
            continue;
        }
        let relation = if contains { "contains" } else { "is inside" };
        return Err(refuse(format!(
            "{relation} {}, where an agent could read turnhost's keys or forge approvals; choose another \
             folder, or move turnhost's files with TURNHOST_HOME, TURNHOST_CACHE or TURNHOST_SIGNING_KEY",
            guarded.display()
        )));
    }
    Ok(folder)
}

/// The top of the repository that `workspace` is in. As for git, another user's, such as `/tmp/.git`, does not count.
pub(crate) fn repository_root(workspace: &Path) -> Option<&Path> {
    let (root, git) = workspace
        .ancestors()
        .find_map(|folder| Some((folder, folder.join(".git").symlink_metadata().ok()?)))?;
    [workspace.metadata().ok()?.uid(), rustix::process::geteuid().as_raw()]
        .contains(&git.uid())
        .then_some(root)
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn a_workspace_may_not_overlap_what_is_protected() {
        let top = tempfile::tempdir().unwrap();
        let at = |path: &str| top.path().canonicalize().unwrap().join(path);
        for folder in ["data/home/workspaces/one", "data/home/keys", "project", "future", "linking"] {
            fs::create_dir_all(at(folder)).unwrap();
        }
        fs::write(at("file"), "").unwrap();
        symlink(at("data"), at("linking/data")).unwrap();
        symlink("project", at("alias")).unwrap();
        let protected = [at("linking/data/home"), at("future/not/yet")];
        let check = |path| check_workspace(&at(path), &protected, &at("linking/data/home/workspaces"));

        assert_eq!(check("alias").unwrap(), at("project"));
        assert!(check("data/home/workspaces/one").is_ok());
        let overlapping =
            ["", "data", "data/home", "data/home/keys", "data/home/workspaces", "future", "linking"];
        for path in overlapping.into_iter().chain(["file", "missing"]) {
            assert_eq!(check(path).unwrap_err().code, ErrorCode::InvalidInput, "{path}");
        }
    }
}
