//! Lets commands reach each other's sockets, and no outside process's.

use std::{
    collections::{BTreeSet, VecDeque},
    io,
    os::fd::OwnedFd,
    path::PathBuf,
};

use libc::{AF_INET, AF_INET6, AF_UNIX, SOCK_CLOEXEC, SOCK_NONBLOCK, SOCK_SEQPACKET, SOCK_STREAM, c_long};
use rustix::io::Errno;

use super::{
    Loopback, Outcome,
    caller::{Caller, path_of},
    connection::{Connection, Progress},
    descriptor_share,
    live_sockets::LiveSockets,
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
    /// Those that it let go of before their set-up was over.
    dropped: LiveSockets,
}

impl Sockets {
    pub(crate) fn new(loopback: Option<Loopback>) -> io::Result<Self> {
        Ok(Self {
            files: SocketFiles::default(),
            loopback,
            unused: VecDeque::new(),
            dropped: LiveSockets::new()?,
        })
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
        // Nothing tells the broker that a command has closed a socket unused, so it lets go of the oldest.
        if self.unused.len() >= descriptor_share()
            && let Some((_, oldest)) = self.unused.front()
        {
            self.dropped.insert(oldest)?;
            self.unused.pop_front();
        }
        caller.answer_with(&socket, flagged_kind & SOCK_CLOEXEC != 0)?;
        self.unused.push_back((id, socket));
        Ok(Outcome::Answered)
    }

    /// The broker's own descriptor for one of the caller's sockets. `None` if it can get none, and the socket
    /// is connected or has listened.
    fn find(&self, caller: &Caller, number: i32) -> io::Result<Option<OwnedFd>> {
        if self.loopback.is_none() {
            return caller.duplicate(number).map(Some);
        }
        let id = caller.socket_id(number)?;
        if let Some((_, socket)) = self.unused.iter().rfind(|(unused, _)| *unused == id) {
            return socket.try_clone().map(Some);
        }
        match caller.duplicate(number) {
            Ok(socket) => Ok(Some(socket)),
            Err(_) if self.dropped.ids()?.contains(&id) => Err(Errno::NOBUFS.into()),
            Err(_) => Ok(None),
        }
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
        let Some(socket) = self.find(caller, number)? else {
            // A second call only changes the backlog.
            let listeners = self.loopback.as_ref().ok_or(Errno::INVAL)?.listeners.ids()?;
            let listens = listeners.contains(&caller.socket_id(number)?);
            return if listens { Ok(Outcome::Done) } else { Err(Errno::INVAL.into()) };
        };
        let id = id_of(&socket)?;
        match &mut self.loopback {
            None if !self.files.has_bound(id) => return Ok(Outcome::Proceed),
            Some(loopback) if option(&socket, libc::SO_DOMAIN)? != AF_UNIX => {
                loopback.listen(&socket, backlog)?
            }
            _ => self.files.listen(&socket, backlog)?,
        }
        if let Some(loopback) = &self.loopback {
            loopback.listeners.insert(&socket)?;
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
        self.attempt(caller, Connection::new(socket, address, file)?)
    }

    pub(super) fn attempt(&mut self, caller: &Caller, mut connection: Connection) -> io::Result<Outcome> {
        let id = id_of(&connection.socket)?;
        match connection.attempt(caller)? {
            Progress::Connected => {
                self.release(id);
                Ok(Outcome::Done)
            }
            Progress::Started => {
                self.release(id);
                Err(Errno::INPROGRESS.into())
            }
            Progress::Waiting { has_started } => {
                // The wait may end before the handshake does.
                if has_started && self.unused.iter().any(|(unused, _)| *unused == id) {
                    self.dropped.insert(&connection.socket)?;
                    self.release(id);
                }
                Ok(Outcome::Waiting(connection))
            }
        }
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
