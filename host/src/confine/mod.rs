//! Linux's means of confinement, which the sandbox and the worker jail share.
//!
//! A process confines itself, and all that it starts inherits that. So the host starts a [`helper`] for it.

pub(crate) mod bpf;
pub(crate) mod broker;
pub(crate) mod helper;
pub(crate) mod landlock;
pub(crate) mod layout;
pub(crate) mod namespaces;
pub(crate) mod raw_paths;
pub(crate) mod seccomp;

use std::io;

use rustix::process::{Resource, Rlimit};

/// Lowers a limit for good. One that is lower already stays.
pub(crate) fn lower_limit(resource: Resource, max: u64) -> io::Result<()> {
    let value = Some(rustix::process::getrlimit(resource).current.map_or(max, |current| current.min(max)));
    Ok(rustix::process::setrlimit(resource, Rlimit { current: value, maximum: value })?)
}

/// Turns the result of a C call that reports failure as -1 into Rust's kind.
pub(crate) fn checked<T: Copy + Into<i64>>(result: T) -> io::Result<T> {
    if result.into() == -1 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Says which step of a set-up failed, since an errno alone does not.
pub(crate) fn step<T>(
    what: impl std::fmt::Display,
    result: Result<T, impl Into<io::Error>>,
) -> io::Result<T> {
    result.map_err(|error| io::Error::other(format!("cannot {what}: {}", error.into())))
}
