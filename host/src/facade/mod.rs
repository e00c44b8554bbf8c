//! The [`Host`]: all that an embedder can do, and so all that any front end does.
//!
//! Its methods validate their input and delegate, so every front end refuses the same things, before any effect
//! or connection.

mod builder;
mod deferred;
mod doctor;
mod drivers;
mod files;
mod runs;
mod sandboxes;
mod workers;

use std::sync::Arc;

use turnhost_contracts::Error;

pub(crate) use self::doctor::temporary_folder;
pub use self::{
    builder::HostBuilder,
    doctor::Finding,
    drivers::DriverInfo,
    files::{FolderMatch, verify_folder},
    runs::verify_receipt,
    sandboxes::NewSandbox,
    workers::LaneInfo,
};
use crate::{
    config::Setting,
    model::{ListedModel, ModelInfo},
    services::Services,
};

/// Runs turns, and owns their model calls, approvals, credentials, tools and content.
///
/// Clones share everything. Its methods need a Tokio runtime with I/O and time enabled.
#[derive(Clone)]
pub struct Host(pub(crate) Arc<Services>);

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

    /// Describes the model of this name, or else the one that new threads get. It is checked, and not called.
    pub fn model_info(&self, name: Option<&str>) -> Result<ModelInfo, Error> {
        Ok(self.0.model(name)?.info())
    }

    /// The models of the built-in catalogue and of the settings, of one provider or of all. It needs no key.
    pub fn models(&self, provider: Option<&str>) -> Result<Vec<ListedModel>, Error> {
        crate::model::list(provider, &self.0.settings.for_models())
    }

    /// The date of the built-in catalogue of models, and its sources.
    pub fn catalogue_credit() -> &'static str {
        crate::model::catalogue_credit()
    }

    /// Finds out, within a few seconds, whether the store takes writes now. The error says why not.
    pub async fn health(&self) -> Result<(), Error> {
        self.0.store_health().await
    }

    /// Waits, for five seconds at most, until each webhook that is due has been attempted. Call it before the program
    /// ends: a host sends in the background once it has driven a run or has a scheduler, and what it leaves stays
    /// queued for the next.
    pub async fn flush_webhooks(&self) {
        self.0.flush_webhooks().await;
    }

    /// The public half of the key that signs this host's checkpoints and receipts, in hexadecimal.
    pub async fn public_key(&self) -> Result<String, Error> {
        Ok(self.0.key().await?.public().to_string())
    }
}
