//! Where a path really leads, and which paths may be granted to a sandbox or a worker.

use std::{
    fs::{self, DirEntry, File},
    io::{self, Read},
    path::{Component, Path, PathBuf},
};

pub(crate) use turnhost_executor::Resolved;

use crate::process::shortage;

/// Follows `path` from the canonical folder `base`. Unlike `canonicalize`, it takes paths that do not exist.
pub(crate) fn resolve(base: &Path, path: &Path) -> io::Result<Resolved> {
    turnhost_executor::resolve(base, path, &|path| Ok(fs::read_link(path).ok()))
}

/// Follows a path of the host's own, which may be relative to its current folder.
pub(crate) fn resolve_own(path: &Path) -> io::Result<Resolved> {
    resolve(Path::new("/"), &std::path::absolute(path)?)
}

/// Where `path` leads, or `path` itself if it leads nowhere.
pub(crate) fn real(path: &Path) -> PathBuf {
    resolve_own(path).map_or_else(|_| path.to_owned(), |resolved| resolved.real)
}

/// Takes `.` and `..` out of a path, and follows no link.
pub(crate) fn normalise(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => _ = plain.pop(),
            other => plain.push(other),
        }
    }
    plain
}

pub(crate) fn within(path: &Path, folders: &[PathBuf]) -> bool {
    folders.iter().any(|folder| path.starts_with(folder))
}

/// Follows a path that is about to be granted, unless a link on the way lies where commands can write: they
/// could have aimed it anywhere.
pub(crate) fn resolve_grant(path: &Path, writable: &[PathBuf]) -> Option<Resolved> {
    resolve_own(path).ok().filter(|found| !found.links.iter().any(|(link, _)| within(link, writable)))
}

/// Whether commands that write in `writable` can change neither the file at `path` nor where that leads.
pub(crate) fn is_fixed(path: &Path, writable: &[PathBuf]) -> bool {
    resolve_grant(path, writable).is_some_and(|found| !within(&found.real, writable))
}

/// Covers the real path `path` without the `protected` paths in it, since a grant can have no exceptions.
pub(crate) fn carve(path: PathBuf, protected: &[PathBuf]) -> io::Result<Vec<PathBuf>> {
    if !protected.iter().any(|inner| inner.starts_with(&path)) {
        return Ok(vec![path]);
    }
    let mut parts = Vec::new();
    if !protected.contains(&path) {
        for entry in entries(&path)? {
            if entry.file_type().is_ok_and(|kind| !kind.is_symlink()) {
                parts.extend(carve(entry.path(), protected)?);
            }
        }
    }
    Ok(parts)
}

/// What is in a folder. One that is missing or closed is empty.
pub(crate) fn entries(folder: &Path) -> io::Result<Vec<DirEntry>> {
    Ok(shortage::optional(fs::read_dir(folder))?.into_iter().flatten().flatten().collect())
}

/// The first bytes of a regular file. One that is missing or closed, or is of another kind, is empty.
pub(crate) fn read_start(file: &Path, bytes_max: u64) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    if file.is_file() {
        shortage::optional(File::open(file).and_then(|file| file.take(bytes_max).read_to_end(&mut start)))?;
    }
    Ok(start)
}
