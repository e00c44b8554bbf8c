//! Gathers what a run needs to be driven, and sets it going. Starting and resuming share this.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot};
use turnhost_checkpoints::{Checkpoint, RunRow, SigningKey};
use turnhost_contracts::{Error, ErrorCode, SandboxLevel, record::Budget};
use turnhost_wire::WorkerFrame;

use super::{Host, Run, invalid, site::Site};
use crate::{
    launch::{Link, Prepared},
    model::{self, Model, ModelInfo},
    nearest::nearest,
    network::{Credential, Gateway, HostPattern, Journal},
    run::{AccessRequest, Crew, Driver, Equipment, Feed, Ledger, Machine, ModelSlot, Scribe, ToolSlots},
    sandbox::{self, Egress, Environment},
    tool::{Toolbox, http, mcp::Servers},
};

/// Decisions about the network that may wait for the journal at once.
const ACCESS_QUEUE_MAX: usize = 16;
const REPLY_TOKENS_USUAL_MAX: u64 = 16_384;

/// A run's tools, with the gateway and the servers behind them.
pub(super) struct Kit {
    pub(super) tools: Toolbox,
    pub(super) gateway: Option<Arc<Gateway>>,
    accesses: mpsc::Receiver<AccessRequest>,
    servers: Option<Servers>,
}

/// All that is known of a run just before it is driven.
pub(super) struct Outfit {
    pub(super) row: RunRow,
    /// The place of the last record before this drive.
    pub(super) after: u64,
    pub(super) ledger: Ledger,
    pub(super) scribe: Scribe,
    pub(super) feed: Arc<Feed>,
    pub(super) key: SigningKey,
    pub(super) worker: Prepared,
    pub(super) greeted: Option<(Link, Result<WorkerFrame, String>)>,
    /// The stored checkpoint if it is whole, and whether it is this worker's to have.
    pub(super) checkpoint: Option<(Checkpoint, bool)>,
    pub(super) model: Arc<dyn Model>,
    pub(super) kit: Kit,
    pub(super) site: Site,
    pub(super) env: Environment,
    pub(super) attended: bool,
}

impl Host {
    /// Describes the model of this name, or else the one that new threads get. It is checked, and not called.
    pub fn model_info(&self, name: Option<&str>) -> Result<ModelInfo, Error> {
        Ok(self.open_model(name.or(self.0.settings.model.as_deref()))?.info())
    }

    /// Opens the model of this name, or else the embedder's own.
    pub(super) fn open_model(&self, name: Option<&str>) -> Result<Arc<dyn Model>, Error> {
        match (name, &self.0.own_model) {
            (name, Some(own)) if name.is_none_or(|name| name == own.info().name) => Ok(own.clone()),
            (Some(name), _) => model::open(name, &self.0.settings.for_models(), &self.0.clients),
            (None, _) => Err(model::no_model_error()),
        }
    }

    /// The sandbox level for new work, or for a run that has had the level `earlier`.
    /// It is never weaker than that unless the operator demands it.
    pub(super) async fn sandbox_level(&self, earlier: Option<SandboxLevel>) -> Result<SandboxLevel, Error> {
        let settings = &self.0.settings;
        let unconfined = (!settings.base.confined).then_some(SandboxLevel::None);
        let wanted =
            settings.sandbox_level.or(earlier.filter(|level| *level != SandboxLevel::None)).or(unconfined);
        let mut probed = self.0.probed.lock().await;
        if let Some((_, level)) = probed.iter().find(|(asked, _)| *asked == wanted) {
            return Ok(*level);
        }
        let level = match sandbox::probe(wanted).await {
            // File tools confine themselves, so only commands need the kernel's help.
            Err(_) if wanted.is_none() && self.0.disabled.contains("shell") => SandboxLevel::None,
            level => level?,
        };
        probed.push((wanted, level));
        Ok(level)
    }

    /// The gateway to these hosts and with these credentials, if there are any.
    pub(super) fn gateway(
        &self,
        hosts: &[String],
        credentials: &[String],
        journal: Journal,
    ) -> Result<Option<Arc<Gateway>>, Error> {
        let settings = &self.0.settings;
        let open = |name: &String| match settings.credentials.get(name) {
            Some(declared) => Credential::open(name, declared, &settings.variables),
            None if settings.credentials.is_empty() => Err(invalid(format!(
                "there is no credential {name:?}; declare [credentials.{name}] in config.toml"
            ))),
            None => {
                let hint = nearest(name, settings.credentials.keys().map(String::as_str));
                Err(invalid(format!("there is no credential {name:?}; {hint}")))
            }
        };
        let hosts = hosts.iter().map(|host| host.parse()).collect::<Result<Vec<HostPattern>, _>>()?;
        let credentials = credentials.iter().map(open).collect::<Result<Vec<_>, _>>()?;
        let is_needed = !hosts.is_empty() || !credentials.is_empty();
        Ok(is_needed.then(|| Gateway::new(hosts, credentials, self.mask().clone(), journal)))
    }

    /// The tools of a run with these grants, apart from those of servers. It starts nothing.
    pub(super) fn kit(&self, hosts: &[String], credentials: &[String]) -> Result<Kit, Error> {
        let (sender, accesses) = mpsc::channel(ACCESS_QUEUE_MAX);
        let journal: Journal = Arc::new(move |access| {
            let (sender, (journaled, done)) = (sender.clone(), oneshot::channel());
            async move { sender.send((access, journaled)).await.is_ok() && done.await.is_ok() }.boxed()
        });
        let (gateway, mut tools) = (self.gateway(hosts, credentials, journal)?, self.0.tools.clone());
        if let Some(gateway) = gateway.clone().filter(|_| !self.0.disabled.contains("http")) {
            tools.add(http::tool(gateway))?;
        }
        Ok(Kit { tools, gateway, accesses, servers: None })
    }

    pub(super) async fn start_servers(&self, kit: &mut Kit, site: &Site) -> Result<(), Error> {
        let settings = &self.0.settings;
        if !settings.mcp.is_empty() {
            let servers = Servers::start(&settings.mcp, &settings.variables, &site.workspace).await;
            let servers = kit.servers.insert(servers.map_err(|error| self.masked(error))?);
            servers.tools().into_iter().try_for_each(|tool| kit.tools.add(tool).map(drop))?;
        }
        Ok(())
    }

    pub(super) fn masked(&self, mut error: Error) -> Error {
        self.mask().apply(&mut error.message);
        error
    }

    /// Gives the run a task of its own.
    pub(super) async fn drive(&self, outfit: Outfit) -> Result<Run, Error> {
        let Outfit { row, ledger, feed, worker, greeted, model, site, env, attended, .. } = outfit;
        let Kit { tools, gateway, accesses, servers } = outfit.kit;
        let (store, info, mask) = (self.store().await?.clone(), model.info(), self.mask().clone());
        let (host, level, egress) = (self.clone(), ledger.run.setup.sandbox_level, gateway.clone());
        let (ids, deadline) = ((row.id, row.thread), outfit.scribe.lease().deadline.clone());
        let open_sandbox = move || {
            let egress = egress.clone().map(|gateway| gateway as Arc<dyn Egress>);
            host.open_sandbox(&site, level, env.clone(), Some(ids), egress, deadline.clone())
        };
        let crew = Crew {
            worker,
            greeted,
            model: ModelSlot::new(model, ids, ledger.run.preamble.clone(), mask.clone(), feed.clone()),
            tools: ToolSlots::new(row.id, open_sandbox, mask, info.images),
            accesses,
        };
        let scribe =
            outfit.scribe.sealing(outfit.key, outfit.checkpoint.as_ref().map(|(kept, _)| kept.position));
        let checkpoint = outfit.checkpoint.and_then(|(kept, is_its)| is_its.then_some(kept));
        let machine =
            Machine::new(row.id, ledger, Equipment { tools, prices: info.prices, checkpoint, attended });
        self.0.live.register(row.id, &feed, &store);
        let driver = Driver::new(machine, scribe, store, feed, crew);
        let task = tokio::spawn(async move {
            let network = gateway.map(|gateway| gateway.closing());
            let outcome = driver.drive().await;
            drop(network);
            if let Some(servers) = servers {
                servers.stop().await;
            }
            outcome
        });
        Ok(Run::new(self, &row, outfit.after, Some(task)))
    }
}

/// The part of the window to keep free for the reply.
pub(super) fn reply_tokens(model: &ModelInfo) -> u64 {
    let usual = (model.context_tokens / 8).min(REPLY_TOKENS_USUAL_MAX);
    model.output_tokens.map_or(usual, |cap| cap.min(model.context_tokens / 2))
}

pub(super) fn check_price(budget: &Budget, model: &ModelInfo) -> Result<(), Error> {
    if budget.cost_usd.is_none() || model.prices.is_some() {
        return Ok(());
    }
    let remedy = if model.scripted {
        "a script has none, so"
    } else {
        "set `prices` for its provider in config.toml, or"
    };
    Err(invalid(format!(
        "a cost limit needs the price of {}, which is not known; {remedy} limit tokens with --max-tokens",
        model.name
    )))
}

/// Refuses commands that would need a network where there is none.
pub(super) fn check_network(level: SandboxLevel, commands_need_it: bool) -> Result<(), Error> {
    if level != SandboxLevel::Reduced || !commands_need_it {
        return Ok(());
    }
    let message = "commands have no network at the sandbox level `reduced`, and hosts or credentials are granted. \
        Allow user namespaces to get the level `full` (docs/sandbox.md has an AppArmor profile for Ubuntu), \
        or pass --deny shell and use the http tool";
    Err(Error::new(ErrorCode::SandboxUnavailable, message))
}
