//! Socket addresses as the kernel takes them, and the calls for which `rustix` has no type that fits.

use std::{
    ffi::OsStr,
    io,
    net::{IpAddr, SocketAddr},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use rustix::{fs::OFlags, io::Errno};

use super::caller::Caller;
use crate::confine::checked;

/// The bytes of a `sockaddr`.
pub(super) struct Address(pub Vec<u8>);

impl Address {
    pub(super) fn read(caller: &Caller, address: u64, length: u64) -> io::Result<Self> {
        let length = length as u32 as usize;
        if !(size_of::<libc::sa_family_t>()..=size_of::<libc::sockaddr_storage>()).contains(&length) {
            return Err(Errno::INVAL.into());
        }
        let mut bytes = vec![0; length];
        caller.read(address, &mut bytes)?;
        Ok(Self(bytes))
    }

    pub(super) fn of_path(path: &Path) -> Self {
        Self([&(libc::AF_UNIX as u16).to_ne_bytes(), path.as_os_str().as_bytes()].concat())
    }

    pub(super) fn of_ip(address: SocketAddr) -> Self {
        let (family, rest) = match address.ip() {
            IpAddr::V4(ip) => (libc::AF_INET, [&ip.octets()[..], &[0; 8]].concat()),
            IpAddr::V6(ip) => (libc::AF_INET6, [&[0; 4], &ip.octets()[..], &[0; 4]].concat()),
        };
        Self([&(family as u16).to_ne_bytes()[..], &address.port().to_be_bytes(), &rest].concat())
    }

    fn family(&self) -> i32 {
        u16::from_ne_bytes([self.0[0], self.0[1]]).into()
    }

    /// The file that it names, unless it is abstract or of another family.
    pub(super) fn path(&self) -> Option<&Path> {
        let name = self.0[2..].split(|byte| *byte == 0).next()?;
        (self.family() == libc::AF_UNIX && !name.is_empty()).then(|| Path::new(OsStr::from_bytes(name)))
    }

    pub(super) fn ip(&self) -> Option<SocketAddr> {
        let ip = match self.family() {
            libc::AF_INET => IpAddr::from(*self.0.get(4..)?.first_chunk::<4>()?),
            libc::AF_INET6 => IpAddr::from(*self.0.get(8..)?.first_chunk::<16>()?),
            _ => return None,
        };
        Some(SocketAddr::new(ip, u16::from_be_bytes([self.0[2], self.0[3]])))
    }

    #[expect(unsafe_code)]
    pub(super) fn bind(&self, socket: &OwnedFd) -> io::Result<()> {
        // SAFETY: the kernel copies this many bytes, whatever their alignment.
        checked(unsafe { libc::bind(socket.as_raw_fd(), self.0.as_ptr().cast(), self.0.len() as u32) })
            .map(drop)
    }

    #[expect(unsafe_code)]
    pub(super) fn connect(&self, socket: &OwnedFd) -> io::Result<()> {
        // SAFETY: as for `bind`.
        checked(unsafe { libc::connect(socket.as_raw_fd(), self.0.as_ptr().cast(), self.0.len() as u32) })
            .map(drop)
    }
}

#[expect(unsafe_code)]
pub(super) fn new_socket(family: i32, kind: i32) -> io::Result<OwnedFd> {
    // SAFETY: the call returns a new descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(checked(libc::socket(family, kind | libc::SOCK_CLOEXEC, 0))?)) }
}

#[expect(unsafe_code)]
pub(super) fn set_option(socket: &OwnedFd, level: i32, name: i32, value: &[u8]) -> io::Result<()> {
    // SAFETY: the kernel copies this many bytes.
    checked(unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), value.len() as u32)
    })
    .map(drop)
}

/// The first number of an option at the level `SOL_SOCKET`.
#[expect(unsafe_code)]
pub(super) fn option(socket: &OwnedFd, name: i32) -> io::Result<i32> {
    let mut value = 0_i32;
    let mut length = size_of_val(&value) as u32;
    // SAFETY: the kernel writes at most `length` bytes.
    checked(unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, (&raw mut value).cast(), &mut length)
    })?;
    Ok(value)
}

/// What [`Caller::socket_id`] gives for the same socket.
pub(super) fn id_of(socket: &OwnedFd) -> io::Result<u64> {
    Ok(rustix::fs::fstat(socket)?.st_ino)
}

/// Makes a call that must not hold the broker up, on a socket that a command shares.
pub(super) fn without_blocking<T>(socket: &OwnedFd, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let flags = rustix::fs::fcntl_getfl(socket)?;
    if flags.contains(OFlags::NONBLOCK) {
        return call();
    }
    rustix::fs::fcntl_setfl(socket, flags | OFlags::NONBLOCK)?;
    let result = call();
    rustix::fs::fcntl_setfl(socket, flags)?;
    result
}
