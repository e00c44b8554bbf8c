//! A workspace as a tree of contents, and the steps by which one workspace becomes like another.
//!
//! No step follows a link, and none replaces anything but what its sender expects to find.

use std::{
    borrow::Borrow,
    collections::BTreeMap,
    ffi::OsStr,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, fs::FileExt},
    },
    path::{Path, PathBuf},
    sync::PoisonError,
    time::UNIX_EPOCH,
};

use rustix::{
    fs::{AtFlags, FileType, Mode, OFlags},
    io::Errno,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use crate::{
    Access, FileError,
    describe::{describe, describe_all},
    files::{Files, Location, Root, entries},
    hash_cache::{HashCache, hash_file},
    ignores::RULE_HOLDERS,
    item::{self, Update},
    protocol::CONTENT_BYTES_MAX,
    scanner::{Filter, Scanner},
};

/// The most of a file that one step carries.
pub const CHUNK_BYTES: usize = 1024 * 1024;

/// The answer to a scan for a snapshot.
const UPDATES_BYTES_MAX: usize = 256 * 1024 * 1024;

const ENTRIES_MAX: usize = 500_000;
/// The names in a path. A folder that could hold a deeper or a longer path is `Unknown`.
pub(crate) const DEPTH_MAX: usize = 128;
pub(crate) const PATH_BYTES_MAX: usize = 4096;
pub(crate) const NAME_BYTES_MAX: usize = 255;

const TOO_MANY: &str = "the workspace has too many files to be copied";

/// Every path in a folder, relative to it. A folder comes before what it holds.
#[derive(Clone, Default, PartialEq)]
pub struct Tree(pub BTreeMap<TreePath, Entry>);

/// A relative path of plain names, which therefore cannot lead out.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "Vec<u8>", into = "Vec<u8>")]
pub struct TreePath(pub(crate) PathBuf);

impl TreePath {
    pub fn as_path(&self) -> &Path {
        &self.0
    }

    /// The folders that it lies in, the nearest first.
    pub fn parents(&self) -> impl Iterator<Item = Self> {
        self.0.ancestors().skip(1).filter(|above| above.parent().is_some()).map(|above| Self(above.into()))
    }
}

impl Borrow<Path> for TreePath {
    fn borrow(&self) -> &Path {
        &self.0
    }
}

impl TryFrom<Vec<u8>> for TreePath {
    type Error = &'static str;

    fn try_from(bytes: Vec<u8>) -> Result<Self, Self::Error> {
        let is_plain = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
        let mut names = bytes.split(|byte| *byte == b'/');
        if bytes.len() <= PATH_BYTES_MAX && names.clone().count() <= DEPTH_MAX && names.all(is_plain) {
            return Ok(Self(OsStr::from_bytes(&bytes).into()));
        }
        Err("a path is too long, or leads out of the workspace")
    }
}

impl From<TreePath> for Vec<u8> {
    fn from(path: TreePath) -> Self {
        path.0.into_os_string().into_encoded_bytes()
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub enum Entry {
    Folder,
    /// `hash` is SHA-256 in hexadecimal.
    File {
        mode: u32,
        size: u64,
        hash: String,
    },
    Link {
        target: Vec<u8>,
    },
    /// It cannot be read, or is a socket, a FIFO or a device. Nothing is known of what lies beneath it.
    Unknown,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum TreeRequest {
    /// Gives the encoded [`Tree`] of all, or `only` of the entry of this name. With a `cache`, which is a file that
    /// only scans of this folder use, unchanged files are not read.
    Scan { only: Option<TreePath>, cache: Option<PathBuf> },
    /// Gives the [`Found`](crate::Found) at a path, or at the root, in JSON.
    Describe { path: Option<TreePath> },
    /// Gives the name and the [`Found`](crate::Found) of each entry of a folder, in JSON.
    List { path: Option<TreePath> },
    /// Gives the encoded [`item`]s that pass `filter`, and remembers them for the session. `cache` is as above.
    Watch { filter: Filter, cache: Option<PathBuf> },
    /// Gives the updates since the last such answer, or `only` those of these paths, which are as tools take them.
    Updates { only: Option<Vec<String>> },
    /// Gives up to [`CHUNK_BYTES`] of a file.
    Get { path: TreePath, offset: u64 },
    /// Adds the content to the draft of a file, which starts afresh at offset 0.
    Draft { path: TreePath, offset: u64 },
    /// Removes a draft that will not be finished.
    Discard { path: TreePath },
    /// Puts the draft of `draft` in the place of the file at `path`, whatever that holds.
    Replace { path: TreePath, draft: TreePath },
    /// Turns `old` into `new`, which for a file is its draft. A folder is removed only if it is empty.
    Change { path: TreePath, old: Option<Entry>, new: Option<Entry> },
    /// Sets a folder's permissions.
    SetMode { path: TreePath, mode: u16 },
}

impl TreeRequest {
    pub(crate) fn access(&self) -> Access {
        match self {
            Self::Scan { .. }
            | Self::Describe { .. }
            | Self::List { .. }
            | Self::Watch { .. }
            | Self::Updates { .. }
            | Self::Get { .. } => Access::Read,
            Self::Draft { .. }
            | Self::Discard { .. }
            | Self::Replace { .. }
            | Self::Change { .. }
            | Self::SetMode { .. } => Access::Write,
        }
    }

    pub(crate) fn answer_bytes_max(&self) -> usize {
        match self {
            Self::Scan { .. } | Self::List { .. } => CONTENT_BYTES_MAX,
            Self::Watch { .. } | Self::Updates { .. } => UPDATES_BYTES_MAX,
            Self::Describe { .. } | Self::Get { .. } => CHUNK_BYTES,
            Self::Draft { .. }
            | Self::Discard { .. }
            | Self::Replace { .. }
            | Self::Change { .. }
            | Self::SetMode { .. } => 0,
        }
    }
}

impl Tree {
    /// Each path, and then its entry in JSON. Both end with a NUL.
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for (path, entry) in &self.0 {
            bytes.extend(path.0.as_os_str().as_bytes().iter().chain(&[0]));
            serde_json::to_writer(&mut bytes, entry)?;
            bytes.push(0);
        }
        Ok(bytes)
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let malformed = || io::Error::other("a tree is malformed");
        let mut fields = bytes.split(|byte| *byte == 0);
        let mut tree = Self::default();
        while let Some((path, entry)) = fields.next().zip(fields.next()) {
            let path = TreePath::try_from(path.to_vec()).map_err(io::Error::other)?;
            tree.0.insert(path, serde_json::from_slice(entry).map_err(|_| malformed())?);
            if tree.0.len() > ENTRIES_MAX {
                return Err(io::Error::other(TOO_MANY));
            }
        }
        Ok(tree)
    }

    /// Decodes the answer to a scan, and refuses what no scan gives: a draft, or a path that lies in no folder.
    pub fn decode_scan(bytes: &[u8]) -> io::Result<Self> {
        let tree = Self::decode(bytes)?;
        let is_folder = |path: &Path| path == Path::new("") || tree.0.get(path) == Some(&Entry::Folder);
        let is_possible = |path: &TreePath| {
            path.0.parent().is_some_and(is_folder) && !path.0.file_name().is_some_and(is_draft)
        };
        if !tree.0.keys().all(is_possible) {
            return Err(io::Error::other("a tree has a path that no folder can have"));
        }
        Ok(tree)
    }

    /// Whether `path` is, or lies beneath, something that could not be looked at.
    pub fn hides(&self, path: &TreePath) -> bool {
        path.0.ancestors().any(|above| self.0.get(above) == Some(&Entry::Unknown))
    }
}

pub(crate) fn perform(
    files: &Files,
    root: &Root,
    request: TreeRequest,
    content: &[u8],
    cancel: &CancellationToken,
) -> Result<Vec<u8>, FileError> {
    let at = |path: Option<TreePath>| root.exactly(&path.map(|path| path.0).unwrap_or_default());
    let (mut bytes, bytes_max) = (Vec::new(), request.answer_bytes_max());
    match request {
        TreeRequest::Scan { only, cache } => {
            let only = only.map(|name| vec![name.0]);
            let mut tree = Tree::default();
            for (path, item) in scan(&mut Scanner::default(), root, only.as_deref(), cache, cancel)? {
                match item {
                    Some(item) => tree.0.insert(path, item.entry()),
                    None => tree.0.remove(&path),
                };
            }
            bytes = tree.encode()?;
        }
        TreeRequest::Watch { filter, cache } => {
            let mut kept = files.scanner.lock().unwrap_or_else(PoisonError::into_inner);
            *kept = None;
            let mut scanner = Scanner::with_filter(filter);
            bytes = encode(&scan(&mut scanner, root, None, cache, cancel)?);
            *kept = Some(scanner);
        }
        TreeRequest::Updates { only } => {
            let mut kept = files.scanner.lock().unwrap_or_else(PoisonError::into_inner);
            let mut scanner =
                kept.take().ok_or_else(|| io::Error::other("the session has no earlier scan"))?;
            let only = only.map(|paths| real_paths(files, root, &paths)).transpose()?.flatten();
            bytes = encode(&scan(&mut scanner, root, only.as_deref(), None, cancel)?);
            *kept = Some(scanner);
        }
        TreeRequest::Describe { path } => {
            serde_json::to_writer(&mut bytes, &describe(&at(path))?).map_err(io::Error::from)?;
        }
        TreeRequest::List { path } => {
            serde_json::to_writer(&mut bytes, &describe_all(&at(path))?).map_err(io::Error::from)?;
        }
        TreeRequest::Get { path, offset } => {
            let (mut file, _) = root.exactly(&path.0).open()?;
            file.seek(SeekFrom::Start(offset))?;
            file.take(CHUNK_BYTES as u64).read_to_end(&mut bytes)?;
        }
        TreeRequest::Draft { path, offset } => {
            let draft = root.exactly(&draft_of(&path));
            let (folder, name) = draft.parent(true)?;
            let mut flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            if offset == 0 {
                _ = rustix::fs::unlinkat(&folder, name, AtFlags::empty());
                flags |= OFlags::CREATE | OFlags::EXCL;
            }
            let file = File::from(rustix::fs::openat(&folder, name, flags, Mode::RUSR | Mode::WUSR)?);
            file.write_all_at(content, offset)?;
        }
        TreeRequest::Discard { path } => discard(&root.exactly(&draft_of(&path))),
        TreeRequest::Replace { path, draft } => {
            let target = root.exactly(&path.0);
            target.replace_with(&root.exactly(&draft_of(&draft)))?;
            _ = target.parent_folder(false).and_then(|folder| discard_abandoned(&folder));
        }
        TreeRequest::Change { path, old, new } => {
            let draft = root.exactly(&draft_of(&path));
            let changed = change(&root.exactly(&path.0), &draft, old, new);
            discard(&draft);
            changed?;
        }
        TreeRequest::SetMode { path, mode } => {
            rustix::fs::fchmod(root.exactly(&path.0).folder()?, Mode::from_raw_mode((mode & 0o777) as _))?;
        }
    }
    if bytes.len() > bytes_max {
        return Err(FileError::Failed(TOO_MANY.to_owned()));
    }
    Ok(bytes)
}

pub(crate) const DRAFT_PREFIX: &str = ".turnhost-draft-";
const DRAFT_IDLE_SECONDS_MAX: i64 = 600;

/// It lies beside the file, so that a rename can put it in place.
fn draft_of(path: &TreePath) -> PathBuf {
    let hash = Sha256::digest(path.0.as_os_str().as_bytes());
    path.0.with_file_name(format!("{DRAFT_PREFIX}{}", hex::encode(&hash[..8])))
}

/// Such a path never comes out of a sandbox, and no file tool writes it: a hook or a setting there would later run on
/// the host.
pub fn is_beneath_dot_git(path: &Path) -> bool {
    path.iter().any(|name| name.eq_ignore_ascii_case(".git"))
}

pub(crate) fn is_draft(name: &OsStr) -> bool {
    name.as_bytes().starts_with(DRAFT_PREFIX.as_bytes())
}

fn discard(draft: &Location) {
    if let Ok((folder, name)) = draft.parent(false) {
        _ = rustix::fs::unlinkat(&folder, name, AtFlags::empty());
    }
}

/// Removes the drafts that a host which died has left in `folder`.
fn discard_abandoned(folder: &OwnedFd) -> Result<(), Errno> {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
    for (name, _) in entries(folder)?.iter().filter(|(name, _)| is_draft(name)) {
        let stat = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW);
        if stat.is_ok_and(|stat| stat.st_mtime < now - DRAFT_IDLE_SECONDS_MAX) {
            _ = rustix::fs::unlinkat(folder, name, AtFlags::empty());
        }
    }
    Ok(())
}

fn scan(
    scanner: &mut Scanner,
    root: &Root,
    only: Option<&[PathBuf]>,
    cache: Option<PathBuf>,
    cancel: &CancellationToken,
) -> Result<Vec<Update>, FileError> {
    let mut hashes = HashCache::load(cache.as_deref());
    let updates = scanner.scan(root, only, &mut hashes, cancel)?;
    if let Some(file) = cache {
        hashes.save(&file);
    }
    Ok(updates)
}

fn encode(updates: &[Update]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (path, item) in updates {
        item::encode(path, item.as_ref(), &mut bytes);
    }
    bytes
}

/// Where writes to `paths` went in `root`, unless one went to an ignore file, which bears on other paths too.
fn real_paths(files: &Files, root: &Root, paths: &[String]) -> Result<Option<Vec<PathBuf>>, FileError> {
    let mut found = Vec::new();
    for path in paths {
        let location = crate::shortage::optional(files.locate(Path::new(path), Access::Write))?;
        found.extend(location.and_then(|location| root.inner(location.real()).map(Path::to_owned)));
    }
    found.retain(|path| path.parent().is_some());
    Ok((!found.iter().any(|path| holds_rules(path))).then_some(found))
}

pub(crate) fn holds_rules(path: &Path) -> bool {
    RULE_HOLDERS.iter().any(|name| path.ends_with(name))
}

/// What is at `location`, which lies in `folder`.
fn look(folder: &OwnedFd, location: &Location) -> Result<Option<Entry>, FileError> {
    let name = location.real().file_name().unwrap_or_default();
    let stat = match rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => return Ok(None),
        stat => stat?,
    };
    Ok(Some(match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory => Entry::Folder,
        FileType::Symlink => Entry::Link { target: rustix::fs::readlinkat(folder, name, [])?.into_bytes() },
        FileType::RegularFile => {
            let (stat, hash) = hash_file(location)?;
            Entry::File {
                mode: (stat.st_mode & 0o777) as _,
                size: stat.st_size as u64,
                hash: hex::encode(hash),
            }
        }
        _ => Entry::Unknown,
    }))
}

fn change(
    target: &Location,
    draft: &Location,
    old: Option<Entry>,
    new: Option<Entry>,
) -> Result<(), FileError> {
    let changed = || FileError::Failed("it changed while it was being copied".to_owned());
    let (folder, name) = target.parent(new.is_some())?;
    let draft_name = draft.parent(false)?.1;
    match &new {
        Some(Entry::File { mode, hash, .. }) => {
            if !matches!(look(&folder, draft)?, Some(Entry::File { hash: found, .. }) if found == *hash) {
                return Err(changed());
            }
            rustix::fs::fchmod(draft.open()?.0, Mode::from_raw_mode((mode & 0o777) as _))?;
        }
        Some(Entry::Link { target }) => {
            discard(draft);
            rustix::fs::symlinkat(OsStr::from_bytes(target), &folder, draft_name)?;
        }
        Some(Entry::Unknown) => return Err(FileError::Special),
        Some(Entry::Folder) | None => {}
    }
    if look(&folder, target)? != old {
        return Err(changed());
    }
    match (&old, &new) {
        (Some(Entry::Folder), _) => rustix::fs::unlinkat(&folder, name, AtFlags::REMOVEDIR)?,
        (Some(_), None | Some(Entry::Folder)) => rustix::fs::unlinkat(&folder, name, AtFlags::empty())?,
        _ => {}
    }
    match new {
        None => Ok(()),
        Some(Entry::Folder) => Ok(rustix::fs::mkdirat(&folder, name, Mode::from_raw_mode(0o777))?),
        Some(_) => Ok(rustix::fs::renameat(&folder, draft_name, &folder, name)?),
    }
}
