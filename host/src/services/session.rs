//! A use of a kept sandbox outside any run.

use std::{path::Path, sync::Arc};

use futures_util::FutureExt;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::mpsc::UnboundedSender,
};
use tokio_util::sync::DropGuard;
use turnhost_contracts::{Error, SandboxId, SandboxLevel};

use super::{SandboxRecord, Services, exec::copy, invalid};
use crate::{
    network::Journal,
    run::now,
    sandbox::{self, Direction, DriverKind, Environment, Location, Sandbox, Spec},
};

/// What a [`SandboxSession`] has beyond its sandbox and the settings.
#[must_use]
#[derive(Clone, Default)]
pub struct SessionOptions {
    env: Vec<(String, String)>,
    hosts: Vec<String>,
    user: Option<String>,
}

impl SessionOptions {
    /// Sets a variable for its commands.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// As [`Turn::allow_host`](crate::Turn::allow_host).
    pub fn allow_host(mut self, host: impl Into<String>) -> Self {
        self.hosts.push(host.into());
        self
    }

    /// Acts as this user of the sandbox's image, by name or number. Another session must have the container running.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }
}

/// A sandbox in use. Its container runs, and its commands' background jobs last, until it is closed or dropped. Runs
/// may use the sandbox meanwhile.
pub struct SandboxSession {
    services: Arc<Services>,
    record: SandboxRecord,
    pub(super) sandbox: Sandbox,
    network: Option<DropGuard>,
}

impl SandboxSession {
    /// Starts nothing. Without `warnings`, those are logged.
    pub(crate) async fn new(
        services: &Arc<Services>,
        id: SandboxId,
        options: SessionOptions,
        warnings: Option<UnboundedSender<String>>,
    ) -> Result<Self, Error> {
        let (settings, sandboxes) = (&services.settings, services.sandboxes());
        let env = sandboxes.check_env(options.env)?;
        let record = sandboxes.load(id, None).await?;
        let env = Environment::merge(&[&settings.env, &record.env, &env])?;
        // There is no run, and so no journal.
        let log: Journal = Arc::new(|access| {
            tracing::info!(?access, "a command asked for the network");
            async { true }.boxed()
        });
        let gateway =
            services.gateway(&[&settings.hosts[..], &options.hosts].concat(), &settings.grants, log)?;
        let level = match sandboxes.level(&record, None).await? {
            // A host with no `shell` gets by without the kernel's help, and a command must not.
            SandboxLevel::None if settings.base.confined && record.place.is_none() => {
                sandbox::probe(None).await?
            }
            level => level,
        };
        let mut spec = Spec { warnings, ..sandboxes.spec(&record, level, env, gateway.clone()) };
        match &mut spec.location {
            _ if options.user.is_none() => {}
            Location::Place(place) if place.record.kind == DriverKind::Container => {
                place.other_user = options.user;
            }
            _ => return Err(invalid("only a container has other users; leave `user` out")),
        }
        let network = gateway.map(|gateway| gateway.close_on_drop());
        Ok(Self { services: services.clone(), record, sandbox: Sandbox::new(spec), network })
    }

    pub(crate) async fn start(&self) -> Result<(), Error> {
        // A stop that comes after the start ends this use, and the second check sees one that came before.
        self.sandbox.start().await?;
        let row = self.services.store().await?.touch_sandbox(self.record.id, now(), false).await?;
        self.services.sandboxes().check_free(self.record.id, row, None).map(drop)
    }

    /// Runs a program with its streams passed on unchanged, and returns its exit code. Dropping the future kills it.
    pub async fn exec(
        &self,
        command: &[String],
        stdin: impl AsyncRead + Send + Unpin,
        stdout: impl AsyncWrite + Send + Unpin,
        stderr: impl AsyncWrite + Send + Unpin,
    ) -> Result<i32, Error> {
        self.sandbox.exec(command, stdin, stdout, stderr).await
    }

    /// As [`Host::copy_into_sandbox`](crate::Host::copy_into_sandbox).
    pub async fn copy_in(&self, source: &Path, destination: &str) -> Result<(), Error> {
        copy(&self.sandbox, Direction::In, source, destination).await
    }

    /// Ends its processes, and confirms that.
    pub async fn close(self) -> Result<(), Error> {
        let (shared, stopped) = self.end().await;
        shared.and(stopped)
    }

    /// Says whether its changes reached a shared store, and whether it was cleaned up.
    pub(super) async fn end(self) -> (Result<(), Error>, Result<(), Error>) {
        drop(self.network);
        let shared = self.services.sandboxes().share_changes(&self.record, &self.sandbox).await;
        let stopped = self.sandbox.stop().await;
        let touch = async { self.services.store().await?.touch_sandbox(self.record.id, now(), false).await };
        (shared, stopped.and(touch.await).map(drop))
    }
}
