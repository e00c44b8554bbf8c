//! The errors of a sandbox that cannot start or stop, with their remedies.

use std::{fmt, io};

use turnhost_contracts::{Error, ErrorCode, SandboxLevel};

use crate::process::shortage;

pub(super) const NO_NETWORK: &str = "The sandbox reaches only its own loopback, and hosts that the setting allow_hosts or `allow_host` allows.";

const OFFLINE: [&str; 10] = [
    "tunnel failed",
    "403 from proxy",
    "network is unreachable",
    "could not resolve",
    "couldn't resolve",
    "name resolution",
    "name or service not known",
    "couldn't connect to server",
    "enetunreach",
    "eai_again",
];

/// Whether a command's output, in lower case, speaks of a missing network.
pub(super) fn seems_offline(lowered: &str) -> bool {
    OFFLINE.iter().any(|phrase| lowered.contains(phrase))
}

pub(super) fn unavailable(what: &str, error: io::Error) -> Error {
    Error::new(ErrorCode::SandboxUnavailable, format!("{what}: {error}")).caused_by(error)
}

pub(super) fn level_unavailable(level: SandboxLevel, cause: impl fmt::Display) -> Error {
    if shortage::is_shortage(&cause) {
        return Error::new(ErrorCode::SandboxUnavailable, cause.to_string());
    }
    let remedy = match level {
        SandboxLevel::Full | SandboxLevel::Reduced if !cfg!(target_os = "linux") => {
            "Leave the driver and the level unset, so that tools run in a container"
        }
        SandboxLevel::Full => {
            "Allow user namespaces (docs/sandbox.md has an AppArmor profile for Ubuntu), or set \
             TURNHOST_SANDBOX_LEVEL=reduced"
        }
        SandboxLevel::Reduced => {
            "Use Linux 5.19 or later with Landlock and seccomp enabled, or run inside a container or VM \
             with TURNHOST_PROFILE=contained"
        }
        _ => "Check that the workspace exists and that turnhost's home folder is writable",
    };
    let message = format!("the sandbox cannot start at the level `{level}`: {cause}. {remedy}");
    Error::new(ErrorCode::SandboxUnavailable, message)
}

pub(super) fn stopped() -> Error {
    Error::new(ErrorCode::SandboxUnavailable, "the sandbox has been stopped, and runs no more commands")
}

#[cfg(target_os = "linux")]
pub(super) fn unconfirmed() -> Error {
    let message = "cannot confirm that all of the sandbox's processes are dead; look for them with `ps`";
    Error::new(ErrorCode::SandboxUnavailable, message)
}
