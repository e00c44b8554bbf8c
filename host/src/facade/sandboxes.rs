//! Sandboxes as things that users keep.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::io::{AsyncRead, AsyncWrite};
use turnhost_checkpoints::IdKind;
use turnhost_contracts::{Error, SandboxId};

use super::Host;
use crate::{
    inspect,
    sandbox::{Direction, DriverChoice, DriverKind},
    services::{self, Collected, SandboxFile, SandboxInfo, SandboxSession, SessionOptions, invalid},
};

/// A sandbox to make. What it leaves open, the settings choose.
#[must_use]
#[derive(Clone, Default)]
pub struct NewSandbox {
    folder: Folder,
    env: Vec<(String, String)>,
    choice: DriverChoice,
    user: Option<String>,
    keeps_jobs: bool,
}

/// Where tools work.
#[derive(Clone, Default)]
enum Folder {
    #[default]
    OfProfile,
    Existing(PathBuf),
    New,
    OfImage(PathBuf),
}

impl NewSandbox {
    /// Has tools work in this existing folder.
    pub fn workspace(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Folder::Existing(folder.into()), ..self }
    }

    /// Has tools work in a new folder of the host's, whatever the profile and the image would choose.
    pub fn new_workspace(self) -> Self {
        Self { folder: Folder::New, ..self }
    }

    /// Has tools work in this folder of a container's image. If that is `/`, runs take no snapshots.
    pub fn image_folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Folder::OfImage(folder.into()), ..self }
    }

    /// Has tools act as this user of a container's image, by name or number. They must work in a folder of the image.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// Lets background jobs outlive their run, for as long as [a session](Host::open_sandbox) has the container running.
    pub fn keep_jobs(self) -> Self {
        Self { keeps_jobs: true, ..self }
    }

    /// Sets a variable for every use.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// As [`Turn::driver`](crate::Turn::driver).
    pub fn driver(mut self, name: impl Into<String>) -> Self {
        self.choice.driver = Some(name.into());
        self
    }

    /// As [`Turn::sandbox_image`](crate::Turn::sandbox_image).
    pub fn image(mut self, image: impl Into<String>) -> Self {
        self.choice.image = Some(image.into());
        self
    }
}

impl Host {
    /// Makes a sandbox whose files and variables last between uses. Without a `workspace`, the profile chooses.
    pub async fn create_sandbox(
        &self,
        workspace: Option<&Path>,
        env: &[(&str, &str)],
    ) -> Result<SandboxId, Error> {
        let folder = workspace.map_or(Folder::OfProfile, |folder| Folder::Existing(folder.into()));
        let new = NewSandbox { folder, ..NewSandbox::default() };
        self.create_sandbox_with(env.iter().fold(new, |new, (name, value)| new.env(*name, *value))).await
    }

    /// Makes a sandbox with a driver or an image of its own.
    pub async fn create_sandbox_with(&self, new: NewSandbox) -> Result<SandboxId, Error> {
        let sandboxes = self.0.sandboxes();
        let env = sandboxes.check_env(new.env)?;
        let mut record = match &new.folder {
            Folder::OfProfile => sandboxes.plan(None, env, &new.choice).await?,
            Folder::Existing(folder) => sandboxes.plan(Some(folder), env, &new.choice).await?,
            Folder::New | Folder::OfImage(_) => sandboxes.plan_own(true, env, &new.choice).await?,
        };
        let image_folder = if let Folder::OfImage(folder) = new.folder { Some(folder) } else { None };
        if image_folder.is_some() || new.user.is_some() || new.keeps_jobs {
            let place = record.place.as_mut().filter(|place| place.kind == DriverKind::Container);
            let place = place.ok_or_else(|| {
                invalid("`image_folder`, `user` and `keep_jobs` need a container; name an `image`")
            })?;
            place.workdir = image_folder.or(place.workdir.take());
            let is_valid = |folder: &PathBuf| folder.is_absolute() && folder.to_str().is_some();
            if !place.workdir.as_ref().map_or(new.user.is_none(), is_valid) {
                return Err(invalid("tools must work in a folder of the image; give its absolute path"));
            }
            place.user = new.user;
            place.keeps_jobs = new.keeps_jobs;
        }
        sandboxes.create(record).await
    }

    /// Starts a use of a sandbox that lasts for several commands.
    pub async fn open_sandbox(
        &self,
        sandbox: SandboxId,
        options: SessionOptions,
    ) -> Result<SandboxSession, Error> {
        let session = SandboxSession::new(&self.0, sandbox, options, None).await?;
        if let Err(error) = session.start().await {
            _ = session.close().await;
            return Err(self.0.masked(error));
        }
        Ok(session)
    }

    /// Runs a program in a sandbox with its streams passed on unchanged, and returns its exit code.
    ///
    /// It can reach the hosts that the settings allow. Whatever it leaves running is ended; the sandbox stays.
    pub async fn exec(
        &self,
        sandbox: SandboxId,
        command: &[String],
        env: &[(&str, &str)],
        stdin: impl AsyncRead + Send + Unpin + 'static,
        stdout: impl AsyncWrite + Send + Unpin,
        stderr: impl AsyncWrite + Send + Unpin,
    ) -> Result<i32, Error> {
        let options =
            env.iter().fold(SessionOptions::default(), |options, (name, value)| options.env(*name, *value));
        if command.is_empty() {
            return Err(invalid("the command is empty; name a program"));
        }
        services::exec(&self.0, sandbox, command, options, stdin, stdout, stderr).await
    }

    /// Copies a file or a folder of the host's into a sandbox, as `cp -R` would. `destination` is a path as tools take it.
    pub async fn copy_into_sandbox(
        &self,
        sandbox: SandboxId,
        source: &Path,
        destination: &str,
    ) -> Result<(), Error> {
        services::transfer(&self.0, sandbox, Direction::In, source, destination).await
    }

    /// Copies a file or a folder out of a sandbox. Links stay links, and every `.git` is left out.
    pub async fn copy_from_sandbox(
        &self,
        sandbox: SandboxId,
        source: &str,
        destination: &Path,
    ) -> Result<(), Error> {
        services::transfer(&self.0, sandbox, Direction::Out, destination, source).await
    }

    /// Opens a file of a sandbox's workspace, or lists a folder, even while a run holds the sandbox.
    ///
    /// `path` is relative to the workspace. It is `forbidden` if it leads out of that, if a rule of the settings on
    /// `read` asks about it or denies it, or if the file holds one of the host's secrets.
    pub async fn read_file(&self, sandbox: SandboxId, path: &str) -> Result<SandboxFile, Error> {
        services::download(&self.0, sandbox, path).await
    }

    /// Writes a file of a sandbox's workspace, with its folders, and gives its size. A run that holds the sandbox must
    /// be parked. After an error, or if the future is dropped, no file is half written.
    ///
    /// `path` is bounded as for [`Host::read_file`], by the rules on `write`, and never lies beneath a `.git`. With
    /// `bytes`, content of another size is refused, and a file that is too large is refused before any of it is read.
    pub async fn write_file(
        &self,
        sandbox: SandboxId,
        path: &str,
        content: impl AsyncRead + Send + Unpin,
        bytes: Option<u64>,
    ) -> Result<u64, Error> {
        services::upload(&self.0, sandbox, path, content, bytes).await
    }

    /// Describes one sandbox.
    pub async fn sandbox(&self, sandbox: SandboxId) -> Result<SandboxInfo, Error> {
        let row = self.0.sandboxes().row(sandbox).await?;
        self.0.sandboxes().info(row.ok_or_else(|| self.0.not_found(IdKind::Sandbox, &sandbox))?)
    }

    /// This profile's sandboxes, newest first. One whose record cannot be read is left out, with a logged warning.
    pub async fn sandboxes(&self) -> Result<Vec<SandboxInfo>, Error> {
        Ok(self.0.sandboxes().list().await?.into_iter().flatten().collect())
    }

    /// The one sandbox whose id starts with `prefix`.
    pub async fn find_sandbox(&self, prefix: &str) -> Result<SandboxId, Error> {
        inspect::find(&self.0, IdKind::Sandbox, prefix).await
    }

    /// Ends a sandbox's processes, confirms that, and removes it. Only a workspace that turnhost made is deleted.
    pub async fn stop_sandbox(&self, sandbox: SandboxId) -> Result<(), Error> {
        services::remove_sandbox(&self.0, sandbox, &self.0.sandboxes().list().await?).await
    }

    /// Removes the sandboxes that have been idle, and the threads that have been finished, for `age`.
    /// A run that is parked or running keeps its thread and its sandbox. A `dry_run` removes nothing.
    pub async fn gc(&self, age: Duration, dry_run: bool) -> Result<Collected, Error> {
        services::gc(&self.0, age, dry_run).await
    }
}
