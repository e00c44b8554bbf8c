//! Makes the `full` level's `/etc/passwd`, since Java, SSH and others look for the home there and not in `HOME`.

use std::{io, path::Path};

use crate::{paths, sandbox::Spec};

pub(super) const FILE: &str = "/etc/passwd";

/// The machine's accounts, with the sandbox's home as this user's.
pub(super) fn text(spec: &Spec) -> io::Result<String> {
    let machine = paths::read_start(Path::new(FILE), u64::MAX)?;
    let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let (user, group, home) = (user.to_string(), group.to_string(), spec.home().display().to_string());
    let machine = String::from_utf8_lossy(&machine);
    let mut accounts: Vec<Vec<&str>> = machine.lines().map(|line| line.split(':').collect()).collect();
    let is_own = |fields: &Vec<&str>| fields.len() == 7 && fields[2] == user;
    // The account may come from a directory service, which commands cannot ask.
    if !accounts.iter().any(is_own) {
        accounts.push(vec![spec.host.get("USER").unwrap_or("user"), "x", &user, &group, "", "/", "/bin/sh"]);
    }
    if !home.contains([':', '\n']) {
        accounts.iter_mut().filter(|fields| is_own(fields)).for_each(|fields| fields[5] = &home);
    }
    Ok(accounts.iter().map(|fields| fields.join(":") + "\n").collect())
}
