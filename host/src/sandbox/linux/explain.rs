//! Recognises the sandbox's own refusals in a failed command's output.
//!
//! The kernel tells only the command that was refused, so its error message is all there is to go on.

use std::{os::unix::fs::FileTypeExt, path::Path};

use turnhost_contracts::SandboxLevel;

use super::resource_limits::{ResourceLimits, file_limit_note};
use crate::{
    confine::layout::{DEVICES, Layout, TMP, covers},
    paths,
    sandbox::{
        Spec,
        errors::{NO_NETWORK, seems_offline},
        short_tmp::TmpLink,
        warnings::about_git,
    },
};

const REFUSED: [&str; 4] =
    ["permission denied", "operation not permitted", "read-only file system", "eacces"];
const MISSING: [&str; 4] = ["no such file", "not found", "enoent", "nonexistent"];
const TOO_LARGE: [&str; 3] = ["file too large", "file size limit exceeded", "keep size mode is unsupported"];
const SHARED_MEMORY: [&str; 6] =
    ["/dev/shm", "semlock", "sem_open", "shm_open", "shared_memory", "shared memory"];
const TERMINALS: [&str; 4] = ["/dev/ptmx", "openpty", "out of pty", "pseudo-terminal"];

/// What programs say when they miss something at either level, and what to do.
const MISSING_FEATURES: [(&[&str], &str); 2] = [
    (
        &["socket type not supported", "esocktnosupport"],
        "This sandbox has no Unix datagram sockets, and at the `reduced` level no abstract ones. Use a stream socket \
         with a path in $TMPDIR.",
    ),
    (
        &[
            "no usable sandbox",
            "without --no-sandbox",
            "failed to move to new namespace",
            "suid sandbox helper",
        ],
        "A browser cannot make its own sandbox inside this one. Start it with --no-sandbox.",
    ),
];

const NO_SHARED_MEMORY: &str = "The sandbox's `reduced` level closes /dev/shm, which locks and queues between processes \
    need. Use threads, or a browser's --disable-dev-shm-usage. The user can add /dev/shm to the setting \
    `sandbox.writable`, or enable the `full` level.";
const NO_TERMINALS: &str =
    "The sandbox's `reduced` level has no terminals. Use pipes. The user can enable the `full` level.";
const ONLY_TCP: &str = "That loopback has only TCP, unless the user enables the `full` level.";
const OUTSIDE_SOCKET: &str = "Commands reach only the sockets that this session's own commands listen on.";

const READ_ONLY: &str =
    "The sandbox keeps that path read-only. The user can add it to the setting `sandbox.writable`.";
const OUTSIDE: &str = "That path is outside the sandbox. Use $TMPDIR for temporary files. The user can add the path \
                       to the setting `sandbox.readable` or `sandbox.writable`.";

/// Whether a real path that has no grant lies in a `/tmp` that the sandbox cannot have for itself.
pub(super) fn is_in_closed_tmp(spec: &Spec, real: &Path) -> bool {
    spec.level == SandboxLevel::Reduced && real.starts_with(TMP)
}

pub(super) fn closed_tmp(spec: &Spec) -> String {
    // A file tool may ask before any command has started.
    let _link = TmpLink::new(spec);
    format!(
        "The machine's /tmp is outside the sandbox. Use $TMPDIR, which is {}, in commands and in file tools. The user \
         can add a path to the setting `sandbox.readable` or `sandbox.writable`.",
        spec.short_tmp().display()
    )
}

pub(super) fn explain(spec: &Spec, layout: &Layout, output: &str) -> Option<String> {
    let lowered = output.to_lowercase();
    if mentions(&lowered, &TOO_LARGE) {
        return ResourceLimits::new(spec).file_mib.map(file_limit_note);
    }
    if spec.level == SandboxLevel::None {
        return None;
    }
    let is_reduced = spec.level == SandboxLevel::Reduced;
    if is_reduced
        && mentions(&lowered, &SHARED_MEMORY)
        && mentions(&lowered, &REFUSED)
        && !covers(&layout.writable, Path::new("/dev/shm"))
    {
        return Some(NO_SHARED_MEMORY.into());
    }
    if let Some((_, hint)) = MISSING_FEATURES.iter().find(|(signs, _)| mentions(&lowered, signs)) {
        return Some((*hint).into());
    }
    if is_reduced && mentions(&lowered, &TERMINALS) {
        return Some(NO_TERMINALS.into());
    }
    if seems_offline(&lowered) {
        return Some(if is_reduced { format!("{NO_NETWORK} {ONLY_TCP}") } else { NO_NETWORK.into() });
    }
    if spec.preexisting
        && mentions(&lowered, &["not a git repository", "/.git': permission denied"])
        && let Ok(Some(remedy)) = about_git(spec)
    {
        return Some(format!("Tell the user that {remedy}."));
    }
    output.lines().rev().find_map(|line| explain_line(spec, layout, line))
}

fn explain_line(spec: &Spec, layout: &Layout, line: &str) -> Option<String> {
    let lowered = line.to_lowercase();
    let refused = mentions(&lowered, &REFUSED);
    if !layout.frozen.is_empty()
        && line.contains(".git")
        && mentions(&lowered, &["read-only file", "resource busy"])
    {
        return Some(
            "The sandbox protects the repository's hooks and settings, and keeps `.git` in place.".into(),
        );
    }
    if !refused && !mentions(&lowered, &MISSING) && !lowered.contains("connect") {
        return None;
    }
    // An error message often starts with the program's own path.
    let message =
        line.split_once(": ").filter(|(program, _)| !program.contains(' ')).map_or(line, |(_, rest)| rest);
    let words =
        message.split(|character: char| character.is_whitespace() || "'\"`‘’:,()".contains(character));
    words.filter(|word| word.starts_with('/') || word.starts_with("../")).find_map(|word| {
        let path = paths::resolve(&spec.workspace, Path::new(word)).ok()?.real;
        let is_in_own_tmp = layout.lasting_tmp.is_some()
            && path
                .ancestors()
                .any(|entry| entry.parent() == Some(Path::new(TMP)) && !layout.has_anything_in(entry));
        let is_own = is_in_own_tmp
            || path.starts_with("/proc")
            || DEVICES.iter().any(|device| path == Path::new(device));
        if path.metadata().is_ok_and(|found| found.file_type().is_socket()) {
            Some(OUTSIDE_SOCKET.into())
        } else if is_own || !refused && !mentions(&lowered, &MISSING) || covers(&layout.writable, &path) {
            None
        } else if spec.protected.iter().any(|protected| path.starts_with(paths::real(protected))) {
            Some("The sandbox never lets commands reach turnhost's own files.".into())
        } else if covers(&layout.readable, &path) {
            refused.then(|| READ_ONLY.into())
        } else if is_in_closed_tmp(spec, &path) {
            (refused || path.parent() == Some(Path::new(TMP))).then(|| closed_tmp(spec))
        } else {
            // At the `full` level, what is outside seems not to exist.
            let hidden = path.exists()
                || path.parent().is_some_and(|parent| parent.exists() && parent.parent().is_some());
            (refused || spec.level == SandboxLevel::Full && hidden).then(|| OUTSIDE.into())
        }
    })
}

fn mentions(text: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| text.contains(phrase))
}
