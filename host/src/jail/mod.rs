//! The jail for worker processes: a pipe to the host, and nothing else.
//!
//! `dependencies` and `venv` work out what the program must read, and `home` is the one folder that it may write to.
//! `monitor` starts and watches its process from a thread of the host, and `child` is what that process does to
//! confine itself.

#[cfg(target_os = "linux")]
mod child;
#[cfg(target_os = "linux")]
mod dependencies;
#[cfg(target_os = "linux")]
mod home;
#[cfg(target_os = "linux")]
mod monitor;
#[cfg(all(test, target_os = "linux"))]
pub(crate) mod tests;
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub(crate) mod venv;

use std::{
    collections::BTreeMap,
    ffi::OsString,
    io::PipeWriter,
    path::{Path, PathBuf},
};

use tokio::{net::unix::pipe, sync::oneshot};
use turnhost_contracts::{Error, ErrorCode};

#[cfg(target_os = "linux")]
use self::child::JailPlan;
#[cfg(target_os = "linux")]
use crate::confine::landlock::Landlock;
use crate::{paths, process::own_program::RustLoop};

/// What to run in the jail.
#[derive(Clone, Debug)]
pub(crate) enum WorkerProgram {
    /// A Rust loop, in another process of this executable.
    RustLoop(RustLoop),
    /// Any program. It may read and execute `readable`, even where that names a part of a protected folder,
    /// as an installed worker in the cache does. A protected path that `readable` merely covers stays closed.
    Command { argv: Vec<OsString>, readable: Vec<PathBuf> },
}

impl WorkerProgram {
    /// The existing files and folders that the program names.
    pub(crate) fn files(&self) -> Vec<PathBuf> {
        let Self::Command { argv, readable } = self else { return Vec::new() };
        let named = argv.iter().map(PathBuf::from).chain(readable.iter().cloned());
        named.filter(|path| path.is_absolute() && path.exists()).collect()
    }

    /// Refuses a program that names a protected path, or a part of one, as its own.
    pub(crate) fn check_outside(&self, protected: &[PathBuf]) -> Result<(), String> {
        let Self::Command { argv, readable } = self else { return Ok(()) };
        let protected: Vec<_> = protected.iter().map(|path| paths::real(path)).collect();
        let mut named = argv.first().map(Path::new).into_iter().chain(readable.iter().map(PathBuf::as_path));
        let Some(path) = named.find(|path| paths::within(&paths::real(path), &protected)) else {
            return Ok(());
        };
        Err(format!(
            "{} is among turnhost's own files, which no worker may read; move the worker's files out of \
             turnhost's home and cache, or correct its manifest",
            path.display()
        ))
    }
}

/// What a program gets in the jail beside its own files, and what it never gets.
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub(crate) struct Provisions<'a> {
    pub protected: &'a [PathBuf],
    pub variables: &'a BTreeMap<String, String>,
    /// Where to make its private folder. With that come the system's data and a virtual environment's packages, which
    /// ordinary programs count on. The host's own runtimes need none of it, and start sooner without.
    pub homes: Option<&'a Path>,
}

/// A worker's process and its pipes.
pub(crate) struct Jailed {
    pub stdin: pipe::Sender,
    pub stdout: pipe::Receiver,
    pub process: JailedProcess,
}

/// A worker's process. Dropping it kills the process.
pub(crate) struct JailedProcess {
    /// The thread that watches the process ends it when this closes.
    kill_pipe: PipeWriter,
    report: oneshot::Receiver<(String, String)>,
}

impl JailedProcess {
    /// Ends the process. Returns how it ended, which is empty if it still lived, and the tail of its stderr.
    pub(crate) async fn end(self) -> (String, String) {
        drop(self.kill_pipe);
        self.report.await.unwrap_or_else(|_| ("ended in an unknown way".into(), String::new()))
    }
}

/// Starts a confined worker.
#[cfg(target_os = "linux")]
pub(crate) async fn start(program: &WorkerProgram, provisions: &Provisions<'_>) -> Result<Jailed, Error> {
    Landlock::detect().map_err(|cause| {
        let message = format!(
            "a worker process cannot be confined: {cause}. Use Linux 5.19 or later with Landlock enabled, or \
             set TURNHOST_ISOLATION to wasm, container or none"
        );
        Error::new(ErrorCode::SandboxUnavailable, message)
    })?;
    let failed = |error: std::io::Error| {
        Error::new(ErrorCode::SandboxUnavailable, format!("cannot start a worker process: {error}"))
            .caused_by(error)
    };
    let (helper, plan) = match program {
        WorkerProgram::RustLoop(RustLoop::Plain) => (child::RUST_LOOP, JailPlan::new()),
        WorkerProgram::RustLoop(RustLoop::Lean) => (child::LEAN_LOOP, JailPlan::new()),
        WorkerProgram::Command { argv, readable } => {
            let path = dependencies::find_program(argv)?;
            (child::PROGRAM, dependencies::plan(path, &argv[1..], readable, provisions).map_err(failed)?)
        }
    };
    monitor::start(helper.command()?, plan, provisions.homes.map(Path::to_owned)).await.map_err(failed)
}

/// Deletes the private folders in `homes` that killed hosts have left. This blocks.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(crate) fn remove_abandoned(homes: &Path) {
    #[cfg(target_os = "linux")]
    drop(home::remove_abandoned(homes));
}

#[cfg(not(target_os = "linux"))]
pub(crate) async fn start(_program: &WorkerProgram, _provisions: &Provisions<'_>) -> Result<Jailed, Error> {
    let message =
        "only Linux can confine a worker process; set TURNHOST_ISOLATION to wasm, container or none";
    Err(Error::new(ErrorCode::SandboxUnavailable, message))
}
