//! Removes sandboxes and old threads.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    ffi::OsStr,
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Serialize;
use turnhost_checkpoints::IdKind;
use turnhost_contracts::{Error, ErrorCode, SandboxId, ThreadId};

use super::{SandboxInfo, Services, blocking, sandbox_busy, workspaces::copy_id_file};
use crate::{
    paths,
    run::now,
    sandbox::{self, PlaceName},
    snapshot,
};

/// What [`Host::gc`](crate::Host::gc) removed, or would remove.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Collected {
    /// The idle sandboxes, and those of which only a container or another place was left.
    pub sandboxes: Vec<SandboxId>,
    /// The finished threads.
    pub threads: Vec<ThreadId>,
    /// The bytes of blobs that no snapshot needed any more. A dry run does not count them.
    pub blob_bytes: u64,
}

/// Removes the sandboxes that have been idle, and the threads that have been finished, for `age`.
pub(crate) async fn gc(services: &Services, age: Duration, dry_run: bool) -> Result<Collected, Error> {
    let store = services.store().await?;
    let cutoff = (now() + 1).saturating_sub(age.as_millis().try_into().unwrap_or(u64::MAX));
    let mut collected = Collected::default();
    // Sandboxes first: on a full disk they make the most room with the fewest writes.
    let sandboxes = services.sandboxes();
    let is_idle = |info: &SandboxInfo| {
        info.held_by.is_none()
            && info.used_ms < cutoff
            && !sandbox::is_in_use(&sandboxes.private_folder(info.sandbox))
    };
    let all = sandboxes.list().await?;
    collected.sandboxes = remove_unclaimed_places(services, &all, dry_run).await?;
    let (idle, staying): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|info| info.as_ref().is_some_and(is_idle));
    for info in idle.into_iter().flatten() {
        let removed = if dry_run { Ok(()) } else { remove_sandbox(services, info.sandbox, &staying).await };
        match removed {
            Ok(()) => collected.sandboxes.push(info.sandbox),
            // Someone else has taken or removed it meanwhile.
            Err(error) if matches!(error.code, ErrorCode::SandboxBusy | ErrorCode::NotFound) => {}
            // A machine that is out of reach must not keep all else from being collected.
            Err(error) if error.code == ErrorCode::SandboxUnavailable && info.driver != sandbox::LOCAL => {
                tracing::warn!("sandbox {} stays: {error}", info.sandbox);
            }
            Err(error) => return Err(error),
        }
    }

    if !dry_run {
        if services.settings.has_container_lanes()
            && let Err(error) = services.launcher.worker_driver.remove_leftovers(&**store).await
        {
            tracing::warn!(
                "what a crash may have left of workers' containers stays: {}",
                services.masked(error)
            );
        }
        services.launcher.remove_abandoned_homes();
        if services.settings.shared_store.is_some() {
            remove_unused_copies(services).await?;
        }
        store.finish_removals().await?;
    }
    services.drop_orphaned_deliveries(cutoff, dry_run).await?;
    let mut is_old = BTreeMap::new();
    let mut cursor = None;
    while let Some(page) = services.scan_runs(&mut cursor).await? {
        for run in page {
            *is_old.entry(run.thread).or_insert(true) &= run.status.is_finished() && run.updated < cutoff;
        }
    }
    for (thread, is_old) in is_old {
        if is_old && (dry_run || store.remove_thread(thread, cutoff).await?) {
            collected.threads.push(thread);
        }
    }
    if !dry_run {
        collected.blob_bytes = snapshot::sweep(&**store).await?;
        let caches = sandboxes.caches();
        blocking(move || {
            remove_old_hash_caches(&caches, age);
            Ok(())
        })
        .await?;
    }
    Ok(collected)
}

/// Removes this host's folders for the sandboxes that other hosts have removed.
async fn remove_unused_copies(services: &Services) -> Result<(), Error> {
    let sandboxes = services.sandboxes();
    // A copy is labelled after its sandbox is stored, so that is looked for after the label was seen.
    let copies = sandboxes.copies().await?;
    let Some(all) = sandboxes.list().await?.into_iter().collect::<Option<Vec<_>>>() else { return Ok(()) };
    let used: HashSet<_> = all.iter().flat_map(|info| &info.workspace).collect();
    let known: HashSet<_> = all.iter().map(|info| info.sandbox).collect();
    for id in copies {
        let name = id.to_string();
        if !known.contains(&id) && !used.contains(OsStr::new(&name)) {
            let private = sandboxes.private_folder(id);
            sandbox::stop_all(&private).await?;
            delete_all(vec![private, services.settings.workspace_root.join(name)]).await?;
        }
    }
    Ok(())
}

/// Removes the caches of hashes that have not changed for `age`. That only costs the next snapshot there some time.
fn remove_old_hash_caches(caches: &Path, age: Duration) {
    for cache in paths::entries(caches).unwrap_or_default() {
        let modified = cache.metadata().and_then(|metadata| metadata.modified());
        if modified.is_ok_and(|time| time.elapsed().is_ok_and(|elapsed| elapsed >= age)) {
            _ = std::fs::remove_dir_all(cache.path());
        }
    }
}

/// Removes this store's places that no sandbox claims. It asks the drivers that the settings or the `known` sandboxes
/// name, or that may have made a place late, and passes over one that does not answer.
async fn remove_unclaimed_places(
    services: &Services,
    known: &[Option<SandboxInfo>],
    dry_run: bool,
) -> Result<Vec<SandboxId>, Error> {
    let (settings, sandboxes) = (&services.settings, services.sandboxes());
    let mut names: BTreeSet<String> = settings.drivers.tables.keys().cloned().collect();
    names.extend(settings.drivers.choose(&settings.driver_choice).ok().flatten().map(|(name, _)| name));
    names.extend(known.iter().flatten().map(|info| info.driver.clone()));
    names.extend(sandboxes.unconfirmed_drivers());
    names.remove(sandbox::LOCAL);
    let mut removed = Vec::new();
    for name in names {
        let owner = sandboxes.owner().await?;
        let sweep = async {
            let driver = settings.drivers.open(&name)?;
            for sandbox in driver.list(&owner).await? {
                // A claim is stored before its place is made, so it is looked for after the place was seen.
                if sandboxes.row(sandbox).await?.is_none() && !removed.contains(&sandbox) {
                    if !dry_run {
                        PlaceName { owner: owner.clone(), sandbox }.remove(&*driver).await?;
                    }
                    removed.push(sandbox);
                }
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = sweep.await {
            tracing::warn!(
                "what a crash may have left with the driver {name} stays: {}",
                services.masked(error)
            );
        }
    }
    Ok(removed)
}

/// Ends a sandbox's processes and removes it. The workspaces of `others` stay. One whose record cannot be read
/// may have any workspace.
pub(crate) async fn remove_sandbox(
    services: &Services,
    id: SandboxId,
    others: &[Option<SandboxInfo>],
) -> Result<(), Error> {
    let store = services.store().await?;
    // While it is still open, so that after a failure its user can get at the files.
    if let Some(row) = services.sandboxes().row(id).await?.filter(|row| row.holder.is_none() && !row.stopped)
        && let Ok(record) = services.sandboxes().record(&row)
        && !record.owned
    {
        services.sandboxes().fetch_uncopied_changes(&record).await?;
    }
    // Closed first and forgotten last, so that a stop which is cut short can be repeated.
    let row = store.touch_sandbox(id, now(), true).await?;
    let row = row.ok_or_else(|| services.not_found(IdKind::Sandbox, &id))?;
    if let Some(holder) = row.holder {
        return Err(sandbox_busy(id, holder));
    }
    let record = match services.sandboxes().record(&row) {
        Ok(record) => Some(record),
        // Its workspace is not known, and therefore stays. Its place is left for `gc` to find.
        Err(error) if error.code == ErrorCode::StoreDamaged => {
            _ = std::fs::remove_file(copy_id_file(&services.settings.workspace_root.join(id.to_string())));
            None
        }
        Err(error) => return Err(error),
    };
    let private = services.sandboxes().private_folder(id);
    if let Some(record) = record.as_ref().filter(|record| !record.owned) {
        // A command may have run until now.
        services.sandboxes().fetch_uncopied_changes(record).await?;
    }
    if let Some(place) = record.as_ref().and_then(|record| services.sandboxes().place(record)) {
        let existed = place.remove(&private).await.map_err(|error| services.masked(error))?;
        if !existed && let Err(error) = services.sandboxes().note_unconfirmed(&place.record.driver) {
            tracing::warn!("`gc` may miss a place that is still being made for sandbox {id}: {error}");
        }
    }
    let own_workspace = record.filter(|record| record.owned).map(|record| record.workspace);
    sandbox::stop_all(&private).await?;

    let mut folders = vec![private];
    if let Some(workspace) = own_workspace
        && !others
            .iter()
            .flatten()
            .any(|other| other.sandbox != id && other.workspace.starts_with(&workspace))
    {
        if others.iter().all(Option::is_some) {
            folders.push(workspace);
        } else {
            tracing::warn!(
                "{} is kept, since a sandbox that cannot be read may share it",
                workspace.display()
            );
        }
    }
    delete_all(folders).await?;
    store.remove_sandbox(id).await
}

async fn delete_all(folders: Vec<PathBuf>) -> Result<(), Error> {
    let delete_with_label =
        |folder: &PathBuf| delete(folder).map(|()| _ = std::fs::remove_file(copy_id_file(folder)));
    blocking(move || folders.iter().try_for_each(delete_with_label)).await
}

fn delete(folder: &Path) -> Result<(), Error> {
    let removed = std::fs::remove_dir_all(folder).or_else(|_| {
        make_writable(folder);
        std::fs::remove_dir_all(folder)
    });
    match removed {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            let message = format!(
                "cannot delete {}: {error}. Delete it by hand, and stop the sandbox again",
                folder.display()
            );
            Err(Error::new(ErrorCode::SandboxUnavailable, message).caused_by(error))
        }
        _ => Ok(()),
    }
}

/// Some toolchains make their folders read-only. Links are not followed.
fn make_writable(root: &Path) {
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        if folder.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            let _ = std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o700));
            folders.extend(folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
        }
    }
}
