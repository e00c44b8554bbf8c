//! Drivers. Each only makes a place, attaches an executor to it, destroys it, and lists what it made.

mod bundle;
mod command;
mod container;
mod disposable;
#[cfg(test)]
mod golden;
mod images;
mod kubernetes;
mod limits;
mod mounts;
mod packaged;
mod program;
mod settings;
mod ssh;
mod upload;

use std::{
    io,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use turnhost_contracts::{Error, ErrorCode, SandboxId, SandboxLevel};

pub(super) use self::{bundle::Bundle, program::tidy_stderr};
pub(crate) use self::{
    disposable::{Engine, Job, JobProgram},
    images::Image,
    packaged::is_providers_variable,
    settings::{DriverChoice, DriverKind, DriverSettings, Drivers, LOCAL, check_image},
};
use super::{SnapshotReader, Spec, copy, errors::unavailable, occupancy::AttachLock};

/// On a container or a pod. Its value is the store's identity.
const OWNER_LABEL: &str = "turnhost.owner";
const EXECUTOR_FOLDER: &str = "/.turnhost";

/// An executor that has this variable only prints the level at which it can confine commands. It may name the level.
pub(super) const PROBE_VARIABLE: &str = "TURNHOST_EXECUTOR_PROBE";

/// One kind of place.
#[async_trait]
pub(crate) trait Driver: Send + Sync {
    /// Finds out whether places can be made from this image, and gives the image's own working folder.
    async fn check(&self, image: Option<&str>) -> Result<Option<PathBuf>, Error>;

    /// Where a place is no confinement: finds the level at which the executor confines commands there. That is exactly
    /// `wanted`, or else the best that works.
    async fn probe(
        &self,
        _source: BundleSource<'_>,
        _wanted: Option<SandboxLevel>,
    ) -> Result<Option<SandboxLevel>, Error> {
        Ok(None)
    }

    /// Makes the place unless it exists, and gives the command whose stdin and stdout are an executor's there.
    async fn attach(&self, request: &AttachRequest<'_>) -> Result<Attacher, Error>;

    /// Ends all that runs in a place and keeps its files. Says whether the driver can do that.
    async fn halt(&self, _name: &PlaceName) -> Result<bool, Error> {
        Ok(false)
    }

    async fn destroy(&self, name: &PlaceName) -> Result<(), Error>;

    /// The sandboxes of this owner that have a place.
    async fn list(&self, owner: &str) -> Result<Vec<SandboxId>, Error>;
}

/// What an executor's bundle is made from.
pub(crate) struct BundleSource<'a> {
    pub cache: &'a Path,
    /// The settings' `executor`.
    pub named: Option<&'a Path>,
}

pub(crate) struct AttachRequest<'a> {
    pub(super) spec: &'a Spec,
    pub(super) place: &'a Place,
    pub(super) bundle: &'a Bundle,
    /// Whether the sandbox has no other session, so that whatever still runs there was left by a crash.
    pub(super) is_alone: bool,
}

pub(crate) struct Attacher {
    pub(super) command: Command,
    /// Whether its success proves that nothing runs in the place any more.
    pub(super) ends_place: bool,
    /// If the workspace is copied: the folder, as the executor finds it, in which it keeps that copy.
    pub(super) own_folder: Option<PathBuf>,
}

/// What is stored of a sandbox's place. It is the claim, and is stored before the place is made.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct PlaceRecord {
    pub driver: String,
    pub kind: DriverKind,
    pub image: Option<String>,
    /// The identity of the store that has this claim.
    pub owner: String,
    /// The image's own folder, if tools work there and not in a folder of the host's.
    pub workdir: Option<PathBuf>,
    /// Whether the workspace is copied, and not mounted.
    #[serde(default)]
    pub is_copied: bool,
    /// The level at which the executor confines commands, where the place does not.
    #[serde(default)]
    pub executor_level: Option<SandboxLevel>,
    /// Who tools act as in `workdir`, if that is not the image's user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Whether a session's background jobs last while another session has the container running.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_jobs: bool,
}

impl PlaceRecord {
    /// Whether the host's folder is known to be the workspace there.
    pub(in crate::sandbox) fn mounts_workspace(&self) -> bool {
        self.kind == DriverKind::Container && self.workdir.is_none()
    }

    pub(crate) fn level(&self) -> SandboxLevel {
        let of_place = match self.kind {
            DriverKind::Container => SandboxLevel::Container,
            // Only a cluster's network plugin knows whether a policy is enforced.
            DriverKind::Ssh | DriverKind::Command | DriverKind::Kubernetes => SandboxLevel::External,
        };
        self.executor_level.unwrap_or(of_place)
    }
}

/// It says whose a place is, even to a driver that has no labels.
pub(crate) struct PlaceName {
    pub owner: String,
    pub sandbox: SandboxId,
}

impl std::fmt::Display for PlaceName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "turnhost-{}-{}", self.owner, self.sandbox)
    }
}

impl PlaceName {
    /// The sandbox in the name of a place of `owner`.
    fn sandbox_in(name: &str, owner: &str) -> Option<SandboxId> {
        name.strip_prefix("turnhost-")?.strip_prefix(owner)?.strip_prefix('-')?.parse().ok()
    }

    /// Destroys the place if it exists, and confirms that it is gone. Says whether it existed.
    pub(crate) async fn remove(&self, driver: &dyn Driver) -> Result<bool, Error> {
        if !driver.list(&self.owner).await?.contains(&self.sandbox) {
            return Ok(false);
        }
        let destroyed = driver.destroy(self).await;
        if !driver.list(&self.owner).await?.contains(&self.sandbox) {
            return Ok(true);
        }
        destroyed?;
        let message = format!("the driver still lists {self} after it destroyed it; stop the sandbox again");
        Err(Error::new(ErrorCode::SandboxUnavailable, message))
    }
}

/// A sandbox's place, with the way to it.
#[derive(Clone)]
pub(crate) struct Place {
    pub sandbox: SandboxId,
    pub record: PlaceRecord,
    pub drivers: Arc<Drivers>,
    /// For what comes back from a copy and has no place in the workspace. It outlasts the sandbox.
    pub rescue_folder: PathBuf,
    /// For a copy that is lost with its place. It is set if the store is open.
    pub snapshots: Option<Arc<dyn SnapshotReader>>,
    /// Who this session acts as, if that is not the container's user.
    pub other_user: Option<String>,
}

impl Place {
    pub(crate) fn name(&self) -> PlaceName {
        PlaceName { owner: self.record.owner.clone(), sandbox: self.sandbox }
    }

    /// Destroys the place. A session that is still attached cannot take that for changes to the workspace.
    /// Says whether it existed.
    pub(crate) async fn remove(&self, private: &Path) -> Result<bool, Error> {
        let driver = self.driver()?;
        let _attach_lock = match AttachLock::wait(private).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            waited => Some(waited.map_err(|error| unavailable("cannot lock the sandbox's folder", error))?),
        };
        copy::forget(private).map_err(|error| unavailable("cannot end the workspace's copy", error))?;
        // Or a session that loses its executor would make the place again, to fetch from it.
        copy::clear_pending(private);
        self.name().remove(&*driver).await
    }

    pub(crate) fn driver(&self) -> Result<Box<dyn Driver>, Error> {
        let PlaceRecord { driver, kind, .. } = &self.record;
        if self.drivers.settings(driver).is_ok_and(|settings| settings.kind == *kind) {
            return self.drivers.open(driver);
        }
        let message = format!(
            "sandbox {} belongs to the {} driver {driver:?}, which the settings no longer have; put \
             [drivers.{driver}] back",
            self.sandbox,
            kind.name()
        );
        Err(Error::new(ErrorCode::SandboxUnavailable, message))
    }
}
