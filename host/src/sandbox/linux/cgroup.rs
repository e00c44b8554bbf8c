//! Gives each session's commands a cgroup with a hard limit on memory, if the host's own cgroup is delegated to it.
//!
//! The supervisor stays outside, so that the kernel never chooses it to kill.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{LazyLock, Mutex},
};

use rustix::process::{self, Pid};

use super::resource_limits::MIB;
use crate::process::tree;

const MOUNT: &str = "/sys/fs/cgroup";
const MEMBERS: &str = "cgroup.procs";

/// Where the host's own processes go, since a cgroup that divides its memory can hold none.
const HOST_LEAF: &str = "turnhost-host";

static PARENT: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| take_own().inspect_err(|error| tracing::debug!(%error, "sandboxes get no cgroup")).ok());

/// Cgroups whose processes were still dying when their session was dropped.
static LEFT_OVER: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// The host's side of a session's cgroup, which goes with it.
pub(super) struct Cgroup(PathBuf);

impl Cgroup {
    /// This blocks.
    pub(super) fn new(memory_mib: u64) -> Option<Self> {
        let cgroup = Self(PARENT.as_ref()?.join(format!("turnhost-{:016x}", getrandom::u64().ok()?)));
        fs::create_dir(&cgroup.0).ok()?;
        fs::write(cgroup.0.join("memory.max"), memory_mib.saturating_mul(MIB).to_string()).ok()?;
        // A kernel without swap has no such file.
        _ = fs::write(cgroup.0.join("memory.swap.max"), "0");
        Some(cgroup)
    }

    pub(super) fn folder(&self) -> &Path {
        &self.0
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if let Ok(mut folders) = LEFT_OVER.lock() {
            folders.push(self.0.clone());
            folders.retain(|folder| {
                fs::remove_dir(folder).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
            });
        }
    }
}

/// Makes the host's cgroup ready to have children with limits on memory.
fn take_own() -> io::Result<PathBuf> {
    let listed = fs::read_to_string("/proc/self/cgroup")?;
    let name = listed.lines().find_map(|line| line.strip_prefix("0::/"));
    let own = Path::new(MOUNT).join(name.ok_or_else(|| io::Error::other("there is no cgroup of version 2"))?);
    let has_memory = |file: &str| {
        fs::read_to_string(own.join(file))
            .is_ok_and(|names| names.split_whitespace().any(|name| name == "memory"))
    };
    if !has_memory("cgroup.controllers") || !is_delegated(&own) {
        return Err(io::Error::other("the host's cgroup is not delegated with its memory"));
    }
    // Only the machine's root can hold processes and divide its memory too.
    if has_memory("cgroup.subtree_control") {
        return Ok(own);
    }
    let members = fs::read_to_string(own.join(MEMBERS))?;
    let mut ours: Vec<_> = tree::descendants(process::getpid())?.iter().map(|process| process.id).collect();
    ours.push(process::getpid());
    let is_ours = |id: &str| id.parse().ok().and_then(Pid::from_raw).is_some_and(|id| ours.contains(&id));
    if !members.lines().all(is_ours) {
        return Err(io::Error::other("another program shares the host's cgroup"));
    }
    fs::create_dir_all(own.join(HOST_LEAF))?;
    // A process that starts meanwhile is moved in the next round.
    for _ in 0..3 {
        for id in fs::read_to_string(own.join(MEMBERS))?.lines() {
            _ = fs::write(own.join(HOST_LEAF).join(MEMBERS), id);
        }
    }
    fs::write(own.join("cgroup.subtree_control"), "+memory")?;
    Ok(own)
}

/// systemd marks what it has handed over, or gives it another owner. Without systemd, the right to write decides.
fn is_delegated(cgroup: &Path) -> bool {
    let is_marked = |name: &str| rustix::fs::getxattr(cgroup, name, &mut [0_u8; 8][..]).is_ok();
    let owner = |folder: &Path| folder.metadata().ok().map(|found| found.uid());
    is_marked("user.delegate")
        || is_marked("trusted.delegate")
        || owner(cgroup) != cgroup.parent().and_then(owner)
        || !Path::new("/run/systemd/system").exists()
}

/// The supervisor's side. It opens these files before it confines itself.
pub(super) struct Membership {
    members: File,
    events: File,
    kills: u64,
}

impl Membership {
    pub(super) fn open(folder: &Path) -> io::Result<Self> {
        let members = File::options().write(true).open(folder.join(MEMBERS))?;
        Ok(Self { members, events: File::open(folder.join("memory.events"))?, kills: 0 })
    }

    /// A process joins by writing `0` to this.
    pub(super) fn members_file(&self) -> io::Result<File> {
        self.members.try_clone()
    }

    pub(super) fn has_new_kills(&mut self) -> bool {
        let mut bytes = [0; 512];
        let count = self.events.read_at(&mut bytes, 0).unwrap_or(0);
        let events = String::from_utf8_lossy(&bytes[..count]);
        let kills = events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok());
        kills.is_some_and(|kills| std::mem::replace(&mut self.kills, kills) < kills)
    }
}
