//! Brings a copy's commits back as bundles, since nothing may be written beneath a `.git` of the host's.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::sync::CancellationToken;
use turnhost_executor::{
    Exit, FileError, Invocation, Program, Streams,
    tree::{CHUNK_BYTES, Tree},
};

use super::{
    Allowance, CopiedWorkspace, GitData, quote,
    state::{self, SavedBundle},
    with_timeout,
};
use crate::sandbox::{Spec, spec::blocking};

const BUNDLE_WAIT_MAX: Duration = Duration::from_secs(600);
const REPOSITORIES_MAX: usize = 16;

/// A repository whose references are neither those that were sent nor those of its last bundle.
struct Unsaved {
    git_folder: PathBuf,
    references: String,
    /// Whether it was sent, or belongs to the workspace's own. Another may be a tool's cache.
    is_users: bool,
}

impl CopiedWorkspace<'_> {
    /// Saves a bundle of each repository that has new references. Only the user's give an error.
    pub(in crate::sandbox) async fn fetch_commits(&self, allowance: &mut Allowance) -> Result<(), FileError> {
        with_timeout(self.save_bundles(allowance)).await
    }

    async fn save_bundles(&self, allowance: &mut Allowance) -> Result<(), FileError> {
        let found = self.scan_place().await?;
        let mut unsaved = blocking(self.spec, move |spec| find_unsaved(spec, &found)).await?.into_iter();
        let mut saved = state::load_bundles(&self.spec.private)?;
        for Unsaved { git_folder, references, is_users } in unsaved.by_ref().take(REPOSITORIES_MAX) {
            let (named, git_folder) = (quote(&git_folder), git_folder.to_string_lossy().into_owned());
            let file = match saved.iter().find(|earlier| earlier.git_folder == git_folder) {
                Some(earlier) => earlier.file.clone(),
                None => unused_name(&self.make_rescue_folder()?),
            };
            match self.save_bundle(&git_folder, &file, allowance).await {
                Ok(()) => {
                    let path = file.display();
                    self.spec
                        .warn(format!("the sandbox has commits in {named}; git can fetch them from {path}"));
                    saved.retain(|earlier| earlier.git_folder != git_folder);
                    saved.push(SavedBundle { git_folder, references, file });
                    state::save_bundles(&self.spec.private, &saved)?;
                }
                Err(error) if is_users || self.client.is_lost() => return Err(error),
                Err(error) => self.spec.warn(format!("the commits in {named} stay in the sandbox: {error}")),
            }
        }
        let left =
            format!("the commits of {} more repositories wait for the sandbox's next use", unsaved.len());
        match unsaved.next() {
            Some(next) if next.is_users => return Err(FileError::Failed(left)),
            Some(_) => self.spec.warn(left),
            None => {}
        }
        Ok(())
    }

    async fn save_bundle(
        &self,
        git_folder: &str,
        file: &Path,
        allowance: &mut Allowance,
    ) -> Result<(), FileError> {
        let draft = tempfile::NamedTempFile::new_in(self.make_rescue_folder()?)?;
        let (mut sent, received) = tokio::io::duplex(CHUNK_BYTES);
        let words = ["git", "--git-dir", git_folder, "bundle", "create", "--quiet", "-", "--all"];
        let program = Program::Words(words.map(String::from).to_vec());
        let run = async move {
            let invocation = Invocation { program, variables: Default::default() };
            let streams = Streams { stdin: None, stdout: &mut sent, stderr: Some(&mut tokio::io::sink()) };
            let ending =
                self.client.execute(invocation, streams, BUNDLE_WAIT_MAX, &CancellationToken::new()).await;
            _ = sent.shutdown().await;
            ending
        };
        let (ending, written) = tokio::join!(run, write_at_most(received, draft.as_file(), allowance.room()));
        let written = written?;
        if !ending.is_ok_and(|ending| ending.exit == Exit::Code(0)) {
            return Err(FileError::Failed("git could not bundle the commits".to_owned()));
        }
        allowance.take(written);
        // The place may be destroyed next, and this is then the only copy.
        draft.as_file().sync_data()?;
        draft.persist(file).map_err(io::Error::from)?;
        Ok(())
    }
}

/// The user's come first. This blocks.
fn find_unsaved(spec: &Spec, place: &Tree) -> io::Result<Vec<Unsaved>> {
    let git = GitData::of(&spec.workspace)?;
    let sent = git.repositories(&state::load_base(&spec.private)?);
    let saved = state::load_bundles(&spec.private)?;
    let mut unsaved = Vec::new();
    for (git_folder, repository) in git.repositories(place) {
        if sent.get(&git_folder).is_none_or(|sent| sent.references != repository.references)
            && let Some(references) = repository.references
            && !saved.iter().any(|bundle| bundle.holds(&git_folder, &references))
        {
            unsaved.push(Unsaved {
                is_users: sent.contains_key(&git_folder) || git.is_workspaces_own(&git_folder),
                git_folder,
                references,
            });
        }
    }
    unsaved.sort_by_key(|repository| !repository.is_users);
    Ok(unsaved)
}

/// Gives the number of bytes.
async fn write_at_most(
    mut from: impl AsyncReadExt + Unpin,
    mut to: &File,
    bytes_max: u64,
) -> io::Result<u64> {
    let mut chunk = vec![0; CHUNK_BYTES];
    let mut written = 0;
    while let count @ 1.. = from.read(&mut chunk).await? {
        written += count as u64;
        if written > bytes_max {
            return Err(io::Error::other(format!("the commits do not fit; raise {}", Allowance::SETTINGS)));
        }
        to.write_all(&chunk[..count])?;
    }
    Ok(written)
}

/// A bundle of an earlier copy is never replaced, since the present one lacks its commits.
fn unused_name(folder: &Path) -> PathBuf {
    let mut file = folder.join("commits.bundle");
    let mut number = 1;
    while file.exists() {
        number += 1;
        file = folder.join(format!("commits-{number}.bundle"));
    }
    file
}
