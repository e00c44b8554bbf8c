//! Creates a file so that it is complete or absent, even after a crash.

use std::{fs::File, io, path::Path};

/// Has `fill` write a temporary file in the folder of `path`, syncs that and moves it to `path`. When
/// processes race, the first one's file stays.
pub(crate) fn create_once(path: &Path, fill: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    let draft = tempfile::NamedTempFile::new_in(folder)?;
    fill(draft.path())?;
    draft.as_file().sync_all()?;
    // Closing any descriptor of a database drops this process's locks on it, so close this one before the move.
    match draft.into_temp_path().persist_noclobber(path) {
        Err(refusal) if refusal.error.kind() != io::ErrorKind::AlreadyExists => Err(refusal.error),
        // Otherwise a loss of power could lose the file's name.
        _ => File::open(folder)?.sync_all(),
    }
}
