//! Tools from MCP servers.

mod connection;
mod expand;
mod file;
#[cfg(test)]
pub(crate) mod fuzz;
#[cfg(target_os = "linux")]
mod keeper;
mod process;
mod remote;
mod settings;
mod structured;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod tool;

use std::{collections::BTreeMap, path::Path, sync::Arc};

use futures_util::future::{join_all, try_join_all};
use turnhost_contracts::Error;

use self::{connection::Connection, tool::McpTool};
pub(crate) use self::{file::McpFile, settings::McpSettings};
use super::AnyTool;
use crate::secret::Variables;

/// The servers of one driven run. Dropping them ends them too, but only [`Servers::stop`] waits for that.
pub(crate) struct Servers {
    connections: Vec<Connection>,
    tools: BTreeMap<String, Arc<dyn AnyTool>>,
}

impl Servers {
    /// Starts all of the servers at once, and lists their tools.
    pub(crate) async fn start(
        settings: &BTreeMap<String, McpSettings>,
        variables: &Variables,
        workspace: &Path,
    ) -> Result<Self, Error> {
        let starts =
            settings.iter().map(|(name, settings)| Connection::open(name, settings, variables, workspace));
        let mut servers = Self { connections: Vec::new(), tools: BTreeMap::new() };
        for (connection, listed) in try_join_all(starts).await? {
            for tool in listed.into_iter().map(|listed| McpTool::new(connection.handle(), listed)) {
                servers.tools.entry(tool.name().to_owned()).or_insert(Arc::new(tool));
            }
            servers.connections.push(connection);
        }
        Ok(servers)
    }

    /// Sorted by name, so that requests stay the same however a server orders its list.
    pub(crate) fn tools(&self) -> Vec<Arc<dyn AnyTool>> {
        self.tools.values().cloned().collect()
    }

    /// What each server that has instructions says of its use, by the server's name.
    pub(crate) fn instructions(&self) -> impl Iterator<Item = (&str, &str)> {
        self.connections.iter().filter_map(Connection::instructions)
    }

    pub(crate) async fn stop(self) {
        join_all(self.connections.into_iter().map(Connection::close)).await;
    }
}
