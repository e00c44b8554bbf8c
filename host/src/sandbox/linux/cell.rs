//! The inside of a worker's jail: the helper confines itself, and then becomes the worker.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::{fd::AsFd, unix::process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use rustix::process::{self, Resource, Signal};
use serde::{Deserialize, Serialize};

use super::{
    access::{self, Landlock, Right},
    layout::DEVICES,
    limits, step, syscalls,
};

/// Carries the [`Cell`] to the helper, whose streams all belong to the worker.
pub(super) const PLAN_VARIABLE: &str = "TURNHOST_CELL";

/// A loop only routes messages, so even a very long run needs a small part of this.
pub(super) const CPU_SECONDS_MAX: u64 = 600;

/// Bounds the kernel's memory, in pipes, that a worker can hold.
const DESCRIPTORS_MAX: u64 = 256;

/// What a worker runs, and the real paths that it may use.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Cell {
    pub host: i32,
    pub argv: Vec<OsString>,
    #[serde(with = "super::raw_paths")]
    pub readable: Vec<PathBuf>,
    #[serde(with = "super::raw_paths")]
    pub executable: Vec<PathBuf>,
}

pub(super) fn run_rust_loop(plan: &str) -> io::Result<()> {
    confine(&serde_json::from_str(plan)?, &[])?;
    // Rust's own stdout would flush at every newline byte of a frame.
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    turnhost_worker::run(
        turnhost_worker::BlindLoop::default(),
        turnhost_wire::Codec::Bincode,
        io::stdin().lock(),
        output,
    )
}

pub(super) fn run_program(plan: &str) -> io::Result<()> {
    let cell: Cell = serde_json::from_str(plan)?;
    // Runtimes find the bounds of their stack in `/proc/self/maps`.
    let own = [&DEVICES.map(|device| (device, Right::Device))[..], &[("/proc/self", Right::Read)]].concat();
    confine(&cell, &own)?;
    let (program, arguments) = cell.argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    step(format_args!("run {}", program.display()), Err(Command::new(program).args(arguments).exec()))
}

fn confine(cell: &Cell, more: &[(&str, Right)]) -> io::Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if process::getppid().map(|parent| parent.as_raw_pid()) != Some(cell.host) {
        return Err(io::Error::other("the host has ended"));
    }
    process::chdir("/")?;
    limits::lower(Resource::Core, 0)?;
    limits::lower(Resource::Cpu, CPU_SECONDS_MAX)?;
    limits::lower(Resource::Nofile, DESCRIPTORS_MAX)?;
    let landlock = Landlock::detect()?;
    let readable = cell.readable.iter().map(|path| (path.as_path(), Right::Read));
    let executable = cell.executable.iter().map(|path| (path.as_path(), Right::Execute));
    access::restrict(
        more.iter().map(|(path, right)| (Path::new(path), *right)).chain(readable).chain(executable),
    )?;
    step("apply seccomp", syscalls::worker(landlock, process::getpid().as_raw_pid())?.install())
}
