//! What is stored of a sandbox.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use turnhost_checkpoints::{SandboxRow, WorkspaceState, random};
use turnhost_contracts::{Error, ErrorCode, RunId, SandboxId, SandboxLevel, record::Millis};

use crate::{
    config::Settings,
    sandbox::{DriverChoice, DriverKind, Environment, LOCAL, PlaceRecord},
};

/// The kind that is stored with a local sandbox. Another has that of its driver, which the first release refuses.
const LOCAL_KIND: &str = "linux";

/// The stored record of a sandbox: id, workspace and environment.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SandboxRecord {
    pub(crate) id: SandboxId,
    pub(crate) workspace: PathBuf,
    /// Whether turnhost made the workspace, and so may delete it.
    pub(crate) owned: bool,
    pub(crate) env: Environment,
    /// A local sandbox has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) place: Option<PlaceRecord>,
    /// Whether turnhost made the workspace for a shared store with snapshots on.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) began_with_snapshots: bool,
    /// Which copy of the workspace this host has.
    #[serde(skip)]
    pub(crate) copy: i64,
    /// Whether it has yet to be stored.
    #[serde(skip)]
    pub(super) is_new: bool,
}

/// Removes a new and still empty workspace when it is dropped, unless it is kept.
pub(crate) struct NewWorkspaceGuard(Option<PathBuf>);

impl NewWorkspaceGuard {
    pub(crate) fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for NewWorkspaceGuard {
    fn drop(&mut self) {
        if let Some(folder) = &self.0 {
            let _ = std::fs::remove_dir(folder);
        }
    }
}

impl SandboxRecord {
    /// A sandbox on the user's `folder`, or else on a new one that turnhost will make. Nothing is made yet.
    pub(super) fn new(
        folder: Option<PathBuf>,
        settings: &Settings,
        env: Environment,
        place: Option<PlaceRecord>,
    ) -> Self {
        let id = SandboxId::from_random(random());
        let owned = folder.is_none();
        Self {
            id,
            workspace: folder.unwrap_or_else(|| settings.workspace_root.join(id.to_string())),
            owned,
            env,
            began_with_snapshots: owned && settings.snapshots && settings.shared_store.is_some(),
            place,
            copy: 0,
            is_new: true,
        }
    }

    pub(crate) fn from_row(row: &SandboxRow) -> Result<Self, Error> {
        if row.kind != LOCAL_KIND && !DriverKind::ALL.iter().any(|kind| kind.name() == row.kind) {
            let message =
                format!("sandbox {} is of the kind {:?}, which needs a newer turnhost", row.id, row.kind);
            return Err(Error::new(ErrorCode::FormatTooNew, message));
        }
        let damaged =
            || Error::new(ErrorCode::StoreDamaged, format!("the record of sandbox {} is damaged", row.id));
        turnhost_checkpoints::unguard(&row.body).ok_or_else(damaged)
    }

    /// For a workspace that turnhost made: the sandbox that it was made for, which a fork's shares it with.
    pub(crate) fn made_for(&self) -> Option<SandboxId> {
        self.workspace.file_name()?.to_str()?.parse().ok().filter(|_| self.owned)
    }

    /// Whether this host lacks the workspace, or has another copy of it than the one in `state`.
    pub(super) fn is_stale(&self, state: WorkspaceState) -> bool {
        state.copy != self.copy || !self.workspace.exists()
    }

    /// The choice that would give another sandbox like this one.
    pub(crate) fn choice(&self) -> DriverChoice {
        DriverChoice {
            driver: Some(self.place.as_ref().map_or(LOCAL, |place| &place.driver).to_owned()),
            image: self.place.as_ref().and_then(|place| place.image.clone()),
        }
    }

    /// Whether it has all that `choice` names.
    pub(crate) fn suits(&self, choice: &DriverChoice) -> bool {
        choice.over(&self.choice()) == self.choice()
    }

    /// Set if its driver's machine turned out to confine nothing, which the user has not chosen.
    pub(crate) fn unconfined_warning(&self) -> Option<String> {
        let place = self.place.as_ref().filter(|place| place.level() == SandboxLevel::None)?;
        Some(format!(
            "the machine of the driver {} cannot confine commands, so they have its account's rights and its \
             network, and `shell` asks. It needs Linux 5.19 or later with Landlock and seccomp enabled",
            place.driver
        ))
    }

    /// Where tools work: in the workspace, or in an image's own folder.
    pub(crate) fn working_folder(&self) -> &Path {
        self.workdir().unwrap_or(&self.workspace)
    }

    /// None is taken of a container's root, which holds its whole system and `/proc`.
    pub(crate) fn has_snapshots(&self, settings: &Settings) -> bool {
        settings.snapshots && self.working_folder().parent().is_some()
    }

    /// Whether tools work in this folder of the host's.
    pub(crate) fn works_in(&self, folder: &Path) -> bool {
        self.workdir().is_none() && folder.canonicalize().is_ok_and(|folder| folder == self.workspace)
    }

    pub(crate) fn workdir(&self) -> Option<&Path> {
        self.place.as_ref()?.workdir.as_deref()
    }

    /// Makes the workspace of a new sandbox, unless it exists.
    pub(crate) fn create_workspace(&mut self) -> Result<NewWorkspaceGuard, Error> {
        if !self.is_new || self.workspace.exists() {
            return Ok(NewWorkspaceGuard(None));
        }
        let made = std::fs::create_dir_all(&self.workspace).and_then(|()| self.workspace.canonicalize());
        self.workspace = made.map_err(|error| {
            let message = format!(
                "cannot make the workspace {}: {error}; set TURNHOST_WORKSPACE_ROOT to a writable folder",
                self.workspace.display()
            );
            Error::new(ErrorCode::SandboxUnavailable, message).caused_by(error)
        })?;
        let guard = NewWorkspaceGuard(Some(self.workspace.clone()));
        check_utf8(&self.workspace)?;
        Ok(guard)
    }

    /// The row to add to the store, if the sandbox is new.
    pub(crate) fn new_row(&self, at: Millis) -> Option<SandboxRow> {
        self.is_new.then(|| SandboxRow {
            id: self.id,
            kind: self.place.as_ref().map_or(LOCAL_KIND, |place| place.kind.name()).to_owned(),
            body: turnhost_checkpoints::guard(self),
            stopped: false,
            holder: None,
            created: at,
            used: at,
        })
    }
}

/// Paths are stored as JSON text.
pub(super) fn check_utf8(folder: &Path) -> Result<(), Error> {
    if folder.to_str().is_none() {
        let message = format!("the path {} is not UTF-8; rename it", folder.display());
        return Err(Error::new(ErrorCode::InvalidInput, message));
    }
    Ok(())
}

/// A sandbox.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// Its id.
    pub sandbox: SandboxId,
    /// The kind of its driver: `linux` for the local one, `container`, `ssh`, `command` or `kubernetes`.
    pub kind: String,
    /// Its driver, such as `local` or `podman`.
    pub driver: String,
    /// Its image, if it has one.
    pub image: Option<String>,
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

impl SandboxInfo {
    pub(super) fn new(record: &SandboxRecord, row: SandboxRow) -> Self {
        let DriverChoice { driver, image } = record.choice();
        Self {
            sandbox: row.id,
            kind: row.kind,
            driver: driver.unwrap_or_default(),
            image,
            owns_workspace: record.owned,
            env: record.env.names(),
            workspace: record.working_folder().to_owned(),
            held_by: row.holder,
            created_ms: row.created,
            used_ms: row.used,
        }
    }
}
