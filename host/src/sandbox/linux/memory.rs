//! Measures the memory of a sandbox's processes, with what they keep in memory files and System V segments.

use std::{collections::BTreeSet, fs, os::unix::fs::MetadataExt, ptr};

use rustix::process::Pid;

use crate::process::tree::{self, Process};

const BLOCK_BYTES: u64 = 512;
const MEMORY_FILE: &str = "/memfd:";

/// A System V segment of shared memory.
pub(super) struct Segment {
    id: i32,
    creator: Option<Pid>,
    bytes: u64,
}

/// What is in use.
pub(super) struct Usage {
    /// For each process, with the files that it holds and the segments that it made.
    pub by_process: Vec<u64>,
    /// In segments whose creator has exited.
    pub ownerless: u64,
}

/// A bound that costs little. Resident sizes count files, and shared pages many times over.
pub(super) fn upper_bound(processes: &[Process]) -> u64 {
    let machine = rustix::system::sysinfo();
    let swapped = machine.totalswap.saturating_sub(machine.freeswap);
    let shared = (machine.sharedram + swapped) * u64::from(machine.mem_unit);
    processes.iter().map(|process| process.resident_bytes).sum::<u64>() + shared
}

pub(super) fn measure(processes: &[Process], segments: &[Segment]) -> Usage {
    let mut files = BTreeSet::new();
    let held: Vec<_> = processes.iter().map(|process| new_memory_files(process.id, &mut files)).collect();
    let size = |(process, held): (&Process, u64)| {
        let made = segments.iter().filter(|segment| segment.creator == Some(process.id));
        let mapped = mapped_bytes(process.id, &files).unwrap_or(process.resident_bytes);
        mapped + held + made.map(|segment| segment.bytes).sum::<u64>()
    };
    let ownerless = segments.iter().filter(|segment| !segment.is_of(processes));
    Usage {
        by_process: processes.iter().zip(held).map(size).collect(),
        ownerless: ownerless.map(|segment| segment.bytes).sum(),
    }
}

/// The bytes in the memory files that a process holds open and that are not in `seen`, to which it adds their inodes.
fn new_memory_files(id: Pid, seen: &mut BTreeSet<u64>) -> u64 {
    let descriptors =
        fs::read_dir(format!("/proc/{id}/fd")).into_iter().flatten().flatten().map(|entry| entry.path());
    let files = descriptors.filter(|link| {
        fs::read_link(link).is_ok_and(|target| target.to_string_lossy().starts_with(MEMORY_FILE))
    });
    let new = files.filter_map(|link| link.metadata().ok()).filter(|file| seen.insert(file.ino()));
    new.map(|file| file.blocks() * BLOCK_BYTES).sum()
}

/// A process's share of the memory that it has mapped, without the segments and the `files`, which count in full.
fn mapped_bytes(id: Pid, files: &BTreeSet<u64>) -> Option<u64> {
    let share = |names: &[&str]| tree::memory_bytes(id, "smaps_rollup", names).ok()?;
    let private = share(&["Pss_Anon"])?;
    let mut shared = share(&["Pss_Shmem"])?;
    if shared > 0 {
        let mut is_counted = false;
        for line in String::from_utf8_lossy(&fs::read(format!("/proc/{id}/smaps")).ok()?).lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["Pss:", kib, _] if is_counted => {
                    shared = shared.saturating_sub(kib.parse::<u64>().ok()? * 1024)
                }
                [range, mode, _, _, inode, ref name @ ..] if !range.ends_with(':') => {
                    let starts = |prefix| name.first().is_some_and(|name| name.starts_with(prefix));
                    let is_held = starts(MEMORY_FILE) && files.contains(&inode.parse().ok()?);
                    is_counted = mode.ends_with('s') && (is_held || starts("/SYSV"));
                }
                _ => {}
            }
        }
    }
    Some(private + shared)
}

/// The segments of this process's IPC namespace.
pub(super) fn segments() -> Vec<Segment> {
    let parse = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [_, id, _, _, creator, .., resident, swapped] = fields[..] else { return None };
        let bytes = resident.parse::<u64>().ok()? + swapped.parse::<u64>().ok()?;
        Some(Segment { id: id.parse().ok()?, creator: Pid::from_raw(creator.parse().ok()?), bytes })
    };
    fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default().lines().filter_map(parse).collect()
}

impl Segment {
    pub(super) fn is_of<'a>(&self, processes: impl IntoIterator<Item = &'a Process>) -> bool {
        processes.into_iter().any(|process| self.creator == Some(process.id))
    }

    /// The kernel frees it once nothing has it mapped.
    #[expect(unsafe_code)]
    pub(super) fn remove(&self) {
        // SAFETY: this command uses no buffer.
        unsafe { libc::shmctl(self.id, libc::IPC_RMID, ptr::null_mut()) };
    }
}
