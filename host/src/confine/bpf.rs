//! Turns a list of rules into one seccomp filter.
//!
//! `seccompiler` gives a filter a single action, and cannot hand a call to a supervisor or refuse the calls
//! that are newer than the list.

use std::{
    io,
    mem::offset_of,
    os::fd::{FromRawFd, OwnedFd},
};

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, c_long, seccomp_data,
    sock_filter,
};

use super::checked;

/// The audit number of the only calling convention that is allowed.
const ARCHITECTURE: Option<u32> = if cfg!(target_arch = "x86_64") {
    Some(0xC000_003E)
} else if cfg!(all(target_arch = "aarch64", target_endian = "little")) {
    Some(0xC000_00B7)
} else {
    None
};

/// Calls from this number on (`fchmodat2`, Linux 6.6) seem not to exist, so that programs use the older ones
/// that the rules know. This also covers the x32 convention.
const FIRST_UNKNOWN_CALL: u32 = 452;

#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    Fail(i32),
    /// Reports success, and does nothing.
    Ignore,
    /// Asks whoever holds the filter's listener.
    Notify,
}

/// A condition on the low 32 bits of an argument, which are all that the kernel reads of an `int`.
#[derive(Clone, Copy)]
pub(crate) struct Condition {
    /// Which of the arguments' 32-bit words, with the low word of each first.
    word: usize,
    mask: u32,
    value: u32,
    equal: bool,
}

impl Condition {
    pub(crate) fn is(argument: usize, value: i32) -> Self {
        Self { word: 2 * argument, mask: u32::MAX, value: value as u32, equal: true }
    }

    pub(crate) fn is_not(argument: usize, value: i32) -> Self {
        Self { equal: false, ..Self::is(argument, value) }
    }

    pub(crate) fn has_any(argument: usize, bits: i32) -> Self {
        Self::is_not(argument, 0).masked(bits)
    }

    /// The same condition on the argument's high 32 bits.
    pub(crate) fn high(self) -> Self {
        Self { word: self.word + 1, ..self }
    }

    pub(crate) fn masked(self, mask: i32) -> Self {
        Self { mask: mask as u32, ..self }
    }
}

/// Rules, of which the first that matches decides. A call that none matches is allowed.
pub(crate) struct Filter(Vec<sock_filter>);

impl Filter {
    pub(crate) fn new() -> io::Result<Self> {
        let architecture =
            ARCHITECTURE.ok_or_else(|| io::Error::other("only x86-64 and AArch64 are supported"))?;
        Ok(Self(vec![
            load(offset_of!(seccomp_data, arch)),
            jump(BPF_JEQ, architecture, 1, 0),
            statement(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS),
            load(offset_of!(seccomp_data, nr)),
            jump(BPF_JGE, FIRST_UNKNOWN_CALL, 0, 1),
            return_verdict(Verdict::Fail(libc::ENOSYS)),
        ]))
    }

    pub(crate) fn always(&mut self, calls: &[c_long], verdict: Verdict) {
        for &call in calls {
            self.0.extend([jump(BPF_JEQ, call as u32, 0, 1), return_verdict(verdict)]);
        }
    }

    /// Gives `verdict` on `call` if all the conditions hold.
    pub(crate) fn when(&mut self, call: c_long, conditions: &[Condition], verdict: Verdict) {
        // Each condition is three instructions. One that fails skips the rest, and the verdict after them.
        let to_end = |remaining: usize| (3 * remaining + 1) as u8;
        self.0.push(jump(BPF_JEQ, call as u32, 0, to_end(conditions.len()) + 1));
        for (index, condition) in conditions.iter().enumerate() {
            let skip = to_end(conditions.len() - index - 1);
            let (if_equal, otherwise) = if condition.equal { (0, skip) } else { (skip, 0) };
            self.0.extend([
                load(offset_of!(seccomp_data, args) + size_of::<u32>() * condition.word),
                statement(BPF_ALU | BPF_AND, condition.mask),
                jump(BPF_JEQ, condition.value, if_equal, otherwise),
            ]);
        }
        self.0.extend([return_verdict(verdict), load(offset_of!(seccomp_data, nr))]);
    }

    /// Binds the calling thread and all that it starts.
    pub(crate) fn install(self) -> io::Result<()> {
        self.install_with(0).map(drop)
    }

    /// Like [`Filter::install`], and returns the listener for [`Verdict::Notify`].
    #[expect(unsafe_code)]
    pub(crate) fn install_listening(self) -> io::Result<OwnedFd> {
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        // SAFETY: with these flags the call returns a new descriptor.
        self.install_with(flags).map(|listener| unsafe { OwnedFd::from_raw_fd(listener as i32) })
    }

    #[expect(unsafe_code)]
    fn install_with(mut self, flags: libc::c_ulong) -> io::Result<c_long> {
        self.0.push(statement(BPF_RET, libc::SECCOMP_RET_ALLOW));
        let program = libc::sock_fprog { len: self.0.len() as u16, filter: self.0.as_mut_ptr() };
        // SAFETY: `program` describes a live array, which the kernel copies.
        checked(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) })
    }
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: usize) -> sock_filter {
    statement(BPF_LD | BPF_W | BPF_ABS, offset as u32)
}

fn jump(comparison: u32, value: u32, skip_if_true: u8, skip_if_false: u8) -> sock_filter {
    sock_filter { jt: skip_if_true, jf: skip_if_false, ..statement(BPF_JMP | comparison, value) }
}

fn return_verdict(verdict: Verdict) -> sock_filter {
    let code = match verdict {
        Verdict::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
        Verdict::Ignore => libc::SECCOMP_RET_ERRNO,
        Verdict::Notify => libc::SECCOMP_RET_USER_NOTIF,
    };
    statement(BPF_RET, code)
}
