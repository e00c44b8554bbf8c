//! A digest of what a lane is made from, which tells one version of a loop from another wherever its files lie.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use ignore::WalkBuilder;

use super::{
    cache::{checksum, digest},
    install::Package,
    lane::{Lane, PI, is_path},
    manifest::{Code, Manifest},
};
use crate::{jail::venv, paths, text};

/// Past this, a file counts by its name and size. `readable` may name a whole toolchain.
const READ_BYTES_MAX: u64 = 128 * 1024 * 1024;

/// This blocks.
pub(crate) fn lane_digest(lane: &Lane) -> Result<String, String> {
    let parts = match lane.worker.as_str() {
        PI => vec![Package::Pi.name()],
        name if !is_path(name) => {
            [name].iter().chain(turnhost_worker::LOOP_SOURCES).map(|&part| part.to_owned()).collect()
        }
        path => outside(Manifest::read(Path::new(path))?)
            .map_err(|error| format!("the files of the worker {path} cannot be read: {error}"))?,
    };
    Ok(digest(parts.iter().map(String::as_bytes)))
}

/// The manifest, the files that it names, and the packages of its Python environment.
fn outside(manifest: Manifest) -> io::Result<Vec<String>> {
    let mut parts = vec![text::decode(&fs::read(&manifest.path)?).0.replace("\r\n", "\n")];
    let (words, mut files) = match manifest.code {
        Code::Wasm(file) | Code::JavaScript(file) => (Vec::new(), vec![file]),
        Code::Command { program, arguments, readable } => ([vec![program], arguments].concat(), readable),
        Code::Agent(agent) => (agent.command, agent.readable),
    };
    // In an image, an absolute path is not the host's.
    let named = words.iter().filter(|word| manifest.image.is_none() || Path::new(word).is_relative());
    let named: Vec<_> = named.map(|word| manifest.folder.join(word)).filter(|path| path.is_file()).collect();
    if let Some(environment) = named.first().and_then(|program| venv::environment_of(program)) {
        parts.extend(packages(&environment)?);
    }
    files.extend(named);
    let mut bytes_left = READ_BYTES_MAX;
    for root in files {
        for file in beneath(&root) {
            let size = file.metadata()?.len();
            let content = match bytes_left.checked_sub(size) {
                Some(left) => {
                    bytes_left = left;
                    // A file that the host cannot read is none that the worker runs.
                    File::open(&file).and_then(checksum).unwrap_or_default()
                }
                None => 0,
            };
            parts.push(format!("{} {size} {content}", file.strip_prefix(&root).unwrap_or(&file).display()));
        }
    }
    Ok(parts)
}

/// Such as `pydantic-2.14.4.dist-info`.
fn packages(environment: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for version in paths::entries(&environment.join("lib"))? {
        let entries = paths::entries(&version.path().join("site-packages"))?;
        names.extend(entries.iter().map(|entry| entry.file_name().to_string_lossy().into_owned()));
    }
    names.retain(|name| name.ends_with(".dist-info"));
    names.sort();
    Ok(names)
}

/// In order, and without what changes while the code does not.
fn beneath(root: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let walk = WalkBuilder::new(root)
        .standard_filters(false)
        .filter_entry(|entry| entry.file_name() != "__pycache__" && entry.file_name() != ".git")
        .sort_by_file_name(Ord::cmp)
        .build();
    walk.flatten().map(ignore::DirEntry::into_path).filter(|path| path.is_file())
}
