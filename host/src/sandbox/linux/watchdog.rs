//! Holds a sandbox to its limits on processes and memory.
//!
//! They are watched and not set, since `RLIMIT_AS` kills runtimes that reserve address space, and `RLIMIT_NPROC` does
//! not bind root. Where the sandbox has a cgroup, the kernel sees to memory, and this only reports its kills.

use std::time::Duration;

use rustix::process::{self, Pid};

use super::{
    cgroup::Membership,
    memory::{self, Segment},
    resource_limits::{MIB, ResourceLimits},
};
use crate::process::tree::{self, Process, ProcessLister};

pub(super) const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// A process that keeps handing over to a child can slip through one listing, so even an idle sandbox is listed again.
const IDLE_CHECKS_MAX: u32 = 50;

pub(super) struct Watchdog {
    pub limits: ResourceLimits,
    pub cgroup: Option<Membership>,
    /// Whether every System V segment that it can see is the sandbox's.
    has_own_segments: bool,
    lister: ProcessLister,
    /// The processes of the last check.
    known: Vec<Pid>,
    /// The CPU time of each process that was known just before the last check.
    cpu_times: Option<Vec<(Pid, Option<Duration>)>>,
    /// How many checks in a row have found that none of them ran.
    idle_checks: u32,
}

impl Watchdog {
    pub(super) fn new(limits: ResourceLimits, cgroup: Option<Membership>, has_own_segments: bool) -> Self {
        Self {
            limits,
            cgroup,
            has_own_segments,
            lister: ProcessLister::default(),
            known: Vec::new(),
            cpu_times: None,
            idle_checks: 0,
        }
    }

    pub(super) fn is_needed(&self) -> bool {
        self.limits.processes.is_some() || self.limits.memory_mib.is_some()
    }

    /// Makes the next check a full one.
    pub(super) fn note_new_command(&mut self) {
        self.cpu_times = None;
    }

    /// Kills what must die for the processes beneath this one to fit, and says why.
    pub(super) fn enforce(&mut self) -> Option<String> {
        // A process that has not run has started no other, and has not grown.
        let cpu_times = Some(self.known.iter().map(|id| (*id, tree::cpu_time(*id))).collect());
        if cpu_times == self.cpu_times && self.idle_checks < IDLE_CHECKS_MAX {
            self.idle_checks += 1;
            return None;
        }
        self.idle_checks = 0;
        let root = process::getpid();
        let all = self.lister.descendants(root).ok()?;
        self.cpu_times = cpu_times;
        self.known = all.iter().map(|process| process.id).collect();
        if let Some(max) = self.limits.processes.filter(|max| all.len() > *max as usize) {
            tree::kill_descendants(root);
            return Some(format!(
                "The sandbox killed all its processes, since there were more than {max}. The user can raise \
                 the setting `sandbox.max_processes`."
            ));
        }
        if self.cgroup.is_some() {
            return self.kernel_kill();
        }
        self.enforce_memory(&all)
    }

    /// Says so if the kernel has killed a process for the cgroup's limit since the last call.
    pub(super) fn kernel_kill(&mut self) -> Option<String> {
        if !self.cgroup.as_mut()?.has_new_kills() {
            return None;
        }
        // What the dead have left would get every later command killed.
        let living = tree::descendants(process::getpid()).unwrap_or_default();
        self.segments(&living).iter().filter(|segment| !segment.is_of(&living)).for_each(Segment::remove);
        self.memory_note("killed its largest process")
    }

    fn enforce_memory(&self, all: &[Process]) -> Option<String> {
        let max = self.limits.memory_mib?.saturating_mul(MIB);
        if memory::upper_bound(all) <= max {
            return None;
        }
        let segments = self.segments(all);
        let usage = memory::measure(all, &segments);
        if usage.by_process.iter().sum::<u64>() + usage.ownerless <= max {
            return None;
        }
        let largest = usage.by_process.iter().zip(all).max_by_key(|(bytes, _)| **bytes);
        match largest.filter(|(bytes, _)| **bytes > usage.ownerless) {
            Some((_, process)) => {
                process.kill();
                segments.iter().filter(|segment| segment.is_of([process])).for_each(Segment::remove);
                self.memory_note("killed its largest process")
            }
            None => {
                segments.iter().filter(|segment| !segment.is_of(all)).for_each(Segment::remove);
                self.memory_note("removed the shared memory that earlier processes had left")
            }
        }
    }

    fn segments(&self, processes: &[Process]) -> Vec<Segment> {
        let mut segments = memory::segments();
        segments.retain(|segment| self.has_own_segments || segment.is_of(processes));
        segments
    }

    fn memory_note(&self, action: &str) -> Option<String> {
        let max_mib = self.limits.memory_mib?;
        Some(format!(
            "The sandbox {action}, since its processes used more than {max_mib} MiB of memory. The user can raise \
             the setting `sandbox.max_memory_mib`."
        ))
    }
}
