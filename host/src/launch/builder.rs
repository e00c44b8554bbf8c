//! Makes a lane's worker from its recipe, and makes it again when its files have gone.

use std::{ffi::OsString, path::PathBuf, sync::Arc};

use tokio::sync::Mutex;

use super::{
    cache::Cache,
    recipe::{Recipe, Runnable},
};
use crate::{jail::WorkerProgram, thread_pool};

/// Shared by all runs of a lane, for as long as its recipe stays the same.
pub(super) struct Builder {
    pub recipe: Recipe,
    cache: Cache,
    search_path: OsString,
    built: Mutex<Option<Built>>,
}

struct Built {
    runnable: Arc<Runnable>,
    /// What each start of the worker opens. A wasm worker needs none, since its module stays open.
    files: Vec<PathBuf>,
}

impl Built {
    fn is_usable(&self) -> bool {
        self.files.iter().all(|file| file.exists())
    }
}

impl Builder {
    pub(super) fn new(recipe: Recipe, cache: Cache, search_path: OsString) -> Self {
        Self { recipe, cache, search_path, built: Mutex::default() }
    }

    /// Whether [`Builder::runnable`] has nothing to make.
    pub(super) fn is_ready(&self) -> bool {
        self.built.try_lock().is_ok_and(|built| built.as_ref().is_some_and(Built::is_usable))
    }

    pub(super) async fn runnable(self: &Arc<Self>) -> Result<Arc<Runnable>, String> {
        let mut built = self.built.lock().await;
        if let Some(built) = built.as_ref().filter(|built| built.is_usable()) {
            return Ok(built.runnable.clone());
        }
        if built.is_some() {
            tracing::debug!("a worker's files have gone, so it is made again");
        }
        let builder = self.clone();
        let runnable = blocking(move || builder.recipe.build(&builder.cache, &builder.search_path)).await?;
        let files = runnable.program().map(WorkerProgram::files).unwrap_or_default();
        let runnable = Arc::new(runnable);
        *built = Some(Built { runnable: runnable.clone(), files });
        Ok(runnable)
    }
}

pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, String> {
    thread_pool::spawn(work).await.map_err(|error| error.to_string())?
}
