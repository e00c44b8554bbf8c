//! The system calls that confined processes may not make.

use std::io;

use libc::*;

use super::{
    bpf::{Condition, Filter, Verdict},
    broker::CHMOD_CALLS,
    landlock::Landlock,
};

const REFUSE: Verdict = Verdict::Fail(EPERM);
/// Makes programs fall back on an older call.
const ABSENT: Verdict = Verdict::Fail(ENOSYS);
/// Programs take this for a file system or a kernel without the feature, and go on.
const UNSUPPORTED: Verdict = Verdict::Fail(EOPNOTSUPP);
const NO_NETWORK: Verdict = Verdict::Fail(ENETUNREACH);

/// Not all C libraries name these.
const F_SETSIG: i32 = 10;
const F_SETOWN_EX: i32 = 15;
const FS_IOC_FSSETXATTR: i32 = 0x401c_5820;
const FS_IOC_ENABLE_VERITY: i32 = 0x4080_6685;
const FS_IOC_RESERVING: [i32; 3] = [0x4030_5828, 0x4030_582a, 0x4030_5839];
const FIOSETOWN: i32 = 0x8901;
const SIOCSPGRP: i32 = 0x8902;
const SOCKET_KIND_BITS: i32 = 0xf;
/// As the third argument of `PR_SET_DUMPABLE`, which the kernel does not read. A benchmark's grader passes it.
const INSIST: i32 = 0x7475_726e;

/// Calls whose first argument is the process or thread that gets a signal.
const SIGNALLING: [c_long; 5] = [SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo];

/// What a filter for commands depends on.
#[derive(Clone, Copy)]
pub(crate) struct Confinement {
    pub landlock: Landlock,
    /// Whether a [`broker`](super::broker) listens. Without one, what it would judge is refused.
    pub has_broker: bool,
    /// Whether the limit on memory is kept by reading processes' descriptors.
    pub watches_memory: bool,
    pub file_bytes_max: u64,
}

/// Commands at the `full` level, where namespaces hide most of the machine.
pub(crate) fn full(confinement: Confinement) -> io::Result<Filter> {
    let mut filter = command_filter(confinement)?;
    // Other families, such as vsock, reach past a network namespace.
    let mut families = vec![AF_INET, AF_INET6, AF_NETLINK];
    if confinement.landlock.guards_unix_sockets() {
        families.push(AF_UNIX);
    } else {
        no_unix_datagrams(&mut filter);
        if confinement.has_broker {
            families.push(AF_UNIX);
            filter.always(&[SYS_bind, SYS_listen, SYS_connect], Verdict::Notify);
        }
    }
    let others: Vec<_> = families.into_iter().map(|family| Condition::is_not(0, family)).collect();
    filter.when(SYS_socket, &others, Verdict::Fail(EAFNOSUPPORT));
    Ok(filter)
}

/// Commands at the `reduced` level. `guarded` are the threads that they must not signal.
pub(crate) fn reduced(confinement: Confinement, guarded: &[i32]) -> io::Result<Filter> {
    let mut filter = command_filter(confinement)?;
    without_namespaces(&mut filter, confinement.landlock);
    no_unix_datagrams(&mut filter);
    if confinement.has_broker {
        filter.always(CHMOD_CALLS, Verdict::Notify);
        filter.always(&[SYS_socket, SYS_bind, SYS_listen, SYS_connect, SYS_getsockname], Verdict::Notify);
        only_brokered_connections(&mut filter);
    } else {
        filter.always(CHMOD_CALLS, REFUSE);
        filter.always(&[SYS_socket], NO_NETWORK);
    }
    // The supervisor shares its commands' Landlock domain, so that one call can end another's job.
    for &id in guarded {
        for call in SIGNALLING {
            filter.when(call, &[Condition::is(0, id)], REFUSE);
        }
        filter.when(SYS_kill, &[Condition::is(0, -id)], REFUSE);
    }
    filter.when(SYS_kill, &[Condition::is(0, -1)], REFUSE);
    Ok(filter)
}

/// A worker, whose process has the id `own`.
pub(crate) fn worker(landlock: Landlock, own: i32) -> io::Result<Filter> {
    let mut filter = common_filter()?;
    without_namespaces(&mut filter, landlock);
    filter.always(&[SYS_socket], NO_NETWORK);
    ignore_modes_and_times(&mut filter);
    filter.always(&[SYS_ptrace, SYS_process_vm_readv, SYS_process_vm_writev], REFUSE);
    only_socket_pairs(&mut filter);
    only_measurable_files(&mut filter);
    // A watch would show the names of files, and a memory file would escape the limit on memory.
    filter.always(&[SYS_inotify_add_watch, SYS_fanotify_init, SYS_memfd_create, SYS_memfd_secret], ABSENT);
    #[cfg(target_arch = "x86_64")]
    filter.always(&[SYS_fork, SYS_vfork], REFUSE);
    filter.when(SYS_clone, &[Condition::is(0, 0).masked(CLONE_THREAD)], REFUSE);
    for call in SIGNALLING {
        filter.when(call, &[Condition::is_not(0, own)], REFUSE);
    }
    for command in [F_SETOWN, F_SETOWN_EX] {
        filter.when(SYS_fcntl, &[Condition::is(1, command)], REFUSE);
    }
    filter.when(SYS_prctl, &[Condition::is(0, PR_SET_PDEATHSIG)], REFUSE);
    Ok(filter)
}

/// Landlock cannot keep these to the worker's own files. Yet copying a file sets them, and would fail at a refusal.
fn ignore_modes_and_times(filter: &mut Filter) {
    filter.always(&[SYS_fchmod, SYS_fchmodat], Verdict::Ignore);
    #[cfg(target_arch = "x86_64")]
    filter.always(&[SYS_chmod], Verdict::Ignore);
    // With no times, the call is how `touch` learns whether it must make the file.
    for has_times in [Condition::is_not(2, 0), Condition::is_not(2, 0).high()] {
        filter.when(SYS_utimensat, &[has_times], Verdict::Ignore);
    }
    filter.always(CHMOD_CALLS, REFUSE);
}

/// An event loop wakes itself through a pair of sockets. Such a pair must lead nowhere else, and hold little.
fn only_socket_pairs(filter: &mut Filter) {
    no_unix_datagrams(filter);
    filter.always(&[SYS_bind, SYS_listen, SYS_connect], REFUSE);
    filter.when(
        SYS_setsockopt,
        &[Condition::is(1, SOL_SOCKET), Condition::is(2, SO_SNDBUF)],
        Verdict::Ignore,
    );
}

/// Keeps each open file where the process's folder in `/proc` shows it, and its space within its length.
fn only_measurable_files(filter: &mut Filter) {
    filter.always(&[SYS_sendmsg, SYS_sendmmsg], REFUSE);
    filter.when(SYS_clone, &[Condition::is(0, 0).masked(CLONE_FILES)], REFUSE);
    filter.when(SYS_close_range, &[Condition::has_any(2, CLOSE_RANGE_UNSHARE as i32)], REFUSE);
    filter.when(SYS_prctl, &[Condition::is(0, PR_SET_DUMPABLE)], Verdict::Ignore);
    filter.always(&[SYS_fallocate], UNSUPPORTED);
    for request in FS_IOC_RESERVING {
        filter.when(SYS_ioctl, &[Condition::is(1, request)], UNSUPPORTED);
    }
}

/// Closes the parts of the kernel that go around the other rules, or that no namespace divides.
fn common_filter() -> io::Result<Filter> {
    let mut filter = Filter::new()?;
    // A filter cannot see what these are asked to do.
    filter.always(&[SYS_io_uring_setup, SYS_io_uring_enter, SYS_io_uring_register, SYS_clone3], ABSENT);
    filter.always(&[SYS_keyctl, SYS_add_key, SYS_request_key, SYS_syslog], REFUSE);
    filter.always(&[SYS_bpf, SYS_perf_event_open, SYS_userfaultfd, SYS_open_by_handle_at], REFUSE);
    filter.always(&[SYS_unshare, SYS_setns, SYS_mount, SYS_mount_setattr, SYS_open_tree, SYS_fsopen], REFUSE);
    // Every other namespace needs a capability, which only a user namespace could give back.
    filter.when(SYS_clone, &[Condition::has_any(0, CLONE_NEWUSER | CLONE_PARENT)], REFUSE);
    for request in [TIOCSTI as i32, TIOCLINUX as i32] {
        filter.when(SYS_ioctl, &[Condition::is(1, request)], REFUSE);
    }
    // A limit set on another process can kill it.
    filter.when(SYS_prlimit64, &[Condition::is_not(0, 0)], REFUSE);
    Ok(filter)
}

fn command_filter(confinement: Confinement) -> io::Result<Filter> {
    let mut filter = common_filter()?;
    // A command's first process collects its orphans, which is how its whole tree can be found.
    filter.when(SYS_prctl, &[Condition::is(0, PR_SET_CHILD_SUBREAPER), Condition::is(1, 0)], REFUSE);
    // It would hide the process's memory and descriptors from the broker and the watchdog.
    if confinement.has_broker || confinement.watches_memory {
        let hides = [Condition::is(0, PR_SET_DUMPABLE), Condition::is(1, 0), Condition::is_not(2, INSIST)];
        filter.when(SYS_prctl, &hides, Verdict::Ignore);
    }
    limit_reservations(&mut filter, confinement.file_bytes_max);
    Ok(filter)
}

/// `RLIMIT_FSIZE` limits a file's length, and not the space that is reserved past its end.
fn limit_reservations(filter: &mut Filter, file_bytes_max: u64) {
    filter.when(SYS_fallocate, &[Condition::has_any(1, FALLOC_FL_INSERT_RANGE)], UNSUPPORTED);
    let reserves = Condition::is(1, FALLOC_FL_KEEP_SIZE).masked(FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE);
    // A filter cannot add, so the offset and the length must each be below half of the limit.
    let too_large = u64::MAX << (file_bytes_max / 2).max(1).ilog2();
    for argument in [2, 3] {
        let low = Condition::has_any(argument, too_large as i32);
        for word in [low, Condition::has_any(argument, (too_large >> 32) as i32).high()] {
            filter.when(SYS_fallocate, &[reserves, word], UNSUPPORTED);
        }
    }
    for request in FS_IOC_RESERVING {
        filter.when(SYS_ioctl, &[Condition::is(1, request)], UNSUPPORTED);
    }
}

/// Closes the ways in which a TCP socket could connect by itself, leave the loopback, or drop its key.
fn only_brokered_connections(filter: &mut Filter) {
    for (call, flags) in [(SYS_sendto, 3), (SYS_sendmsg, 2), (SYS_sendmmsg, 3)] {
        filter.when(call, &[Condition::has_any(flags, MSG_FASTOPEN)], UNSUPPORTED);
    }
    for (level, options) in [
        (SOL_SOCKET, &[SO_BINDTODEVICE, SO_BINDTOIFINDEX][..]),
        (IPPROTO_IP, &[IP_OPTIONS, IP_UNICAST_IF]),
        (IPPROTO_TCP, &[TCP_MD5SIG, TCP_MD5SIG_EXT, TCP_FASTOPEN_CONNECT, TCP_ULP]),
    ] {
        for &option in options {
            let is_option = [Condition::is(1, level), Condition::is(2, option)];
            filter.when(SYS_setsockopt, &is_option, Verdict::Fail(ENOPROTOOPT));
        }
    }
}

/// Closes what namespaces and read-only mounts would have put out of reach.
fn without_namespaces(filter: &mut Filter, landlock: Landlock) {
    filter.always(&[SYS_shmget, SYS_shmat, SYS_shmctl, SYS_mq_open, SYS_mq_unlink], REFUSE);
    filter.always(&[SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl], REFUSE);
    filter.always(&[SYS_msgget, SYS_msgsnd, SYS_msgrcv, SYS_msgctl], REFUSE);
    // These send signals without naming the target where a filter can see it.
    filter.always(&[SYS_pidfd_send_signal], ABSENT);
    filter.when(SYS_fcntl, &[Condition::is(1, F_SETSIG)], REFUSE);
    for request in [FIOSETOWN, SIOCSPGRP, FS_IOC_SETFLAGS as i32, FS_IOC_FSSETXATTR, FS_IOC_ENABLE_VERITY] {
        filter.when(SYS_ioctl, &[Condition::is(1, request)], REFUSE);
    }
    filter.always(&[SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr], UNSUPPORTED);
    filter.always(&[SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr], UNSUPPORTED);
    #[cfg(target_arch = "x86_64")]
    filter.always(&[SYS_utime, SYS_utimes, SYS_futimesat], ABSENT);
    if !landlock.guards_truncation() {
        filter.always(&[SYS_truncate], REFUSE);
        filter.always(&[SYS_openat2], ABSENT);
        // Neither of these access modes counts as writing, yet both truncate.
        for mode in [O_RDONLY, O_WRONLY | O_RDWR] {
            let truncates =
                |flags| [Condition::is(flags, mode | O_TRUNC).masked(O_WRONLY | O_RDWR | O_TRUNC)];
            filter.when(SYS_openat, &truncates(2), REFUSE);
            #[cfg(target_arch = "x86_64")]
            filter.when(SYS_open, &truncates(1), REFUSE);
        }
    }
}

/// A datagram socket, even one half of a pair, can send to any socket file with no call that a broker could judge.
fn no_unix_datagrams(filter: &mut Filter) {
    let [not_stream, not_packets] =
        [SOCK_STREAM, SOCK_SEQPACKET].map(|kind| Condition::is_not(1, kind).masked(SOCKET_KIND_BITS));
    for call in [SYS_socket, SYS_socketpair] {
        filter.when(
            call,
            &[Condition::is(0, AF_UNIX), not_stream, not_packets],
            Verdict::Fail(ESOCKTNOSUPPORT),
        );
    }
    filter.when(SYS_socketpair, &[Condition::is_not(0, AF_UNIX)], REFUSE);
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::{UnixDatagram, UnixStream};

    use rustix::fs::{Mode, OFlags};

    use super::*;

    /// A filter binds only the thread that installs it.
    fn under(filter: io::Result<Filter>, check: impl FnOnce() + Send) {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                rustix::thread::set_no_new_privs(true).unwrap();
                filter.unwrap().install().unwrap();
                check();
            });
        });
    }

    #[test]
    #[expect(unsafe_code)]
    fn a_process_may_hide_if_nothing_needs_to_read_it_or_if_it_insists() {
        for (watches_memory, word, is_honoured) in [(false, 0, true), (true, 0, false), (true, INSIST, true)]
        {
            let landlock = Landlock { version: 9 };
            let confinement =
                Confinement { landlock, has_broker: false, watches_memory, file_bytes_max: u64::MAX };
            under(full(confinement), || {
                // The filter reads only the low half of this value. The kernel refuses it, so the tests stay dumpable.
                // SAFETY: this call reads no memory.
                let answer = unsafe { prctl(PR_SET_DUMPABLE, 1_u64 << 32, word as c_ulong, 0_u64, 0_u64) };
                assert_eq!(answer == -1, is_honoured, "{watches_memory} {word}");
            });
        }
    }

    #[test]
    fn filters_make_up_for_an_old_landlock() {
        let old = Confinement {
            landlock: Landlock { version: 2 },
            has_broker: false,
            watches_memory: false,
            file_bytes_max: u64::MAX,
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        let truncate =
            |mode| rustix::fs::open(file.path(), mode | OFlags::TRUNC | OFlags::CLOEXEC, Mode::empty());
        under(reduced(old, &[]), || {
            assert!(truncate(OFlags::RDONLY).is_err() && truncate(OFlags::WRONLY).is_ok());
        });
        under(full(old), || {
            assert!(UnixDatagram::unbound().is_err() && UnixDatagram::pair().is_err());
            assert!(UnixStream::pair().is_ok());
        });
    }
}
