//! Limits on a sandbox's processes, memory and files. The [`watchdog`](super::watchdog) sees to the first two.

use std::io;

use rustix::process::Resource;
use serde::{Deserialize, Serialize};
use turnhost_contracts::SandboxLevel;

use crate::{
    confine::lower_limit,
    sandbox::{Location, Spec, spec::FILE_MIB_DEFAULT},
};

pub(super) const MIB: u64 = 1024 * 1024;
const PROCESSES_DEFAULT: u32 = 1024;

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct ResourceLimits {
    pub processes: Option<u32>,
    pub memory_mib: Option<u64>,
    pub file_mib: Option<u64>,
}

impl ResourceLimits {
    /// Unconfined commands have only the limits that the user set.
    pub(super) fn new(spec: &Spec) -> Self {
        let confined = spec.level != SandboxLevel::None || matches!(spec.location, Location::Inside(_));
        let machine = rustix::system::sysinfo();
        let half_of_memory = machine.totalram as u64 * u64::from(machine.mem_unit) / 2 / MIB;
        Self {
            processes: spec.allowances.max_processes.or(confined.then_some(PROCESSES_DEFAULT)),
            memory_mib: spec.allowances.max_memory_mib.or(confined.then_some(half_of_memory)),
            file_mib: spec.allowances.max_file_mib.or(confined.then_some(FILE_MIB_DEFAULT)),
        }
    }

    /// Sets what the kernel enforces, for this process and all that it starts.
    pub(super) fn set(self) -> io::Result<()> {
        lower_limit(Resource::Core, 0)?;
        self.file_bytes().map_or(Ok(()), |bytes| lower_limit(Resource::Fsize, bytes))
    }

    pub(super) fn file_bytes(self) -> Option<u64> {
        self.file_mib.map(|mib| mib.saturating_mul(MIB))
    }

    /// Explains an exit code that means a file grew too large.
    pub(super) fn explain_exit(self, code: i32) -> Option<String> {
        self.file_mib.filter(|_| code == 128 + libc::SIGXFSZ).map(file_limit_note)
    }
}

pub(super) fn file_limit_note(mib: u64) -> String {
    format!("The sandbox limits a file to {mib} MiB. The user can raise the setting `sandbox.max_file_mib`.")
}
