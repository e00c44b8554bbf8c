//! The inside of a worker's jail: the helper confines itself, and then becomes the worker.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::File,
    io,
    os::{fd::AsFd, unix::process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use rustix::process::{self, Resource, Signal};
use serde::{Deserialize, Serialize};
use turnhost_contracts::limits::WORKER_FILES_BYTES_MAX;

use super::home;
use crate::{
    confine::{
        helper::{self, Helper},
        landlock::{self, Landlock, Right},
        layout::DEVICES,
        lower_limit, seccomp, step,
    },
    process::own_program::RustLoop,
};

pub(super) const RUST_LOOP: Helper = Helper { name: c"turnhost/rust-loop/" };
pub(super) const LEAN_LOOP: Helper = Helper { name: c"turnhost/lean-loop/" };
pub(super) const PROGRAM: Helper = Helper { name: c"turnhost/worker/" };

#[used]
#[expect(unsafe_code)]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = before_main;

extern "C" fn before_main() {
    RUST_LOOP.take_over(|plan| run_rust_loop(RustLoop::Plain, plan));
    LEAN_LOOP.take_over(|plan| run_rust_loop(RustLoop::Lean, plan));
    PROGRAM.take_over(run_program);
    helper::take_over_as(RustLoop::Plain.file_name(), || serve_rust_loop(RustLoop::Plain));
    helper::take_over_as(RustLoop::Lean.file_name(), || serve_rust_loop(RustLoop::Lean));
}

/// A loop only routes messages, so even a very long run needs a small part of this.
pub(super) const CPU_SECONDS_MAX: u64 = 600;

/// Bounds the kernel's memory, in pipes and sockets, that a worker can hold.
const DESCRIPTORS_MAX: u64 = 256;

/// What a worker runs, and the real paths that it may use. It travels in a variable, since the streams are
/// the worker's.
#[derive(Deserialize, Serialize)]
pub(super) struct JailPlan {
    /// The host's process id.
    host: i32,
    pub argv: Vec<OsString>,
    /// They are set only once the process is confined, since the loader obeys some.
    pub variables: BTreeMap<String, String>,
    /// The folder that it may write to, and starts in.
    pub home: Option<OsString>,
    #[serde(with = "crate::confine::raw_paths")]
    pub listable: Vec<PathBuf>,
    #[serde(with = "crate::confine::raw_paths")]
    pub readable: Vec<PathBuf>,
    #[serde(with = "crate::confine::raw_paths")]
    pub executable: Vec<PathBuf>,
}

impl JailPlan {
    /// A plan that grants nothing.
    pub(super) fn new() -> Self {
        Self {
            host: process::getpid().as_raw_pid(),
            argv: Vec::new(),
            variables: BTreeMap::new(),
            home: None,
            listable: Vec::new(),
            readable: Vec::new(),
            executable: Vec::new(),
        }
    }
}

fn run_rust_loop(agent: RustLoop, plan: io::Result<String>) -> io::Result<()> {
    confine(&serde_json::from_str(&plan?)?, &[])?;
    serve_rust_loop(agent)
}

fn serve_rust_loop(agent: RustLoop) -> io::Result<()> {
    // Rust's own stdout would flush at every newline byte of a frame.
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    turnhost_worker::run(agent.start(), turnhost_wire::Codec::Bincode, io::stdin().lock(), output)
}

fn run_program(plan: io::Result<String>) -> io::Result<()> {
    let plan: JailPlan = serde_json::from_str(&plan?)?;
    if let Some(folder) = &plan.home {
        home::set_quota(Path::new(folder));
    }
    // Runtimes find the bounds of their stack in `/proc/self/maps`.
    let own = [&DEVICES.map(|device| (device, Right::Device))[..], &[("/proc/self", Right::Read)]].concat();
    confine(&plan, &own)?;
    let (program, arguments) = plan.argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program);
    if let Some(home) = &plan.home {
        command.current_dir(home).env("HOME", home).env("TMPDIR", home);
    }
    step(format_args!("run {}", program.display()), Err(command.args(arguments).envs(&plan.variables).exec()))
}

fn confine(plan: &JailPlan, more: &[(&str, Right)]) -> io::Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if process::getppid().map(|parent| parent.as_raw_pid()) != Some(plan.host) {
        return Err(io::Error::other("the host has ended"));
    }
    process::chdir("/")?;
    lower_limit(Resource::Core, 0)?;
    lower_limit(Resource::Cpu, CPU_SECONDS_MAX)?;
    lower_limit(Resource::Nofile, DESCRIPTORS_MAX)?;
    lower_limit(Resource::Fsize, WORKER_FILES_BYTES_MAX as u64)?;
    let landlock = Landlock::detect()?;
    let more = more.iter().map(|(path, right)| (Path::new(path), *right));
    let home = plan.home.iter().map(|path| (Path::new(path), Right::Store));
    let listable = plan.listable.iter().map(|path| (path.as_path(), Right::List));
    let readable = plan.readable.iter().map(|path| (path.as_path(), Right::Read));
    let executable = plan.executable.iter().map(|path| (path.as_path(), Right::Execute));
    landlock::restrict(more.chain(home).chain(listable).chain(readable).chain(executable))?;
    step("apply seccomp", seccomp::worker(landlock, process::getpid().as_raw_pid())?.install())
}
