//! Visits a tree's files in the order of their paths.
//!
//! This is not the `ignore` crate's walk, which would follow a link out of the workspace and wait for ever on a FIFO.
//! In the workspace, each entry is opened beneath its folder's handle. Anything else is judged by [`Files`].

use std::{
    borrow::Cow,
    ffi::{OsStr, OsString},
    iter::Peekable,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    sync::Arc,
    vec,
};

use rustix::fs::FileType;

use crate::{
    Access, FileError, Files,
    files::{entries, open_folder},
    ignores::{RULE_HOLDERS, Rules, read_ignore_files},
    shortage::optional,
};

const DEPTH_MAX: usize = 128;
const BATCH_ENTRIES_MAX: usize = 32;

/// Where a search starts.
pub(super) struct Origin<'a> {
    pub(super) files: &'a Files,
    /// The path as the model gave it, and where it leads.
    asked: &'a Path,
    real: PathBuf,
}

impl<'a> Origin<'a> {
    pub(super) fn new(files: &'a Files, path: &'a str) -> Result<Self, FileError> {
        let asked = Path::new(path);
        Ok(Self { files, asked, real: files.locate(asked, Access::Read)?.real().into() })
    }

    pub(super) fn inner<'p>(&self, path: &'p Path) -> &'p Path {
        beneath(path, &self.real).unwrap_or(path)
    }

    /// The name by which the model can reach `path`.
    pub(super) fn shown<'p>(&self, path: &'p Path) -> Cow<'p, Path> {
        match beneath(path, self.files.workspace()) {
            Some(relative) => relative.into(),
            None => Cow::Owned(self.asked.iter().chain(self.inner(path)).collect()),
        }
    }

    /// The rules of `folder`, if it has any, in front of those of the folders above it.
    fn rules(&self, folder: &Path, outer: Rules) -> Result<Rules, FileError> {
        let open = |name: &str| Ok(self.files.locate(&folder.join(name), Access::Read)?.open()?.0);
        Ok(outer.with(folder, &read_ignore_files(open)?))
    }
}

/// As [`Path::strip_prefix`], for real paths. It runs for every file, so it compares bytes and not components.
fn beneath<'p>(path: &'p Path, folder: &Path) -> Option<&'p Path> {
    let folder = folder.as_os_str().as_bytes();
    let rest = path.as_os_str().as_bytes().strip_prefix(folder)?;
    let rest = if rest.is_empty() || folder.ends_with(b"/") { rest } else { rest.strip_prefix(b"/")? };
    Some(Path::new(OsStr::from_bytes(rest)))
}

pub(super) struct Folder {
    pub(super) path: PathBuf,
    /// There is one in the workspace, where whatever is no link may be read.
    pub(super) handle: Option<Arc<OwnedFd>>,
    rules: Rules,
}

impl Folder {
    pub(super) fn ignores(&self, path: &Path, is_folder: bool) -> bool {
        self.rules.ignores(path, is_folder)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    RegularFile,
    /// A link, a FIFO or the like.
    Other,
    IgnoredFolder,
    UnreadFolder,
}

/// Entries of one folder that follow each other.
pub(super) struct Batch {
    pub(super) folder: Arc<Folder>,
    pub(super) entries: Vec<(OsString, Kind)>,
}

/// A folder, and its entries that have yet to be visited.
type Level = (Arc<Folder>, Peekable<vec::IntoIter<(OsString, FileType)>>);

pub(super) struct Walk<'a> {
    origin: &'a Origin<'a>,
    /// The outermost first.
    levels: Vec<Level>,
}

impl<'a> Walk<'a> {
    pub(super) fn new(origin: &'a Origin) -> Result<Self, FileError> {
        let Origin { files, real, .. } = origin;
        let (mut walk, location) = (Self { origin, levels: Vec::new() }, files.locate(real, Access::Read)?);
        match real.parent().zip(real.file_name()) {
            Some((parent, name)) if !real.metadata()?.is_dir() => {
                location.open()?;
                let folder = Folder { path: parent.into(), handle: None, rules: Rules::default() };
                let only = vec![(name.to_owned(), FileType::RegularFile)];
                walk.levels.push((Arc::new(folder), only.into_iter().peekable()));
            }
            _ => {
                let above =
                    real.ancestors().skip(1).take_while(|folder| folder.starts_with(files.workspace()));
                let mut outermost_first = above.collect::<Vec<_>>().into_iter().rev();
                let rules = outermost_first
                    .try_fold(Rules::default(), |outer, folder| origin.rules(folder, outer))?;
                walk.enter(real.clone(), location.folder()?, rules)?;
            }
        }
        Ok(walk)
    }

    fn enter(&mut self, path: PathBuf, handle: Arc<OwnedFd>, outer: Rules) -> Result<(), FileError> {
        let mut entries = entries(&handle)?;
        let has_rules = entries.iter().any(|(name, _)| RULE_HOLDERS.iter().any(|own| name == own));
        let rules = if has_rules { self.origin.rules(&path, outer)? } else { outer };
        entries.retain(|(name, _)| name != ".git");
        let handle = beneath(&path, self.origin.files.workspace()).map(|_| handle);
        self.levels.push((Arc::new(Folder { path, handle, rules }), entries.into_iter().peekable()));
        Ok(())
    }

    /// Enters a folder of `parent`, or says what to report in its place. It fails only of a shortage.
    fn descend(&mut self, parent: &Folder, name: &OsString) -> Result<Option<Kind>, FileError> {
        let path = parent.path.join(name);
        if parent.ignores(&path, true) {
            return Ok(Some(Kind::IgnoredFolder));
        }
        let opened = match &parent.handle {
            _ if self.levels.len() == DEPTH_MAX => return Ok(Some(Kind::UnreadFolder)),
            Some(handle) => open_folder(handle, name, false).map(Arc::new).map_err(FileError::from),
            None => match optional(self.origin.files.locate(&path, Access::Read))? {
                Some(location) => location.folder(),
                // A folder that is out of bounds was never part of the search.
                None => return Ok(None),
            },
        };
        let entered = optional(opened.and_then(|handle| self.enter(path, handle, parent.rules.clone())))?;
        Ok(entered.is_none().then_some(Kind::UnreadFolder))
    }
}

impl Iterator for Walk<'_> {
    type Item = Result<Batch, FileError>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let (folder, rest) = self.levels.last_mut()?;
            let folder = folder.clone();
            let files = std::iter::from_fn(|| rest.next_if(|(_, kind)| !kind.is_dir()));
            let entries: Vec<_> = (files.take(BATCH_ENTRIES_MAX))
                .map(|(name, kind)| (name, if kind.is_file() { Kind::RegularFile } else { Kind::Other }))
                .collect();
            if !entries.is_empty() {
                return Some(Ok(Batch { folder, entries }));
            }
            let Some((name, _)) = rest.next() else {
                self.levels.pop();
                continue;
            };
            if let Some(reported) = self.descend(&folder, &name).transpose() {
                return Some(reported.map(|kind| Batch { folder, entries: vec![(name, kind)] }));
            }
        }
    }
}
