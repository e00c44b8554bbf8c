//! Puts a host together.

use std::{collections::BTreeMap, ffi::OsStr, sync::Arc};

use turnhost_contracts::{Error, ErrorCode};

use super::Host;
use crate::{
    assemble::{UnknownTools, check_rule_target},
    config::{Settings, Sources},
    launch::{self, InstallReporter, Launcher, Tap, WorkerDriver},
    model::Model,
    nearest::nearest,
    sandbox::WordHint,
    services::Services,
    tool::{AnyTool, Tool, Toolbox, Typed, builtin, mcp::McpSettings},
};

/// The variables that say where this machine's programs are. They are no settings, so every host has them.
const MACHINE_VARIABLES: [&str; 3] = ["PATH", "HOME", "LANG"];

/// Puts a [`Host`] together. Begin with [`Host::from_env`] or [`Host::builder`].
#[must_use]
#[derive(Clone)]
pub struct HostBuilder {
    set: Vec<(String, String)>,
    variables: BTreeMap<String, String>,
    discover: bool,
    file: Option<String>,
    tools: Vec<Arc<dyn AnyTool>>,
    servers: Vec<(String, serde_json::Value)>,
    disabled: Vec<String>,
    model: Option<Arc<dyn Model>>,
    progress: Option<InstallReporter>,
    word_hint: WordHint,
    tap: Option<Arc<dyn Tap>>,
    worker_driver: Option<Arc<WorkerDriver>>,
    /// The first setting that was not text.
    not_text: Option<String>,
}

impl HostBuilder {
    pub(super) fn from_env() -> Self {
        let mut builder = Self { discover: true, ..Self::bare() };
        for (name, value) in std::env::vars_os() {
            match (name.to_string_lossy().into_owned(), value.into_string()) {
                (name, Ok(value)) => {
                    builder.variables.insert(name, value);
                }
                (name, Err(_)) if name.starts_with("TURNHOST_") => builder.not_text = Some(name),
                _ => {}
            }
        }
        builder
    }

    pub(super) fn bare() -> Self {
        let variables =
            MACHINE_VARIABLES.iter().filter_map(|name| Some((name.to_string(), std::env::var(name).ok()?)));
        Self {
            set: Vec::new(),
            variables: variables.collect(),
            discover: false,
            file: None,
            tools: Vec::new(),
            servers: Vec::new(),
            disabled: Vec::new(),
            model: None,
            progress: None,
            word_hint: str::to_owned,
            tap: None,
            worker_driver: None,
            not_text: None,
        }
    }

    /// Sets the setting `key`, as a flag would: it beats the variables and the file.
    ///
    /// The keys are the variables' names in lower case and without the prefix, such as `home`, `model`,
    /// `worker` and `api_key`.
    pub fn set(mut self, key: &str, value: impl AsRef<OsStr>) -> Self {
        match value.as_ref().to_str() {
            Some(value) => self.set.push((key.to_owned(), value.to_owned())),
            None => self.not_text = Some(key.to_owned()),
        }
        self
    }

    /// Gives the host a variable as if it were in the environment, such as a provider's key or a credential's.
    pub fn variable(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// Uses this text in place of `config.toml`.
    pub fn config(self, toml: impl Into<String>) -> Self {
        Self { file: Some(toml.into()), ..self }
    }

    /// Adds a tool.
    pub fn tool(mut self, tool: impl Tool) -> Self {
        self.tools.push(Arc::new(Typed(tool)));
        self
    }

    /// Adds an MCP server, in place of any of that name in `config.toml`. `table` has the keys of an
    /// `[mcp.NAME]` table, such as `command` and `args`.
    pub fn mcp_server(mut self, name: impl Into<String>, table: serde_json::Value) -> Self {
        self.servers.push((name.into(), table));
        self
    }

    /// Turns one built-in tool off.
    pub fn without_tool(mut self, name: impl Into<String>) -> Self {
        self.disabled.push(name.into());
        self
    }

    /// Turns all built-in tools off.
    pub fn without_built_in_tools(mut self) -> Self {
        self.disabled.extend(builtin::NAMES.map(String::from));
        self
    }

    /// Sets the model that is used unless a setting or a turn names another.
    pub fn model(self, model: impl Model) -> Self {
        self.shared_model(Arc::new(model))
    }

    pub(crate) fn shared_model(self, model: Arc<dyn Model>) -> Self {
        Self { model: Some(model), ..self }
    }

    /// Has `report` told of slow preparations, such as installing a worker.
    pub fn on_progress(self, report: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(report)), ..self }
    }

    /// Has `word` rewrite the host's hints in tool results. They name an option of [`Turn`](crate::Turn) in backquotes,
    /// such as `` `allow_host` ``, which your users may know by another name.
    pub fn word_hints(self, word: fn(&str) -> String) -> Self {
        Self { word_hint: word, ..self }
    }

    /// Has `tap` see every frame, in place of the wire log.
    pub(crate) fn tap(self, tap: Arc<dyn Tap>) -> Self {
        Self { tap: Some(tap), ..self }
    }

    /// Runs workers' containers on another host's driver, in place of the one in the settings.
    pub(crate) fn worker_driver(self, driver: Arc<WorkerDriver>) -> Self {
        Self { worker_driver: Some(driver), ..self }
    }

    /// Checks the settings and the tools. The store, the sandbox and workers are opened on first use.
    pub fn build(self) -> Result<Host, Error> {
        let refused = |message| Error::new(ErrorCode::InvalidSettings, message);
        if let Some(name) = self.not_text {
            return Err(refused(format!("the value of {name} is not UTF-8; use one that is")));
        }
        let Self { set, discover, file, disabled, .. } = self;
        let mut settings =
            Settings::load(Sources { set, variables: self.variables.into_iter().collect(), discover, file })?;
        for (name, table) in self.servers {
            let server = McpSettings::from_table(&name, table)?;
            settings.mcp.insert(name, server);
        }

        if let Some(name) = disabled.iter().find(|name| !builtin::NAMES.contains(&name.as_str())) {
            return Err(refused(format!(
                "there is no built-in tool {name:?}; {}",
                nearest(name, builtin::NAMES)
            )));
        }
        let mut tools = Toolbox::default();
        for tool in builtin::all().into_iter().filter(|tool| !disabled.contains(&tool.definition().spec.name))
        {
            tools.add(tool)?;
        }
        for tool in self.tools {
            tools.add(tool)?.validator().map_err(refused)?;
        }

        for (location, rule) in &settings.rule_locations {
            check_rule_target(rule, &tools, UnknownTools::Allowed)
                .map_err(|error| refused(format!("{location}: {error}")))?;
        }

        let tap = match self.tap {
            None => settings.wire_log.as_deref().map(launch::wire_log).transpose()?,
            tap => tap,
        };
        let progress = self.progress.unwrap_or_else(|| Arc::new(|text| tracing::info!("{text}")));
        let (cache, variables) = (settings.cache.clone(), settings.variables.clone());
        let worker_driver = self.worker_driver.unwrap_or_else(|| {
            Arc::new(WorkerDriver::new(settings.drivers.clone(), settings.worker_driver.clone()))
        });
        let homes = settings.home.join("workers");
        let launcher =
            Launcher::new(cache, homes, settings.protected(), variables, worker_driver, progress, tap);
        let mut services = Services::new(settings, launcher, tools);
        services.disabled_tools = disabled;
        services.own_model = self.model;
        services.word_hint = self.word_hint;
        Ok(Host(Arc::new(services)))
    }
}
