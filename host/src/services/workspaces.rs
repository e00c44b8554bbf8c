//! Brings a workspace that turnhost made to the host that needs it. A folder that the user brought is never replaced.
//!
//! Each restore makes a new copy of the workspace, with a random id that lies in a file beside it. The store lists that
//! id with every snapshot, so a host knows that its folder is stale when the ids differ. The first folder has the id 0,
//! so hosts that share a volume never restore anything. The file also names the store, whose `gc` finds copies by it.

use std::{
    fs::{self, DirEntry, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use turnhost_checkpoints::{Fence, Hash, Listing, Owner, SandboxRow, WorkspaceState, random};
use turnhost_contracts::{Error, ErrorCode, SandboxId, record::Snapshot};

use super::{SandboxInfo, SandboxRecord, Sandboxes, blocking};
use crate::{
    paths,
    sandbox::{self, Access, Sandbox},
    snapshot::{self, Limits, Snapshotter, Subject},
};

/// The id of a copy whose file cannot be read, which no snapshot has.
const UNKNOWN_COPY: i64 = -1;

impl Sandboxes<'_> {
    /// The record in `row`, with the folder that this host has for its workspace.
    pub(crate) fn record(self, row: &SandboxRow) -> Result<SandboxRecord, Error> {
        let mut record = SandboxRecord::from_row(row)?;
        if let Some(workspace) = record.made_for() {
            let own = self.0.settings.workspace_root.join(workspace.to_string());
            if copy_id_file(&own).exists() {
                record.workspace = paths::real(&own);
            }
            record.copy = read_copy(&record.workspace);
        }
        Ok(record)
    }

    pub(crate) fn info(self, row: SandboxRow) -> Result<SandboxInfo, Error> {
        Ok(SandboxInfo::new(&self.record(&row)?, row))
    }

    /// Takes snapshots of the sandbox's workspace outside any run.
    pub(crate) async fn snapshotter(self, record: &SandboxRecord) -> Result<Snapshotter, Error> {
        Ok(Snapshotter::new(self.0.store().await?.clone(), self.0.mask().clone(), self.subject(record, None)))
    }

    pub(crate) fn subject(self, record: &SandboxRecord, run: Option<Fence>) -> Subject {
        let cache = match record.made_for() {
            Some(_) => self.private_folder(record.id),
            None => {
                self.caches().join(hex::encode(&Hash::of(&[], &record.workspace.to_string_lossy()).0[..16]))
            }
        };
        Subject {
            owner: Owner { run, sandbox: record.id, workspace: record.made_for() },
            copy: record.copy,
            replaces: None,
            limits: Limits::new(&self.0.settings.allowances),
            cache: cache.join("snapshot-hashes"),
        }
    }

    /// Where the caches of file hashes are, one for each folder of the user's that has had a snapshot.
    pub(super) fn caches(self) -> PathBuf {
        self.0.settings.namespace().join("folders")
    }

    /// Has the store keep what has been changed outside any run, if another host may need that. An error means that
    /// another host has taken the workspace over, so that the changes will not last.
    pub(crate) async fn share_changes(self, record: &SandboxRecord, session: &Sandbox) -> Result<(), Error> {
        let settings = &self.0.settings;
        if settings.shared_store.is_none() || !record.has_snapshots(settings) || record.made_for().is_none() {
            return Ok(());
        }
        let take = async { self.snapshotter(record).await?.take(session, None).await };
        match take.await {
            Err(error) if error.code == ErrorCode::SandboxBusy => return Err(error),
            Err(error) => {
                tracing::warn!("other hosts will lack the sandbox's latest files: {}", self.0.masked(error))
            }
            Ok(_) => {}
        }
        Ok(())
    }

    /// What the store knows of a workspace that turnhost made, if it knows all that has happened there.
    pub(crate) async fn last_listing(self, record: &SandboxRecord) -> Result<Option<Listing>, Error> {
        let Some(workspace) = record.made_for() else { return Ok(None) };
        let first =
            Listing { number: 0, state: WorkspaceState { copy: 0, snapshot: Some(snapshot::empty()) } };
        let listed = self.0.store().await?.last_listing(workspace).await?;
        // An image's own folder does not begin empty.
        Ok(listed.or((record.began_with_snapshots && record.workdir().is_none()).then_some(first)))
    }

    /// The sandbox in `row`, for a fork that is to share its workspace. A run may be at work there, on this host.
    pub(crate) async fn load_to_share(self, row: &SandboxRow) -> Result<SandboxRecord, Error> {
        let mut record = self.record(row)?;
        if self.last_listing(&record).await?.is_some_and(|listing| record.is_stale(listing.state)) {
            return self.load_for_files(row.id, Access::Write).await;
        }
        self.make_current(&mut record, Access::Write).await.map(|()| record)
    }

    /// Restores the workspace if it is missing or stale here, and the store can.
    ///
    /// For reading, the copy does not become the current one, since a run may be at work on another host.
    pub(super) async fn make_current(self, record: &mut SandboxRecord, access: Access) -> Result<(), Error> {
        let settings = &self.0.settings;
        let is_here = record.workspace.exists();
        if is_here && record.copy == 0 && settings.shared_store.is_none() && settings.snapshots {
            return Ok(());
        }
        let Some(Listing { state, .. }) = self.last_listing(record).await? else { return Ok(()) };
        match state.snapshot {
            Some(_) if record.is_stale(state) => self.restore_here(record, access).await?,
            None if is_here && state.copy != record.copy => {
                let message = format!(
                    "another host has changed the workspace of sandbox {} and taken no snapshot; go on there",
                    record.id
                );
                return Err(Error::new(ErrorCode::SandboxUnavailable, message));
            }
            _ => {}
        }
        // What happens here from now on would be lost with a restore.
        if access == Access::Write && !settings.snapshots && state.snapshot.is_some() {
            self.snapshotter(record).await?.list(None).await?;
        }
        Ok(())
    }

    /// For a sandbox that has just been stored: lets `gc` find its folder here, should another host remove the sandbox.
    pub(crate) async fn label_folder(self, record: &SandboxRecord) {
        if self.0.settings.shared_store.is_some()
            && record.made_for().is_some()
            && let Ok(owner) = self.owner().await
        {
            _ = File::create_new(copy_id_file(&record.workspace))
                .and_then(|mut file| write!(file, "0 {owner}"));
        }
    }

    /// The workspaces that this host has copies of for its store, whether or not their sandboxes still exist.
    pub(super) async fn copies(self) -> Result<Vec<SandboxId>, Error> {
        let root = self.0.settings.workspace_root.clone();
        let owner = self.owner().await?;
        let find = move |entry: DirEntry| {
            let workspace = entry.file_name().to_str()?.strip_suffix(".copy")?.parse().ok()?;
            fs::read_to_string(entry.path()).ok()?.ends_with(&owner).then_some(workspace)
        };
        blocking(move || Ok(paths::entries(&root).unwrap_or_default().into_iter().filter_map(find).collect()))
            .await
    }

    async fn restore_here(self, record: &mut SandboxRecord, access: Access) -> Result<(), Error> {
        let root = self.0.settings.workspace_root.clone();
        let folder = root.join(record.workspace.file_name().unwrap_or_default());
        let id_file = copy_id_file(&folder);
        let failed = move |error: io::Error| {
            let message = format!("cannot restore a workspace beneath {}: {error}", root.display());
            Error::new(ErrorCode::SandboxUnavailable, message).caused_by(error)
        };
        let (file, cannot_lock) = (id_file.clone(), failed.clone());
        let _lock = blocking(move || lock(&file).map_err(cannot_lock)).await?;
        record.workspace = paths::real(&folder);
        record.copy = read_copy(&folder);
        // Another process may have restored it meanwhile.
        let Some(Listing { number, state: WorkspaceState { snapshot: Some(snapshot), .. } }) =
            self.last_listing(record).await?.filter(|listing| record.is_stale(listing.state))
        else {
            return Ok(());
        };

        // The store learns the id last, so a restore that is cut short leaves a stale copy.
        record.copy = (i64::from_ne_bytes(random()) & i64::MAX).max(1);
        fs::write(&id_file, format!("{} {}", record.copy, self.owner().await?))
            .and_then(|()| fs::create_dir_all(&folder))
            .map_err(failed)?;
        self.check_folder(record)?;
        sandbox::forget_snapshot(&self.private_folder(record.id));
        tracing::debug!(sandbox = %record.id, "restoring the workspace from the store");
        self.fill(record, snapshot, access, Some(number)).await
    }

    /// Makes a workspace that turnhost has made like `snapshot`. For writing, that is listed as its latest, unless
    /// the listing that it `replaces` is no longer the last.
    pub(crate) async fn fill(
        self,
        record: &mut SandboxRecord,
        snapshot: Snapshot,
        access: Access,
        replaces: Option<i64>,
    ) -> Result<(), Error> {
        self.store_claim(record).await?;
        let subject = Subject { replaces, ..self.subject(record, None) };
        let mut snapshotter = Snapshotter::new(self.0.store().await?.clone(), self.0.mask().clone(), subject);
        let session = self.open_workspace(record).await?;
        let mut restored = snapshotter.restore(&session, snapshot).await;
        if restored.is_ok() && access == Access::Write {
            restored = snapshotter.list(Some(snapshot)).await;
        }
        restored.and(session.stop().await).map_err(|error| self.0.masked(error))
    }
}

/// Holds the id of the copy in `folder`.
pub(super) fn copy_id_file(folder: &Path) -> PathBuf {
    folder.with_extension("copy")
}

fn read_copy(folder: &Path) -> i64 {
    match fs::read_to_string(copy_id_file(folder)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => 0,
        text => text.ok().and_then(|text| text.split(' ').next()?.parse().ok()).unwrap_or(UNKNOWN_COPY),
    }
}

/// Blocks until it has an exclusive lock on `file`, which it makes if need be.
fn lock(file: &Path) -> io::Result<File> {
    file.parent().map(fs::create_dir_all).transpose()?;
    let file = File::options().create(true).append(true).open(file)?;
    file.lock().map(|()| file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_golden_label_of_a_workspace_gives_its_copy() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/golden/sandbox-2/workspace");
        assert_eq!(read_copy(&folder), 524_336_672_419_645_434);
    }
}
