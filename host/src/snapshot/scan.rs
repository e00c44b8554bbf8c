//! Has a workspace scanned, and checks the answer, which may come from an executor that is not to be trusted.

use std::{collections::BTreeSet, os::unix::ffi::OsStrExt, path::Path, sync::Arc};

use turnhost_contracts::{Error, ErrorCode, record::Snapshot};
use turnhost_executor::{
    Filter,
    item::{self, Item, Reason, Update},
    tree::TreePath,
};

use super::{Index, changes::shown, work_on};
use crate::{
    sandbox::{Allowances, FileError, Sandbox, is_beneath_dot_git},
    secret::Mask,
};

const FILE_MIB_DEFAULT: u64 = 128;
const WORKSPACE_MIB_DEFAULT: u64 = 4 * 1024;
const WORKSPACE_FILES_DEFAULT: u64 = 500_000;

/// What the host leaves out of snapshots, whatever a scan says.
#[derive(Clone, Default)]
pub(super) struct Exclusions {
    pub(super) mask: Mask,
    /// As in [`Filter`].
    pub(super) git_folder: Option<TreePath>,
    /// Files that are known to hold a secret.
    pub(super) secrets: Arc<BTreeSet<TreePath>>,
}

/// How much snapshots take.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    file_bytes: u64,
    bytes: u64,
    /// Folders, links and what is left out count too.
    paths: u64,
}

impl Limits {
    pub(crate) fn new(settings: &Allowances) -> Self {
        Self {
            file_bytes: settings.max_snapshot_file_mib.unwrap_or(FILE_MIB_DEFAULT).saturating_mul(1 << 20),
            bytes: settings.max_snapshot_mib.unwrap_or(WORKSPACE_MIB_DEFAULT).saturating_mul(1 << 20),
            paths: settings.max_snapshot_files.unwrap_or(WORKSPACE_FILES_DEFAULT),
        }
    }

    pub(super) fn filter(self) -> Filter {
        Filter {
            prefix: String::new(),
            outer_rules: Vec::new(),
            git_folder: None,
            file_bytes_max: self.file_bytes,
            paths_max: self.paths,
            bytes_max: self.bytes,
        }
    }

    pub(super) fn check(self, paths: usize, bytes: u64) -> Result<(), Error> {
        if paths as u64 > self.paths || bytes > self.bytes { Err(self.exceeded()) } else { Ok(()) }
    }

    fn exceeded(self) -> Error {
        let message = format!(
            "the workspace has over {} files or {} MiB that no ignore file names; ignore more of it, or raise the \
             setting `sandbox.max_snapshot_files` or `sandbox.max_snapshot_mib`",
            self.paths,
            self.bytes >> 20
        );
        Error::new(ErrorCode::LimitExceeded, message)
    }

    /// The updates in a scan's answer. None of them captures git's data, a secret in a name, or more than the limits allow.
    pub(super) async fn read(
        self,
        answer: Result<Vec<u8>, FileError>,
        exclusions: Exclusions,
    ) -> Result<Vec<Update>, Error> {
        let bytes = match answer {
            Err(FileError::TooLarge) => return Err(self.exceeded()),
            answer => answer.map_err(unreachable)?,
        };
        work_on(bytes.len() / 64, move || {
            // Each path may have gone, and another may have come.
            let updates = item::decode(&bytes, self.paths.saturating_mul(2) as usize)
                .ok_or_else(|| unreachable("its scan is malformed"))?;
            let updates: Vec<_> =
                updates.into_iter().filter_map(|update| self.judge(update, &exclusions)).collect();
            let sizes = updates.iter().filter_map(|(_, item)| item.as_ref()).map(Item::size);
            self.check(0, sizes.fold(0, u64::saturating_add)).map(|()| updates)
        })
        .await?
    }

    fn judge(self, (path, item): Update, exclusions: &Exclusions) -> Option<Update> {
        let Exclusions { mask, git_folder, secrets } = exclusions;
        let is_in_git_folder =
            git_folder.as_ref().is_some_and(|git| path.as_path().starts_with(git.as_path()));
        let name = path.as_path().as_os_str().as_bytes();
        if mask.count(name) > 0 {
            let mut stream = mask.stream();
            let masked = [stream.push(name).into_owned(), stream.finish()].concat();
            return Some((TreePath::try_from(masked).ok()?, item.map(|_| Item::LeftOut(Reason::Secret))));
        }
        let reason = match &item {
            Some(_) if is_in_git_folder || is_beneath_dot_git(path.as_path()) => Reason::Git,
            Some(Item::File { .. } | Item::Link { .. }) if secrets.contains(&path) => Reason::Secret,
            Some(Item::File { size, .. }) if *size > self.file_bytes => Reason::TooLarge,
            Some(Item::Link { target }) if mask.count(target) > 0 => Reason::Secret,
            _ => return Some((path, item)),
        };
        Some((path, Some(Item::LeftOut(reason))))
    }
}

pub(super) fn unreachable(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::SandboxUnavailable, format!("the workspace cannot be read: {cause}"))
}

/// The snapshot that this canonical `folder` would have, and the paths that it would leave out. It stores
/// nothing. `left_out` are the paths to leave out beside what is ignored; without them, large files are.
pub(crate) async fn snapshot_of_folder(
    folder: &Path,
    left_out: Option<&[String]>,
    has_outer_rules: bool,
) -> Result<(Snapshot, Vec<String>), Error> {
    let file_bytes = if left_out.is_some() { u64::MAX } else { FILE_MIB_DEFAULT << 20 };
    let limits = Limits { file_bytes, bytes: u64::MAX, paths: u64::MAX };
    let sandbox = Sandbox::of_folder(folder);
    let filter = sandbox.complete_filter(limits.filter(), has_outer_rules).await.map_err(unreachable)?;
    let updates = limits.read(sandbox.watch(filter, None).await, Exclusions::default()).await?;
    let withheld = left_out.unwrap_or_default().to_vec();
    work_on(updates.len(), move || {
        let mut index = Index::default();
        for (path, item) in updates {
            let item = match item {
                Some(Item::LeftOut(_)) => item,
                _ if !withheld.contains(&shown(&path)) => item,
                Some(Item::File { size, .. }) if size > FILE_MIB_DEFAULT << 20 => {
                    Some(Item::LeftOut(Reason::TooLarge))
                }
                _ => Some(Item::LeftOut(Reason::Secret)),
            };
            index.set(&path, item);
        }
        let unchecked = index.iter().filter(|(_, item)| matches!(item, Item::LeftOut(_)));
        let mut unchecked: Vec<_> = unchecked.map(|(path, _)| shown(path)).collect();
        unchecked.sort();
        (index.seal().0, unchecked)
    })
    .await
}
