//! Makes the user's toolchains work inside a sandbox, without the credentials that lie beside them.
//!
//! A toolchain needs three things that confinement and a private home take away: its files ([`readable`]), the
//! variables by which it finds them ([`variables`]), and its settings ([`fill_home`]).

mod etc;
mod formats;
#[cfg(test)]
pub(crate) mod fuzz;
mod home;
mod installation;
mod java;
mod managers;
mod programs;
mod project;
mod secrets;
mod variables;

use std::{
    io,
    path::{Path, PathBuf},
};

pub(super) use self::{
    home::fill as fill_home,
    project::warnings,
    variables::{respell_for_go, variables},
};
use self::{programs::Programs, secrets::Inspector};
use super::Spec;
use crate::{paths, process::search, secret::Variables};

pub(super) fn search_path(host: &Variables) -> &str {
    host.get("PATH").unwrap_or(search::PATH_DEFAULT)
}

/// The user's own home, as the host was told it.
fn user_home(host: &Variables) -> Option<&Path> {
    host.get("HOME").map(Path::new).filter(|home| home.is_absolute())
}

/// The paths that commands must be able to read. Some may not exist. This blocks.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(super) fn readable(spec: &Spec) -> io::Result<Vec<PathBuf>> {
    let mut inspector = Inspector::new(spec);
    let programs = Programs::find(spec, &mut inspector)?;
    let mut found = programs.readable;
    found.extend(etc::readable(&programs.names, &mut inspector)?);
    found.extend(project::settings_above(spec, &mut inspector)?.readable);
    found.extend(home::browsers(spec)?.into_iter().map(|(_, folder)| folder));
    found.extend(variables::certificates(spec)?.into_iter().map(|(_, file)| file));
    let home = paths::real(user_home(&spec.host).unwrap_or(Path::new("/")));
    Ok(found.into_iter().filter(|path| !home.starts_with(paths::real(path))).collect())
}

/// The last part of a path, or nothing if that is not text.
fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Whether a list of words with spaces between them has `word`.
fn lists(list: &str, word: &str) -> bool {
    list.split(' ').any(|entry| entry == word)
}
