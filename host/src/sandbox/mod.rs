//! Sandboxes, where tools run.
//!
//! A sandbox's files last. A session is one stretch of using it, by a run or by an `exec`, and its processes end
//! with it. [`Sandbox::new`] opens a session from a [`Spec`], its first use starts it, and [`Sandbox::stop`] ends it.
//!
//! A session is `local`, or `attached` to an executor in a place that one of the `drivers` has made. That executor,
//! `inside`, serves a local session of its own.

mod attached;
mod baseline;
mod command;
mod copy;
mod drivers;
mod environment;
mod errors;
mod files;
mod git_settings;
#[cfg(target_os = "linux")]
mod inside;
#[cfg(target_os = "linux")]
mod linux;
mod local;
mod occupancy;
#[cfg(any(test, not(target_os = "linux")))]
mod portable;
mod probe;
pub(crate) mod probe_cache;
mod reach;
mod repository;
mod saved_output;
mod short_tmp;
mod spawner;
mod spec;
#[cfg(all(test, target_os = "linux"))]
pub(crate) mod tests;
mod toolchain;
mod transfer;
mod warnings;
mod workspace;
mod workspace_file;
mod workspace_tree;

#[cfg(test)]
pub(crate) use self::toolchain::fuzz;

use std::{
    path::Path,
    sync::{Arc, OnceLock, atomic::AtomicBool},
};

use turnhost_contracts::{Error, SandboxLevel};
pub(crate) use turnhost_executor::{Access, Exit, FileError};
use turnhost_executor::{Files, Session};

#[cfg(target_os = "linux")]
use self::linux as platform;
#[cfg(not(target_os = "linux"))]
use self::portable as platform;
use self::{attached::AttachedSession, local::LocalSession};
pub(crate) use self::{
    baseline::JAVA_OPTIONS,
    copy::{
        Change, SnapshotReader, Source, forget_snapshot, is_beneath_dot_git,
        is_pending as has_uncopied_changes,
    },
    drivers::{
        DriverChoice, DriverKind, DriverSettings, Drivers, Engine, Image, Job, JobProgram, LOCAL, Place,
        PlaceName, PlaceRecord, check_image, is_providers_variable,
    },
    environment::Environment,
    files::FIRST_READ_BYTES,
    probe::probe,
    saved_output::{OutputWriter, SavedOutputs},
    spec::{Allowances, Egress, Listener, Location, Spec, WordHint},
    transfer::Direction,
    warnings::warnings,
    workspace::{check_workspace, repository_root},
    workspace_file::WorkspaceFile,
};

/// The last name in the path of a workspace's copy.
pub(crate) const COPY_FOLDER: &str = "workspace";

/// One session of a sandbox. Dropping it ends its processes too, but only [`Sandbox::stop`] confirms that.
pub(crate) struct Sandbox {
    spec: Arc<Spec>,
    session: Box<dyn Session>,
    saved_outputs: Arc<SavedOutputs>,
    /// Whether the last script left background jobs.
    has_jobs: AtomicBool,
    has_looked_for_jobs: AtomicBool,
    /// The host's side of a workspace that is mounted in a place.
    mounted_files: OnceLock<Arc<Files>>,
    /// The private folder, if it is to go with this session.
    _scratch: Option<tempfile::TempDir>,
}

impl Sandbox {
    /// Does no work: everything starts on first use.
    pub(crate) fn new(spec: Spec) -> Self {
        let spec = Arc::new(spec);
        let session: Box<dyn Session> = match &spec.location {
            Location::Place(place) => Box::new(AttachedSession::new(spec.clone(), place.clone())),
            _ => Box::new(LocalSession::new(spec.clone())),
        };
        Self {
            session,
            saved_outputs: Arc::new(SavedOutputs::new(&spec)),
            spec,
            has_jobs: AtomicBool::new(false),
            has_looked_for_jobs: AtomicBool::new(false),
            mounted_files: OnceLock::new(),
            _scratch: None,
        }
    }

    /// A session for looking at this canonical folder of the host's, and at nothing else.
    pub(crate) fn of_folder(folder: &Path) -> Self {
        Self::new(Spec::bare(SandboxLevel::None, folder.into(), folder.into()))
    }

    /// The same for the host's side of the workspace of `spec`, within its limits.
    pub(crate) fn of_workspace(spec: Spec) -> Self {
        let allowances = Allowances { readable: Vec::new(), writable: Vec::new(), ..spec.allowances };
        Self::new(Spec {
            allowances,
            ..Spec::bare(SandboxLevel::None, spec.workspace.clone(), spec.workspace)
        })
    }

    /// A session that belongs to no host, and runs commands in `workspace` with this process's rights and `PATH`.
    pub(crate) fn unconfined(workspace: &Path) -> Result<Self, Error> {
        let workspace = check_workspace(workspace, &[], Path::new("/"))?;
        let scratch = tempfile::tempdir()
            .map_err(|error| errors::unavailable("cannot make a temporary folder", error))?;
        let host = std::env::var("PATH").into_iter().map(|path| ("PATH".to_owned(), path)).collect();
        let spec = Spec { host, ..Spec::bare(SandboxLevel::None, workspace, scratch.path().into()) };
        Ok(Self { _scratch: Some(scratch), ..Self::new(spec) })
    }

    /// Starts now, so that [`stop_all`] finds this session from here on.
    pub(crate) async fn start(&self) -> Result<(), Error> {
        self.session.start().await
    }

    /// Attaches to the sandbox's place, unless that has been done and the pipe still holds. A local sandbox is in reach.
    pub(crate) async fn reach(&self) -> Result<(), Error> {
        match self.spec.location {
            Location::Place(_) => self.session.start().await,
            _ => Ok(()),
        }
    }

    /// A session for looking at the host's side of the workspace.
    pub(crate) fn of_hosts_folder(&self) -> Self {
        Self::of_folder(&self.spec.workspace)
    }

    /// Output that was too long to show.
    pub(crate) fn saved_outputs(&self) -> &Arc<SavedOutputs> {
        &self.saved_outputs
    }

    /// Names the setting that would help, if the sandbox seems to be why a command failed with this output.
    pub(crate) fn explain(&self, output: &str) -> Option<String> {
        self.session.explain(output).map(|hint| (self.spec.word_hint)(&hint))
    }

    /// Ends every process of this session, and confirms that they are dead. No command starts afterwards.
    pub(crate) async fn stop(&self) -> Result<(), Error> {
        self.session.stop().await
    }
}

/// Ends the processes of every local session of the sandbox with this private folder, and confirms that.
pub(crate) async fn stop_all(private: &Path) -> Result<(), Error> {
    platform::stop_all(private).await?;
    short_tmp::remove(private);
    Ok(())
}

/// Whether the sandbox with this private folder has a live session, in any process.
pub(crate) fn is_in_use(private: &Path) -> bool {
    platform::is_in_use(private) || occupancy::is_in_use(private)
}
