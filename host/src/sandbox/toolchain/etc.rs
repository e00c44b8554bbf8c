//! Finds the parts of `/etc` that installed programs keep as their own.
//!
//! Root owns the secrets there, and needs no capability to read them. Even files that everyone can read may hold
//! tokens. So an entry must belong to a program that a user runs, and each of its files must pass a check.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
};

use super::{
    lists, name_of,
    secrets::{Check, Inspector},
};
use crate::paths;

/// Languages keep part of their library here, under names that hold a version.
const LIBRARIES: [&str; 5] = ["java", "ld-musl", "perl", "php", "python"];

/// Where a package has a folder of its own name.
const PACKAGE_FOLDERS: [&str; 2] = ["/usr/share", "/usr/lib"];

/// Where a service or an administrator's tool has a file of its own name.
const SERVICE_FOLDERS: [&str; 3] = ["/usr/sbin", "/etc/init.d", "/usr/lib/systemd/system"];

/// Programs whose settings are about the machine, or are where credentials usually are.
const CLOSED: &str = "apk apt cloud cni conda containers crontab dbus dnf docker dpkg environment hostname kernel \
                      kubernetes login mysql npm opt pacman pam passwd pip polkit rancher runit security ssh ssl sudo systemd yum zypp";

/// `programs` are the names on the user's `PATH`.
pub(super) fn readable(programs: &BTreeSet<String>, inspector: &mut Inspector) -> io::Result<Vec<PathBuf>> {
    let (packages, services) = (owners_in(&PACKAGE_FOLDERS)?, owners_in(&SERVICE_FOLDERS)?);
    let mut found = Vec::new();
    for entry in paths::entries(Path::new("/etc"))? {
        let path = entry.path();
        let name = name_of(&path);
        let owner = owner(name);
        // With no `PATH` there are no programs to look after.
        let is_installed = programs.contains(owner) || !programs.is_empty() && packages.contains(owner);
        let is_service = services.contains(owner) || services.contains(&format!("{owner}d"));
        if LIBRARIES.iter().any(|language| name.starts_with(language)) {
            found.extend(inspector.harmless_parts(&path, Check::Mode)?);
        } else if is_installed && !is_service && !owner.is_empty() && !lists(CLOSED, owner) {
            found.extend(inspector.harmless_parts(&path, Check::Everything)?);
        }
    }
    Ok(found)
}

fn owners_in(folders: &[&str]) -> io::Result<BTreeSet<String>> {
    let mut owners = BTreeSet::new();
    for folder in folders {
        let entries = paths::entries(Path::new(folder))?;
        owners.extend(entries.iter().map(|entry| owner(&entry.file_name().to_string_lossy()).to_owned()));
    }
    Ok(owners)
}

/// The program that a name such as `chromium.d`, `ImageMagick-6` or `wgetrc` belongs to.
fn owner(name: &str) -> &str {
    let stem = name.split(['.', '@']).next().unwrap_or(name);
    let stem = stem.trim_end_matches(|character: char| character.is_ascii_digit() || character == '-');
    stem.strip_suffix("rc").unwrap_or(stem)
}
