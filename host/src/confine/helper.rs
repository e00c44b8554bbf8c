//! Helper processes: this same executable, started again and taken over before `main`.
//!
//! So a program that embeds the library needs neither a `turnhost` executable nor a call in its `main`.
//! Each kind of helper has a constructor of its own, which calls [`Helper::take_over`].

use std::{
    ffi::{CStr, OsStr, c_char, c_void},
    fs,
    io::{self, Write},
    mem,
    os::unix::{ffi::OsStrExt, process::CommandExt},
    process::Command,
    sync::LazyLock,
};

use turnhost_contracts::{Error, ErrorCode};

use super::{checked, step};
use crate::process::own_program::{EXECUTOR, LOADER};

/// The exit code of a helper that could not do its job.
const FAILED: i32 = 125;

/// Landlock and seccomp bind only the calling thread, so a helper that has another cannot confine itself.
pub(crate) const SECOND_THREAD: &str = "a library in this program starts a thread before `main`, and that thread \
                                        could not be confined; have the library start it later, or not at all";

static IN_EXECUTABLE: LazyLock<bool> = LazyLock::new(is_in_executable);

/// The only variable that a helper gets to read.
pub(crate) const PLAN_VARIABLE: &str = "TURNHOST_HELPER_PLAN";

/// A kind of helper.
#[derive(Clone, Copy)]
pub(crate) struct Helper {
    /// Its `argv[0]`. It ends in a slash, as no program's path can, so no ordinary start is taken for a helper's.
    pub name: &'static CStr,
}

impl Helper {
    pub(crate) fn command(self) -> Result<Command, Error> {
        if !*IN_EXECUTABLE {
            let message = "turnhost confines a process by starting its own executable again, which cannot work \
                           from a shared library or a setuid program; link it into an ordinary executable";
            return Err(Error::new(ErrorCode::SandboxUnavailable, message));
        }
        let mut command = Command::new("/proc/self/exe");
        let name = OsStr::from_bytes(self.name.to_bytes());
        command.arg0(name).env_clear();
        // An executor is started through the loader in its folder, which the kernel then takes for the executable.
        if is_named(EXECUTOR) && fs::read_link("/proc/self/exe").is_ok_and(|path| path.ends_with(LOADER)) {
            command.args(["--library-path", ".", "--argv0"]).arg(name).arg(format!("./{EXECUTOR}"));
        }
        // The executable may not load without it. The helper forgets it at once.
        command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
        Ok(command)
    }

    /// If this process is such a helper, runs `job` and exits. Otherwise it does nothing.
    ///
    /// `job` gets the value of [`PLAN_VARIABLE`], or the reason why the process cannot be confined.
    pub(crate) fn take_over(self, job: fn(io::Result<String>) -> io::Result<()>) {
        if own_name() == Some(self.name) && !is_privileged() {
            let plan = std::env::var(PLAN_VARIABLE).unwrap_or_default();
            exit_with(job(isolate().map(|()| plan)));
        }
    }

    /// As [`Helper::take_over`], for a helper that keeps its descriptors, may have threads and finds its own plan.
    pub(crate) fn take_over_unconfined(self, job: fn() -> io::Result<()>) {
        if own_name() == Some(self.name) && !is_privileged() {
            exit_with(job());
        }
    }
}

/// If this process was started from a file of this name, runs `job` and exits. Otherwise it does nothing.
pub(crate) fn take_over_as(file_name: &str, job: fn() -> io::Result<()>) {
    if is_named(file_name) && !is_privileged() {
        exit_with(job());
    }
}

fn is_named(file_name: &str) -> bool {
    own_name().and_then(|name| name.to_bytes().rsplit(|byte| *byte == b'/').next())
        == Some(file_name.as_bytes())
}

#[expect(unsafe_code)]
fn own_name() -> Option<&'static CStr> {
    // SAFETY: the C library has set the name to a C string that lives as long as the process, or to null.
    unsafe { program_invocation_name.as_ref().map(|first| CStr::from_ptr(first)) }
}

#[expect(unsafe_code)]
fn exit_with(result: io::Result<()>) -> ! {
    let code = match result {
        Ok(()) => 0,
        Err(error) => {
            _ = writeln!(io::stderr(), "{error}");
            FAILED
        }
    };
    // SAFETY: this only ends the process. Unlike `exit`, it runs no destructor of a program that never began.
    unsafe { libc::_exit(code) }
}

#[expect(unsafe_code)]
unsafe extern "C" {
    /// `argv[0]`. Both glibc and musl set it before constructors run, but only glibc passes them arguments.
    static program_invocation_name: *const c_char;
}

/// Gives up the variables, descriptors and session that a helper inherits.
#[expect(unsafe_code)]
fn isolate() -> io::Result<()> {
    if step("count threads", fs::read_dir("/proc/self/task"))?.count() > 1 {
        return Err(io::Error::other(SECOND_THREAD));
    }
    // SAFETY: there is no other thread, and nothing that runs from here on owns an inherited descriptor.
    let closed = unsafe {
        libc::clearenv();
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0)
    };
    step("close inherited descriptors", checked(closed))?;
    // A session of its own has no terminal, and gets none of the signals meant for the host's.
    rustix::process::setsid()?;
    Ok(())
}

/// Whether the process has rights that its caller lacks, so that its arguments must not be obeyed.
#[expect(unsafe_code)]
fn is_privileged() -> bool {
    // SAFETY: reading the auxiliary vector has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// Whether starting `/proc/self/exe` would run this library's constructors.
#[expect(unsafe_code)]
fn is_in_executable() -> bool {
    let object_of = |address: *const c_void| {
        // SAFETY: zeroes are a valid `Dl_info`, and `dladdr` only looks the address up. In a static
        // executable it finds nothing, which leaves both answers equal.
        unsafe {
            let mut found: libc::Dl_info = mem::zeroed();
            libc::dladdr(address, &mut found);
            found.dli_fbase
        }
    };
    // SAFETY: reading the auxiliary vector has no preconditions.
    let entry_point = unsafe { libc::getauxval(libc::AT_ENTRY) };
    !is_privileged()
        && object_of((&raw const IN_EXECUTABLE).cast()) == object_of(entry_point as *const c_void)
}
