//! Says what is at a path, without reading it or following a link.

use rustix::{
    fs::{AtFlags, FileType},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use crate::{
    Excerpt, FileError,
    files::{Location, entries},
    tree::is_draft,
};

const ENTRIES_MAX: usize = 100_000;

/// What is at a path.
#[derive(Debug, Deserialize, Serialize)]
pub enum Found {
    Nothing,
    /// A name on the way is not a folder.
    NoFolder,
    File(Excerpt),
    Folder,
    Link,
    /// A socket, a FIFO or a device.
    Special,
}

pub(crate) fn describe(location: &Location) -> Result<Found, FileError> {
    let Some(name) = location.name() else { return Ok(Found::Folder) };
    found(
        location
            .parent_folder(false)
            .and_then(|folder| rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)),
    )
}

/// What a folder holds, in the order of the names. Drafts are left out.
pub(crate) fn describe_all(location: &Location) -> Result<Vec<(String, Found)>, FileError> {
    let folder = location.folder()?;
    let names = entries(&folder)?;
    if names.len() > ENTRIES_MAX {
        return Err(FileError::Failed(format!("it has more than {ENTRIES_MAX} entries")));
    }
    let described = names.into_iter().filter(|(name, _)| !is_draft(name)).map(|(name, _)| {
        let found = found(rustix::fs::statat(&folder, &name, AtFlags::SYMLINK_NOFOLLOW))?;
        Ok((name.to_string_lossy().into_owned(), found))
    });
    described.collect()
}

fn found(stat: Result<rustix::fs::Stat, Errno>) -> Result<Found, FileError> {
    let stat = match stat {
        Err(Errno::NOENT) => return Ok(Found::Nothing),
        Err(Errno::NOTDIR) => return Ok(Found::NoFolder),
        stat => stat?,
    };
    Ok(match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => Found::File(Excerpt::of(&stat)),
        FileType::Directory => Found::Folder,
        FileType::Symlink => Found::Link,
        _ => Found::Special,
    })
}
