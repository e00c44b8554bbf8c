//! Gives up capabilities, and limits files, signals and sockets with Landlock.

use std::{io, path::Path, ptr};

use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetStatus, Scope,
};
use rustix::thread::{CapabilitySet, CapabilitySets};

use super::{checked, step};

/// The newest version whose rights are used. An older kernel enforces those that it knows.
const NEWEST: ABI = ABI::V9;

/// Before this version (Linux 5.19), no file could move between folders, which breaks most build tools.
const VERSION_MIN: i64 = 2;

/// What a process may do with a path and everything beneath it.
#[derive(Clone, Copy)]
pub(crate) enum Right {
    /// See the names of files, and nothing of their content.
    List,
    Read,
    Execute,
    /// Read and write a device that exists.
    Device,
    /// Read and write plain files and folders, and run none of them.
    Store,
    Write,
}

impl Right {
    fn flags(self) -> BitFlags<AccessFs> {
        let read = AccessFs::ReadFile | AccessFs::ReadDir;
        match self {
            Self::List => AccessFs::ReadDir.into(),
            Self::Read => read,
            Self::Execute => read | AccessFs::Execute,
            Self::Device => read | AccessFs::WriteFile | AccessFs::IoctlDev,
            Self::Store => {
                let make = AccessFs::MakeReg | AccessFs::MakeDir | AccessFs::Refer;
                let remove = AccessFs::RemoveFile | AccessFs::RemoveDir;
                read | AccessFs::WriteFile | AccessFs::Truncate | make | remove
            }
            // Even in a writable folder, a socket may be that of a server outside.
            Self::Write => {
                AccessFs::from_all(NEWEST)
                    & !(AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::ResolveUnix)
            }
        }
    }
}

/// This kernel's Landlock. Seccomp makes up for what an older one lacks.
#[derive(Clone, Copy)]
pub(crate) struct Landlock {
    pub version: i64,
}

impl Landlock {
    #[expect(unsafe_code)]
    pub(crate) fn detect() -> io::Result<Self> {
        const ASK_VERSION: u32 = 1;
        // SAFETY: with this flag the call reads no memory.
        let answer = unsafe {
            libc::syscall(libc::SYS_landlock_create_ruleset, ptr::null::<u8>(), 0_usize, ASK_VERSION)
        };
        match step("use Landlock", checked(answer))? {
            version @ VERSION_MIN.. => Ok(Self { version }),
            _ => Err(io::Error::other("this kernel's Landlock is too old")),
        }
    }

    pub(crate) fn guards_truncation(self) -> bool {
        self.version >= 3
    }

    pub(crate) fn guards_unix_sockets(self) -> bool {
        self.version >= 9
    }
}

/// Confines the calling thread and all that it starts, for good. A path that is gone grants nothing.
pub(crate) fn restrict<'a>(grants: impl IntoIterator<Item = (&'a Path, Right)>) -> io::Result<()> {
    restrict_paths(grants)?;
    keep_capabilities(CapabilitySet::empty())
}

/// The first half of [`restrict`]. It leaves the capabilities to [`keep_capabilities`].
pub(crate) fn restrict_paths<'a>(grants: impl IntoIterator<Item = (&'a Path, Right)>) -> io::Result<()> {
    let enforce = || {
        let handled = Ruleset::default().handle_access(AccessFs::from_all(NEWEST))?;
        let mut rules = handled.scope(Scope::from_all(NEWEST))?.create()?;
        for (path, right) in grants {
            if let Ok(handle) = PathFd::new(path) {
                rules = rules.add_rule(PathBeneath::new(handle, right.flags()))?;
            }
        }
        rules.restrict_self()
    };
    if step("apply Landlock", enforce().map_err(io::Error::other))?.ruleset == RulesetStatus::NotEnforced {
        return Err(io::Error::other("this kernel does not enforce Landlock"));
    }
    Ok(())
}

/// Gives up all of the calling thread's other capabilities, for good.
pub(crate) fn keep_capabilities(kept: CapabilitySet) -> io::Result<()> {
    // Without this, root would get its capabilities back from the next `exec`.
    rustix::thread::set_no_new_privs(true)?;
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    step("drop capabilities", rustix::thread::set_capabilities(None, sets))
}
