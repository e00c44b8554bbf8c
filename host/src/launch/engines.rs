//! The container engine that runs workers.

use std::{collections::HashMap, sync::Arc};

use tokio::sync::Mutex;
use turnhost_checkpoints::{RunFilter, Store};
use turnhost_contracts::{Error, RunId};

use crate::sandbox::{Drivers, Engine};

const NAME_PREFIX: &str = "turnhost-worker-";

/// Which engine runs workers' containers, and the images that it is known to have.
pub(crate) struct WorkerDriver {
    drivers: Arc<Drivers>,
    /// Without one, it is the first engine that is installed.
    name: Option<String>,
    /// By the image that a manifest names. Asking the engine starts a process, which a queued run must not.
    opened: Mutex<HashMap<Option<String>, Arc<Engine>>>,
}

impl WorkerDriver {
    pub(crate) fn new(drivers: Arc<Drivers>, name: Option<String>) -> Self {
        Self { drivers, name, opened: Mutex::default() }
    }

    pub(super) fn is_installed(&self) -> bool {
        Engine::is_installed(&self.drivers, self.name.as_deref())
    }

    pub(super) async fn open(&self, image: &Option<String>) -> Result<Arc<Engine>, Error> {
        let mut opened = self.opened.lock().await;
        if let Some(engine) = opened.get(image) {
            return Ok(engine.clone());
        }
        let engine = Arc::new(Engine::open(&self.drivers, self.name.as_deref(), image.as_deref()).await?);
        opened.insert(image.clone(), engine.clone());
        Ok(engine)
    }

    /// Has the next [`WorkerDriver::open`] ask the engine again, since the image may have been removed.
    pub(super) async fn forget(&self, image: &Option<String>) {
        self.opened.lock().await.remove(image);
    }

    /// Removes the containers that never started, of this store's runs that no host drives.
    pub(crate) async fn remove_leftovers(&self, store: &dyn Store) -> Result<(), Error> {
        let name = self.name.as_deref();
        for container in Engine::idle(&self.drivers, name, NAME_PREFIX).await? {
            let Some(run) = run_of(&container) else { continue };
            if !store.runs(RunFilter::Id(run)).await?.is_empty() && !store.is_held(run).await? {
                Engine::remove(&self.drivers, name, &container).await?;
            }
        }
        Ok(())
    }
}

/// A new name each time, since a run's last worker may still be on its way out.
pub(super) fn container_name(run: RunId) -> String {
    format!("{NAME_PREFIX}{run}-{}", hex::encode(turnhost_checkpoints::random::<4>()))
}

fn run_of(container: &str) -> Option<RunId> {
    container.strip_prefix(NAME_PREFIX)?.rsplit_once('-')?.0.parse().ok()
}
