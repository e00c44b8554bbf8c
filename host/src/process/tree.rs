//! Finds and kills the processes beneath another.

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    os::unix::fs::DirEntryExt,
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};

use crate::process::shortage;

/// How long a supervisor tries to kill processes before it turns to its other duties.
const KILL_WAIT_MAX: Duration = Duration::from_secs(5);
const KILL_PAUSE: Duration = Duration::from_millis(1);

pub(crate) struct Process {
    pub id: Pid,
    /// False once all its threads have exited, even if nobody has reaped it.
    pub alive: bool,
    pub resident_bytes: u64,
}

impl Process {
    pub(crate) fn kill(&self) {
        _ = kill_process(self.id, Signal::KILL);
    }
}

/// Every process beneath `root`, parents first.
pub(crate) fn descendants(root: Pid) -> io::Result<Vec<Process>> {
    ProcessLister::default().descendants(root)
}

/// Lists the processes beneath one root again and again, and inspects each of the machine's others only once.
#[derive(Default)]
pub(crate) struct ProcessLister {
    /// With the inode of each one's folder in `/proc`, which tells it from a later process with the same id.
    outsiders: HashMap<Pid, u64>,
}

impl ProcessLister {
    /// Every process beneath `root`, parents first.
    pub(crate) fn descendants(&mut self, root: Pid) -> io::Result<Vec<Process>> {
        let mut inodes = HashMap::new();
        for entry in fs::read_dir("/proc")? {
            let entry = entry?;
            let id = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
            inodes.extend(id.filter(|id| *id != root).map(|id| (id, entry.ino())));
        }
        self.outsiders.retain(|id, inode| inodes.get(id) == Some(inode));
        // The children of outsiders are under `None`, with the processes that have no parent.
        let mut children = HashMap::<Option<Pid>, Vec<Process>>::new();
        let mut unknown: Vec<_> =
            inodes.keys().copied().filter(|id| !self.outsiders.contains_key(id)).collect();
        unknown.sort_by_key(|id| id.as_raw_pid());
        for (parent, process) in unknown.into_iter().filter_map(inspect) {
            children.entry(parent.filter(|id| !self.outsiders.contains_key(id))).or_default().push(process);
        }
        let mut beneath = |top| {
            let mut found = children.remove(&top).unwrap_or_default();
            let mut visited = 0;
            while let Some(process) = found.get(visited) {
                found.extend(children.remove(&Some(process.id)).unwrap_or_default());
                visited += 1;
            }
            found
        };
        // One whose parent has just died is in neither tree, and is inspected again next time.
        self.outsiders.extend(beneath(None).iter().map(|process| (process.id, inodes[&process.id])));
        Ok(beneath(Some(root)))
    }
}

/// The CPU time that all threads of a process have used. `None` if it has gone.
#[expect(unsafe_code)]
pub(crate) fn cpu_time(id: Pid) -> Option<Duration> {
    let mut clock = 0;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: each call writes only to the value that it is given.
    let is_read = unsafe {
        libc::clock_getcpuclockid(id.as_raw_pid(), &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    is_read.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Whether a process other than the first was started from outside this process namespace, and still lives.
pub(crate) fn has_joined_processes() -> bool {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let ids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    ids.filter(|id| !id.is_init())
        .filter_map(inspect)
        .any(|(parent, process)| parent.is_none() && process.alive)
}

/// A process, and its parent if that is in the same namespace.
fn inspect(id: Pid) -> Option<(Option<Pid>, Process)> {
    let stat = fs::read(format!("/proc/{id}/stat")).ok()?;
    // The name before these fields is the process's own choice, and may hold any byte.
    let fields: Vec<_> =
        str::from_utf8(&stat[memchr::memrchr(b')', &stat)? + 1..]).ok()?.split_whitespace().collect();
    let [state, parent, ..] = fields[..] else { return None };
    let threads = *fields.get(17)?;
    let resident = fields.get(21)?;
    let resident_bytes = resident.parse::<u64>().ok()? * page_bytes();
    let process = Process { id, alive: state != "Z" || threads != "1", resident_bytes };
    Some((Pid::from_raw(parent.parse().ok()?), process))
}

#[expect(unsafe_code)]
fn page_bytes() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// Kills a command's first process and all beneath it, and says whether the latter were all seen dead.
///
/// That process is a subreaper, so `setsid` and double forks stay beneath it. It is stopped first and killed
/// last, so that it goes on collecting orphans but starts nothing.
pub(crate) fn kill_tree(root: Pid) -> bool {
    _ = kill_process(root, Signal::STOP);
    let confirmed = kill_descendants(root);
    _ = kill_process(root, Signal::KILL);
    confirmed
}

/// Asks every process beneath the subreaper `root` to end, and kills what is left after `grace`.
pub(crate) fn terminate_descendants(root: Pid, grace: Duration) {
    let living = || descendants(root).into_iter().flatten().filter(|process| process.alive);
    for process in living() {
        _ = kill_process(process.id, Signal::TERM);
    }
    let deadline = Instant::now() + grace;
    while living().next().is_some() && Instant::now() < deadline {
        thread::sleep(grace / 10);
    }
    kill_descendants(root);
}

/// Kills every process beneath the subreaper `root`, and says whether all were seen dead.
pub(crate) fn kill_descendants(root: Pid) -> bool {
    let deadline = Instant::now() + KILL_WAIT_MAX;
    let mut seen = HashSet::new();
    while let Ok(found) = descendants(root) {
        let mut all_dead = true;
        for process in found {
            // One that is new, even if dead, may have forked after the listing.
            let is_new = seen.insert(process.id);
            all_dead &= !is_new && !process.alive;
            if process.alive {
                process.kill();
            }
        }
        if all_dead || Instant::now() > deadline {
            return all_dead;
        }
        thread::sleep(KILL_PAUSE);
    }
    false
}

/// Adds up the named lines of a file in `/proc/ID`. Gives `None` if there are none, and fails only
/// of a shortage.
pub(crate) fn memory_bytes(id: Pid, file: &str, names: &[&str]) -> io::Result<Option<u64>> {
    let text = shortage::optional(fs::read(format!("/proc/{id}/{file}")))?.unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let wanted =
        text.lines().filter_map(|line| line.split_once(':')).filter(|(name, _)| names.contains(name));
    let kib = wanted.filter_map(|(_, size)| size.trim().strip_suffix(" kB")?.parse::<u64>().ok());
    Ok(kib.reduce(u64::saturating_add).map(|kib| kib * 1024))
}
