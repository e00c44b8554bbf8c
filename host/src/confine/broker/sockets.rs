//! Lets commands reach each other's sockets, and no outside process's.

use std::{
    collections::{BTreeSet, VecDeque},
    io,
    os::fd::OwnedFd,
    path::PathBuf,
};

use libc::{AF_INET, AF_INET6, AF_UNIX, SOCK_CLOEXEC, SOCK_NONBLOCK, SOCK_SEQPACKET, SOCK_STREAM, c_long};
use rustix::{fs::OFlags, io::Errno};

use super::{
    Loopback, Outcome,
    caller::{Caller, path_of},
    descriptor_share,
    socket_calls::{Address, id_of, new_socket, option},
    unix::SocketFiles,
};

pub(crate) struct Sockets {
    files: SocketFiles,
    /// `None` in a network namespace, where only socket files lead outside.
    loopback: Option<Loopback>,
    /// Without a namespace the broker makes every socket, and holds it until it connects or listens. So it needs
    /// no `pidfd_getfd`, which Docker refuses.
    unused: VecDeque<(u64, OwnedFd)>,
}

impl Sockets {
    pub(crate) fn new(loopback: Option<Loopback>) -> Self {
        Self { files: SocketFiles::default(), loopback, unused: VecDeque::new() }
    }

    pub(super) fn perform(
        &mut self,
        caller: &Caller,
        call: &libc::seccomp_data,
        writable: &BTreeSet<PathBuf>,
    ) -> io::Result<Outcome> {
        let [a, b, c, ..] = call.args;
        match c_long::from(call.nr) {
            libc::SYS_socket => self.create(caller, a as i32, b as i32, c as i32),
            libc::SYS_bind => self.bind(caller, a as i32, &Address::read(caller, b, c)?, writable),
            libc::SYS_listen => self.listen(caller, a as i32, b as i32),
            libc::SYS_connect => self.connect(caller, a as i32, Address::read(caller, b, c)?),
            libc::SYS_getsockname => self.show_address(caller, a as i32, b, c),
            _ => Err(Errno::NOSYS.into()),
        }
    }

    fn create(
        &mut self,
        caller: &Caller,
        family: i32,
        flagged_kind: i32,
        protocol: i32,
    ) -> io::Result<Outcome> {
        let loopback = self.loopback.as_ref().ok_or(Errno::NOSYS)?;
        let socket = match (family, flagged_kind & !(SOCK_CLOEXEC | SOCK_NONBLOCK), protocol) {
            (AF_UNIX, SOCK_STREAM | SOCK_SEQPACKET, 0 | AF_UNIX) => new_socket(family, flagged_kind)?,
            (AF_INET | AF_INET6, SOCK_STREAM, 0 | libc::IPPROTO_TCP) => {
                loopback.socket(family, flagged_kind)?
            }
            // Without capabilities it can only list interfaces and routes, as `/proc/net` does. Dev servers ask for them.
            (libc::AF_NETLINK, libc::SOCK_RAW | libc::SOCK_DGRAM, libc::NETLINK_ROUTE) => {
                new_socket(family, flagged_kind)?
            }
            (AF_INET | AF_INET6, SOCK_STREAM, _) => return Err(Errno::PROTONOSUPPORT.into()),
            _ => return Err(Errno::NETUNREACH.into()),
        };
        let id = id_of(&socket)?;
        caller.answer_with(&socket, flagged_kind & SOCK_CLOEXEC != 0)?;
        // Nothing tells the broker that a command has closed a socket unused, so it lets go of the oldest.
        if self.unused.len() >= descriptor_share() {
            self.unused.pop_front();
        }
        self.unused.push_back((id, socket));
        Ok(Outcome::Answered)
    }

    /// The broker's own descriptor for one of the caller's sockets. `None` for one that is past its set-up.
    fn find(&self, caller: &Caller, number: i32) -> io::Result<Option<OwnedFd>> {
        if self.loopback.is_none() {
            return caller.duplicate(number).map(Some);
        }
        let id = caller.socket_id(number)?;
        self.unused
            .iter()
            .rfind(|(unused, _)| *unused == id)
            .map(|(_, socket)| socket.try_clone())
            .transpose()
    }

    /// From here on, the socket closes when the command closes it.
    fn release(&mut self, socket_id: u64) {
        self.unused.retain(|(unused, _)| *unused != socket_id);
    }

    fn bind(
        &mut self,
        caller: &Caller,
        number: i32,
        address: &Address,
        writable: &BTreeSet<PathBuf>,
    ) -> io::Result<Outcome> {
        if self.loopback.is_none() && address.path().is_none() {
            return Ok(Outcome::Proceed);
        }
        let socket = self.find(caller, number)?.ok_or(Errno::INVAL)?;
        match (address.path(), address.ip(), &mut self.loopback) {
            _ if option(&socket, libc::SO_DOMAIN)? == libc::AF_NETLINK => address.bind(&socket)?,
            (Some(path), ..) => self.files.bind(caller, &socket, path, writable)?,
            (_, Some(wanted), Some(loopback)) => loopback.bind(&socket, wanted)?,
            // An abstract name is open to the whole machine.
            _ => return Err(Errno::SOCKTNOSUPPORT.into()),
        }
        Ok(Outcome::Done)
    }

    fn listen(&mut self, caller: &Caller, number: i32, backlog: i32) -> io::Result<Outcome> {
        // A second call only changes the backlog.
        let Some(socket) = self.find(caller, number)? else { return Ok(Outcome::Done) };
        let id = id_of(&socket)?;
        match &mut self.loopback {
            None if !self.files.has_bound(id) => return Ok(Outcome::Proceed),
            Some(loopback) if option(&socket, libc::SO_DOMAIN)? != AF_UNIX => {
                loopback.listen(&socket, backlog)?
            }
            _ => self.files.listen(&socket, backlog)?,
        }
        self.release(id);
        Ok(Outcome::Done)
    }

    fn connect(&mut self, caller: &Caller, number: i32, address: Address) -> io::Result<Outcome> {
        let socket = self.find(caller, number)?.ok_or(Errno::ISCONN)?;
        let file = address.path().map(|path| self.files.find(caller, path)).transpose()?;
        let address = match (&file, address.ip(), &self.loopback) {
            (Some(file), ..) => Address::of_path(&path_of(file)),
            (_, _, None) => address,
            (_, Some(wanted), Some(loopback)) => loopback.route(&socket, wanted)?,
            _ => return Err(Errno::CONNREFUSED.into()),
        };
        let id = id_of(&socket)?;
        let outcome = Connection { socket, address, _file: file }.attempt();
        if outcome.as_ref().err().is_none_or(|error| error.raw_os_error() == Some(libc::EINPROGRESS)) {
            self.release(id);
        }
        outcome
    }

    /// Answers `getsockname` with the address that a server asked for.
    fn show_address(&self, caller: &Caller, number: i32, buffer: u64, length: u64) -> io::Result<Outcome> {
        let known = self.loopback.as_ref().zip(caller.socket_id(number).ok());
        let Some(shown) = known.and_then(|(loopback, id)| loopback.shown_address(id)) else {
            return Ok(Outcome::Proceed);
        };
        let Address(bytes) = Address::of_ip(shown);
        let mut room = [0; 4];
        caller.read(length, &mut room)?;
        caller.write(buffer, &bytes[..bytes.len().min(u32::from_ne_bytes(room) as usize)])?;
        caller.write(length, &(bytes.len() as u32).to_ne_bytes())?;
        Ok(Outcome::Done)
    }
}

/// A connection that has been allowed.
pub(super) struct Connection {
    socket: OwnedFd,
    address: Address,
    /// The socket file that `address` names.
    _file: Option<OwnedFd>,
}

impl Connection {
    /// Never blocks, since the server may need the broker before it accepts.
    pub(super) fn attempt(self) -> io::Result<Outcome> {
        let flags = rustix::fs::fcntl_getfl(&self.socket)?;
        if flags.contains(OFlags::NONBLOCK) {
            return self.address.connect(&self.socket).map(|()| Outcome::Done);
        }
        let is_pending = |result: &io::Result<()>| {
            let errno = result.as_ref().err().and_then(io::Error::raw_os_error);
            matches!(errno, Some(libc::EINPROGRESS | libc::EALREADY | libc::EAGAIN))
        };
        rustix::fs::fcntl_setfl(&self.socket, flags | OFlags::NONBLOCK)?;
        let mut result = self.address.connect(&self.socket);
        // On loopback the handshake is mostly over by now.
        if is_pending(&result) {
            result = self.address.connect(&self.socket);
        }
        rustix::fs::fcntl_setfl(&self.socket, flags)?;
        if is_pending(&result) { Ok(Outcome::Waiting(self)) } else { result.map(|()| Outcome::Done) }
    }
}
