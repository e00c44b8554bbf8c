//! Files as the file tools reach them.
//!
//! A path is first resolved and judged by where it really leads. It is then opened beneath a directory
//! handle without following any link, so a command that swaps one in meanwhile gains nothing.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::fchown},
    },
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock},
};

use rustix::{
    fs::{AtFlags, FileType, Mode, OFlags, Stat},
    io::Errno,
};
use tokio_util::sync::CancellationToken;
use turnhost_contracts::limits::RESULT_KEPT_BYTES_MAX;

use crate::{
    Access, Excerpt, FileError, FileReply, FileRequest, resolve,
    scanner::Scanner,
    search::search,
    tree::{self, TreeRequest},
};

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const NEW_FILE: OFlags = OFlags::WRONLY.union(OFlags::CREATE).union(OFlags::EXCL).union(OFlags::CLOEXEC);
/// Without `NONBLOCK`, opening a FIFO would wait for its other end.
pub(crate) const EXISTING_FILE: OFlags =
    OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

const BLOCK_BYTES: usize = 4096;

/// A request for more is served on another thread. A small one takes less time than the hop.
const IN_PLACE_BYTES_MAX: usize = 256 * 1024;

/// What file tools reach beyond the workspace.
pub trait Reach: Send + Sync {
    /// What `~` and `$HOME` stand for.
    fn home(&self) -> Option<PathBuf>;

    /// What `$TMPDIR` stands for.
    fn tmp(&self) -> Option<PathBuf>;

    /// Where a path leads for commands, if they have something else there than this process has.
    /// `is_final` says that it is the end of a path, and not a folder on the way.
    fn alias(&self, _path: &Path, _is_final: bool) -> io::Result<Option<PathBuf>> {
        Ok(None)
    }

    /// The folder from which tools may reach the real path `real`, if there is one.
    fn root(&self, real: &Path, access: Access) -> io::Result<Option<PathBuf>>;
}

/// A sandbox's files, reached from this process.
pub struct Files {
    workspace: PathBuf,
    reach: Box<dyn Reach>,
    handle: OnceLock<Arc<OwnedFd>>,
    /// What the last scan for a snapshot found.
    pub(crate) scanner: Mutex<Option<Scanner>>,
}

impl Files {
    /// `workspace` is canonical.
    pub fn new(workspace: PathBuf, reach: impl Reach + 'static) -> Arc<Self> {
        Arc::new(Self {
            workspace,
            reach: Box::new(reach),
            handle: OnceLock::new(),
            scanner: Mutex::default(),
        })
    }

    /// As [`Session::file`](crate::Session::file). Dropping the future ends a search, but not a write.
    pub async fn serve(
        self: &Arc<Self>,
        request: FileRequest,
        content: Vec<u8>,
    ) -> Result<(FileReply, Vec<u8>), FileError> {
        let bytes = match &request {
            FileRequest::Read { length, .. } => *length as usize,
            FileRequest::Tree { step, .. } => self.size_of_only_file(step).unwrap_or(usize::MAX),
            FileRequest::List { .. } | FileRequest::Search(_) => usize::MAX,
            FileRequest::Locate { .. } | FileRequest::Write { .. } => content.len(),
        };
        let cancel = CancellationToken::new();
        if bytes <= IN_PLACE_BYTES_MAX {
            return self.perform(request, &content, &cancel);
        }
        let _on_drop = cancel.clone().drop_guard();
        let files = self.clone();
        let work = tokio::task::spawn_blocking(move || files.perform(request, &content, &cancel));
        work.await.map_err(io::Error::from)?
    }

    /// If the step scans just one file, as that after a `write` or an `edit` does: its size.
    fn size_of_only_file(&self, step: &TreeRequest) -> Option<usize> {
        let TreeRequest::Updates { only: Some(paths) } = step else { return None };
        let [path] = &paths[..] else { return None };
        let found = self.workspace.join(path).symlink_metadata().ok()?;
        (found.is_file() && !tree::holds_rules(path.as_ref())).then_some(found.len() as usize)
    }

    fn perform(
        &self,
        request: FileRequest,
        content: &[u8],
        cancel: &CancellationToken,
    ) -> Result<(FileReply, Vec<u8>), FileError> {
        match request {
            FileRequest::Locate { path, access } => {
                let real = self.locate(Path::new(&path), access)?.real;
                let exists = real.exists() || self.workspace.join(path).is_symlink();
                Ok((FileReply::Locate { real: real.to_string_lossy().into_owned(), exists }, Vec::new()))
            }
            FileRequest::Read { path, access, offset, length } => {
                let (mut file, stat) = self.locate(Path::new(&path), access)?.open()?;
                let size = stat.st_size as u64;
                if offset > 0 {
                    file.seek(SeekFrom::Start(offset))?;
                }
                let mut bytes = Vec::with_capacity(size.saturating_sub(offset).min(length.into()) as usize);
                file.take(length.into()).read_to_end(&mut bytes)?;
                Ok((FileReply::Read(Excerpt::of(&stat)), bytes))
            }
            FileRequest::Write { path } => {
                self.locate(Path::new(&path), Access::Write)?.replace(content)?;
                Ok((FileReply::Write, Vec::new()))
            }
            FileRequest::List { path } => Ok((FileReply::List, self.list(Path::new(&path))?)),
            FileRequest::Search(query) => search(self, &query, cancel),
            FileRequest::Tree { root, step } => {
                let root = self.locate(Path::new(&root), step.access())?;
                let root = Root { handle: root.folder()?, real: root.real };
                Ok((FileReply::Tree, tree::perform(self, &root, step, content, cancel)?))
            }
        }
    }

    /// A link counts as what it leads to. Outside the workspace, what tools cannot reach is left out.
    fn list(&self, path: &Path) -> Result<Vec<u8>, FileError> {
        let folder = self.locate(path, Access::Read)?;
        let is_in_workspace = folder.real.starts_with(&self.workspace);
        let mut names = Vec::new();
        for (name, kind) in entries(&*folder.folder()?)? {
            let mut is_folder = kind.is_dir();
            if kind.is_symlink() || !is_in_workspace {
                match self.locate(&folder.real.join(&name), Access::Read) {
                    Ok(entry) => is_folder = entry.real.is_dir(),
                    Err(_) if is_in_workspace => {}
                    Err(_) => continue,
                }
            }
            names.extend(name.as_bytes().iter().chain(is_folder.then_some(&b'/')).chain(&[0]));
            if names.len() > RESULT_KEPT_BYTES_MAX {
                return Err(FileError::Failed("it has too many entries. Use `search` with a `glob`".into()));
            }
        }
        Ok(names)
    }

    pub(crate) fn workspace(&self) -> &Path {
        &self.workspace
    }

    /// Judges a path, which is absolute, starts with `~`, `$HOME` or `$TMPDIR`, or is relative to the workspace.
    pub(crate) fn locate(&self, path: &Path, access: Access) -> Result<Location, FileError> {
        let outside = match access {
            Access::Read => FileError::NotReadable,
            Access::Write => FileError::NotWritable,
        };
        let mut names = path.iter();
        let start = match names.next().and_then(OsStr::to_str) {
            Some("~" | "$HOME" | "${HOME}") => Some(self.reach.home()),
            Some("$TMPDIR" | "${TMPDIR}") => Some(self.reach.tmp()),
            _ => None,
        };
        let real = match start {
            Some(Some(folder)) => self.resolve(&folder.join(names.as_path()))?,
            Some(None) => return Err(outside),
            None => self.resolve(path)?,
        };
        let (root, inner) = match real.strip_prefix(&self.workspace) {
            Ok(inner) => (self.workspace_handle()?, inner),
            Err(_) => {
                let root = self.reach.root(&real, access)?.ok_or(outside)?;
                let handle = Arc::new(rustix::fs::open(&root, FOLDER, Mode::empty())?);
                (handle, real.strip_prefix(root).map_err(io::Error::other)?)
            }
        };
        if access == Access::Write && tree::is_beneath_dot_git(inner) {
            return Err(FileError::Git);
        }
        Ok(Location { root, inner: inner.to_owned(), real })
    }

    /// Where `path` leads for a command.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let alias = |path: &Path, is_final| {
            if path.starts_with(&self.workspace) { Ok(None) } else { self.reach.alias(path, is_final) }
        };
        let read_link = |path: &Path| Ok(alias(path, false)?.or_else(|| std::fs::read_link(path).ok()));
        let real =
            resolve(&self.workspace, path.strip_prefix(&self.workspace).unwrap_or(path), &read_link)?.real;
        Ok(alias(&real, true)?.unwrap_or(real))
    }

    fn workspace_handle(&self) -> io::Result<Arc<OwnedFd>> {
        if let Some(handle) = self.handle.get() {
            return Ok(handle.clone());
        }
        let handle = rustix::fs::open(&self.workspace, FOLDER, Mode::empty())?;
        Ok(self.handle.get_or_init(|| handle.into()).clone())
    }
}

/// A folder that has passed the checks.
pub(crate) struct Root {
    handle: Arc<OwnedFd>,
    real: PathBuf,
}

impl Root {
    /// A path of plain names in it, whose links are not followed.
    pub(crate) fn exactly(&self, inner: &Path) -> Location {
        Location { root: self.handle.clone(), inner: inner.into(), real: self.real.join(inner) }
    }

    /// The part of a real path that lies in it.
    pub(crate) fn inner<'p>(&self, real: &'p Path) -> Option<&'p Path> {
        real.strip_prefix(&self.real).ok()
    }
}

/// A path that has passed the checks.
pub(crate) struct Location {
    root: Arc<OwnedFd>,
    inner: PathBuf,
    real: PathBuf,
}

impl Location {
    pub(crate) fn real(&self) -> &Path {
        &self.real
    }

    /// Opens a regular file for reading.
    pub(crate) fn open(&self) -> Result<(File, Stat), FileError> {
        let (folder, name) = self.parent(false)?;
        let file = rustix::fs::openat(&folder, name, EXISTING_FILE, Mode::empty())?;
        let stat = regular(rustix::fs::fstat(&file)?)?;
        Ok((file.into(), stat))
    }

    pub(crate) fn folder(&self) -> Result<Arc<OwnedFd>, FileError> {
        match self.parent(false) {
            Ok((parent, name)) => Ok(Arc::new(open_folder(&parent, name, false)?)),
            Err(FileError::Folder) => Ok(self.root.clone()),
            Err(error) => Err(error),
        }
    }

    /// Makes the file and its folders, or replaces it in one step and keeps its mode and owner.
    fn replace(&self, content: &[u8]) -> Result<(), FileError> {
        let (folder, name) = self.parent(true)?;
        let old = match rustix::fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(stat) => regular(stat)?,
            Err(Errno::NOENT) => {
                let file = rustix::fs::openat(&folder, name, NEW_FILE, Mode::from_raw_mode(0o666))?;
                return Ok(File::from(file).write_all(content)?);
            }
            Err(errno) => return Err(errno.into()),
        };
        if old.st_mode & 0o222 == 0 {
            return Err(FileError::ReadOnly);
        }
        if let Some(mut file) = open_to_overwrite(&folder, name, content.len()) {
            return Ok(file.write_all(content)?);
        }
        let draft = format!("{}{:016x}", tree::DRAFT_PREFIX, getrandom::u64().map_err(io::Error::other)?);
        let mut file = File::from(rustix::fs::openat(&folder, &draft, NEW_FILE, Mode::RUSR | Mode::WUSR)?);
        let replaced = file.write_all(content).and_then(|()| {
            take_over_rights(&file, &old)?;
            Ok(rustix::fs::renameat(&folder, &draft, &folder, name)?)
        });
        Ok(replaced.inspect_err(|_| _ = rustix::fs::unlinkat(&folder, &draft, AtFlags::empty()))?)
    }

    /// Puts the finished file `draft` here in one step. A file that it replaces passes on its mode and owner.
    pub(crate) fn replace_with(&self, draft: &Self) -> Result<(), FileError> {
        let (folder, name) = self.parent(false)?;
        let (file, _) = draft.open()?;
        match rustix::fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(old) if regular(old)?.st_mode & 0o222 == 0 => return Err(FileError::ReadOnly),
            Ok(old) => take_over_rights(&file, &old)?,
            Err(Errno::NOENT) => rustix::fs::fchmod(&file, Mode::from_raw_mode(0o644))?,
            Err(errno) => return Err(errno.into()),
        }
        let (draft_folder, draft_name) = draft.parent(false)?;
        Ok(rustix::fs::renameat(&draft_folder, draft_name, &folder, name)?)
    }

    pub(crate) fn parent(&self, create: bool) -> Result<(Arc<OwnedFd>, &OsStr), FileError> {
        let name = self.name().ok_or(FileError::Folder)?;
        Ok((self.parent_folder(create)?, name))
    }

    /// The root has none.
    pub(crate) fn name(&self) -> Option<&OsStr> {
        self.inner.iter().next_back()
    }

    pub(crate) fn parent_folder(&self, create: bool) -> Result<Arc<OwnedFd>, Errno> {
        let mut folder = self.root.clone();
        for name in self.inner.parent().into_iter().flatten() {
            folder = Arc::new(open_folder(&folder, name, create)?);
        }
        Ok(folder)
    }
}

fn take_over_rights(file: &File, old: &Stat) -> Result<(), Errno> {
    // Only root may give a file away, and only root needs to.
    _ = fchown(file, Some(old.st_uid), Some(old.st_gid));
    rustix::fs::fchmod(file, Mode::from_raw_mode(old.st_mode & 0o777))
}

/// Opens a file if one write to one block would replace all of it. That needs no draft, and so spares the
/// flush that ext4 starts when a file is renamed over another.
fn open_to_overwrite(folder: &impl AsFd, name: &OsStr, new_bytes: usize) -> Option<File> {
    if new_bytes > BLOCK_BYTES {
        return None;
    }
    let file = rustix::fs::openat(folder, name, EXISTING_FILE | OFlags::WRONLY, Mode::empty()).ok()?;
    let stat = regular(rustix::fs::fstat(&file).ok()?).ok()?;
    // A second name could lie outside the workspace.
    (stat.st_nlink == 1 && stat.st_size as u64 <= new_bytes as u64).then(|| file.into())
}

/// A folder's entries in order. Links are not followed.
pub(crate) fn entries(folder: &OwnedFd) -> Result<Vec<(OsString, FileType)>, Errno> {
    let mut entries = Vec::new();
    for entry in rustix::fs::Dir::read_from(folder)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let kind = match entry.file_type() {
            FileType::Unknown => rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)
                .map_or(FileType::Unknown, |stat| FileType::from_raw_mode(stat.st_mode)),
            kind => kind,
        };
        if name != "." && name != ".." {
            entries.push((name.to_owned(), kind));
        }
    }
    entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    Ok(entries)
}

pub(crate) fn open_folder(parent: &impl AsFd, name: &OsStr, create: bool) -> Result<OwnedFd, Errno> {
    match rustix::fs::openat(parent, name, FOLDER, Mode::empty()) {
        Err(Errno::NOENT) if create => match rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o777)) {
            Ok(()) | Err(Errno::EXIST) => open_folder(parent, name, false),
            Err(errno) => Err(errno),
        },
        opened => opened,
    }
}

fn regular(stat: Stat) -> Result<Stat, FileError> {
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => Ok(stat),
        FileType::Directory => Err(FileError::Folder),
        _ => Err(FileError::Special),
    }
}
