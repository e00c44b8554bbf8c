//! A run's tools, with the gateway and the MCP servers behind them.

use std::{path::Path, sync::Arc};

use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot};
use turnhost_contracts::{Error, ToolSpec, record::Setup};

use crate::{
    network::{Gateway, Journal, ModelAddress},
    policy::Policy,
    run::AccessRequest,
    services::Services,
    tool::{Toolbox, http, mcp::Servers},
};

/// Decisions about the network that may wait for the journal at once.
const ACCESS_QUEUE_MAX: usize = 16;

/// The tools that one run can call.
pub(crate) struct RunTools {
    pub(super) toolbox: Toolbox,
    /// The way out to the network, if the run has hosts or credentials.
    pub(super) gateway: Option<Arc<Gateway>>,
    /// The gateway's decisions, for the driver to journal.
    pub(super) accesses: mpsc::Receiver<AccessRequest>,
    pub(super) servers: Option<Servers>,
}

impl RunTools {
    /// The tools of a run with these grants, apart from those of MCP servers. It starts nothing.
    pub(crate) fn new(services: &Services, hosts: &[String], credentials: &[String]) -> Result<Self, Error> {
        services.settings.check_mcp_file()?;
        let (journal, accesses) = access_journal();
        let gateway = services.gateway(hosts, credentials, journal)?;
        let mut toolbox = services.tools.clone();
        if let Some(gateway) = &gateway
            && !services.is_disabled("http")
        {
            toolbox.add(http::tool(gateway.clone()))?;
        }
        Ok(Self { toolbox, gateway, accesses, servers: None })
    }

    /// The `toolbox` of a run with an agent program, which needs a gateway for its model's `address`.
    pub(super) fn for_program(
        services: &Services,
        setup: &Setup,
        toolbox: Toolbox,
        address: ModelAddress,
    ) -> Result<Self, Error> {
        let (journal, accesses) = access_journal();
        let gateway = services.open_gateway(&setup.hosts, &setup.credentials, journal)?;
        gateway.serve_model(address);
        Ok(Self { toolbox, gateway: Some(gateway), accesses, servers: None })
    }

    /// Starts the MCP servers of the settings, and adds their tools.
    pub(super) async fn start_servers(&mut self, services: &Services, workspace: &Path) -> Result<(), Error> {
        let settings = &services.settings;
        if !settings.mcp.is_empty() {
            let servers = Servers::start(&settings.mcp, &settings.variables, workspace).await;
            for tool in self.servers.insert(servers.map_err(|error| services.masked(error))?).tools() {
                self.toolbox.add(tool)?;
            }
        }
        Ok(())
    }

    /// The tools that a run with this setup offers to its model.
    pub(super) fn offered(&self, setup: &Setup) -> Vec<ToolSpec> {
        let policy = Policy::new(setup);
        self.toolbox.specs().filter(|tool| policy.offers(&tool.name)).cloned().collect()
    }
}

/// What a gateway records its decisions with, and where the driver gets them.
fn access_journal() -> (Journal, mpsc::Receiver<AccessRequest>) {
    let (sender, accesses) = mpsc::channel(ACCESS_QUEUE_MAX);
    let journal: Journal = Arc::new(move |access| {
        let sender = sender.clone();
        let (journaled, done) = oneshot::channel();
        async move { sender.send((access, journaled)).await.is_ok() && done.await.is_ok() }.boxed()
    });
    (journal, accesses)
}

/// Whether the tool of this name belongs to one of these MCP servers.
pub(super) fn is_of_server(tool: &str, servers: &[String]) -> bool {
    servers.iter().any(|server| tool.strip_prefix(server).is_some_and(|rest| rest.starts_with("__")))
}
