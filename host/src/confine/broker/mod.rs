//! Makes the system calls that Landlock does not cover and a filter cannot judge, on behalf of commands.
//!
//! The filter hands such a call to a thread of the supervisor. That copies the arguments, judges the copy, and acts on
//! a descriptor of its own. The command's call never runs, so it cannot swap an argument after the check.
//!
//! The broker has no more rights than a command, apart from the filter and, in a user namespace, the right to read
//! commands that are not dumpable. It must start no further thread, since the filter keeps commands from signalling
//! only the threads that it knows.

mod caller;
mod chmod;
mod connection;
mod live_sockets;
mod loopback;
mod socket_calls;
mod sockets;
mod unix;
mod unix_diag;

use std::{
    collections::BTreeSet,
    io, mem,
    os::fd::{AsRawFd, OwnedFd},
    path::PathBuf,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use libc::c_long;
use rustix::event::{PollFd, PollFlags, Timespec};

use self::{caller::Caller, connection::Connection};
pub(crate) use self::{chmod::CALLS as CHMOD_CALLS, loopback::Loopback, sockets::Sockets};
use super::checked;

/// How often a connection that has to wait is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(10);
const SHARE_MAX: u64 = 1024;
/// The limit on descriptors from which a broker gains nothing more.
pub(crate) const DESCRIPTORS_WANTED: u64 = 4 * SHARE_MAX;

/// How many descriptors the broker may hold for each of its three uses: unused sockets, socket files and connections
/// that wait. The rest are the supervisor's, which could neither watch nor kill commands without them.
fn descriptor_share() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit.map_or(SHARE_MAX, |limit| (limit / 4).clamp(1, SHARE_MAX)) as usize
}

/// Whether a broker will be allowed to copy its commands' descriptors. Yama or a container's filter can forbid it.
pub(crate) fn can_copy_descriptors() -> bool {
    use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let copy = |own: OwnedFd| pidfd_getfd(&own, own.as_raw_fd(), PidfdGetfdFlags::empty());
    !matches!(scope.trim(), "2" | "3") && pidfd_open(getpid(), PidfdFlags::empty()).and_then(copy).is_ok()
}

/// What becomes of a call that has not failed.
enum Outcome {
    Done,
    /// The kernel runs it as it is. Only for a call that is harmless whatever its arguments have become.
    Proceed,
    /// It has been answered already.
    Answered,
    /// It blocks until this connection is made.
    Waiting(Connection),
}

/// A broker's thread that waits for its listener. It must start before the filter, or be handed its own calls.
pub(crate) struct Broker {
    pub thread_id: i32,
    listener: mpsc::Sender<OwnedFd>,
}

impl Broker {
    /// `writable` holds the files that commands may change.
    pub(crate) fn start(writable: BTreeSet<PathBuf>, mut sockets: Sockets) -> io::Result<Self> {
        let (send_thread_id, thread_id) = mpsc::channel();
        let (listener, receive_listener) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            _ = send_thread_id.send(rustix::thread::gettid().as_raw_pid());
            if let Ok(listener) = receive_listener.recv() {
                _ = serve(&listener, &writable, &mut sockets);
            }
        })?;
        Ok(Self { thread_id: thread_id.recv().map_err(io::Error::other)?, listener })
    }

    /// Answers the filter's calls for as long as the process lives.
    pub(crate) fn serve(self, listener: OwnedFd) -> io::Result<()> {
        self.listener.send(listener).map_err(io::Error::other)
    }
}

fn serve(listener: &OwnedFd, writable: &BTreeSet<PathBuf>, sockets: &mut Sockets) -> io::Result<()> {
    let mut waiting: Vec<(Caller, Connection)> = Vec::new();
    let pause = Timespec::try_from(RETRY_PAUSE).map_err(io::Error::other)?;
    let mut next_retry = Instant::now();
    loop {
        let mut polled = [PollFd::new(listener, PollFlags::IN)];
        let has_call = waiting.is_empty() || rustix::event::poll(&mut polled, Some(&pause)) == Ok(1);
        let mut outcomes = Vec::new();
        if next_retry <= Instant::now() {
            for (caller, connection) in waiting.drain(..).filter(|(caller, _)| caller.is_waiting()) {
                let outcome = sockets.attempt(&caller, connection);
                outcomes.push((caller, outcome));
            }
            next_retry = Instant::now() + RETRY_PAUSE;
        }
        if has_call && let Some(call) = receive(listener)? {
            let caller = Caller::new(listener, &call);
            let outcome = if CHMOD_CALLS.contains(&c_long::from(call.data.nr)) {
                chmod::perform(&caller, &call.data, writable).map(|()| Outcome::Done)
            } else {
                sockets.perform(&caller, &call.data, writable)
            };
            outcomes.push((caller, outcome));
        }
        for (caller, outcome) in outcomes {
            match outcome {
                Ok(Outcome::Done) => caller.answer(0, 0),
                Ok(Outcome::Proceed) => caller.answer(0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
                Ok(Outcome::Answered) => {}
                // Each holds a socket and a file.
                Ok(Outcome::Waiting(_)) if 2 * waiting.len() >= descriptor_share() => {
                    caller.answer(libc::EAGAIN, 0)
                }
                Ok(Outcome::Waiting(connection)) => waiting.push((caller, connection)),
                Err(error) => caller.answer(error.raw_os_error().unwrap_or(libc::EPERM), 0),
            }
        }
    }
}

/// Gives `None` if the caller died or was interrupted meanwhile.
#[expect(unsafe_code)]
fn receive(listener: &OwnedFd) -> io::Result<Option<libc::seccomp_notif>> {
    // SAFETY: zeroes are a valid notification, and the kernel demands them.
    let mut call: libc::seccomp_notif = unsafe { mem::zeroed() };
    // SAFETY: this ioctl fills in a `seccomp_notif`.
    match checked(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) }) {
        Ok(_) => Ok(Some(call)),
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINTR)) => Ok(None),
        Err(error) => Err(error),
    }
}
