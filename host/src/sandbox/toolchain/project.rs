//! What the workspace says about toolchains: its virtual environments, and the settings in the folders above it.

use std::{
    io,
    path::{Path, PathBuf},
};

use turnhost_contracts::SandboxLevel;

use super::{
    managers,
    secrets::{Check, Inspector},
};
use crate::{paths, sandbox::Spec};

/// Files that choose a version for all the folders beneath them.
const VERSION_FILES: &str = ".tool-versions .python-version .node-version .nvmrc .ruby-version .java-version \
                             .go-version .sdkmanrc rust-toolchain rust-toolchain.toml mise.toml .mise.toml";

/// Cargo stops if it finds one of these above, and cannot read it.
const CARGO_FILES: &str = ".cargo/config.toml .cargo/config";

/// The folders in which virtual environments are looked for. Most lie in the first few.
const FOLDERS_MAX: usize = 256;

#[derive(Default)]
pub(super) struct SettingsAbove {
    pub readable: Vec<PathBuf>,
    /// Those that may hold a secret.
    withheld: Vec<PathBuf>,
}

pub(super) fn settings_above(spec: &Spec, inspector: &mut Inspector) -> io::Result<SettingsAbove> {
    let mut found = SettingsAbove::default();
    // At the `full` level they are absent, and the sandbox's home has a copy of the user's.
    let cargo = CARGO_FILES.split(' ').filter(|_| spec.level == SandboxLevel::Reduced);
    for folder in spec.workspace.ancestors().skip(1) {
        for name in VERSION_FILES.split(' ').chain(cargo.clone()) {
            let file = folder.join(name);
            if !file.is_file() {
                continue;
            }
            // In the home it may be a link into a repository of dotfiles. Elsewhere an earlier run may have made one.
            let real = paths::real(&file);
            let is_home = || spec.host.get("HOME").is_some_and(|home| paths::real(home.as_ref()) == folder);
            let is_settings = real == file || real.file_name() == file.file_name() && is_home();
            if is_settings && inspector.is_harmless(&real, Check::Everything)? {
                found.readable.push(file);
            } else {
                found.withheld.push(file);
            }
        }
    }
    Ok(found)
}

/// The interpreter of each virtual environment in the workspace or in a folder of it, as a link to outside.
///
/// A command may have made any of them.
fn interpreters(spec: &Spec) -> io::Result<Vec<(PathBuf, PathBuf)>> {
    let changeable = spec.changeable();
    let entries = paths::entries(&spec.workspace)?;
    let folders = entries.iter().filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_file()));
    let mut candidates = vec![spec.workspace.join(".venv")];
    for folder in folders.take(FOLDERS_MAX).map(|entry| entry.path()) {
        candidates.extend([folder.join(".venv"), folder]);
    }
    candidates.sort();
    candidates.dedup();
    let mut found = Vec::new();
    for environment in candidates.into_iter().filter(|folder| folder.join("pyvenv.cfg").is_file()) {
        let Ok(resolved) = paths::resolve_own(&environment.join("bin/python")) else { continue };
        let last_own = resolved.links.iter().rfind(|(link, _)| paths::within(link, &changeable));
        let outside = last_own.map(|(link, target)| link.with_file_name(target));
        // The link may have been one to a folder on the way.
        let outside = outside.filter(|path| paths::real(path) == resolved.real).unwrap_or(resolved.real);
        if outside.is_file() && !paths::within(&paths::real(&outside), &changeable) {
            found.push((environment, outside));
        }
    }
    Ok(found)
}

/// Those interpreters that a version manager has installed. No other such link is followed.
pub(super) fn managed_interpreters(spec: &Spec) -> io::Result<Vec<PathBuf>> {
    let mut found: Vec<_> = interpreters(spec)?.into_iter().map(|(_, interpreter)| interpreter).collect();
    if !found.is_empty() {
        let folders: Vec<_> =
            managers::installation_folders(&spec.host).iter().map(|f| paths::real(f)).collect();
        let is_managed = |path: &Path| paths::within(path, &folders);
        found.retain(|link| {
            let real = paths::real(link);
            let is_python = real.parent().is_some_and(|bin| bin.ends_with("bin"))
                && ["python", "pypy"].iter().any(|name| super::name_of(&real).starts_with(name));
            is_python && is_managed(&real)
        });
        // The folder of a link on the way is not the manager's to give.
        for link in &mut found {
            if !link.parent().is_some_and(|folder| is_managed(&paths::real(folder))) {
                *link = paths::real(link);
            }
        }
    }
    Ok(found)
}

/// What would make a toolchain fail inside, or quietly choose another version. This blocks.
pub(in crate::sandbox) fn warnings(spec: &Spec) -> io::Result<Vec<String>> {
    let allowed: Vec<_> = spec
        .allowances
        .readable
        .iter()
        .chain(&spec.allowances.writable)
        .map(|path| paths::real(path))
        .collect();
    let is_closed = |path: &Path| {
        let real = paths::real(path);
        !real.starts_with("/usr") && !real.starts_with("/nix/store") && !paths::within(&real, &allowed)
    };
    let withheld = settings_above(spec, &mut Inspector::new(spec))?.withheld;
    let word = |file: &PathBuf| {
        format!(
            "{} may hold a secret, so commands cannot read it, and the toolchain that it is for may fail or use \
             another version; add the file to the setting `sandbox.readable` if they may",
            file.display()
        )
    };
    let mut warnings: Vec<_> = withheld.iter().filter(|file| is_closed(file)).map(word).collect();

    let mut environments = interpreters(spec)?;
    environments.retain(|(_, interpreter)| is_closed(interpreter));
    if !environments.is_empty() {
        let readable: Vec<_> = super::readable(spec)?.iter().map(|path| paths::real(path)).collect();
        environments.retain(|(_, interpreter)| !paths::within(&paths::real(interpreter), &readable));
    }
    warnings.extend(environments.iter().map(|(environment, interpreter)| {
        format!(
            "the virtual environment {} runs {}, which is outside the sandbox, so a command will fail or rebuild it; \
             put that Python on PATH, or add its installation to the setting `sandbox.readable`",
            environment.display(),
            paths::real(interpreter).display()
        )
    }));
    Ok(warnings)
}
