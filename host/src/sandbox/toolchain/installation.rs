//! Says which files belong with a program.

use std::{
    io,
    path::{Path, PathBuf},
};

use super::{
    lists,
    managers::SHIM_PARTS,
    name_of,
    secrets::{Check, Inspector, has_secret_name, is_closed_on_purpose},
};
use crate::{paths, process::search};

/// The parts of any prefix that hold code. Its top folder and the rest of `etc` are where tokens are kept.
const CODE: &str = "lib lib32 lib64 libexec include pyvenv.cfg etc/gitattributes ssl/cacert.pem ssl/cert.pem \
                    ssl/openssl.cnf";

/// Files by which an unpacked release is known.
const RELEASE_MARKS: &str = "LICENSE LICENSE.txt LICENSE.md COPYING NOTICE VERSION release";

/// The parts of a release that its user edits.
const SETTINGS: &str = "conf config ssl";

/// The parts of a release that it fills while it runs, with the user's tokens, URLs and data.
const STATE: &str = "conda-meta envs etc log logs pkgs var";

/// A larger file in a release's top folder is code or data, and no setting.
const SETTINGS_BYTES_MAX: u64 = 64 * 1024;

/// What belongs with the programs in the real folder `folder`. `is_named` says that a variable such as
/// `JAVA_HOME` names the installation.
pub(super) fn parts(
    folder: &Path,
    home: &Path,
    is_named: bool,
    inspector: &mut Inspector,
) -> io::Result<Vec<PathBuf>> {
    if let Some(modules) = folder.ancestors().filter(|above| above.ends_with("node_modules")).last() {
        return Ok(vec![modules.into()]);
    }
    let is_bin = lists("bin sbin shims", name_of(folder));
    let Some(top) = (if is_bin { folder.parent() } else { Some(folder) }).filter(|top| !is_shared(top, home))
    else {
        return Ok(Vec::new());
    };
    let join = |parts: &str| parts.split(' ').map(|part| top.join(part)).collect::<Vec<_>>();
    if folder.ends_with("shims") {
        return Ok(join(SHIM_PARTS));
    }
    // There, `share` is where every application keeps the user's data.
    if top.ends_with(".local") {
        return Ok(join(CODE));
    }
    let mut found = if is_bin { [join(CODE), join("bin share")].concat() } else { Vec::new() };
    if top.join("Cellar").is_dir() {
        found.extend(join("Cellar opt"));
    }
    if is_release(top, folder, home, is_named) && !has_checkouts(top)? {
        found.extend(release(top, inspector)?);
    }
    Ok(found)
}

/// Whether many unrelated things lie in `folder`.
pub(super) fn is_shared(folder: &Path, home: &Path) -> bool {
    home.starts_with(folder) || folder.starts_with("/usr")
}

/// Whether `top` is one product, unpacked. A checkout, an application's hidden folder and a folder that only
/// happens to have a `bin` hold the user's own files too.
fn is_release(top: &Path, programs: &Path, home: &Path, is_named: bool) -> bool {
    let name = name_of(top);
    let product = name.split(['-', '_', '@', '.']).next().unwrap_or(name);
    let is_number =
        |word: &str| word.trim_start_matches('v').starts_with(|first: char| first.is_ascii_digit());
    let is_version = name.split(['-', '_']).any(|word| is_number(word) && word.contains('.'));
    // An archive with no folder of its own leaves such files in `~/Downloads` or `/opt`.
    let may_be_stray = top == programs || top.parent().is_none_or(|above| home.starts_with(above));
    let has_mark = || !may_be_stray && RELEASE_MARKS.split(' ').any(|mark| top.join(mark).is_file());
    // Version managers are checkouts too, in hidden folders.
    let is_checkout = |above: &Path| !name_of(above).starts_with('.') && above.join(".git").exists();
    let is_in_checkout =
        || top.ancestors().take_while(|above| above.starts_with(home) && *above != home).any(is_checkout);
    let has_namesake = || {
        [name, product].iter().any(|name| search::is_executable(&programs.join(name))) && !is_in_checkout()
    };
    !name.starts_with('.')
        && !top.join(".git").exists()
        && (is_named || is_version || has_namesake() || has_mark() || top.join("conda-meta").is_dir())
}

fn has_checkouts(top: &Path) -> io::Result<bool> {
    Ok(paths::entries(top)?.iter().any(|entry| entry.path().join(".git").exists()))
}

/// All of a release that is harmless.
fn release(top: &Path, inspector: &mut Inspector) -> io::Result<Vec<PathBuf>> {
    let (mut found, mut is_whole) = (Vec::new(), true);
    for entry in paths::entries(top)? {
        let parts = part(&entry.path(), inspector)?;
        is_whole &= parts == [entry.path()];
        found.extend(parts);
    }
    Ok(if is_whole { vec![top.into()] } else { found })
}

/// What is harmless of an entry in an installation's top folder.
pub(super) fn part(path: &Path, inspector: &mut Inspector) -> io::Result<Vec<PathBuf>> {
    let name = name_of(path);
    let Ok(found) = path.symlink_metadata() else { return Ok(Vec::new()) };
    // `..` has no name.
    if name.is_empty() || name.starts_with('.') || lists(STATE, name) || has_secret_name(path) {
        return Ok(Vec::new());
    }
    if found.is_symlink() {
        // It is as open as the part that it leads into.
        let real = paths::real(path);
        let target = real.ancestors().find(|inner| inner.parent() == path.parent() && !inner.is_symlink());
        let is_open =
            target.map(|target| part(target, inspector).map(|parts| parts == [target])).transpose()?;
        return Ok(Vec::from_iter(is_open.unwrap_or(false).then(|| path.into())));
    }
    let is_code = found.is_file() && (found.len() > SETTINGS_BYTES_MAX || search::is_executable(path));
    if found.is_dir() && !lists(SETTINGS, name) || is_code || lists(RELEASE_MARKS, name) && found.is_file() {
        return Ok(Vec::from_iter((!is_closed_on_purpose(path, &found)).then(|| path.into())));
    }
    inspector.harmless_parts(path, Check::Settings)
}
