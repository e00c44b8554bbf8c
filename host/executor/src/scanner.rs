//! Finds what has changed in a folder since the last scan. To a new scanner, all of it has.
//!
//! A scan first looks only at metadata, so a folder that is too large is refused before any file is read. A folder's
//! names are listed again only if its own metadata has changed.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::{OsStr, OsString},
    io, mem,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::{
        Arc, LazyLock, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    thread,
};

use rustix::{
    fs::{AtFlags, FileType, Stat},
    io::Errno,
};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::{
    FileError,
    files::{Root, entries, open_folder},
    hash_cache::{HashCache, Stamp, hash_file},
    ignores::{RULE_HOLDERS, Rules, read_ignore_files},
    item::{Item, Reason, Update},
    shortage::{is_shortage, optional},
    tree::{DEPTH_MAX, NAME_BYTES_MAX, PATH_BYTES_MAX, TreePath, is_draft},
};

const THREADS_MAX: usize = 8;
/// The folders, or the files to read, that a thread takes at once. Fewer are not worth another thread.
const BATCH: usize = 16;

/// What snapshots leave out, beside `.git` and what the folder's own ignore files name, and when they give up.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Filter {
    /// The folder's path in its repository.
    pub prefix: String,
    /// The text of ignore files outside it, each after its folder in that repository. Later ones win.
    pub outer_rules: Vec<(String, String)>,
    /// Where `.git` leads, if it is a link or a pointer to a folder inside.
    pub git_folder: Option<TreePath>,
    pub file_bytes_max: u64,
    pub paths_max: u64,
    pub bytes_max: u64,
}

#[derive(Default)]
pub(crate) struct Scanner {
    /// Without one, nothing is left out that can be read.
    filter: Option<Filter>,
    /// The top folder's path as rules see it.
    base: PathBuf,
    outer_rules: Rules,
    folders: HashMap<PathBuf, Folder>,
}

/// A folder as the last scan left it.
#[derive(Default)]
struct Folder {
    /// What was reported of it.
    item: Option<Item>,
    /// Its metadata when `entries` were listed.
    stamp: Option<Stamp>,
    ignore_text: Option<String>,
    rules: Rules,
    entries: BTreeMap<OsString, Known>,
}

#[derive(Clone, Copy)]
enum Known {
    Folder,
    /// A file, a link or the like. Without a stamp it is looked at again.
    Leaf(Option<Stamp>),
    LeftOut {
        is_folder: bool,
    },
}

/// The work on one folder, and what it has found.
#[derive(Default)]
struct Visit {
    path: PathBuf,
    folder: Folder,
    outer_rules: Rules,
    has_new_rules: bool,
    updates: Vec<Update>,
    /// The changed files, which have yet to be read.
    unread: Vec<(PathBuf, Stat)>,
    subfolders: Vec<PathBuf>,
    /// The subfolders that it no longer has.
    gone: Vec<PathBuf>,
}

/// What the visits of one scan share.
struct Pass<'a> {
    root: &'a Root,
    filter: Option<&'a Filter>,
    base: &'a Path,
    only: Option<&'a [PathBuf]>,
    hashes: &'a HashCache,
    cancel: &'a CancellationToken,
    paths: AtomicU64,
    bytes: AtomicU64,
}

impl Scanner {
    pub(crate) fn with_filter(filter: Filter) -> Self {
        let base = Path::new("/").join(&filter.prefix);
        let add =
            |rules: Rules, (folder, text): &(String, String)| rules.with(&Path::new("/").join(folder), text);
        let rules = filter.outer_rules.iter().fold(Rules::default(), add);
        // A folder that its repository ignores is no part of that repository.
        let is_ignored = base.ancestors().any(|above| above.parent().is_some() && rules.ignores(above, true));
        let outer_rules = if is_ignored { Rules::default() } else { rules };
        Self { filter: Some(filter), base, outer_rules, folders: HashMap::new() }
    }

    /// Gives each path that may have changed, or `only` such as are these, lead to them or lie beneath them. Of two
    /// updates to one path the later counts. After an error the scanner is of no further use.
    pub(crate) fn scan(
        &mut self,
        root: &Root,
        only: Option<&[PathBuf]>,
        hashes: &mut HashCache,
        cancel: &CancellationToken,
    ) -> Result<Vec<Update>, FileError> {
        let Self { filter, base, outer_rules, folders } = self;
        let (paths, bytes) = Default::default();
        let pass = Pass { root, filter: filter.as_ref(), base, only, hashes, cancel, paths, bytes };
        let begin = |folders: &mut HashMap<_, _>, path: PathBuf, outer_rules, has_new_rules| {
            let folder = folders.remove(&path).unwrap_or_default();
            Visit { path, folder, outer_rules, has_new_rules, ..Visit::default() }
        };
        let (mut updates, mut unread) = (Vec::new(), Vec::new());
        let mut level = vec![begin(folders, PathBuf::new(), outer_rules.clone(), false)];
        while !level.is_empty() {
            in_parallel(&mut level, |visits| pass.visit_all(visits))?;
            for mut visit in mem::take(&mut level) {
                for path in &visit.gone {
                    forget(folders, path, &mut updates);
                }
                updates.append(&mut visit.updates);
                unread.append(&mut visit.unread);
                for path in visit.subfolders {
                    level.push(begin(folders, path, visit.folder.rules.clone(), visit.has_new_rules));
                }
                folders.insert(visit.path, visit.folder);
            }
        }
        read_files(root, unread, hashes, cancel, &mut updates)?;
        Ok(updates)
    }
}

fn read_files(
    root: &Root,
    files: Vec<(PathBuf, Stat)>,
    hashes: &mut HashCache,
    cancel: &CancellationToken,
    updates: &mut Vec<Update>,
) -> Result<(), FileError> {
    let mut files: Vec<_> = files.into_iter().map(|(path, stat)| (path, stat, hashes.get(&stat))).collect();
    let mut unhashed: Vec<_> = files.iter_mut().filter(|(.., hash)| hash.is_none()).collect();
    in_parallel(&mut unhashed, |batch| {
        for (path, stat, hash) in batch {
            check_cancel(cancel)?;
            if let Some((opened, found)) = optional(hash_file(&root.exactly(path)))? {
                (*stat, *hash) = (opened, Some(found));
            }
        }
        Ok(())
    })?;
    for (path, stat, hash) in files {
        let item = match hash {
            Some(hash) => {
                hashes.insert(&stat, hash);
                Item::File { mode: mode_of(&stat), size: stat.st_size as u64, hash }
            }
            None => Item::LeftOut(Reason::Unreadable),
        };
        updates.push((TreePath(path), Some(item)));
    }
    Ok(())
}

/// Reports all that was known beneath the folder `path` as gone.
fn forget(folders: &mut HashMap<PathBuf, Folder>, path: &Path, updates: &mut Vec<Update>) {
    for (name, known) in folders.remove(path).unwrap_or_default().entries {
        let inner = path.join(name);
        if matches!(known, Known::Folder) {
            forget(folders, &inner, updates);
        }
        updates.push((TreePath(inner), None));
    }
}

impl Pass<'_> {
    /// Most of them are siblings, which are opened through one handle on their parent.
    fn visit_all(&self, visits: &mut [Visit]) -> Result<(), FileError> {
        let mut parent: Option<(PathBuf, Arc<OwnedFd>)> = None;
        let mut open = |path: &Path, above: &Path, name: &OsStr| {
            if path.iter().count() >= DEPTH_MAX || path.as_os_str().len() + NAME_BYTES_MAX >= PATH_BYTES_MAX {
                return Err(FileError::from(Errno::NAMETOOLONG));
            }
            let handle = match parent.take().filter(|(known, _)| known == above) {
                Some((_, handle)) => handle,
                None => self.root.exactly(above).folder()?,
            };
            Ok(open_folder(&parent.insert((above.to_owned(), handle)).1, name, false)?)
        };
        for visit in visits {
            check_cancel(self.cancel)?;
            let Some((above, name)) = visit.path.parent().zip(visit.path.file_name()) else {
                let handle = self.root.exactly(&visit.path).folder()?;
                self.visit(visit, &handle)?;
                continue;
            };
            match open(&visit.path, above, name).and_then(|handle| self.visit(visit, &handle)) {
                Err(error @ FileError::TooLarge) => return Err(error),
                Err(error) if is_shortage(&error) => return Err(error),
                Err(_) => visit.give_up(),
                Ok(()) => {}
            }
        }
        Ok(())
    }

    fn visit(&self, visit: &mut Visit, handle: &OwnedFd) -> Result<(), FileError> {
        let stat = rustix::fs::fstat(handle)?;
        visit.report_own(Item::Folder { mode: mode_of(&stat) });
        let named = self.names_to_look_at(&visit.path);
        match &named {
            Some(names) => self.relist_some(visit, handle, names)?,
            None => self.relist(visit, handle, &stat)?,
        }
        let Visit { path, folder, updates, unread, subfolders, .. } = visit;
        let mut bytes = 0;
        let mut look = |name: &OsStr, known: &mut Known| {
            let stamp = match known {
                Known::Folder => {
                    subfolders.push(path.join(name));
                    return Ok(());
                }
                Known::LeftOut { .. } => return Ok(()),
                Known::Leaf(stamp) => stamp,
            };
            let mut report = |item| updates.push((TreePath(path.join(name)), item));
            let found = rustix::fs::statat(handle, name, AtFlags::SYMLINK_NOFOLLOW);
            let Some(stat) = optional(found.map_err(FileError::from))? else {
                *stamp = None;
                report((found.err() != Some(Errno::NOENT)).then_some(Item::LeftOut(Reason::Unreadable)));
                return Ok(());
            };
            let is_too_large = self.filter.is_some_and(|filter| stat.st_size as u64 > filter.file_bytes_max);
            bytes += if is_too_large { 0 } else { stat.st_size as u64 };
            let earlier = mem::replace(stamp, self.hashes.stamp(&stat));
            if earlier.is_some() && earlier == *stamp {
                return Ok(());
            }
            match FileType::from_raw_mode(stat.st_mode) {
                FileType::RegularFile if is_too_large => report(Some(Item::LeftOut(Reason::TooLarge))),
                FileType::RegularFile => unread.push((path.join(name), stat)),
                FileType::Symlink => {
                    let target = optional(rustix::fs::readlinkat(handle, name, []).map_err(FileError::from))?;
                    let link = target.map(|target| Item::Link { target: target.into_bytes() });
                    report(link.or(Some(Item::LeftOut(Reason::Unreadable))));
                }
                _ => report(Some(Item::LeftOut(Reason::Unreadable))),
            }
            Ok::<_, FileError>(())
        };
        match named {
            Some(names) => names.into_iter().try_for_each(|name| {
                folder.entries.get_mut(name).map_or(Ok(()), |known| look(name, known))
            })?,
            None => folder.entries.iter_mut().try_for_each(|(name, known)| look(name, known))?,
        }
        self.count(folder.entries.len() as u64, bytes)
    }

    /// The names in `folder` that lead to the paths which this scan is about, unless it is about all of them.
    fn names_to_look_at(&self, folder: &Path) -> Option<Vec<&OsStr>> {
        let only = self.only.filter(|only| !only.iter().any(|path| folder.starts_with(path)))?;
        let mut names: Vec<_> =
            only.iter().filter_map(|path| path.strip_prefix(folder).ok()?.iter().next()).collect();
        names.sort_unstable();
        names.dedup();
        Some(names)
    }

    /// Brings the folder's names and rules up to date.
    fn relist(&self, visit: &mut Visit, handle: &OwnedFd, stat: &Stat) -> Result<(), FileError> {
        let earlier = mem::replace(&mut visit.folder.stamp, self.hashes.stamp(stat));
        let is_listed = earlier.is_some() && earlier == visit.folder.stamp;
        let listing = if is_listed { None } else { Some(entries(handle)?) };
        let has = |name: &OsStr| match &listing {
            Some(listing) => is_among(listing, name),
            None => visit.folder.entries.contains_key(name),
        };
        let may_have_rules = RULE_HOLDERS.iter().any(|name| has(name.as_ref()));
        self.update_rules(visit, may_have_rules)?;
        let listing = match listing {
            Some(listing) => listing,
            None if visit.has_new_rules => entries(handle)?,
            None => return Ok(()),
        };
        let gone: Vec<_> =
            visit.folder.entries.keys().filter(|name| !is_among(&listing, name)).cloned().collect();
        for name in gone {
            visit.remove(&name);
        }
        for (name, kind) in listing {
            self.enter(visit, name, kind.is_dir());
        }
        Ok(())
    }

    fn relist_some(&self, visit: &mut Visit, handle: &OwnedFd, names: &[&OsStr]) -> Result<(), FileError> {
        if visit.folder.ignore_text.is_none() {
            self.update_rules(visit, true)?;
        }
        for &name in names {
            match rustix::fs::statat(handle, name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(stat) => self.enter(visit, name.into(), FileType::from_raw_mode(stat.st_mode).is_dir()),
                Err(Errno::NOENT | Errno::NAMETOOLONG) => visit.remove(name),
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    fn update_rules(&self, visit: &mut Visit, may_have_own: bool) -> Result<(), FileError> {
        let open = |name: &str| Ok(self.root.exactly(&visit.path.join(name)).open()?.0);
        let text =
            if may_have_own && self.filter.is_some() { read_ignore_files(open)? } else { String::new() };
        visit.has_new_rules |= visit.folder.ignore_text.as_ref() != Some(&text);
        if visit.has_new_rules {
            visit.folder.rules = match text.is_empty() {
                true => visit.outer_rules.clone(),
                false => {
                    visit.outer_rules.with(&self.base.iter().chain(&visit.path).collect::<PathBuf>(), &text)
                }
            };
            visit.folder.ignore_text = Some(text);
        }
        Ok(())
    }

    /// Takes note of a name that the folder has.
    fn enter(&self, visit: &mut Visit, name: OsString, is_folder: bool) {
        let earlier = visit.folder.entries.get(&name).copied();
        let was_folder =
            earlier.map(|known| matches!(known, Known::Folder | Known::LeftOut { is_folder: true }));
        if was_folder == Some(is_folder) && !visit.has_new_rules || self.filter.is_none() && is_draft(&name) {
            return;
        }
        let path = visit.path.join(&name);
        let reason = match self.filter {
            None => None,
            Some(_) if name.eq_ignore_ascii_case(".git") => Some(Reason::Git),
            Some(Filter { git_folder: Some(git), .. }) if git.0 == path => Some(Reason::Git),
            Some(_) if is_draft(&name) => Some(Reason::Ignored),
            Some(_) => {
                visit.folder.rules.ignores(&self.base.join(&path), is_folder).then_some(Reason::Ignored)
            }
        };
        let known = match (reason, is_folder, earlier) {
            (None, true, Some(Known::Folder)) | (None, false, Some(Known::Leaf(_))) => return,
            (None, true, _) => Known::Folder,
            (None, false, _) => Known::Leaf(None),
            (Some(reason), ..) => {
                visit.updates.push((TreePath(path.clone()), Some(Item::LeftOut(reason))));
                Known::LeftOut { is_folder }
            }
        };
        if let Some(Known::Folder) = visit.folder.entries.insert(name, known) {
            visit.gone.push(path);
        }
    }

    fn count(&self, paths: u64, bytes: u64) -> Result<(), FileError> {
        let paths = paths + self.paths.fetch_add(paths, Ordering::Relaxed);
        let bytes = bytes.saturating_add(self.bytes.fetch_add(bytes, Ordering::Relaxed));
        match self.filter {
            Some(filter) if paths > filter.paths_max || bytes > filter.bytes_max => Err(FileError::TooLarge),
            _ => Ok(()),
        }
    }
}

impl Visit {
    fn report_own(&mut self, item: Item) {
        if self.path.parent().is_some() && self.folder.item.as_ref() != Some(&item) {
            self.folder.item = Some(item.clone());
            self.updates.push((TreePath(self.path.clone()), Some(item)));
        }
    }

    fn remove(&mut self, name: &OsStr) {
        let Some(known) = self.folder.entries.remove(name) else { return };
        if matches!(known, Known::Folder) {
            self.gone.push(self.path.join(name));
        }
        self.updates.push((TreePath(self.path.join(name)), None));
    }

    /// For a folder that cannot be read.
    fn give_up(&mut self) {
        self.unread.clear();
        self.subfolders.clear();
        for name in self.folder.entries.keys().cloned().collect::<Vec<_>>() {
            self.remove(&name);
        }
        (self.folder.stamp, self.folder.ignore_text) = (None, None);
        self.report_own(Item::LeftOut(Reason::Unreadable));
    }
}

fn is_among(listing: &[(OsString, FileType)], name: &OsStr) -> bool {
    listing.binary_search_by(|(listed, _)| listed.as_os_str().cmp(name)).is_ok()
}

fn mode_of(stat: &Stat) -> u16 {
    (stat.st_mode & 0o777) as _
}

fn check_cancel(cancel: &CancellationToken) -> Result<(), FileError> {
    if cancel.is_cancelled() { Err(io::Error::from(io::ErrorKind::Interrupted).into()) } else { Ok(()) }
}

/// Does `work` on each batch of `items`, with more threads where there are more batches and cores.
fn in_parallel<T: Send>(
    items: &mut [T],
    work: impl Fn(&mut [T]) -> Result<(), FileError> + Sync,
) -> Result<(), FileError> {
    if items.len() <= BATCH {
        return work(items);
    }
    // Asking reads the cgroup's files.
    static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    let threads = (*CORES).min(THREADS_MAX).min(items.len().div_ceil(BATCH));
    let batches = Mutex::new(items.chunks_mut(BATCH));
    let next = || batches.lock().unwrap_or_else(PoisonError::into_inner).next();
    let drain = || std::iter::from_fn(next).try_for_each(&work);
    thread::scope(|scope| {
        // What a thread that cannot be started would have done is left to the others.
        let helpers: Vec<_> =
            (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, drain)).collect();
        let join = |helper: thread::ScopedJoinHandle<_>| {
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        helpers.into_iter().map(join).fold(drain(), Result::and)
    })
}
