//! Tells the sandbox's own socket files from those of outside processes, which Landlock does only from version 9.

use std::{
    collections::BTreeSet,
    fs, io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use libc::{AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use rustix::{
    fs::{Mode, Stat},
    io::Errno,
    net::{AddressFamily, SocketFlags, sockopt},
    process,
};

use super::{
    caller::{Caller, path_of},
    descriptor_share,
    socket_calls::{Address, id_of, new_socket, option, without_blocking},
    unix_diag,
};
use crate::confine::layout::covers;

#[derive(Default)]
pub(super) struct SocketFiles(Vec<SocketFile>);

struct SocketFile {
    socket_id: u64,
    /// Keeps the inode's number from being used again.
    handle: OwnedFd,
    stat: Stat,
    /// Whether it is proven to be that socket's file. A command may have swapped it before the broker opened it.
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
        // A link to `/proc/self/cwd` must lead where it led for `bind`.
        let handle = bound.and_then(|()| caller.open(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW));
        process::chdir("/")?;
        let handle = handle?;
        if !covers(writable, &fs::read_link(path_of(&handle))?) {
            return Err(Errno::ACCESS.into());
        }
        self.remember(socket, handle)
    }

    /// `handle` is what lay at the socket's path just after it was bound.
    fn remember(&mut self, socket: &OwnedFd, handle: OwnedFd) -> io::Result<()> {
        let socket_id = id_of(socket)?;
        let stat = rustix::fs::fstat(&handle)?;
        let bound = unix_diag::bound_file(socket_id).filter(|bound| bound.device == stat.st_dev);
        if bound.as_ref().is_some_and(|bound| bound.inode != stat.st_ino as u32) {
            return Err(Errno::ACCESS.into());
        }
        // Deleted files are forgotten first, and then the oldest.
        if self.0.len() >= descriptor_share() {
            let is_deleted =
                |file: &SocketFile| rustix::fs::fstat(&file.handle).is_ok_and(|now| now.st_nlink == 0);
            self.0.remove(self.0.iter().position(is_deleted).unwrap_or(0));
        }
        self.0.push(SocketFile { socket_id, handle, stat, is_own: bound.is_some() });
        Ok(())
    }

    pub(super) fn has_bound(&self, socket_id: u64) -> bool {
        self.0.iter().any(|file| file.socket_id == socket_id)
    }

    /// Listens. If the kernel has not named the file, one empty connection proves that it leads to this socket.
    pub(super) fn listen(&mut self, socket: &OwnedFd, backlog: i32) -> io::Result<()> {
        let socket_id = id_of(socket)?;
        let file = self.0.iter_mut().rfind(|file| file.socket_id == socket_id).ok_or(Errno::INVAL)?;
        if file.is_own {
            return Ok(rustix::net::listen(socket, backlog)?);
        }
        // If the file leads to a listener already, that is another socket, which must not get the probe.
        if has_listener(&file.handle, socket)? {
            return Err(Errno::ACCESS.into());
        }
        rustix::net::listen(socket, backlog)?;
        let probe = new_socket(libc::AF_UNIX, option(socket, libc::SO_TYPE)? | libc::SOCK_NONBLOCK)?;
        Address::of_path(&path_of(&file.handle)).connect(&probe)?;
        // The peer of a connection is the process that called `listen`.
        if option(&probe, libc::SO_PEERCRED)? != process::getpid().as_raw_pid() {
            return Err(Errno::ACCESS.into());
        }
        // Another thread of the command's may have taken it.
        _ = without_blocking(socket, || Ok(rustix::net::accept_with(socket, SocketFlags::CLOEXEC)?));
        file.is_own = true;
        Ok(())
    }

    /// A handle on the file at `path`, if it is that of one of the sandbox's own sockets.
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

/// Finds out with a socket that is connected already, and so reaches nobody: the kernel looks for a listener first.
fn has_listener(file: &OwnedFd, like: &OwnedFd) -> io::Result<bool> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let pair = rustix::net::socketpair(AddressFamily::UNIX, sockopt::socket_type(like)?, flags, None)?;
    let result = Address::of_path(&path_of(file)).connect(&pair.0);
    Ok(!result.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused))
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use rustix::fs::OFlags;

    use super::*;

    #[test]
    fn a_swapped_file_is_refused_untouched_whether_or_not_the_kernel_names_the_right_one() {
        let folder = tempfile::tempdir().unwrap();
        let other = UnixListener::bind(folder.path().join("other")).unwrap();
        let own = new_socket(libc::AF_UNIX, libc::SOCK_STREAM).unwrap();
        Address::of_path(&folder.path().join("own")).bind(&own).unwrap();
        let socket_id = id_of(&own).unwrap();
        let open = |name| {
            rustix::fs::open(folder.path().join(name), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).unwrap()
        };
        let unnamed = |name| {
            let stat = rustix::fs::fstat(open(name)).unwrap();
            SocketFiles(vec![SocketFile { socket_id, handle: open(name), stat, is_own: false }])
        };

        let mut files = SocketFiles::default();
        assert!(files.remember(&own, open("other")).and_then(|()| files.listen(&own, 1)).is_err());
        assert!(unnamed("other").listen(&own, 1).is_err());
        let mut files = unnamed("own");
        files.listen(&own, 1).unwrap();
        assert!(files.0[0].is_own);
        // A kernel that answers at all names the file.
        if let Some(bound) = unix_diag::bound_file(socket_id) {
            assert_eq!(bound.inode, files.0[0].stat.st_ino as u32);
        }
        for listener in [other, own.into()] {
            listener.set_nonblocking(true).unwrap();
            assert_eq!(listener.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
        }
    }
}
