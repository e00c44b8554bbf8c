//! A set of sockets that does not keep them open, and that each leaves when its last descriptor closes.

use std::{
    collections::BTreeSet,
    fs, io,
    os::fd::{AsRawFd, OwnedFd},
};

use rustix::{
    event::epoll::{self, CreateFlags, EventData, EventFlags},
    io::Errno,
};

use super::socket_calls::id_of;

/// An epoll instance is such a set, and `/proc` lists it. Nothing waits on it.
pub(super) struct LiveSockets(OwnedFd);

impl LiveSockets {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    pub(super) fn insert(&self, socket: &OwnedFd) -> io::Result<()> {
        match epoll::add(&self.0, socket, EventData::new_u64(id_of(socket)?), EventFlags::empty()) {
            Err(Errno::EXIST) => Ok(()),
            added => Ok(added?),
        }
    }

    pub(super) fn ids(&self) -> io::Result<BTreeSet<u64>> {
        let listing = fs::read_to_string(format!("/proc/self/fdinfo/{}", self.0.as_raw_fd()))?;
        let id =
            |line: &str| u64::from_str_radix(line.split_once("data:")?.1.split_whitespace().next()?, 16).ok();
        Ok(listing.lines().filter_map(id).collect())
    }
}
