//! The files that a task brings. A suite may be a stranger's, so nothing is read from outside its own folder.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use ignore::WalkBuilder;
use serde::Serialize;
use sha2::{Digest, Sha256};

const FILES_MAX: usize = 200_000;
const TEXT_BYTES_MAX: u64 = 16 * 1024 * 1024;

/// By their relative paths.
pub(super) type Files = Vec<(PathBuf, FileContent)>;

#[derive(Clone, Serialize)]
pub(super) enum FileContent {
    Text(String),
    Asset {
        #[serde(skip)]
        path: PathBuf,
        digest: String,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        executable: bool,
    },
    Folder,
    /// Text that can be run.
    Script(String),
}

impl FileContent {
    pub(super) fn asset(path: PathBuf, executable: bool) -> io::Result<Self> {
        Ok(Self::Asset { digest: file_digest(&path)?, path, executable })
    }
}

pub(super) fn file_digest(path: &Path) -> io::Result<String> {
    let (mut file, mut hasher, mut chunk) = (File::open(path)?, Sha256::new(), vec![0; 64 * 1024]);
    while let length @ 1.. = file.read(&mut chunk)? {
        hasher.update(&chunk[..length]);
    }
    Ok(hex::encode(&hasher.finalize()[..8]))
}

/// A text file's content, whatever its byte order mark and its line endings.
pub(super) fn read_text(file: &Path) -> Result<String, String> {
    let unreadable = |error| format!("it cannot be read: {error}");
    let found = file.metadata().map_err(unreadable)?;
    if !found.is_file() || found.len() > TEXT_BYTES_MAX {
        return Err("it is not a file of 16 MiB or less; keep large data in assets/".into());
    }
    match crate::text::decode(&fs::read(file).map_err(unreadable)?) {
        (text, true) => Ok(text.replace("\r\n", "\n")),
        _ => Err("it is not UTF-8 text; convert it".into()),
    }
}

/// The real path of `path`, unless that lies outside the real folder `boundary`.
pub(super) fn inside(path: &Path, boundary: &Path) -> Result<PathBuf, String> {
    let name = path.strip_prefix(boundary).unwrap_or(path).display();
    let real = path.canonicalize().map_err(|error| format!("{name} cannot be read: {error}"))?;
    if !real.starts_with(boundary) {
        return Err(format!(
            "{name} leads out of {}; put it there, and not a link to it",
            boundary.display()
        ));
    }
    Ok(real)
}

/// A walk in a fixed order, which leaves nothing out.
pub(super) fn walk(folder: &Path) -> WalkBuilder {
    let mut walk = WalkBuilder::new(folder);
    walk.standard_filters(false).sort_by_file_name(Ord::cmp);
    walk
}

/// All of `folder`, as it would lie at `destination`. A link stands for what it leads to, within `boundary`. Files of
/// the name `ignore_file` say what to leave out.
pub(super) fn list(
    folder: &Path,
    destination: &Path,
    boundary: &Path,
    ignore_file: Option<&str>,
) -> Result<Files, String> {
    let mut walk = walk(folder);
    if let Some(name) = ignore_file {
        walk.add_custom_ignore_filename(name);
    }
    let mut files = Files::new();
    for entry in walk.follow_links(true).build() {
        let entry = entry.map_err(|error| error.to_string())?;
        if ignore_file.is_some_and(|name| entry.file_name() == name) {
            continue;
        }
        let real = inside(entry.path(), boundary)?;
        let unreadable = |error| format!("{} cannot be read: {error}", entry.path().display());
        let content = match real.metadata().map_err(unreadable)? {
            _ if files.len() == FILES_MAX => {
                return Err(format!("{} has over {FILES_MAX} files; put them in an image", folder.display()));
            }
            found if found.is_dir() => FileContent::Folder,
            found if found.is_file() => {
                FileContent::asset(real, found.permissions().mode() & 0o100 != 0).map_err(unreadable)?
            }
            _ => return Err(format!("{} is neither a file nor a folder; remove it", entry.path().display())),
        };
        let relative = entry.path().strip_prefix(folder).unwrap_or(entry.path());
        files.push((destination.join(relative).components().collect(), content));
    }
    Ok(files)
}

/// Puts `files` into a folder that nobody else has written in. Any user may read them.
pub(super) fn write(files: &Files, folder: &Path) -> Result<(), String> {
    files.iter().try_for_each(|(path, content)| {
        write_one(content, &folder.join(path))
            .map_err(|error| format!("cannot put {} in the workspace: {error}", path.display()))
    })
}

fn write_one(content: &FileContent, destination: &Path) -> io::Result<()> {
    destination.parent().map_or(Ok(()), fs::create_dir_all)?;
    match content {
        FileContent::Text(text) | FileContent::Script(text) => fs::write(destination, text)?,
        // Not `fs::copy`, which would copy a read-only checkout's modes.
        FileContent::Asset { path, .. } => {
            io::copy(&mut File::open(path)?, &mut File::create(destination)?).map(drop)?
        }
        FileContent::Folder => fs::create_dir_all(destination)?,
    }
    let is_plain = matches!(content, FileContent::Text(_) | FileContent::Asset { executable: false, .. });
    fs::set_permissions(destination, Permissions::from_mode(if is_plain { 0o644 } else { 0o755 }))
}
