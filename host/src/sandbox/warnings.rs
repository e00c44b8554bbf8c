//! Says at the start what will not work in a workspace, and what to set.

use std::{io, path::Path, sync::Arc};

use turnhost_contracts::SandboxLevel;

use super::{Location, Spec, repository, spec::blocking, toolchain};
use crate::paths;

pub(crate) async fn warnings(spec: Spec) -> Vec<String> {
    if !spec.preexisting || spec.level == SandboxLevel::None {
        return Vec::new();
    }
    let find = |spec: &Spec| {
        let mut found = Vec::from_iter(about_git(spec)?);
        if matches!(spec.location, Location::Host) {
            found.extend(toolchain::warnings(spec)?);
        }
        Ok(found)
    };
    // They are only advice, and the session reports what keeps it from starting.
    blocking(&Arc::new(spec), find).await.unwrap_or_default()
}

/// What git lacks in a workspace whose repository lies above it.
///
/// That is never granted unasked: it holds the files that the user left out of the workspace, and their history.
pub(super) fn about_git(spec: &Spec) -> io::Result<Option<String>> {
    let Some(repository::Enclosing { root, git_folder }) = repository::enclosing(&spec.workspace)? else {
        return Ok(None);
    };
    // A repository of dotfiles is not the workspace's.
    if spec.host.get("HOME").is_some_and(|home| paths::real(home.as_ref()) == root) {
        return Ok(None);
    }
    let fault =
        format!("git will not work, since the workspace is only a part of the repository {}", root.display());
    if !matches!(spec.location, Location::Host) {
        return Ok(Some(format!("{fault}; make that folder the workspace")));
    }
    let is_in = |granted: &[_], path: &Path| {
        granted.iter().any(|grant: &std::path::PathBuf| path.starts_with(paths::real(grant)))
    };
    let (readable, writable) = (&spec.allowances.readable, &spec.allowances.writable);
    // A submodule has a work tree of its own. In any other, git would take the files that it cannot see for deleted.
    let has_tree = spec.workspace.join(".git").exists() || is_in(readable, &root) || is_in(writable, &root);
    let missing = [(!has_tree, &root, "readable"), (!is_in(writable, &git_folder), &git_folder, "writable")];
    let settings: Vec<_> = (missing.iter().filter(|(is_missing, ..)| *is_missing))
        .map(|(_, path, key)| format!("{} to the setting `sandbox.{key}`", path.display()))
        .collect();
    Ok((!settings.is_empty())
        .then(|| format!("{fault}; add {}, or make the repository the workspace", settings.join(" and "))))
}
