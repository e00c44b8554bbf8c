//! Which sandbox a run or command uses, and whether it may.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use turnhost_checkpoints::{Deadline, IdKind, SandboxRow, random};
use turnhost_contracts::{Error, ErrorCode, RunId, SandboxId, SandboxLevel, ThreadId, record::Millis};

use super::{Host, Turn, invalid};
use crate::sandbox::{self, Egress, Environment, Sandbox, Spec};

/// A sandbox's lasting part.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Site {
    pub(super) id: SandboxId,
    pub(super) workspace: PathBuf,
    /// Whether turnhost made the workspace, and so may delete it.
    pub(super) owned: bool,
    pub(super) env: Environment,
    /// Whether the store has yet to learn of it.
    #[serde(skip)]
    is_new: bool,
}

/// Removes a new and still empty workspace, unless it is kept.
pub(super) struct Unclaimed(Option<PathBuf>);

impl Unclaimed {
    pub(super) fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        let _ = self.0.as_ref().map(std::fs::remove_dir);
    }
}

impl Site {
    pub(super) fn of(row: &SandboxRow) -> Result<Self, Error> {
        if row.kind != sandbox::KIND {
            let message =
                format!("sandbox {} is of the kind {:?}, which needs a newer turnhost", row.id, row.kind);
            return Err(Error::new(ErrorCode::FormatTooNew, message));
        }
        let damaged =
            || Error::new(ErrorCode::StoreDamaged, format!("the record of sandbox {} is damaged", row.id));
        turnhost_checkpoints::unguard(&row.body).ok_or_else(damaged)
    }

    /// Makes a new workspace. Everything before this has had no effect.
    pub(super) fn materialise(&mut self) -> Result<Unclaimed, Error> {
        if !self.is_new || self.workspace.exists() {
            return Ok(Unclaimed(None));
        }
        self.workspace = std::fs::create_dir_all(&self.workspace).and_then(|()| self.workspace.canonicalize()).map_err(|error| {
            let path = self.workspace.display();
            let message = format!("cannot make the workspace {path}: {error}; set TURNHOST_WORKSPACE_ROOT to a writable folder");
            Error::new(ErrorCode::SandboxUnavailable, message)
        })?;
        let unclaimed = Unclaimed(Some(self.workspace.clone()));
        check_text(&self.workspace).map(|()| unclaimed)
    }

    /// The row to add to the store, if it has none.
    pub(super) fn new_row(&self, at: Millis) -> Option<SandboxRow> {
        let (kind, body) = (sandbox::KIND.to_owned(), turnhost_checkpoints::guard(self));
        self.is_new.then_some(SandboxRow {
            id: self.id,
            kind,
            body,
            stopped: false,
            holder: None,
            created: at,
            used: at,
        })
    }
}

impl Host {
    /// The sandbox for `turn`, in a thread that has been using `earlier`.
    pub(super) async fn choose_site(&self, turn: &Turn, earlier: Option<SandboxId>) -> Result<Site, Error> {
        match (turn.sandbox, turn.workspace.as_deref(), earlier) {
            (Some(_), Some(_), _) => {
                Err(invalid("a sandbox has its own workspace; give either --sandbox or --workspace"))
            }
            (Some(id), None, _) => self.stored_site(id, None).await,
            (None, None, Some(id)) => self.stored_site(id, None).await.map_err(|error| match error.code {
                ErrorCode::NotFound => {
                    let message = format!(
                        "the thread's sandbox {id} is gone; give it another with --workspace or --sandbox"
                    );
                    Error::new(ErrorCode::SandboxUnavailable, message)
                }
                _ => error,
            }),
            (None, workspace, earlier) => {
                let new = self.new_site(workspace, Environment::default())?;
                let Some(id) = earlier else { return Ok(new) };
                Ok(self
                    .stored_site(id, None)
                    .await
                    .ok()
                    .filter(|site| site.workspace == new.workspace)
                    .unwrap_or(new))
            }
        }
    }

    /// A sandbox for this folder, or for the one that the profile chooses. Nothing is made yet.
    pub(super) fn new_site(&self, workspace: Option<&Path>, env: Environment) -> Result<Site, Error> {
        let (settings, id) = (&self.0.settings, SandboxId::from_random(random()));
        let given = workspace.or((!settings.base.confined).then_some(Path::new(".")));
        let workspace = match given {
            Some(folder) => self.check_workspace(folder)?,
            None => settings.workspace_root.join(id.to_string()),
        };
        self.check_allowances()?;
        Ok(Site { id, workspace, owned: given.is_none(), env, is_new: true })
    }

    /// A stored sandbox that is free to use, or that `run` holds.
    pub(super) async fn stored_site(&self, id: SandboxId, run: Option<RunId>) -> Result<Site, Error> {
        self.usable_site(id, self.store().await?.sandboxes(Some(id)).await?.pop(), run)
    }

    pub(super) fn usable_site(
        &self,
        id: SandboxId,
        row: Option<SandboxRow>,
        run: Option<RunId>,
    ) -> Result<Site, Error> {
        let row = row.filter(|row| !row.stopped).ok_or_else(|| self.not_found(IdKind::Sandbox, &id))?;
        if let Some(holder) = row.holder.filter(|holder| Some(*holder) != run) {
            return Err(busy(id, holder));
        }
        let site = Site::of(&row)?;
        if !site.workspace.exists() {
            let message = format!(
                "{}, the workspace of sandbox {id}, is gone; restore the folder, or use another sandbox",
                site.workspace.display()
            );
            return Err(Error::new(ErrorCode::SandboxUnavailable, message));
        }
        // The folder may have been replaced by a link, or the home folder moved into it.
        if self.check_workspace(&site.workspace)? != site.workspace {
            let message =
                format!("the workspace {} has become a link; restore the folder", site.workspace.display());
            return Err(Error::new(ErrorCode::SandboxUnavailable, message));
        }
        self.check_allowances().map(|()| site)
    }

    fn check_workspace(&self, folder: &Path) -> Result<PathBuf, Error> {
        let settings = &self.0.settings;
        let folder = sandbox::check_workspace(folder, &settings.protected(), &settings.workspace_root)?;
        check_text(&folder).map(|()| folder)
    }

    /// Checks what the settings give to every sandbox.
    fn check_allowances(&self) -> Result<(), Error> {
        self.environment(self.0.settings.env.pairs().collect())?;
        self.0.settings.allowances.writable.iter().try_for_each(|folder| {
            let wrong = |error| Error::new(ErrorCode::InvalidSettings, format!("sandbox.writable: {error}"));
            self.check_workspace(folder).map(drop).map_err(wrong)
        })
    }

    /// Checks one layer of a sandbox's environment.
    pub(super) fn environment(&self, pairs: Vec<(String, String)>) -> Result<Environment, Error> {
        match pairs.iter().find(|(_, value)| self.mask().text(value) != value.as_str()) {
            Some((name, _)) => Err(invalid(format!(
                "the variable {name:.64} holds one of the host's own secrets, which never enter a sandbox; \
                 declare a credential in config.toml, and grant it with --credential"
            ))),
            None => Environment::new(pairs),
        }
    }

    pub(super) fn private_folder(&self, id: SandboxId) -> PathBuf {
        self.0.settings.namespace().join("sandboxes").join(id.to_string())
    }

    /// One use of a sandbox, with metadata variables of its own.
    pub(super) fn open_sandbox(
        &self,
        site: &Site,
        level: SandboxLevel,
        env: Environment,
        run: Option<(RunId, ThreadId)>,
        egress: Option<Arc<dyn Egress>>,
        deadline: Option<Arc<Deadline>>,
    ) -> Sandbox {
        let settings = &self.0.settings;
        let mut metadata = vec![("TURNHOST_SANDBOX_ID", site.id.to_string())];
        if let Some((run, thread)) = run {
            metadata
                .extend([("TURNHOST_RUN_ID", run.to_string()), ("TURNHOST_THREAD_ID", thread.to_string())]);
        }
        Sandbox::new(Spec {
            level,
            workspace: site.workspace.clone(),
            private: self.private_folder(site.id),
            protected: settings.protected(),
            host: settings.variables.clone(),
            env,
            metadata,
            allowances: settings.allowances.clone(),
            egress,
            preexisting: !site.owned,
            deadline,
        })
    }
}

fn check_text(folder: &Path) -> Result<(), Error> {
    folder
        .to_str()
        .map(drop)
        .ok_or_else(|| invalid(format!("the path {} is not UTF-8; rename it", folder.display())))
}

pub(super) fn busy(sandbox: SandboxId, holder: RunId) -> Error {
    let message = format!(
        "sandbox {sandbox} is held by the unfinished run {holder}; let that finish, or end it with `turnhost cancel {holder}`"
    );
    Error::new(ErrorCode::SandboxBusy, message)
}
