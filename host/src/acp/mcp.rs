//! The client's MCP servers, as the settings would declare them.

use std::collections::HashSet;

use serde_json::{Value, json};
use turnhost::{Error, HostBuilder};
use turnhost_protocols::acp::schema::{HttpHeader, McpServer};

use super::invalid;
use crate::server_name;

pub(super) fn add(mut builder: HostBuilder, servers: Vec<McpServer>) -> Result<HostBuilder, Error> {
    let mut taken = HashSet::new();
    for server in servers {
        let (given, mut table) = match server {
            McpServer::Stdio(server) => {
                let env: Value =
                    server.env.into_iter().map(|variable| (variable.name, variable.value)).collect();
                (server.name, json!({ "command": server.command, "args": server.args, "env": env }))
            }
            McpServer::Http(server) => (server.name, remote(server.url, server.headers, "http")),
            McpServer::Sse(server) => (server.name, remote(server.url, server.headers, "sse")),
            _ => return Err(invalid("an MCP server must use stdio, streamable HTTP or SSE")),
        };
        let name = server_name::sanitise(&given);
        if !taken.insert(name.clone()) {
            return Err(invalid(format!("two MCP servers would both be called {name}; rename {given:?}")));
        }
        keep_literal(&mut table);
        builder = builder.mcp_server(name, table);
    }
    Ok(builder)
}

fn remote(url: String, headers: Vec<HttpHeader>, transport: &str) -> Value {
    let headers: Value = headers.into_iter().map(|header| (header.name, header.value)).collect();
    json!({ "url": url, "headers": headers, "transport": transport })
}

/// A client has filled in its own variables already, and must not read the host's.
fn keep_literal(value: &mut Value) {
    match value {
        Value::String(text) => *text = text.replace("${", "$${"),
        Value::Array(items) => items.iter_mut().for_each(keep_literal),
        Value::Object(fields) => fields.values_mut().for_each(keep_literal),
        _ => {}
    }
}
