//! Remembers that the `full` level works, since trying it takes as long as all the rest of a run's start.
//!
//! A stale answer cannot weaken a sandbox: one that fails to confine itself runs no command, and removes the answer.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

/// Until the next boot, these decide whether a process may confine itself.
const CONDITIONS: [&str; 5] = [
    "/proc/sys/kernel/random/boot_id",
    "/proc/sys/kernel/unprivileged_userns_clone",
    "/proc/sys/kernel/apparmor_restrict_unprivileged_userns",
    "/proc/sys/user/max_user_namespaces",
    "/proc/self/attr/current",
];
/// So do these lines of the process's status.
const STATUS_FIELDS: [&str; 4] = ["Uid", "CapEff", "NoNewPrivs", "Seccomp"];
/// And the identity of these.
const OBJECTS: [&str; 4] = ["/proc/self/exe", "/proc/self/ns/user", "/proc/self/ns/mnt", "/"];

/// Whether the level has worked for a process in the same circumstances as this one.
pub(crate) fn full_has_worked(cache: &Path) -> bool {
    fs::read_to_string(file(cache)).is_ok_and(|then| circumstances().is_some_and(|now| now == then))
}

/// A cache that is missing or read-only keeps nothing.
pub(crate) fn set_full_works(cache: &Path, works: bool) {
    _ = match circumstances().filter(|_| works) {
        Some(now) => fs::write(file(cache), now),
        None => fs::remove_file(file(cache)),
    };
}

fn file(cache: &Path) -> PathBuf {
    cache.join("sandbox-probe-1")
}

fn circumstances() -> Option<String> {
    let mut text = String::new();
    let status = fs::read_to_string("/proc/self/status").ok()?;
    text.extend(
        status.split_inclusive('\n').filter(|line| STATUS_FIELDS.iter().any(|it| line.starts_with(it))),
    );
    text.extend(CONDITIONS.map(|path| format!("{path} {:?}\n", fs::read_to_string(path).ok())));
    for path in OBJECTS {
        let found = fs::metadata(path).ok()?;
        // Only a file's time says anything.
        let changed = if path == OBJECTS[0] { found.ctime() } else { 0 };
        text += &format!("{path} {} {} {changed}\n", found.dev(), found.ino());
    }
    Some(text)
}
