//! The `full` level's namespaces: its own processes, network and view of the files. A worker's jail uses one too.

use std::{
    ffi::{CStr, CString},
    fs::{self, File},
    io, mem,
    net::{Ipv4Addr, UdpSocket},
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, fs::symlink},
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags},
    mount::{self, MountFlags, MountPropagationFlags, UnmountFlags},
    process::{self, Pid, Signal, WaitOptions},
    thread::UnshareFlags,
};

use super::{
    checked,
    layout::{DEVICES, Layout, TMP},
    step,
};

/// Folders that the sandbox has to itself, in memory. A [`Layout::lasting_tmp`] covers the first.
pub(crate) const IN_MEMORY: [&str; 2] = [TMP, "/dev/shm"];
pub(crate) const TERMINALS: &str = "/dev/pts";

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

/// Returns in a child, which is process 1 of new namespaces. The caller only waits for it and then exits.
///
/// The new root is built on the folder `scratch`. Each of [`IN_MEMORY`] holds at most `memory_mib`.
#[expect(unsafe_code)]
pub(crate) fn enter(layout: &Layout, scratch: &Path, memory_mib: Option<u64>) -> io::Result<()> {
    unshare(UnshareFlags::NEWNS | UnshareFlags::NEWPID | UnshareFlags::NEWNET | UnshareFlags::NEWIPC)?;
    // SAFETY: a helper has only one thread at this point.
    if let Some(child) = Pid::from_raw(step("start process 1", checked(unsafe { libc::fork() }))?) {
        // However process 1 ends, the kernel reports it only when all others in the namespace are dead.
        let code = process::waitpid(Some(child), WaitOptions::empty()).map_or(1, |_| 0);
        // SAFETY: this only ends the process.
        unsafe { libc::_exit(code) }
    }
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    step("start the private loopback", raise_loopback())?;
    build_root(layout, scratch, memory_mib)
}

/// Covers `folder`, for this process alone, with a file system in memory that holds no more than this.
pub(crate) fn mount_fixed_size(folder: &Path, bytes: u64, files: u64) -> io::Result<()> {
    unshare(UnshareFlags::NEWNS)?;
    let options = CString::new(format!("mode=700,size={bytes},nr_inodes={files}"))?;
    let flags = MountFlags::NODEV | MountFlags::NOSUID;
    step("mount a folder", mount::mount("tmpfs", folder, "tmpfs", flags, options.as_c_str()))
}

/// Moves to new namespaces of these `kinds`, in a new user namespace that has only this user.
#[expect(unsafe_code)]
fn unshare(kinds: UnshareFlags) -> io::Result<()> {
    let user = process::geteuid().as_raw();
    let group = process::getegid().as_raw();
    // SAFETY: the table of descriptors is not among the things unshared.
    step("create namespaces", unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER | kinds) })?;
    let maps = [
        ("setgroups", "deny".into()),
        ("uid_map", format!("{user} {user} 1")),
        ("gid_map", format!("{group} {group} 1")),
    ];
    for (file, content) in maps {
        step("map the user into a namespace", fs::write(Path::new("/proc/self").join(file), content))?;
    }
    Ok(())
}

#[expect(unsafe_code)]
fn raise_loopback() -> io::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    // SAFETY: zeroes are a valid `ifreq`, which is what this ioctl reads.
    let result = unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    };
    checked(result).map(drop)
}

/// Moves to a root that holds only the layout. Read-only mounts guard modes and times, as Landlock cannot.
fn build_root(layout: &Layout, scratch: &Path, memory_mib: Option<u64>) -> io::Result<()> {
    let root = Root(scratch);
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    step("make mounts private", mount::mount_change("/", private))?;
    root.mount("tmpfs", "/", MountFlags::NODEV, c"mode=755")?;
    let size = memory_mib.map(|mib| format!(",size={mib}m")).unwrap_or_default();
    for folder in IN_MEMORY {
        root.mount("tmpfs", folder, MountFlags::NODEV, &CString::new(format!("mode=1777{size}"))?)?;
    }
    root.mount("devpts", TERMINALS, MountFlags::NOEXEC, c"newinstance,ptmxmode=666")?;
    let links = layout.links.iter().map(|(link, target)| (link.as_path(), target.as_path()));
    for (link, target) in
        DEVICE_LINKS.map(|(link, target)| (Path::new(link), Path::new(target))).into_iter().chain(links)
    {
        step(format_args!("link {}", link.display()), root.link(link, target))?;
    }
    for file in &layout.placeholders {
        step(format_args!("stand in for {}", file.display()), root.placeholder(file))?;
    }
    let read_only = DEVICES.iter().map(Path::new).chain(layout.readable.iter().map(PathBuf::as_path));
    let mut binds: Vec<(&Path, bool)> = read_only.map(|path| (path, false)).collect();
    binds.extend(layout.writable.union(&layout.pinned).map(|path| (path.as_path(), true)));
    binds.extend(layout.frozen.iter().map(|path| (path.as_path(), false)));
    // A mount hides what was mounted beneath it before.
    binds.sort();
    for (path, writable) in binds {
        step(format_args!("mount {}", path.display()), root.bind(path, writable))?;
    }
    for (file, text) in &layout.replaced {
        step(format_args!("replace {}", file.display()), root.replace(file, text))?;
    }
    root.mount("proc", "/proc", MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::RDONLY, c"")?;
    process::chdir(root.0)?;
    step("change the root", process::pivot_root(".", "."))?;
    step("let go of the old root", mount::unmount(".", UnmountFlags::DETACH))?;
    if let Some(folder) = &layout.lasting_tmp {
        step("mount /tmp", cover_tmp(folder))?;
    }
    step("make the root read-only", make_read_only(Path::new("/"), 0))
}

/// Mounts `folder` on [`TMP`], and then on top of that whatever the layout has there.
///
/// Commands chose what `folder` holds. So this comes after the change of root, when no link can lead out.
fn cover_tmp(folder: &Path) -> io::Result<()> {
    let mut covered = Vec::new();
    for entry in fs::read_dir(TMP)? {
        let path = entry?.path();
        let handle =
            rustix::fs::open(&path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        covered.push((path.symlink_metadata()?.file_type(), fs::read_link(&path).ok(), handle, path));
    }
    mount::mount_bind(folder, TMP)?;
    for (kind, link_target, handle, path) in covered {
        // Another session may have mounted on one that is right, and would lose that with it.
        let is_right =
            |found: fs::Metadata| found.file_type() == kind && fs::read_link(&path).ok() == link_target;
        if !path.symlink_metadata().is_ok_and(is_right) {
            _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
        }
        let made = match &link_target {
            Some(target) => symlink(target, &path),
            None if kind.is_dir() => fs::create_dir(&path),
            None => File::create_new(&path).map(drop),
        };
        match made {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ if link_target.is_some() => {}
            _ => mount::mount_bind_recursive(format!("/proc/self/fd/{}", handle.as_raw_fd()), &path)?,
        }
    }
    Ok(())
}

/// The folder in which the new root is put together.
struct Root<'a>(&'a Path);

impl Root<'_> {
    fn at(&self, path: &Path) -> PathBuf {
        self.0.join(path.strip_prefix("/").unwrap_or(path))
    }

    fn mount(&self, kind: &str, path: &str, flags: MountFlags, options: &CStr) -> io::Result<()> {
        let target = self.at(Path::new(path));
        fs::create_dir_all(&target)?;
        step(
            format_args!("mount {path}"),
            mount::mount(kind, target, kind, flags | MountFlags::NOSUID, options),
        )
    }

    fn link(&self, link: &Path, target: &Path) -> io::Result<()> {
        let link = self.at(link);
        link.parent().map_or(Ok(()), fs::create_dir_all)?;
        match symlink(target, link) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            linked => linked,
        }
    }

    /// It is a mount, so that it cannot be removed even from the sandbox's own `/tmp`.
    fn placeholder(&self, path: &Path) -> io::Result<()> {
        let target = self.at(path);
        target.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::create_new(&target)?;
        mount::mount_bind(&target, &target)?;
        make_read_only(&target, 0)
    }

    fn replace(&self, path: &Path, text: &str) -> io::Result<()> {
        let target = self.at(path);
        if !target.is_file() {
            return Ok(());
        }
        // The mounts that follow hide it.
        let source = self.at(&Path::new("/proc").join(path.file_name().unwrap_or_default()));
        fs::create_dir_all(self.at(Path::new("/proc")))?;
        fs::write(&source, text)?;
        mount::mount_bind(source, &target)?;
        make_read_only(&target, 0)
    }

    fn bind(&self, path: &Path, writable: bool) -> io::Result<()> {
        let target = self.at(path);
        if path.is_dir() {
            fs::create_dir_all(&target)?;
        } else if !target.exists() {
            target.parent().map_or(Ok(()), fs::create_dir_all)?;
            File::create_new(&target)?;
        }
        mount::mount_bind_recursive(path, &target)?;
        if writable { Ok(()) } else { make_read_only(&target, libc::AT_RECURSIVE) }
    }
}

#[expect(unsafe_code)]
fn make_read_only(mount: &Path, flags: i32) -> io::Result<()> {
    let path = CString::new(mount.as_os_str().as_bytes())?;
    let change =
        libc::mount_attr { attr_set: libc::MOUNT_ATTR_RDONLY, attr_clr: 0, propagation: 0, userns_fd: 0 };
    // SAFETY: both pointers are valid for the call, and the size is that of the structure.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            path.as_ptr(),
            flags,
            &change,
            size_of_val(&change),
        )
    };
    checked(result).map(drop)
}
