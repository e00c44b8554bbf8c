//! Sandboxes as things that users keep, and the clearing away of old ones and of old threads.

use std::{
    collections::{HashMap, HashSet},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncWrite};
use turnhost_checkpoints::{IdKind, SandboxRow};
use turnhost_contracts::{Error, ErrorCode, RunId, SandboxId, SandboxLevel, ThreadId};

use super::{
    Host, blocking, invalid,
    site::{Site, busy},
};
use crate::{
    network::Journal,
    run::now,
    sandbox::{self, Egress, Environment},
};

/// A sandbox.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// Its id.
    pub sandbox: SandboxId,
    /// The driver that it belongs to.
    pub kind: String,
    /// Its working folder.
    pub workspace: PathBuf,
    /// Whether turnhost made that folder, and so deletes it with the sandbox.
    pub owns_workspace: bool,
    /// The names of its variables.
    pub env: Vec<String>,
    /// The unfinished run that holds it.
    pub held_by: Option<RunId>,
    /// When it was made, in milliseconds since the Unix epoch.
    pub created_ms: u64,
    /// When it was last used.
    pub used_ms: u64,
}

/// What [`Host::gc`] removed, or would remove.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Collected {
    /// The idle sandboxes.
    pub sandboxes: Vec<SandboxId>,
    /// The finished threads.
    pub threads: Vec<ThreadId>,
}

impl Host {
    /// Makes a sandbox whose files and variables last between uses. Without a `workspace`, the profile chooses.
    pub async fn create_sandbox(
        &self,
        workspace: Option<&Path>,
        env: &[(&str, &str)],
    ) -> Result<SandboxId, Error> {
        let mut site = self.new_site(workspace, self.environment(owned(env))?)?;
        Environment::merge(&[&self.0.settings.env, &site.env])?;
        self.sandbox_level(None).await?;
        let store = self.store().await?;
        let unclaimed = site.materialise()?;
        if let Some(row) = site.new_row(now()) {
            store.add_sandbox(row).await?;
        }
        unclaimed.keep();
        Ok(site.id)
    }

    /// Runs a program in a sandbox with its streams passed on unchanged, and returns its exit code.
    ///
    /// It can reach the hosts that the settings allow. Whatever it leaves running is ended; the sandbox stays.
    pub async fn exec(
        &self,
        sandbox: SandboxId,
        command: &[String],
        env: &[(&str, &str)],
        stdin: impl AsyncRead + Send + Unpin + 'static,
        stdout: impl AsyncWrite + Send + Unpin,
        stderr: impl AsyncWrite + Send + Unpin,
    ) -> Result<i32, Error> {
        let (settings, own) = (&self.0.settings, self.environment(owned(env))?);
        if command.is_empty() {
            return Err(invalid("the command is empty; name a program"));
        }
        let site = self.stored_site(sandbox, None).await?;
        let env = Environment::merge(&[&settings.env, &site.env, &own])?;
        // There is no run, and so no journal.
        let log: Journal = Arc::new(|access| {
            tracing::info!(?access, "a command asked for the network");
            async { true }.boxed()
        });
        let gateway = self.gateway(&settings.hosts, &settings.grants, log)?;
        let level = match self.sandbox_level(None).await? {
            // A host with no `shell` gets by without the kernel's help, and a command must not.
            SandboxLevel::None if settings.base.confined => sandbox::probe(None).await?,
            level => level,
        };
        if level == SandboxLevel::Reduced && gateway.is_some() {
            let message = "commands have no network at the sandbox level `reduced`, and the settings grant hosts or \
                credentials. Allow user namespaces to get the level `full` (docs/sandbox.md has an AppArmor \
                profile for Ubuntu), or move those grants to a profile of their own";
            return Err(Error::new(ErrorCode::SandboxUnavailable, message));
        }
        let store = self.store().await?;

        let open = self.open_sandbox(
            &site,
            level,
            env,
            None,
            gateway.clone().map(|gateway| gateway as Arc<dyn Egress>),
            None,
        );
        let run = async {
            // A stop that comes after the start ends this use, and the second check sees one that came before.
            open.start().await?;
            self.usable_site(sandbox, store.touch_sandbox(sandbox, now(), false).await?, None)?;
            open.exec(command, stdin, stdout, stderr).await
        };
        let network = gateway.map(|gateway| gateway.closing());
        let code = run.await;
        drop(network);
        // A clean-up failure never replaces an outcome.
        if let Err(error) = open.stop().await.and(store.touch_sandbox(sandbox, now(), false).await) {
            tracing::warn!("cleaning up after the command failed: {error}");
        }
        code
    }

    /// Describes one sandbox.
    pub async fn sandbox(&self, sandbox: SandboxId) -> Result<SandboxInfo, Error> {
        let row = self.store().await?.sandboxes(Some(sandbox)).await?.pop();
        describe(row.ok_or_else(|| self.not_found(IdKind::Sandbox, &sandbox))?)
    }

    /// This profile's sandboxes, newest first. One whose record cannot be read is left out, with a logged warning.
    pub async fn sandboxes(&self) -> Result<Vec<SandboxInfo>, Error> {
        Ok(self.all_sandboxes().await?.into_iter().flatten().collect())
    }

    /// `None` stands for one whose record cannot be read.
    async fn all_sandboxes(&self) -> Result<Vec<Option<SandboxInfo>>, Error> {
        let rows = self.store().await?.sandboxes(None).await?.into_iter();
        let warn = |error: &Error| tracing::warn!("a sandbox is left out: {error}");
        Ok(rows.map(|row| describe(row).inspect_err(warn).ok()).collect())
    }

    /// Ends a sandbox's processes, confirms that, and removes it. Only a workspace that turnhost made is deleted.
    pub async fn stop_sandbox(&self, sandbox: SandboxId) -> Result<(), Error> {
        self.remove_sandbox(sandbox, &self.all_sandboxes().await?).await
    }

    /// `others` are the sandboxes that stay, and whose workspaces must. An unreadable one may have any workspace.
    async fn remove_sandbox(&self, id: SandboxId, others: &[Option<SandboxInfo>]) -> Result<(), Error> {
        let store = self.store().await?;
        // Closed first and forgotten last, so that a stop which is cut short can be repeated.
        let row = store
            .touch_sandbox(id, now(), true)
            .await?
            .ok_or_else(|| self.not_found(IdKind::Sandbox, &id))?;
        if let Some(holder) = row.holder {
            return Err(busy(id, holder));
        }
        let site = match Site::of(&row) {
            // Nobody knows its workspace, which therefore stays.
            Err(error) if error.code == ErrorCode::StoreDamaged => None,
            site => Some(site?),
        };
        let private = self.private_folder(id);
        sandbox::stop_all(&private).await?;
        let is_shared = |workspace: &PathBuf| {
            others.iter().flatten().any(|other| other.sandbox != id && other.workspace.starts_with(workspace))
        };
        let mut workspace =
            site.filter(|site| site.owned).map(|site| site.workspace).filter(|it| !is_shared(it));
        if let Some(kept) = workspace.take_if(|_| others.iter().any(Option::is_none)) {
            tracing::warn!("{} is kept, since a sandbox that cannot be read may share it", kept.display());
        }
        let folders = [Some(private), workspace];
        blocking(move || folders.iter().flatten().try_for_each(|folder| delete(folder))).await?;
        store.remove_sandbox(id).await
    }

    /// Removes the sandboxes that have been idle, and the threads that have been finished, for `age`.
    /// A run that is parked or running keeps its thread and its sandbox. A `dry_run` removes nothing.
    pub async fn gc(&self, age: Duration, dry_run: bool) -> Result<Collected, Error> {
        let store = self.store().await?;
        let cutoff = (now() + 1).saturating_sub(age.as_millis().try_into().unwrap_or(u64::MAX));
        let (mut is_old, mut before) = (HashMap::new(), None);
        while let Some(page) = self.scan(&mut before).await? {
            for run in page {
                *is_old.entry(run.thread).or_insert(true) &= run.status.is_finished() && run.updated < cutoff;
            }
        }
        let mut collected = Collected::default();
        for (thread, _) in is_old.into_iter().filter(|(_, is_old)| *is_old) {
            if dry_run || store.remove_thread(thread, cutoff).await? {
                collected.threads.push(thread);
            }
        }
        collected.threads.sort();
        let is_idle = |info: &SandboxInfo| {
            info.held_by.is_none()
                && info.used_ms < cutoff
                && !sandbox::is_in_use(&self.private_folder(info.sandbox))
        };
        let (idle, staying): (Vec<_>, Vec<_>) =
            self.all_sandboxes().await?.into_iter().partition(|info| info.as_ref().is_some_and(is_idle));
        let taken = HashSet::from([ErrorCode::SandboxBusy, ErrorCode::NotFound]);
        for info in idle.into_iter().flatten() {
            match if dry_run { Ok(()) } else { self.remove_sandbox(info.sandbox, &staying).await } {
                Err(error) if taken.contains(&error.code) => {}
                removed => collected.sandboxes.push(removed.map(|()| info.sandbox)?),
            }
        }
        Ok(collected)
    }
}

fn describe(row: SandboxRow) -> Result<SandboxInfo, Error> {
    let site = Site::of(&row)?;
    Ok(SandboxInfo {
        sandbox: row.id,
        kind: row.kind,
        owns_workspace: site.owned,
        env: site.env.names(),
        workspace: site.workspace,
        held_by: row.holder,
        created_ms: row.created,
        used_ms: row.used,
    })
}

fn owned(env: &[(&str, &str)]) -> Vec<(String, String)> {
    env.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect()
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
            Err(Error::new(ErrorCode::SandboxUnavailable, message))
        }
        _ => Ok(()),
    }
}

/// Some toolchains make their folders read-only. Links are not followed.
fn make_writable(root: &Path) {
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        if folder.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            #[cfg(unix)]
            let _ = std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o700));
            folders.extend(folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
        }
    }
}
