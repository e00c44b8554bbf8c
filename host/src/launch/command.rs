//! Turns a manifest's command into one that works in the jail, where nothing is searched for or started, or in an image.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use crate::{
    jail::{WorkerProgram, venv},
    process::search::{self, is_executable},
};

/// The command with absolute paths. It may read `readable`, and the files that its arguments name.
pub(super) fn resolve(
    program: &str,
    arguments: &[String],
    readable: Vec<PathBuf>,
    folder: &Path,
    search_path: &OsStr,
) -> Result<WorkerProgram, String> {
    let found = if program.contains(std::path::is_separator) {
        Some(folder.join(program)).filter(|path| is_executable(path))
    } else {
        search::find(program, search_path).find_map(|path| behind_shim(path, search_path))
    };
    let program = found.and_then(|path| real_program(&path)).ok_or_else(|| not_found(program))?;
    with_arguments(program.into(), arguments, readable, |_| true, folder)
}

/// Follows links, but not out of a virtual environment.
fn real_program(path: &Path) -> Option<PathBuf> {
    match venv::environment_of(path) {
        Some(_) => Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?)),
        None => path.canonicalize().ok(),
    }
}

/// As [`resolve`], but only relative paths name the host's files. Absolute ones, and a program's bare name, are the image's.
pub(super) fn resolve_for_image(
    program: &str,
    arguments: &[String],
    mut readable: Vec<PathBuf>,
    folder: &Path,
) -> Result<WorkerProgram, String> {
    let is_own = |word: &str| Path::new(word).is_relative();
    if !program.contains(std::path::is_separator) || !is_own(program) {
        return with_arguments(program.into(), arguments, readable, is_own, folder);
    }
    let own = folder.join(program).canonicalize().ok().filter(|path| is_executable(path));
    let own = own.ok_or_else(|| not_found(program))?;
    readable.push(own.clone());
    with_arguments(own.into(), arguments, readable, is_own, folder)
}

fn not_found(program: &str) -> String {
    format!("no executable {program} was found; install it, or correct `command` in the manifest")
}

/// `is_own` says whether an argument can name a file of the host's.
fn with_arguments(
    program: OsString,
    arguments: &[String],
    mut readable: Vec<PathBuf>,
    is_own: fn(&str) -> bool,
    folder: &Path,
) -> Result<WorkerProgram, String> {
    if let Some(missing) = readable.iter().find(|path| !path.exists()) {
        return Err(format!("{} does not exist; correct `readable` in the manifest", missing.display()));
    }
    let mut argv = vec![program];
    for argument in arguments {
        match folder.join(argument).canonicalize() {
            Ok(file) if file.is_file() && is_own(argument) => {
                argv.push(file.clone().into());
                readable.push(file);
            }
            Err(error) if argument.starts_with("./") || argument.starts_with("../") => {
                let file = folder.join(argument);
                return Err(format!(
                    "{} cannot be read: {error}; restore it, or choose another worker",
                    file.display()
                ));
            }
            _ => argv.push(argument.into()),
        }
    }
    Ok(WorkerProgram::Command { argv, readable })
}

/// The shims of pyenv, rbenv, asdf and mise start other programs, so their owner is asked for the real one.
fn behind_shim(path: PathBuf, search_path: &OsStr) -> Option<PathBuf> {
    if !search::is_shim(&path) {
        return Some(path);
    }
    let root = path.parent()?.parent()?;
    let owner = root.file_name()?.to_str()?.trim_start_matches('.');
    let owner = [root.join("bin").join(owner)]
        .into_iter()
        .filter(|path| is_executable(path))
        .chain(search::find(owner, search_path))
        .next()?;
    let root_variable = format!("{}_ROOT", owner.file_name()?.to_str()?.to_uppercase());
    let mut which = Command::new(owner);
    which.arg("which").arg(path.file_name()?).env("PATH", search_path).env(root_variable, root);
    // In a workspace, a version file could choose the program.
    let output = which.current_dir("/").stdin(Stdio::null()).output().ok()?;
    let real = PathBuf::from(String::from_utf8(output.stdout).ok()?.trim_end());
    (output.status.success() && is_executable(&real)).then_some(real)
}
