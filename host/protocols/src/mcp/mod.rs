//! A client of the Model Context Protocol that lists and calls tools.

mod sse;

use std::time::Duration;

use futures_util::{FutureExt, future::BoxFuture};
use rmcp::{
    RoleClient, ServiceError,
    model::{
        CallToolRequestParams, CallToolResponse, ClientCapabilities, ClientConfig, Implementation,
        ProtocolVersion,
    },
    service::{ClientInitializeError, ClientLifecycleMode, ClientServiceExt, RunningService},
    transport::{
        IntoTransport, StreamableHttpClientTransport,
        streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use serde_json::{Value, json};
use tokio::process::{ChildStdin, ChildStdout};

pub use self::sse::SseTransport;

/// The way to a server.
pub enum Transport {
    /// The pipes of its process.
    Stdio(ChildStdout, ChildStdin),
    /// Streamable HTTP, at this URL.
    Streamable(reqwest::Client, reqwest::Url),
    /// The older HTTP transport.
    Sse(SseTransport),
}

/// How a session begins.
#[derive(Clone, Copy)]
pub enum Opening {
    /// The handshake of the older protocol versions.
    Initialize,
    /// The discovery that replaces it.
    Discover,
}

/// Why a session did not begin.
pub enum ConnectError {
    /// The server answered with an error, so it may speak only another version.
    Rejected(String),
    /// Any other cause.
    Other(String),
}

/// A tool as its server lists it.
pub struct Tool {
    /// The server's name for it.
    pub name: String,
    /// What the server tells the model about it.
    pub description: Option<String>,
    /// The JSON Schema of its arguments.
    pub schema: Value,
}

/// Why a call gave no result.
pub enum CallError {
    /// The arguments are not an object, so nothing was sent.
    NotAnObject,
    /// The tool wants more input, or to go on as a background task.
    Incomplete,
    /// The server answered with this error.
    Refused(String),
    /// The request could not be sent, for this reason.
    NotSent(String),
    /// The connection ended before the answer, with these words.
    Closed(String),
    /// Any other cause.
    Other(String),
}

/// A session with one server. Dropping it ends the session.
pub struct Session(RunningService<RoleClient, ClientConfig>);

/// Calls tools for as long as its [`Session`] lasts.
#[derive(Clone)]
pub struct Peer(rmcp::Peer<RoleClient>);

impl Session {
    /// Connects. No capability is offered, so a server can neither call the model nor question the user.
    pub fn open(transport: Transport, opening: Opening) -> BoxFuture<'static, Result<Self, ConnectError>> {
        match transport {
            Transport::Stdio(output, input) => open((output, input), opening, false).boxed(),
            Transport::Streamable(client, url) => {
                let config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
                open(StreamableHttpClientTransport::with_client(client, config), opening, true).boxed()
            }
            Transport::Sse(transport) => open(transport, opening, true).boxed(),
        }
    }

    /// What the server says of its use. It may be empty.
    pub fn instructions(&self) -> String {
        self.0.peer_info().and_then(|info| info.instructions.clone()).unwrap_or_default()
    }

    /// Reads up to `pages_max` pages of the list.
    pub fn list_tools(&self, pages_max: usize) -> BoxFuture<'_, Result<Vec<Tool>, String>> {
        Box::pin(async move {
            if self.0.peer_info().is_some_and(|info| info.capabilities.tools.is_none()) {
                return Err("it offers no tools".to_owned());
            }
            let listed = self.0.peer().list_all_tools_with_max_pages(pages_max).await;
            let tools = listed.map_err(|error| error.to_string())?.items.into_iter().map(|tool| Tool {
                name: tool.name.into_owned(),
                description: tool.description.map(Into::into),
                schema: Value::Object((*tool.input_schema).clone()),
            });
            Ok(tools.collect())
        })
    }

    /// For its tools' calls.
    pub fn peer(&self) -> Peer {
        Peer(self.0.peer().clone())
    }

    /// Ends the session, and waits up to `timeout` for its transport to close.
    pub fn close(mut self, timeout: Duration) -> BoxFuture<'static, ()> {
        Box::pin(async move { _ = self.0.close_with_timeout(timeout).await })
    }
}

impl Peer {
    /// Gives the result as the protocol spells it. Dropping the future tells the server to cancel the call.
    pub fn call(&self, tool: &str, arguments: Value, meta: Value) -> BoxFuture<'_, Result<Value, CallError>> {
        let request = json!({ "name": tool, "arguments": arguments, "_meta": meta });
        Box::pin(async move {
            let request: CallToolRequestParams =
                serde_json::from_value(request).map_err(|_| CallError::NotAnObject)?;
            match self.0.call_tool_once(request).await {
                Ok(CallToolResponse::Complete(result)) => Ok(json!(result)),
                Ok(_) => Err(CallError::Incomplete),
                Err(ServiceError::McpError(error)) => Err(CallError::Refused(error.to_string())),
                Err(ServiceError::TransportSend(error)) => Err(CallError::NotSent(error.error.to_string())),
                Err(error @ ServiceError::TransportClosed) => Err(CallError::Closed(error.to_string())),
                Err(error) => Err(CallError::Other(error.to_string())),
            }
        })
    }
}

async fn open<E: std::error::Error + Send + Sync + 'static, A>(
    transport: impl IntoTransport<RoleClient, E, A>,
    opening: Opening,
    is_http: bool,
) -> Result<Session, ConnectError> {
    let mode = match opening {
        Opening::Initialize => ClientLifecycleMode::Initialize,
        Opening::Discover => {
            ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::LATEST] }
        }
    };
    let identity = Implementation::new("turnhost", env!("CARGO_PKG_VERSION"));
    let client = ClientConfig::new(ClientCapabilities::default(), identity)
        .with_protocol_version(ProtocolVersion::LATEST_WITH_INITIALIZE);
    client.serve_with_lifecycle(transport, mode).await.map(Session).map_err(|error| match error {
        ClientInitializeError::JsonRpcError(error) => ConnectError::Rejected(error.message.into_owned()),
        ClientInitializeError::TransportError { error, .. } if is_http => {
            ConnectError::Rejected(error.error.to_string())
        }
        ClientInitializeError::TransportError { .. } | ClientInitializeError::ConnectionClosed(_) => {
            ConnectError::Other("it closed the connection".to_owned())
        }
        error => ConnectError::Other(error.to_string()),
    })
}
