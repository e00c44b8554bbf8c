//! The [`Host`]: all that an embedder can do, and so all that any front end does.
//!
//! Input is validated here, once, before any effect or connection.

mod builder;
mod checks;
mod control;
mod doctor;
mod events;
mod idempotency;
mod live;
mod outfit;
mod preamble;
mod query;
mod record;
mod resume;
mod sandboxes;
mod scheduler;
mod site;
mod start;
mod turn;
mod workers;

use std::sync::{Arc, OnceLock};

use tokio::sync::OnceCell;
use turnhost_checkpoints::{SigningKey, SqliteStore, Store};
use turnhost_contracts::{Error, ErrorCode, SandboxLevel};

use self::live::LiveRuns;
pub use self::{
    builder::HostBuilder,
    control::Answer,
    doctor::Finding,
    events::{Events, Run},
    query::{RunQuery, RunSummary},
    record::verify_receipt,
    sandboxes::{Collected, SandboxInfo},
    scheduler::Scheduler,
    turn::{Resume, Turn},
    workers::LaneInfo,
};
use crate::{
    config::{Setting, Settings},
    launch::Launcher,
    model::{Clients, Model},
    secret::Mask,
    tool::Toolbox,
};

/// Runs turns, and owns their model calls, approvals, credentials, tools and content.
///
/// Clones share everything. Its methods need a Tokio runtime with I/O and time enabled.
#[derive(Clone)]
pub struct Host(pub(crate) Arc<Shared>);

/// Whatever costs time is made on first use, so that a command pays only for what it needs.
pub(crate) struct Shared {
    pub(crate) settings: Settings,
    pub(crate) launcher: Launcher,
    tools: Toolbox,
    /// Built-in tools that the embedder turned off.
    disabled: builder::Disabled,
    own_model: Option<Arc<dyn Model>>,
    clients: Arc<Clients>,
    store: OnceCell<Arc<dyn Store>>,
    key: OnceCell<SigningKey>,
    mask: OnceLock<Mask>,
    /// The levels that were asked for and probed, with what each gave.
    probed: tokio::sync::Mutex<Vec<(Option<SandboxLevel>, SandboxLevel)>>,
    live: Arc<LiveRuns>,
}

impl Host {
    /// Begins a host that reads the same `TURNHOST_*` variables and `config.toml` as the command line, so
    /// that an operator can switch its profile, loop or model.
    pub fn from_env() -> HostBuilder {
        HostBuilder::from_env()
    }

    /// Begins a host that reads no settings by itself. It needs at least a `home` and a model.
    pub fn builder() -> HostBuilder {
        HostBuilder::bare()
    }

    /// Each setting in force with its source. Secrets appear only by name.
    pub fn settings(&self) -> Vec<Setting> {
        self.0.settings.listing()
    }

    /// The public half of the key that signs this host's checkpoints and receipts, in hexadecimal.
    pub async fn public_key(&self) -> Result<String, Error> {
        Ok(self.key().await?.public().to_string())
    }

    pub(crate) async fn store(&self) -> Result<&Arc<dyn Store>, Error> {
        let settings = &self.0.settings;
        let open = || async {
            match &settings.shared_store {
                Some(shared) => shared.open(&settings.profile, &self.key().await?.public()).await,
                None => {
                    let folder = settings.namespace();
                    blocking(move || Ok(Arc::new(SqliteStore::open(&folder)?) as Arc<dyn Store>)).await
                }
            }
        };
        self.0.store.get_or_try_init(open).await
    }

    async fn key(&self) -> Result<&SigningKey, Error> {
        let load = || {
            let path = self.0.settings.signing_key.clone();
            blocking(move || SigningKey::load_or_create(&path))
        };
        self.0.key.get_or_try_init(load).await
    }

    fn mask(&self) -> &Mask {
        self.0.mask.get_or_init(|| Mask::new(&self.0.settings.secrets()))
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(internal)?
}

fn internal(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Internal, format!("turnhost has a fault: {cause}. Please report it"))
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidInput, message)
}
