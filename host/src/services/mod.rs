//! What all runs of one host share: its settings, store, key, tools, models, workers and sandboxes.

mod cleanup;
mod exec;
mod files;
mod live_runs;
mod sandbox_record;
mod sandboxes;
mod session;
mod task;
mod unconfirmed;
mod webhooks;
mod workspaces;

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use tokio::sync::{Mutex, OnceCell};
use turnhost_checkpoints::{IdKind, RunFilter, RunRow, RunSearch, SigningKey, SqliteStore, Store};
use turnhost_contracts::{Error, ErrorCode, Remedy, RunId, SandboxLevel};

use self::live_runs::LiveRuns;
pub use self::{
    cleanup::Collected,
    files::{Download, EntryKind, FolderEntry, SandboxFile},
    sandbox_record::SandboxInfo,
    session::{SandboxSession, SessionOptions},
};
pub(crate) use self::{
    cleanup::{gc, remove_sandbox},
    exec::{exec, transfer},
    files::{download, upload},
    live_runs::LiveRun,
    sandbox_record::{NewWorkspaceGuard, SandboxRecord},
    sandboxes::{Sandboxes, sandbox_busy},
    task::{blocking, to_completion},
};
use crate::{
    config::Settings,
    launch::{Lane, Launcher, PreparedLane},
    model::{self, Clients, Model, ModelSettings, VendorVariables},
    nearest::nearest,
    network::{Credential, Gateway, HostPattern, Journal},
    run::{Backoffs, ThreadCache},
    sandbox::{self, WordHint, probe_cache},
    secret::Mask,
    tool::Toolbox,
    webhook,
};

const SCAN_PAGE_RUNS: u32 = 1000;
/// How long an answer about the store's health is good for.
const HEALTH_FRESH: Duration = Duration::from_millis(250);

/// What all runs of one host share. Whatever costs time is made on first use, so that a command pays only for
/// what it needs.
pub(crate) struct Services {
    pub(crate) settings: Settings,
    pub(crate) launcher: Launcher,
    /// The tools that every run has.
    pub(crate) tools: Toolbox,
    /// The built-in tools that the embedder turned off.
    pub(crate) disabled_tools: Vec<String>,
    /// The embedder's own model.
    pub(crate) own_model: Option<Arc<dyn Model>>,
    pub(crate) word_hint: WordHint,
    pub(crate) live_runs: Arc<LiveRuns>,
    pub(crate) threads: Arc<ThreadCache>,
    pub(crate) backoffs: Backoffs,
    /// Held from the check that steering input fits until it is stored.
    pub(crate) steering: Mutex<()>,
    clients: Arc<Clients>,
    store: OnceCell<Arc<dyn Store>>,
    health: Mutex<Option<(Instant, Result<(), Error>)>>,
    key: OnceCell<SigningKey>,
    mask: OnceLock<Mask>,
    webhook_sender: OnceLock<webhook::Sender>,
    /// The sandbox levels that were asked for, each with what its probe found.
    probed_levels: Mutex<Vec<(Option<SandboxLevel>, SandboxLevel)>>,
}

impl Services {
    pub(crate) fn new(settings: Settings, launcher: Launcher, tools: Toolbox) -> Self {
        Self {
            settings,
            launcher,
            tools,
            disabled_tools: Vec::new(),
            own_model: None,
            word_hint: str::to_owned,
            live_runs: Arc::default(),
            threads: Arc::default(),
            backoffs: Backoffs::default(),
            steering: Mutex::default(),
            clients: Arc::default(),
            store: OnceCell::new(),
            health: Mutex::default(),
            key: OnceCell::new(),
            mask: OnceLock::new(),
            webhook_sender: OnceLock::new(),
            probed_levels: Mutex::default(),
        }
    }

    pub(crate) async fn store(&self) -> Result<&Arc<dyn Store>, Error> {
        let settings = &self.settings;
        let open = || async {
            match &settings.shared_store {
                Some(shared) => shared.open(&settings.profile, &self.key().await?.public()).await,
                None => {
                    let folder = settings.namespace();
                    blocking(move || Ok(Arc::new(SqliteStore::open(&folder)?) as Arc<dyn Store>)).await
                }
            }
        };
        self.store.get_or_try_init(open).await
    }

    /// Whether the store takes writes now. However many ask, the store is asked only a few times a second.
    pub(crate) async fn store_health(&self) -> Result<(), Error> {
        let mut latest = self.health.lock().await;
        if let Some((at, health)) = &*latest
            && at.elapsed() < HEALTH_FRESH
        {
            return health.clone();
        }
        let health = self.store().await?.ping().await;
        *latest = Some((Instant::now(), health.clone()));
        health
    }

    pub(crate) async fn key(&self) -> Result<&SigningKey, Error> {
        let load = || {
            let path = self.settings.signing_key.clone();
            blocking(move || SigningKey::load_or_create(&path))
        };
        self.key.get_or_try_init(load).await
    }

    pub(crate) fn mask(&self) -> &Mask {
        self.mask.get_or_init(|| Mask::new(&self.settings.secrets()))
    }

    pub(crate) fn masked(&self, mut error: Error) -> Error {
        self.mask().apply(&mut error.message);
        error
    }

    pub(crate) fn sandboxes(&self) -> Sandboxes<'_> {
        Sandboxes(self)
    }

    /// Makes a lane ready, unless its manifest would hand the worker one of the host's secrets.
    pub(crate) async fn prepare_worker(&self, lane: &Lane) -> Result<PreparedLane, Error> {
        let worker = self.launcher.prepare(lane).await?;
        if let Some((name, _)) = worker.env().pairs().find(|(name, value)| self.holds_secret(name, value)) {
            return Err(invalid(format!(
                "the variable {name} in {} holds one of the host's own secrets, which never enter a worker; the host \
                 calls the model, so a placeholder will do",
                lane.worker
            )));
        }
        Ok(worker)
    }

    /// Whether a variable may not enter a sandbox or a worker. A hosted provider's key may under its own name, since
    /// it serves more than that provider's driver, which the user may never have chosen.
    fn holds_secret(&self, name: &str, value: &str) -> bool {
        if sandbox::is_providers_variable(name) {
            return Mask::new(&self.settings.secrets_but_drivers()).text(value) != value;
        }
        self.mask().text(value) != value
    }

    pub(crate) fn is_disabled(&self, tool: &str) -> bool {
        self.disabled_tools.iter().any(|name| name == tool)
    }

    /// Opens the model of this name, or else that of the settings, or else the embedder's own.
    pub(crate) fn model(&self, name: Option<&str>) -> Result<Arc<dyn Model>, Error> {
        self.open_model(name, &self.settings.for_models())
    }

    /// Opens the model of a run that began with these of its vendor's variables.
    pub(crate) fn resumed_model(&self, name: &str, variables: &[String]) -> Result<Arc<dyn Model>, Error> {
        let mut settings = self.settings.for_models();
        settings.vendor_variables = match settings.vendor_variables {
            VendorVariables::Ignored if !variables.is_empty() => {
                let names = variables.join(" and ");
                return Err(invalid(format!(
                    "the run began with {names}; resume it from a host that reads the environment"
                )));
            }
            VendorVariables::Ignored => VendorVariables::Ignored,
            _ => VendorVariables::Only(variables),
        };
        self.open_model(Some(name), &settings)
    }

    fn open_model(&self, name: Option<&str>, settings: &ModelSettings<'_>) -> Result<Arc<dyn Model>, Error> {
        match (name.or(self.settings.model.as_deref()), &self.own_model) {
            (name, Some(own)) if name.is_none_or(|name| name == own.info().name) => Ok(own.clone()),
            (Some(name), _) => model::open(name, settings, &self.clients),
            (None, _) => Err(model::no_model_error()),
        }
    }

    /// The sandbox level for new work, or for a run that has had the level `earlier`.
    /// It is never weaker than that unless the operator demands it.
    pub(crate) async fn sandbox_level(&self, earlier: Option<SandboxLevel>) -> Result<SandboxLevel, Error> {
        // A level that the operator requires stops the start unless it works now.
        self.find_sandbox_level(earlier, self.settings.sandbox_level.is_none()).await
    }

    /// The level for new work, without trusting what another process has found.
    pub(crate) async fn probe_sandbox_level(&self) -> Result<SandboxLevel, Error> {
        self.find_sandbox_level(None, false).await
    }

    async fn find_sandbox_level(
        &self,
        earlier: Option<SandboxLevel>,
        trusts_cache: bool,
    ) -> Result<SandboxLevel, Error> {
        let unconfined = (!self.settings.base.confined).then_some(SandboxLevel::None);
        let earlier = earlier.filter(|level| *level != SandboxLevel::None);
        let wanted = self.settings.sandbox_level.or(earlier).or(unconfined);
        let mut probed = self.probed_levels.lock().await;
        if let Some((_, level)) = probed.iter().find(|(asked, _)| *asked == wanted) {
            return Ok(*level);
        }
        let tries_full = matches!(wanted, None | Some(SandboxLevel::Full));
        if tries_full && trusts_cache && probe_cache::full_has_worked(&self.settings.cache) {
            return Ok(SandboxLevel::Full);
        }
        let found = sandbox::probe(wanted).await;
        if tries_full {
            probe_cache::set_full_works(&self.settings.cache, found == Ok(SandboxLevel::Full));
        }
        let level = match found {
            // File tools confine themselves, so only commands need the kernel's help.
            Err(_) if wanted.is_none() && self.is_disabled("shell") => SandboxLevel::None,
            level => level?,
        };
        probed.push((wanted, level));
        Ok(level)
    }

    /// The gateway to these hosts and with these credentials, if there are any.
    pub(crate) fn gateway(
        &self,
        hosts: &[String],
        credentials: &[String],
        journal: Journal,
    ) -> Result<Option<Arc<Gateway>>, Error> {
        let is_needed = !hosts.is_empty() || !credentials.is_empty();
        is_needed.then(|| self.open_gateway(hosts, credentials, journal)).transpose()
    }

    /// The same even if there are none.
    pub(crate) fn open_gateway(
        &self,
        hosts: &[String],
        credentials: &[String],
        journal: Journal,
    ) -> Result<Arc<Gateway>, Error> {
        let declared = &self.settings.credentials;
        let open = |name: &String| {
            let hint = match declared.get(name) {
                Some(credential) => return Credential::open(name, credential, &self.settings.variables),
                None if declared.is_empty() => format!("declare [credentials.{name}] in config.toml"),
                None => nearest(name, declared.keys().map(String::as_str)),
            };
            Err(invalid(format!("there is no credential {name:?}; {hint}")))
        };
        let hosts = hosts.iter().map(|host| host.parse()).collect::<Result<Vec<HostPattern>, _>>()?;
        let credentials = credentials.iter().map(open).collect::<Result<Vec<_>, _>>()?;
        let upstream = self.settings.gateway_proxy.clone();
        Ok(Gateway::new(hosts, credentials, upstream, self.mask().clone(), journal, self.word_hint))
    }

    pub(crate) async fn row(&self, run: RunId) -> Result<RunRow, Error> {
        let found = self.store().await?.runs(RunFilter::Id(run)).await?.pop();
        found.ok_or_else(|| self.not_found(IdKind::Run, &run))
    }

    /// The next page of all runs, newest first. It moves the cursor `before` past that page.
    pub(crate) async fn scan_runs(&self, before: &mut Option<RunId>) -> Result<Option<Vec<RunRow>>, Error> {
        let filter =
            RunFilter::Page(RunSearch { before: *before, limit: SCAN_PAGE_RUNS, ..RunSearch::default() });
        let page = self.store().await?.runs(filter).await?;
        *before = page.last().map(|last| last.id);
        Ok(before.map(|_| page))
    }

    pub(crate) fn not_found(&self, kind: IdKind, id: &impl ToString) -> Error {
        let (noun, remedy) = match kind {
            IdKind::Run => ("run", Remedy::ListRuns),
            IdKind::Thread => ("thread", Remedy::ListRuns),
            IdKind::Sandbox => ("sandbox", Remedy::ListSandboxes),
        };
        let message = format!(
            "there is no {noun} {:.64?} in the profile {}; each profile has its own store",
            id.to_string(),
            self.settings.profile
        );
        Error::new(ErrorCode::NotFound, message).remedy(remedy)
    }
}

pub(crate) fn internal(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Internal, format!("turnhost has a fault: {cause}. Please report it"))
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidInput, message)
}
