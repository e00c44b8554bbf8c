//! The folder that brings the executor into a place, whatever its image holds.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use sha2::{Digest, Sha256};

use crate::process::own_program::{self, EXECUTOR, LOADER, RustLoop};

/// Another program that shares the cache may be linking a younger copy just now.
const UNUSED_COPY_AGE: Duration = Duration::from_secs(24 * 60 * 60);
const STAMP: &str = "stamp";

/// Each file's name in the bundle, with where it is now.
type Sources = Vec<(String, PathBuf)>;

/// An executor with all that it needs.
pub(in crate::sandbox) struct Bundle {
    pub folder: PathBuf,
    /// The names of its files, and a name for their contents.
    pub files: Vec<String>,
    pub stamp: String,
    /// The command that starts it, in that folder.
    pub command: Vec<String>,
}

impl Bundle {
    /// Brings the sandbox's own folder up to date with this program, or with the executor that the settings have `named`.
    ///
    /// Its path never changes, so a container that an older version made runs this one's executor. This blocks.
    pub(in crate::sandbox) fn prepare(
        private: &Path,
        cache: &Path,
        named: Option<&Path>,
    ) -> io::Result<Self> {
        let (files, stamp) = sources(named)?;
        let folder = private.join("executor");
        if fs::read_to_string(folder.join(STAMP)).ok().as_ref() != Some(&stamp) {
            let shared = shared_copy(cache, &stamp, &files)?;
            fs::create_dir_all(&folder)?;
            fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
            for (name, _) in &files {
                let (source, target) = (shared.join(name), folder.join(name));
                _ = fs::remove_file(&target);
                // The cache may be on another file system.
                fs::hard_link(&source, &target).or_else(|_| fs::copy(&source, &target).map(drop))?;
            }
            fs::write(folder.join(STAMP), &stamp)?;
        }
        Ok(Self::new(folder, files, stamp))
    }

    /// The copy in the cache itself, for a place that it is sent to or that is never started again. This blocks.
    pub(in crate::sandbox) fn shared(cache: &Path, named: Option<&Path>) -> io::Result<Self> {
        let (files, stamp) = sources(named)?;
        let folder = shared_copy(cache, &stamp, &files)?.canonicalize()?;
        Ok(Self::new(folder, files, stamp))
    }

    /// The command that starts the executable by this `name`, where the bundle is at `folder`.
    pub(super) fn command_in(&self, folder: &Path, name: &str) -> Vec<String> {
        let folder = folder.display();
        let mut command = Vec::new();
        if self.files.iter().any(|file| file == LOADER) {
            command.extend([format!("{folder}/{LOADER}"), "--library-path".to_owned(), folder.to_string()]);
        }
        command.push(format!("{folder}/{name}"));
        command
    }

    fn new(folder: PathBuf, files: Sources, stamp: String) -> Self {
        let files = files.into_iter().map(|(name, _)| name).collect();
        let bundle = Self { folder, files, stamp, command: Vec::new() };
        Self { command: bundle.command_in(Path::new("."), EXECUTOR), ..bundle }
    }
}

/// The bundle's files, and a name for their contents.
fn sources(named: Option<&Path>) -> io::Result<(Sources, String)> {
    let files = match named {
        Some(file) if file.is_absolute() => vec![(EXECUTOR.to_owned(), file.to_owned())],
        Some(architecture) => {
            vec![(EXECUTOR.to_owned(), own_program::packaged_executor(&architecture.to_string_lossy())?)]
        }
        None => own_program::files()?,
    };
    let mut hash = Sha256::new();
    for (name, path) in &files {
        let file = fs::metadata(path)?;
        hash.update(format!("{name} {} {} {} {}\n", file.ino(), file.len(), file.mtime(), file.mtime_nsec()));
    }
    Ok((files, hex::encode(&hash.finalize()[..8])))
}

/// The one copy of `files` that all sandboxes link to.
fn shared_copy(cache: &Path, stamp: &str, files: &Sources) -> io::Result<PathBuf> {
    let copies = &cache.join("executors");
    let shared = copies.join(stamp);
    if shared.exists() {
        return Ok(shared);
    }
    fs::create_dir_all(copies)?;
    for other in fs::read_dir(copies)?.flatten() {
        let age = other.metadata().and_then(|other| other.modified()).ok().and_then(|at| at.elapsed().ok());
        if age.is_some_and(|age| age > UNUSED_COPY_AGE) {
            _ = fs::remove_dir_all(other.path());
        }
    }
    let draft = tempfile::tempdir_in(copies)?;
    for (name, path) in files {
        fs::copy(path, draft.path().join(name))?;
        fs::set_permissions(draft.path().join(name), Permissions::from_mode(0o555))?;
    }
    for agent in RustLoop::ALL {
        fs::hard_link(draft.path().join(EXECUTOR), draft.path().join(agent.file_name()))?;
    }
    match fs::rename(draft.path(), &shared) {
        // Another process was first.
        Err(_) if shared.exists() => Ok(shared),
        renamed => renamed.map(|()| shared),
    }
}
