//! Tries each part of the host for real.

use serde::Serialize;
use turnhost_checkpoints::read_journal;
use turnhost_contracts::{Error, ErrorCode, RunStatus, SandboxLevel};

use super::{Host, HostBuilder};
use crate::{
    assemble::{PrivateData, RunTools, Turn, check_price},
    launch::Lane,
    model,
    sandbox::{DriverChoice, Environment, LOCAL, Sandbox, Spec},
    services::SandboxRecord,
    tool::mcp::Servers,
};

/// The result of trying one part of the host.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The part, such as `sandbox` or `lane pi:wasm`.
    pub check: String,
    /// Whether it works.
    pub ok: bool,
    /// Whether runs with the present settings depend on it.
    pub required: bool,
    /// What was found, or the cause and the remedy.
    pub detail: String,
}

impl Host {
    /// Tries the store, the signing key, the sandbox, the settings with their MCP servers, and each lane, and
    /// verifies every stored journal. It installs the lane in force if need be, and calls no model.
    pub async fn doctor(&self, mut on_finding: impl FnMut(&Finding) + Send) -> Vec<Finding> {
        let mut findings = Vec::new();
        let mut note = |check: &str, required, result: Result<String, Error>| {
            let ok = result.is_ok();
            let detail = result.unwrap_or_else(|error| error.message);
            let finding = Finding { check: check.to_owned(), ok, required, detail };
            on_finding(&finding);
            findings.push(finding);
        };
        let settings = &self.0.settings;
        note("store", true, self.check_store().await);
        note("signing key", true, self.public_key().await);
        note("sandbox", true, self.try_sandbox().await.map_err(|error| self.0.masked(error)));
        let model = self.0.model(None).map(|model| {
            let info = model.info();
            let kind = if info.scripted { "scripted" } else { "not called" };
            let found = format!("{}, with a window of {} tokens ({kind})", info.name, info.context_tokens);
            [found].into_iter().chain(info.warnings).collect::<Vec<_>>().join("; ")
        });
        note("model", settings.model.is_some(), model);
        note("settings", true, self.try_settings().await.map_err(|error| self.0.masked(error)));
        if let Some(queue) = self.0.describe_webhooks().await {
            note("webhooks", false, queue);
        }

        if let Err(error) = &settings.lane {
            note("worker", true, Err(error.clone()));
        }
        for lane in settings.lanes() {
            let in_force = settings.lane.as_ref() == Ok(&lane);
            let result = if in_force || self.0.launcher.is_installed(&lane) {
                self.try_lane(&lane).await
            } else {
                Err(Error::new(ErrorCode::WorkerUnavailable, "not installed; its first run installs it"))
            };
            note(&format!("lane {lane}"), in_force, result);
        }
        findings
    }

    async fn try_sandbox(&self) -> Result<String, Error> {
        let settings = &self.0.settings;
        let Some((driver, image)) = settings.drivers.choose(&settings.driver_choice)? else {
            return Ok(match self.0.sandboxes().default_level().await? {
                SandboxLevel::None => {
                    format!("level none: the profile {} does not confine commands", settings.profile)
                }
                level => format!("level {level}"),
            });
        };
        let folder = temporary_folder()?;
        let id = self.create_sandbox(Some(folder.path()), &[]).await?;
        let (sender, mut warnings) = tokio::sync::mpsc::unbounded_channel();
        let attach = async {
            let record = self.0.sandboxes().load(id, None).await?;
            let level = self.0.sandboxes().level(&record, None).await?;
            let spec = self.0.sandboxes().bare_spec(&record, level);
            let session = Sandbox::new(Spec { warnings: Some(sender), ..spec });
            session.check_limits().await.and(session.stop().await).map(|()| level)
        };
        let (attached, removed) = (attach.await, self.stop_sandbox(id).await);
        let level = attached?;
        removed?;
        let image = image.map(|image| format!(" in {image}")).unwrap_or_default();
        let mut detail = format!("level {level}: the driver {driver} attached an executor{image}");
        match level {
            SandboxLevel::External => {
                detail += "; turnhost does not cut its network, which is the driver's own"
            }
            SandboxLevel::None => {
                detail += "; commands are not confined and have the machine's network, so shell asks"
            }
            _ => {}
        }
        while let Ok(warning) = warnings.try_recv() {
            detail += &format!("; {warning}");
        }
        Ok(detail)
    }

    async fn check_store(&self) -> Result<String, Error> {
        let store = self.0.store().await?;
        store.check().await?;
        let mut faults: Vec<_> = store
            .sandboxes(None)
            .await?
            .iter()
            .filter_map(|row| SandboxRecord::from_row(row).err())
            .collect();
        let (mut runs, mut records, mut before) = (0, 0, None);
        while let Some(page) = self.0.scan_runs(&mut before).await? {
            for row in &page {
                let verified = async {
                    read_journal(&**store, row, 0, row.head, |_, _| {}).await?;
                    store.unread(row.id).await?;
                    PrivateData::from_row(row)
                };
                faults.extend(verified.await.err());
                (runs, records) = (runs + 1, records + row.head);
            }
        }
        if let Some(first) = faults.first() {
            let all: Vec<_> = faults.iter().map(|fault| fault.message.as_str()).collect();
            return Err(Error::new(first.code, all.join("\n")));
        }
        let settings = &self.0.settings;
        let location = match &settings.shared_store {
            Some(shared) => shared.address.to_string(),
            None => settings.namespace().display().to_string(),
        };
        Ok(format!("{location}: {runs} runs, and all {records} records verify"))
    }

    /// Assembles a run as far as the settings decide it. What is wrong with the sandbox or the model is said elsewhere.
    async fn try_settings(&self) -> Result<String, Error> {
        let (settings, folder) = (&self.0.settings, temporary_folder()?);
        if let Ok(model) = self.model_info(None) {
            check_price(&settings.budget, &model)?;
        }
        let local = DriverChoice { driver: Some(LOCAL.to_owned()), image: None };
        let sandbox = self.0.sandboxes().plan(Some(folder.path()), Environment::default(), &local).await?;
        if settings.base.confined {
            self.0.sandboxes().plan(None, Environment::default(), &local).await?.create_workspace()?;
        }
        RunTools::new(&self.0, &settings.hosts, &settings.grants)?;
        // No workspace is here for those that need something in one.
        let mut tried = settings.mcp.clone();
        tried.retain(|_, server| !server.reaches_into_workspace());
        Servers::start(&tried, &settings.variables, &sandbox.workspace).await?.stop().await;
        let (servers, credentials) = (settings.mcp.len(), settings.grants.len());
        Ok(format!("{credentials} credentials granted; {} of {servers} MCP servers tried", tried.len()))
    }

    async fn try_lane(&self, lane: &Lane) -> Result<String, Error> {
        // Here, so that progress is reported and the trial finds the lane installed.
        if self.0.prepare_worker(lane).await?.agent().is_some() {
            return Ok("is an agent program, which is not tried".to_owned());
        }
        let (builder, _home) = self.scratch(lane)?;
        let host = builder.shared_model(model::scripted("script/doctor", r#"{"text": "ok"}"#)?).build()?;
        let outcome = host.start(Turn::new("Say ok.")).await?.wait().await?;
        match outcome.error {
            None if outcome.status == RunStatus::Completed => Ok("completed a scripted turn".to_owned()),
            error => Err(error
                .unwrap_or(Error::new(ErrorCode::WorkerFailed, format!("the turn was {}", outcome.status)))),
        }
    }

    /// Begins a host for trials of `lane`: it has this one's cache, no built-in tools, and a temporary home.
    pub(crate) fn scratch(&self, lane: &Lane) -> Result<(HostBuilder, tempfile::TempDir), Error> {
        let (home, settings) = (temporary_folder()?, &self.0.settings);
        let variables = &settings.variables;
        let builder = (variables.names().filter(|name| !name.starts_with("TURNHOST_")))
            .fold(Host::builder(), |builder, name| {
                builder.variable(name, variables.get(name).unwrap_or_default())
            })
            .set("home", home.path())
            .set("cache", &settings.cache)
            .set("worker", &lane.worker)
            .set("isolation", lane.isolation.as_str())
            .worker_driver(self.0.launcher.worker_driver.clone())
            .without_built_in_tools();
        Ok((builder, home))
    }
}

pub(crate) fn temporary_folder() -> Result<tempfile::TempDir, Error> {
    tempfile::tempdir().map_err(|error| {
        Error::new(ErrorCode::StoreUnavailable, format!("cannot make a temporary folder: {error}"))
            .caused_by(error)
    })
}
