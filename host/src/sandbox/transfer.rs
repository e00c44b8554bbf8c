//! Copies a file or a folder into a sandbox or out of it, as a user asks.

use std::{io, path::Path};

use turnhost_executor::{
    FileError,
    tree::{Entry, TreePath},
};

use super::{
    Sandbox,
    copy::{Allowance, Change, Copy, Side, is_beneath_dot_git},
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    In,
    Out,
}

impl Sandbox {
    /// Copies as `cp -R` does, but follows no link in a folder, and brings no `.git` out. The host's path is absolute.
    pub(crate) async fn transfer(
        &self,
        direction: Direction,
        source: &str,
        destination: &str,
    ) -> Result<(), FileError> {
        let host = Self::of_folder(Path::new("/"));
        let (from, to) = if direction == Direction::In { (&host, self) } else { (self, &host) };
        let (source_folder, name) = split(source)?;
        let from = Side::Folder(from, source_folder);
        let entries = from.scan(name.clone(), None).await?;
        if name.is_some() && entries.0.is_empty() {
            return Err(rustix::io::Errno::NOENT.into());
        }
        // It goes into a folder that exists, and otherwise takes the destination's name.
        let (folder, new_name, existing) = match Side::Folder(to, destination).scan(name.clone(), None).await
        {
            Ok(existing) => (destination, name.clone(), existing),
            Err(error) if name.is_none() || destination.ends_with('/') => return Err(error),
            Err(_) => {
                let (folder, new_name) = split(destination)?;
                (folder, new_name.clone(), Side::Folder(to, folder).scan(new_name, None).await?)
            }
        };
        let copy = Copy { spec: &self.spec, from, to: Side::Folder(to, folder) };
        let mut allowance = Allowance::new(&self.spec);
        for (source_path, entry) in entries.0 {
            let below = source_path.as_path().iter().skip(usize::from(name.is_some()));
            let path = tree_path(
                &new_name
                    .iter()
                    .map(|name| name.as_path().as_os_str())
                    .chain(below)
                    .collect::<std::path::PathBuf>(),
            )?;
            let old = existing.0.get(&path).cloned();
            if direction == Direction::Out && is_beneath_dot_git(path.as_path())
                || old.as_ref() == Some(&entry)
            {
                continue;
            }
            let change = Change { path, old, new: Some(entry) };
            let applied = match (&change.old, &change.new) {
                (Some(Entry::Folder), _) => Err(FileError::Folder),
                (Some(_), Some(Entry::Folder)) => Err(rustix::io::Errno::NOTDIR.into()),
                _ if direction == Direction::Out && !allowance.take(change.bytes()) => {
                    Err(FileError::Failed(format!("it does not fit; raise {}", Allowance::SETTINGS)))
                }
                _ => copy.apply(&source_path, &change).await,
            };
            applied.map_err(|error| FileError::Failed(format!("{:?}: {error}", source_path.as_path())))?;
        }
        Ok(())
    }
}

/// A path's folder and its last name. One that ends in `.` stands for what the folder holds, and has no name.
fn split(path: &str) -> io::Result<(&str, Option<TreePath>)> {
    let trimmed = path.trim_end_matches('/');
    let (folder, name) = trimmed.split_at(trimmed.rfind('/').map_or(0, |slash| slash + 1));
    if matches!(name, "" | "." | "..") || trimmed == "~" {
        return Ok((path, None));
    }
    Ok((folder, Some(tree_path(Path::new(name))?)))
}

pub(super) fn tree_path(path: &Path) -> io::Result<TreePath> {
    TreePath::try_from(path.as_os_str().as_encoded_bytes().to_vec()).map_err(io::Error::other)
}
