//! Starts workers. Only this module knows which worker or isolation a run has.

mod cache;
mod command;
mod inline;
mod install;
mod lane;
mod link;
mod manifest;
mod process;
mod recipe;
mod tap;
#[cfg(test)]
mod tests;
mod wasm;

use std::{
    collections::HashMap,
    ffi::OsString,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
};

use tokio::sync::OnceCell;
use turnhost_contracts::{Error, ErrorCode, RunId, Visibility};

use self::{
    cache::Cache,
    inline::InlinePipe,
    link::Pipe,
    process::ProcessPipe,
    recipe::{Recipe, Runnable},
};
pub(crate) use self::{
    lane::{Lane, is_path},
    link::Link,
    tap::{Tap, Traffic, wire_log},
};
use crate::{sandbox, secret::Variables};

/// Told what is being installed or compiled.
pub(crate) type Progress = Arc<dyn Fn(&str) + Send + Sync>;

/// What a lane was last made from, and the result.
type Made = (Recipe, OnceCell<Arc<Runnable>>);

/// Makes lanes ready. It does nothing until it is used.
pub(crate) struct Launcher {
    cache: Cache,
    /// What no worker may read.
    protected: Arc<[PathBuf]>,
    variables: Variables,
    tap: Option<Arc<dyn Tap>>,
    made: Mutex<HashMap<String, Arc<Made>>>,
}

impl Launcher {
    pub(crate) fn new(
        cache: PathBuf,
        protected: Vec<PathBuf>,
        variables: Variables,
        progress: Progress,
        tap: Option<Arc<dyn Tap>>,
    ) -> Self {
        let cache = Cache { folder: std::path::absolute(&cache).unwrap_or(cache), progress };
        Self { cache, protected: protected.into(), variables, tap, made: Mutex::default() }
    }

    /// Installs, compiles and loads whatever the lane needs, unless that is done.
    ///
    /// A manifest and its code are read afresh, and the visibility in force is the lesser of the two.
    pub(crate) async fn prepare(&self, lane: &Lane) -> Result<Prepared, Error> {
        let prepared = async {
            let (recipe, granted) = match Recipe::built_in(lane) {
                Some(recipe) => (recipe, lane.visibility),
                None => {
                    let lane = lane.clone();
                    blocking(move || Recipe::outside(&lane)).await?
                }
            };
            let visibility = if granted == Visibility::Resolved { lane.visibility } else { granted };
            let is_command = matches!(recipe, Recipe::Command { .. });
            let (lane, runnable) = (Lane { visibility, ..lane.clone() }, self.make(lane, recipe).await?);
            if is_command && let Runnable::Process(program) = &*runnable {
                program.check_outside(&self.protected)?;
            }
            Ok(Prepared { lane, runnable, protected: self.protected.clone(), tap: self.tap.clone() })
        };
        prepared.await.map_err(|cause: String| unavailable(lane, &cause))
    }

    /// Whether the lane can be prepared with no download.
    pub(crate) fn is_installed(&self, lane: &Lane) -> bool {
        Recipe::of(lane)
            .is_some_and(|recipe| recipe.packages().iter().all(|package| package.is_installed(&self.cache)))
    }

    pub(crate) fn version(lane: &Lane) -> Option<String> {
        Recipe::of(lane)?.version()
    }

    async fn make(&self, lane: &Lane, recipe: Recipe) -> Result<Arc<Runnable>, String> {
        let made = {
            let mut all = self.made.lock().unwrap_or_else(PoisonError::into_inner);
            match all.get(&lane.to_string()) {
                Some(made) if made.0 == recipe => made.clone(),
                _ => all
                    .entry(lane.to_string())
                    .insert_entry(Arc::new((recipe, OnceCell::new())))
                    .get()
                    .clone(),
            }
        };
        let follow = || {
            let (made, cache, search) = (made.clone(), self.cache.clone(), self.search_path());
            blocking(move || made.0.follow(&cache, &search).map(Arc::new))
        };
        made.1.get_or_try_init(follow).await.cloned()
    }

    /// A host that was given no variables must still find npm for its default lane.
    fn search_path(&self) -> OsString {
        self.variables
            .get("PATH")
            .map(OsString::from)
            .or_else(|| std::env::var_os("PATH"))
            .unwrap_or_default()
    }
}

/// A lane that is ready to start workers.
#[derive(Clone)]
pub(crate) struct Prepared {
    lane: Lane,
    runnable: Arc<Runnable>,
    protected: Arc<[PathBuf]>,
    tap: Option<Arc<dyn Tap>>,
}

impl Prepared {
    /// The lane, with the visibility in force.
    pub(crate) fn lane(&self) -> &Lane {
        &self.lane
    }

    /// Starts a worker for `run`.
    pub(crate) fn launch(&self, run: RunId) -> Result<Link, Error> {
        let pipe: Box<dyn Pipe> = match &*self.runnable {
            Runnable::Inline => Box::new(InlinePipe::start()),
            Runnable::Process(program) => {
                Box::new(ProcessPipe::new(sandbox::jail(program, &self.protected)?))
            }
            Runnable::Wasm(guest) => guest.start().map_err(|cause| unavailable(&self.lane, &cause))?,
        };
        Ok(Link::new(run, pipe, self.tap.clone()))
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, String> {
    tokio::task::spawn_blocking(work).await.map_err(|error| error.to_string())?
}

fn unavailable(lane: &Lane, cause: &str) -> Error {
    Error::new(ErrorCode::WorkerUnavailable, format!("the worker {lane} is unavailable: {cause}"))
}
