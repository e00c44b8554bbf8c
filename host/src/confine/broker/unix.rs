//! Tells the sandbox's own socket files from those of outside processes, which Landlock does only from version 9.

use std::{
    collections::BTreeSet,
    fs, io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use libc::{AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use rustix::{
    event::{PollFd, PollFlags, Timespec},
    fs::{Mode, Stat},
    io::Errno,
    net::SocketFlags,
    process,
};

use super::{
    caller::{Caller, path_of},
    descriptor_share,
    socket_calls::{Address, id_of, new_socket, option},
};
use crate::confine::layout::covers;

#[derive(Default)]
pub(super) struct SocketFiles(Vec<SocketFile>);

struct SocketFile {
    socket_id: u64,
    /// Keeps the inode's number from being used again.
    handle: OwnedFd,
    stat: Stat,
    /// Whether a connection through it has been seen to arrive. Until then a command may have swapped it.
    is_own: bool,
}

impl SocketFiles {
    pub(super) fn bind(
        &mut self,
        caller: &Caller,
        socket: &OwnedFd,
        path: &Path,
        writable: &BTreeSet<PathBuf>,
    ) -> io::Result<()> {
        // The file gets the socket's mode.
        rustix::fs::fchmod(socket, Mode::from_raw_mode(0o777 & !caller.umask()?))?;
        // The socket remembers the path as it was given. The supervisor has no other use for its current folder.
        if path.is_relative() {
            process::fchdir(caller.descriptor(AT_FDCWD)?)?;
        }
        let bound = Address::of_path(&caller.translate(path)).bind(socket);
        process::chdir("/")?;
        bound?;
        let handle = caller.open(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW)?;
        if !covers(writable, &fs::read_link(path_of(&handle))?) {
            return Err(Errno::ACCESS.into());
        }
        // Deleted files are forgotten first, and then the oldest.
        if self.0.len() >= descriptor_share() {
            let is_deleted =
                |file: &SocketFile| rustix::fs::fstat(&file.handle).is_ok_and(|now| now.st_nlink == 0);
            self.0.remove(self.0.iter().position(is_deleted).unwrap_or(0));
        }
        let stat = rustix::fs::fstat(&handle)?;
        self.0.push(SocketFile { socket_id: id_of(socket)?, handle, stat, is_own: false });
        Ok(())
    }

    pub(super) fn has_bound(&self, socket_id: u64) -> bool {
        self.0.iter().any(|file| file.socket_id == socket_id)
    }

    /// Listens, and proves with one empty connection that the file leads to this socket.
    pub(super) fn listen(&mut self, socket: &OwnedFd, backlog: i32) -> io::Result<()> {
        let socket_id = id_of(socket)?;
        let file = self.0.iter_mut().rfind(|file| file.socket_id == socket_id).ok_or(Errno::INVAL)?;
        rustix::net::listen(socket, backlog)?;
        if file.is_own {
            return Ok(());
        }
        let probe = new_socket(libc::AF_UNIX, option(socket, libc::SO_TYPE)? | libc::SOCK_NONBLOCK)?;
        Address::of_path(&path_of(&file.handle)).connect(&probe)?;
        // The peer of a connection is the process that called `listen`.
        let is_peer = option(&probe, libc::SO_PEERCRED)? == process::getpid().as_raw_pid();
        let mut polled = [PollFd::new(socket, PollFlags::IN)];
        if !is_peer || rustix::event::poll(&mut polled, Some(&Timespec::default()))? == 0 {
            return Err(Errno::ACCESS.into());
        }
        rustix::net::accept_with(socket, SocketFlags::CLOEXEC)?;
        file.is_own = true;
        Ok(())
    }

    /// A handle on the file at `path`, if one of the sandbox's own sockets has listened on it.
    pub(super) fn find(&self, caller: &Caller, path: &Path) -> io::Result<OwnedFd> {
        let handle = caller.open(AT_FDCWD, path, 0)?;
        let found = rustix::fs::fstat(&handle)?;
        let is_same =
            |file: &SocketFile| (file.stat.st_dev, file.stat.st_ino) == (found.st_dev, found.st_ino);
        // Any other looks like a file that a dead server left, which is what it mostly is.
        if self.0.iter().any(|file| file.is_own && is_same(file)) {
            Ok(handle)
        } else {
            Err(Errno::CONNREFUSED.into())
        }
    }
}
