//! The limits that a container's engine is given.

use turnhost_contracts::Error;

use super::DriverKind;
use crate::sandbox::{Access, Allowances, Location, Sandbox};

/// The engine's limits lie this far above the executor's, which acts first and can say why.
const MEMORY_MARGIN_MIB: u64 = 128;
const THREADS_PER_PROCESS: u64 = 16;

pub(super) struct EngineLimit {
    /// Its name in the table `[sandbox]`.
    setting: &'static str,
    pub flag: &'static str,
    pub value: u64,
    /// Where a container finds it, with cgroup v2 and with v1.
    files: [&'static str; 2],
}

impl EngineLimit {
    /// Those that are set.
    pub(super) fn all(limits: &Allowances) -> impl Iterator<Item = Self> + use<> {
        let memory = limits.max_memory_mib.map(|mib| Self {
            setting: "max_memory_mib",
            flag: "--memory",
            value: mib.saturating_add(MEMORY_MARGIN_MIB).saturating_mul(1 << 20),
            files: ["memory.max", "memory/memory.limit_in_bytes"],
        });
        let processes = limits.max_processes.map(|count| Self {
            setting: "max_processes",
            flag: "--pids-limit",
            value: (u64::from(count) + 1) * THREADS_PER_PROCESS,
            files: ["pids.max", "pids/pids.max"],
        });
        memory.into_iter().chain(processes)
    }

    /// An engine may accept a limit that it cannot enforce, as rootless Podman does without cgroup v2.
    async fn is_in_force(&self, sandbox: &Sandbox) -> bool {
        for file in self.files {
            if let Ok((_, bytes)) =
                sandbox.read_start(&format!("/sys/fs/cgroup/{file}"), Access::Read, 32).await
            {
                return String::from_utf8_lossy(&bytes)
                    .trim()
                    .parse()
                    .is_ok_and(|found: u64| found <= self.value);
            }
        }
        false
    }
}

impl Sandbox {
    fn engine_limits(&self) -> Vec<EngineLimit> {
        let Location::Place(place) = &self.spec.location else { return Vec::new() };
        EngineLimit::all(&self.spec.allowances)
            .filter(|_| place.record.kind == DriverKind::Container)
            .collect()
    }

    /// Whether it has a container whose engine is given any limit.
    pub(crate) fn has_engine_limits(&self) -> bool {
        !self.engine_limits().is_empty()
    }

    /// Starts the session. Names the limits that the engine was given and that are not in force, and warns of each.
    pub(crate) async fn check_limits(&self) -> Result<Vec<String>, Error> {
        self.start().await?;
        let mut soft = Vec::new();
        for limit in self.engine_limits() {
            if !limit.is_in_force(self).await {
                self.spec.warn(format!(
                    "the engine does not enforce `sandbox.{}` on this container, so only the executor's watchdog does",
                    limit.setting
                ));
                soft.push(limit.setting.to_owned());
            }
        }
        Ok(soft)
    }
}
