//! Changes modes, owners and times at the `reduced` level, where no read-only mount guards them.

use std::{collections::BTreeSet, fs, io, path::PathBuf};

use libc::c_long;
use rustix::{
    fs::{AtFlags, CWD, Gid, Mode, Timespec, Timestamps, Uid},
    io::Errno,
};

use super::caller::{Caller, path_of};
use crate::confine::layout::covers;

/// The calls that [`perform`] takes.
pub(crate) const CALLS: &[c_long] = &[
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chmod,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
];

enum Change {
    Mode(u64),
    Owner(u64, u64),
    /// The address of two times, or 0 for the present.
    Times(u64),
}

/// Opens the file, judges where it is, and changes it through the same descriptor.
pub(super) fn perform(
    caller: &Caller,
    call: &libc::seccomp_data,
    writable: &BTreeSet<PathBuf>,
) -> io::Result<()> {
    let [a, b, c, d, e, _] = call.args;
    let (file, change) = match c_long::from(call.nr) {
        libc::SYS_fchmod => (caller.descriptor(a as i32)?, Change::Mode(b)),
        libc::SYS_fchmodat => (caller.path(a as i32, b, 0)?, Change::Mode(c)),
        libc::SYS_fchown => (caller.descriptor(a as i32)?, Change::Owner(b, c)),
        libc::SYS_fchownat => (caller.path(a as i32, b, e as i32)?, Change::Owner(c, d)),
        libc::SYS_utimensat if b == 0 => (caller.descriptor(a as i32)?, Change::Times(c)),
        libc::SYS_utimensat => (caller.path(a as i32, b, d as i32)?, Change::Times(c)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chmod => (caller.path(libc::AT_FDCWD, a, 0)?, Change::Mode(b)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chown => (caller.path(libc::AT_FDCWD, a, 0)?, Change::Owner(b, c)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_lchown => (caller.path(libc::AT_FDCWD, a, libc::AT_SYMLINK_NOFOLLOW)?, Change::Owner(b, c)),
        _ => return Err(Errno::NOSYS.into()),
    };
    let path = path_of(&file);
    if !covers(writable, &fs::read_link(&path)?) {
        return Err(Errno::PERM.into());
    }
    let changed = |id: u64| Some(id as u32).filter(|id| *id != u32::MAX);
    Ok(match change {
        Change::Mode(mode) => rustix::fs::chmod(path, Mode::from_raw_mode(mode as u32)),
        Change::Owner(user, group) => {
            rustix::fs::chown(path, changed(user).map(Uid::from_raw), changed(group).map(Gid::from_raw))
        }
        Change::Times(address) => {
            rustix::fs::utimensat(CWD, path, &times(caller, address)?, AtFlags::empty())
        }
    }?)
}

fn times(caller: &Caller, address: u64) -> io::Result<Timestamps> {
    let mut words = [0, rustix::fs::UTIME_NOW, 0, rustix::fs::UTIME_NOW].map(i64::to_ne_bytes);
    if address != 0 {
        caller.read(address, words.as_flattened_mut())?;
    }
    let [access, access_ns, change, change_ns] = words.map(i64::from_ne_bytes);
    Ok(Timestamps {
        last_access: Timespec { tv_sec: access, tv_nsec: access_ns },
        last_modification: Timespec { tv_sec: change, tv_nsec: change_ns },
    })
}
