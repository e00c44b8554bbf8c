//! Starts workers. Only this module knows which worker or isolation a run has.

mod agent;
mod builder;
mod cache;
mod command;
mod container;
mod engines;
#[cfg(test)]
pub(crate) mod fuzz;
mod inline;
mod install;
mod lane;
mod lane_digest;
mod link;
mod manifest;
mod process;
mod recipe;
mod tap;
#[cfg(test)]
mod tests;
mod wasm;

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsString,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use turnhost_contracts::{Error, ErrorCode, RunId, Visibility};

pub(crate) use self::{
    agent::AgentProgram,
    cache::InstallReporter,
    engines::WorkerDriver,
    lane::{Lane, is_path},
    lane_digest::lane_digest,
    link::Link,
    manifest::CheckHints,
    tap::{Tap, Traffic, wire_log},
};
use self::{
    builder::{Builder, blocking},
    cache::Cache,
    container::Contained,
    inline::InlinePipe,
    link::Pipe,
    manifest::Granted,
    process::ProcessPipe,
    recipe::{Recipe, Runnable},
};
use crate::{
    jail::{self, Jailed, Provisions},
    process::shortage,
    sandbox::Environment,
    secret::Variables,
};

/// Why a worker cannot start. It becomes the source of an error that names the lane.
type Cause = Box<dyn std::error::Error + Send + Sync>;

/// A command cannot read the machine's accounts, so programs learn who they are from `USER`.
const USER: &str = "worker";

/// Makes lanes ready. It does nothing until it is used.
pub(crate) struct Launcher {
    cache: Cache,
    /// Where commands get their private folders. It is among the protected paths.
    homes: Arc<Path>,
    /// What no worker may read.
    protected: Arc<[PathBuf]>,
    variables: Variables,
    pub(crate) worker_driver: Arc<WorkerDriver>,
    tap: Option<Arc<dyn Tap>>,
    /// By the name of the lane.
    builders: Mutex<HashMap<String, Arc<Builder>>>,
}

impl Launcher {
    pub(crate) fn new(
        cache: PathBuf,
        homes: PathBuf,
        protected: Vec<PathBuf>,
        variables: Variables,
        worker_driver: Arc<WorkerDriver>,
        progress: InstallReporter,
        tap: Option<Arc<dyn Tap>>,
    ) -> Self {
        let cache = Cache { folder: std::path::absolute(&cache).unwrap_or(cache), progress };
        Self {
            cache,
            homes: homes.into(),
            protected: protected.into(),
            variables,
            worker_driver,
            tap,
            builders: Mutex::default(),
        }
    }

    /// Deletes the private folders of workers whose host was killed. This blocks.
    pub(crate) fn remove_abandoned_homes(&self) {
        jail::remove_abandoned(&self.homes);
    }

    /// Installs, compiles and loads whatever the lane needs, unless that is done.
    ///
    /// A manifest and its code are read afresh, and the visibility in force is the lesser of the two.
    pub(crate) async fn prepare(&self, lane: &Lane) -> Result<PreparedLane, Error> {
        shortage::retry("a worker", || self.try_prepare(lane)).await.map_err(|cause| unavailable(lane, cause))
    }

    async fn try_prepare(&self, lane: &Lane) -> Result<PreparedLane, Cause> {
        let (recipe, granted, env) = match Recipe::built_in(lane) {
            Some(recipe) => (recipe, Granted::only(lane.visibility), Environment::default()),
            None => {
                let lane = lane.clone();
                blocking(move || Recipe::outside(&lane)).await?
            }
        };
        let granted =
            if lane.visibility == Visibility::Resolved { granted } else { Granted::only(lane.visibility) };
        if let Recipe::Container { image, .. } = &recipe {
            self.worker_driver.open(image).await?;
        }
        let prepared = PreparedLane {
            lane: Lane { visibility: granted.visibility, ..lane.clone() },
            granted,
            builder: self.builder(lane, recipe),
            env,
            homes: self.homes.clone(),
            worker_driver: self.worker_driver.clone(),
            protected: self.protected.clone(),
            tap: self.tap.clone(),
        };
        prepared.runnable().await?;
        Ok(prepared)
    }

    /// Whether the lane can be prepared with nothing to install.
    pub(crate) fn is_installed(&self, lane: &Lane) -> bool {
        let Some(recipe) = Recipe::of(lane) else { return false };
        if matches!(recipe, Recipe::Container { .. }) && !self.worker_driver.is_installed() {
            return false;
        }
        let builder = self.builders().get(&lane.to_string()).cloned();
        builder.is_some_and(|builder| builder.recipe == recipe && builder.is_ready())
            || recipe.packages().iter().all(|package| package.is_installed(&self.cache))
    }

    /// Tells the user of slow work on a worker.
    pub(crate) fn report_progress(&self, text: &str) {
        (self.cache.progress)(text);
    }

    pub(crate) fn version(lane: &Lane) -> Option<String> {
        Recipe::of(lane)?.version()
    }

    /// What the lane's manifest grants, if it has one that can be read.
    pub(crate) fn granted(lane: &Lane) -> Granted {
        let manifest = is_path(&lane.worker).then(|| manifest::Manifest::read(Path::new(&lane.worker)).ok());
        manifest.flatten().map_or_else(|| Granted::only(lane.visibility), |manifest| manifest.granted)
    }

    fn builder(&self, lane: &Lane, recipe: Recipe) -> Arc<Builder> {
        let mut builders = self.builders();
        if let Some(builder) = builders.get(&lane.to_string()).filter(|builder| builder.recipe == recipe) {
            return builder.clone();
        }
        let builder = Arc::new(Builder::new(recipe, self.cache.clone(), self.search_path()));
        builders.insert(lane.to_string(), builder.clone());
        builder
    }

    fn builders(&self) -> MutexGuard<'_, HashMap<String, Arc<Builder>>> {
        self.builders.lock().unwrap_or_else(PoisonError::into_inner)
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
pub(crate) struct PreparedLane {
    lane: Lane,
    granted: Granted,
    builder: Arc<Builder>,
    env: Environment,
    homes: Arc<Path>,
    worker_driver: Arc<WorkerDriver>,
    protected: Arc<[PathBuf]>,
    tap: Option<Arc<dyn Tap>>,
}

impl PreparedLane {
    /// The lane, with the visibility in force.
    pub(crate) fn lane(&self) -> &Lane {
        &self.lane
    }

    /// The variables that its manifest gives.
    pub(crate) fn env(&self) -> &Environment {
        &self.env
    }

    pub(crate) fn granted(&self) -> &Granted {
        &self.granted
    }

    /// The agent program that takes the worker's place, if the lane has one.
    pub(crate) fn agent(&self) -> Option<&AgentProgram> {
        match &self.builder.recipe {
            Recipe::Agent(agent) => Some(agent),
            _ => None,
        }
    }

    /// Refuses an agent program, for a use that `needs` a worker.
    pub(crate) fn check_is_worker(&self, needs: &str) -> Result<(), Error> {
        if self.agent().is_none() {
            return Ok(());
        }
        let message =
            format!("{} is an agent program, which does not speak the wire, and {needs}", self.lane.worker);
        Err(Error::new(ErrorCode::InvalidInput, message))
    }

    /// Starts a worker for `run`. If that cannot be done at once, the link finishes it: see [`Link::started`].
    pub(crate) fn launch(&self, run: RunId) -> Result<Link, Error> {
        tracing::debug!(%run, lane = %self.lane, "launching a worker");
        let prepared = self.clone();
        let starting = async move { shortage::retry("a worker", || prepared.start(run)).await };
        Link::start(run, Box::pin(starting), self.tap.clone())
    }

    async fn start(&self, run: RunId) -> Result<Box<dyn Pipe>, Error> {
        let unavailable = |cause| unavailable(&self.lane, cause);
        Ok(match &*self.runnable().await.map_err(unavailable)? {
            Runnable::Agent => return Err(unavailable("it is an agent program, and no worker".into())),
            Runnable::Inline(agent) => Box::new(InlinePipe::start(agent.start())),
            Runnable::Process(program) => {
                let provisions = Provisions {
                    protected: &self.protected,
                    variables: &self.variables(),
                    homes: self.builder.recipe.is_command().then_some(&self.homes),
                };
                let Jailed { stdin, stdout, process } = jail::start(program, &provisions).await?;
                Box::new(ProcessPipe::new(stdin, stdout, Box::pin(process.end())))
            }
            Runnable::Container(contained) => {
                self.start_contained(contained, run).await.map_err(unavailable)?
            }
            Runnable::Wasm(guest) => guest.start().map_err(|cause| unavailable(cause.into()))?,
        })
    }

    async fn start_contained(&self, contained: &Contained, run: RunId) -> Result<Box<dyn Pipe>, Cause> {
        let engine = self.worker_driver.open(&contained.image).await?;
        let started = contained.start(engine, run, &self.protected, self.variables()).await;
        if started.is_ok() {
            return started;
        }
        // The image may have been removed since. Asking again makes the empty one anew, and names any other.
        self.worker_driver.forget(&contained.image).await;
        let engine = self.worker_driver.open(&contained.image).await?;
        contained.start(engine, run, &self.protected, self.variables()).await
    }

    fn variables(&self) -> BTreeMap<String, String> {
        let user = self.builder.recipe.is_command().then(|| ("USER".to_owned(), USER.to_owned()));
        user.into_iter().chain(self.env.pairs()).collect()
    }

    async fn runnable(&self) -> Result<Arc<Runnable>, Cause> {
        let runnable = self.builder.runnable().await?;
        if let Some(program) = runnable.program().filter(|_| self.builder.recipe.is_command()) {
            program.check_outside(&self.protected)?;
        }
        Ok(runnable)
    }
}

fn unavailable(lane: &Lane, cause: Cause) -> Error {
    Error::new(ErrorCode::WorkerUnavailable, format!("the worker {lane} is unavailable: {cause}"))
        .caused_by(cause)
}
