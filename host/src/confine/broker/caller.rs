//! The thread that waits for the broker's answer: its memory, descriptors and folders.

use std::{
    ffi::{CStr, OsStr},
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{
            ffi::OsStrExt,
            fs::{FileExt, FileTypeExt, MetadataExt},
        },
    },
    path::{Path, PathBuf},
};

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use rustix::{
    fs::{Mode, OFlags},
    io::Errno,
    process::{self, Pid, PidfdFlags, PidfdGetfdFlags},
};

use crate::confine::checked;

pub(super) struct Caller<'a> {
    listener: &'a OwnedFd,
    call_id: u64,
    thread_id: u32,
}

/// What is known of the signals that wait for a caller, and that it does not block.
pub(super) struct PendingSignals {
    /// There is one that no other thread can take.
    pub is_certain: bool,
    /// There is one with a handler, and the kernel prefers this thread for it.
    pub is_caught: bool,
}

impl<'a> Caller<'a> {
    pub(super) fn new(listener: &'a OwnedFd, call: &libc::seccomp_notif) -> Self {
        Self { listener, call_id: call.id, thread_id: call.pid }
    }

    #[expect(unsafe_code)]
    pub(super) fn is_waiting(&self) -> bool {
        // SAFETY: this ioctl reads a call's id.
        unsafe {
            libc::ioctl(self.listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &self.call_id) == 0
        }
    }

    #[expect(unsafe_code)]
    pub(super) fn answer(&self, errno: i32, flags: u32) {
        let answer = libc::seccomp_notif_resp { id: self.call_id, val: 0, error: -errno, flags };
        // SAFETY: this ioctl reads a `seccomp_notif_resp`. It fails only if the caller has died.
        unsafe { libc::ioctl(self.listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) };
    }

    /// Makes a copy of `file` the result of the call.
    #[expect(unsafe_code)]
    pub(super) fn answer_with(&self, file: &OwnedFd, closes_on_exec: bool) -> io::Result<()> {
        let request = libc::seccomp_notif_addfd {
            id: self.call_id,
            flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: if closes_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: this ioctl reads a `seccomp_notif_addfd`.
        checked(unsafe { libc::ioctl(self.listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &request) })
            .map(drop)
    }

    #[expect(unsafe_code)]
    pub(super) fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        if let Ok(memory) = File::open(self.entry("mem")) {
            return Ok(memory.read_exact_at(bytes, address).map_err(|_| Errno::FAULT)?);
        }
        // That file is root's if the caller is not dumpable. Older containers refuse this other way.
        let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let remote = libc::iovec { iov_base: address as *mut _, iov_len: bytes.len() };
        // SAFETY: `local` describes a live, exclusive slice, and `remote` is in another process.
        let count = unsafe { libc::process_vm_readv(self.thread_id as i32, &local, 1, &remote, 1, 0) };
        if checked(count as i64)? as usize == bytes.len() { Ok(()) } else { Err(Errno::FAULT.into()) }
    }

    /// Landlock keeps `/proc` read-only, so this cannot go the way of [`Caller::read`].
    #[expect(unsafe_code)]
    pub(super) fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let local = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let remote = libc::iovec { iov_base: address as *mut _, iov_len: bytes.len() };
        // SAFETY: `local` describes a live slice, which is only read, and `remote` is in another process.
        checked(unsafe { libc::process_vm_writev(self.thread_id as i32, &local, 1, &remote, 1, 0) } as i64)
            .map(drop)
    }

    /// A handle on what a descriptor leads to. It can neither read nor write.
    pub(super) fn descriptor(&self, number: i32) -> io::Result<OwnedFd> {
        let link = if number == AT_FDCWD { "cwd".into() } else { format!("fd/{number}") };
        rustix::fs::open(self.entry(link), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            .map_err(|_| Errno::BADF.into())
    }

    /// The inode of one of its sockets.
    pub(super) fn socket_id(&self, number: i32) -> io::Result<u64> {
        let found = fs::metadata(self.entry(format!("fd/{number}"))).map_err(|_| Errno::BADF)?;
        if found.file_type().is_socket() { Ok(found.ino()) } else { Err(Errno::NOTSOCK.into()) }
    }

    /// A real copy of a descriptor. Docker's own filter refuses this.
    pub(super) fn duplicate(&self, number: i32) -> io::Result<OwnedFd> {
        let id = Pid::from_raw(self.status()?.number("Tgid:", 10)? as i32).ok_or(Errno::SRCH)?;
        Ok(process::pidfd_getfd(
            process::pidfd_open(id, PidfdFlags::empty())?,
            number,
            PidfdGetfdFlags::empty(),
        )?)
    }

    pub(super) fn umask(&self) -> io::Result<u32> {
        Ok(self.status()?.number("Umask:", 8)? as u32)
    }

    pub(super) fn pending_signals(&self) -> io::Result<PendingSignals> {
        let status = self.status()?;
        let unblocked = !status.number("SigBlk:", 16)?;
        let own = status.number("SigPnd:", 16)? & unblocked;
        let is_main = status.number("Tgid:", 10)? == u64::from(self.thread_id);
        let shared = if is_main { status.number("ShdPnd:", 16)? & unblocked } else { 0 };
        Ok(PendingSignals {
            is_certain: own != 0 || shared != 0 && status.number("Threads:", 10)? == 1,
            is_caught: (own | shared) & status.number("SigCgt:", 16)? != 0,
        })
    }

    /// A handle on the file whose path lies at `address`, as a call with `folder` and `flags` would find it.
    pub(super) fn path(&self, folder: i32, address: u64, flags: i32) -> io::Result<OwnedFd> {
        let mut bytes = [0; libc::PATH_MAX as usize];
        let count = File::open(self.entry("mem"))?.read_at(&mut bytes, address).map_err(|_| Errno::FAULT)?;
        let text = CStr::from_bytes_until_nul(&bytes[..count]).map_err(|_| Errno::NAMETOOLONG)?;
        if text.is_empty() && flags & AT_EMPTY_PATH != 0 {
            return self.descriptor(folder);
        }
        self.open(folder, Path::new(OsStr::from_bytes(text.to_bytes())), flags)
    }

    pub(super) fn open(&self, folder: i32, path: &Path, flags: i32) -> io::Result<OwnedFd> {
        let mut how = OFlags::PATH | OFlags::CLOEXEC;
        how.set(OFlags::NOFOLLOW, flags & AT_SYMLINK_NOFOLLOW != 0);
        if path.is_absolute() {
            return Ok(rustix::fs::open(self.translate(path), how, Mode::empty())?);
        }
        Ok(rustix::fs::openat(self.descriptor(folder)?, path, how, Mode::empty())?)
    }

    /// What the caller means by `path`. Programs name a file that they hold open by way of `/proc/self`.
    pub(super) fn translate(&self, path: &Path) -> PathBuf {
        path.strip_prefix("/proc/self").map_or_else(|_| path.to_owned(), |own| self.entry(own))
    }

    fn status(&self) -> io::Result<Status> {
        Ok(Status(String::from_utf8_lossy(&fs::read(self.entry("status"))?).into_owned()))
    }

    fn entry(&self, name: impl AsRef<Path>) -> PathBuf {
        Path::new("/proc").join(self.thread_id.to_string()).join(name)
    }
}

/// The text of `/proc/ID/status`.
struct Status(String);

impl Status {
    fn number(&self, name: &str, radix: u32) -> io::Result<u64> {
        let parse = |line: &str| u64::from_str_radix(line.strip_prefix(name)?.trim(), radix).ok();
        Ok(self.0.lines().find_map(parse).ok_or(Errno::SRCH)?)
    }
}

/// The path by which this process reaches the very file of a handle.
pub(super) fn path_of(handle: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
}
