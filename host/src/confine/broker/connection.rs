//! A connection that has been allowed, and that may have to wait as a blocking `connect` does.

use std::{
    io,
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use rustix::{
    fs::OFlags,
    io::Errno,
    net::sockopt::{self, Timeout},
};

use super::{
    caller::Caller,
    socket_calls::{Address, without_blocking},
};

const SIGNAL_CHECK_PAUSE: Duration = Duration::from_millis(100);
/// The kernel turns this into a restart of the call or `EINTR`, as the signal's handler asks.
const ERESTARTSYS: i32 = 512;

pub(super) struct Connection {
    pub socket: OwnedFd,
    address: Address,
    /// The socket file that `address` names.
    _file: Option<OwnedFd>,
    /// From `SO_SNDTIMEO`.
    deadline: Option<Instant>,
    next_signal_check: Instant,
}

pub(super) enum Progress {
    Connected,
    /// The kernel goes on with it, and the caller does not wait.
    Started,
    /// The caller waits. A TCP handshake goes on by itself, and a Unix socket stays as it was.
    Waiting {
        has_started: bool,
    },
}

impl Connection {
    pub(super) fn new(socket: OwnedFd, address: Address, file: Option<OwnedFd>) -> io::Result<Self> {
        let now = Instant::now();
        let timeout = sockopt::socket_timeout(&socket, Timeout::Send)?;
        let deadline = timeout.and_then(|timeout| now.checked_add(timeout));
        Ok(Self { socket, address, _file: file, deadline, next_signal_check: now + SIGNAL_CHECK_PAUSE })
    }

    /// Never blocks, since the server may need the broker before it accepts.
    pub(super) fn attempt(&mut self, caller: &Caller) -> io::Result<Progress> {
        let blocks = !rustix::fs::fcntl_getfl(&self.socket)?.contains(OFlags::NONBLOCK);
        let connect = || without_blocking(&self.socket, || self.address.connect(&self.socket));
        let mut result = connect();
        // On loopback the handshake is mostly over by now.
        if blocks && result.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EINPROGRESS)) {
            result = connect();
        }
        let Err(error) = result else { return Ok(Progress::Connected) };
        let waits = blocks && self.deadline.is_none_or(|deadline| Instant::now() < deadline);
        match Errno::from_io_error(&error) {
            Some(errno @ (Errno::INPROGRESS | Errno::ALREADY | Errno::AGAIN)) if waits => {
                self.check_signals(caller)?;
                Ok(Progress::Waiting { has_started: errno != Errno::AGAIN })
            }
            Some(Errno::INPROGRESS) => Ok(Progress::Started),
            Some(Errno::ALREADY) if blocks => Ok(Progress::Started),
            _ => Err(error),
        }
    }

    /// Only a fatal signal wakes a caller whose call the broker has received.
    fn check_signals(&mut self, caller: &Caller) -> io::Result<()> {
        if Instant::now() < self.next_signal_check {
            return Ok(());
        }
        self.next_signal_check = Instant::now() + SIGNAL_CHECK_PAUSE;
        let Ok(signals) = caller.pending_signals() else { return Ok(()) };
        // A thread that turns out to have no signal would see `ERESTARTSYS` itself.
        if signals.is_certain && self.deadline.is_none() {
            Err(io::Error::from_raw_os_error(ERESTARTSYS))
        } else if signals.is_caught {
            Err(Errno::INTR.into())
        } else {
            Ok(())
        }
    }
}
