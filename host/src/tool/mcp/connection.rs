//! The connection to one server, over stdio or HTTP.

use std::{path::Path, time::Duration};

use rmcp::{
    RoleClient,
    model::{ClientCapabilities, ClientConfig, Implementation, ProtocolVersion, Tool},
    service::{ClientInitializeError, ClientLifecycleMode, ClientServiceExt, Peer, RunningService},
    transport::{
        IntoTransport, StreamableHttpClientTransport,
        streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use turnhost_contracts::{Error, ErrorCode};
use url::Url;

use super::{
    process::{ServerProcess, ServerStderr, search_path},
    remote::{self, Diagnosis, REDIRECTS_MAX},
    settings::{HttpTransport, McpSettings},
    sse::SseTransport,
};
use crate::{
    http_client,
    process::shortage,
    secret::{Mask, Variables},
};

const LIST_PAGES_MAX: usize = 256;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const CAUSE_BYTES_MAX: usize = 600;
const INSTRUCTIONS_BYTES_MAX: usize = 8 * 1024;

type Service = RunningService<RoleClient, ClientConfig>;

pub(super) struct Connection {
    service: Service,
    process: Option<ServerProcess>,
    handle: ServerHandle,
    instructions: String,
}

/// What a tool needs in order to call its server.
#[derive(Clone)]
pub(super) struct ServerHandle {
    pub(super) server: String,
    pub(super) peer: Peer<RoleClient>,
    pub(super) timeout: Duration,
    pub(super) stderr: Option<ServerStderr>,
    pub(super) redactor: Redactor,
}

/// Keeps a server's secrets out of error messages.
#[derive(Clone)]
pub(super) struct Redactor {
    pub(super) mask: Mask,
    /// HTTP errors repeat the URL, which may have a key in its query.
    query: Option<String>,
}

impl Redactor {
    pub(super) fn cause(&self, error: &dyn std::fmt::Display) -> String {
        let mut text = self.mask.text(&error.to_string()).into_owned();
        if let Some(query) = &self.query {
            text = text.replace(&format!("?{query}"), "");
        }
        text.truncate(text.floor_char_boundary(CAUSE_BYTES_MAX));
        text
    }
}

/// Starts a server and connects to it. It keeps the process, so that a failure can quote it.
struct Connector<'a> {
    settings: &'a McpSettings,
    variables: &'a Variables,
    workspace: &'a Path,
    redactor: Redactor,
    process: Option<ServerProcess>,
}

enum ConnectError {
    /// The server answered the handshake with an error, so it may speak only another version.
    Rejected(String),
    Other(String),
}

impl Connection {
    pub(super) async fn open(
        name: &str,
        settings: &McpSettings,
        variables: &Variables,
        workspace: &Path,
    ) -> Result<(Self, Vec<Tool>), Error> {
        let variables = &variables.with("PATH", search_path(variables, workspace));
        let mask = Mask::new(&settings.secrets(variables));
        let settings = &settings.resolve(name, variables)?;
        let url = settings.url.as_ref().and_then(|url| http_client::parse_url(&url.0).ok());
        let query = url.and_then(|url| url.query().map(str::to_owned));
        let redactor = Redactor { mask, query };
        let mut connector = Connector { settings, variables, workspace, redactor, process: None };

        let limit = settings.start_timeout();
        let started = tokio::time::timeout(limit, connector.list_tools()).await.unwrap_or_else(|_| {
            Err(format!("it was not ready within its start_timeout of {}", humantime::format_duration(limit)))
        });
        let Connector { redactor, process, .. } = connector;
        let stderr = process.as_ref().map(|process| process.stderr.clone());
        match started {
            Ok((service, tools)) => {
                tracing::debug!(server = name, tools = tools.len(), "started an MCP server");
                let said = service.peer_info().and_then(|info| info.instructions.clone()).unwrap_or_default();
                let mut instructions = redactor.mask.text(said.trim()).into_owned();
                if instructions.len() > INSTRUCTIONS_BYTES_MAX {
                    let end = instructions.floor_char_boundary(INSTRUCTIONS_BYTES_MAX);
                    instructions.replace_range(end.., "\n[The rest was left out.]");
                }
                let handle = ServerHandle {
                    server: name.to_owned(),
                    peer: service.peer().clone(),
                    timeout: settings.call_timeout(),
                    stderr,
                    redactor,
                };
                Ok((Self { service, process, handle, instructions }, tools))
            }
            Err(cause) => {
                let cause = redactor.cause(&cause);
                let (location, hint) = (settings.location(name), settings.folder_hint());
                let mut message =
                    format!("the MCP server {name} did not start: {cause}. Check {location}.{hint}");
                if let Some((process, stderr)) = process.zip(stderr) {
                    process.stop().await;
                    message += &stderr.quote().await;
                }
                Err(Error::new(ErrorCode::ToolUnavailable, message))
            }
        }
    }

    pub(super) fn handle(&self) -> ServerHandle {
        self.handle.clone()
    }

    /// The server's name and its instructions, if it has any.
    pub(super) fn instructions(&self) -> Option<(&str, &str)> {
        (!self.instructions.is_empty()).then_some((&self.handle.server, &self.instructions))
    }

    pub(super) async fn close(mut self) {
        _ = self.service.close_with_timeout(CLOSE_TIMEOUT).await;
        if let Some(process) = self.process {
            process.stop().await;
        }
        tracing::debug!(server = self.handle.server, "stopped an MCP server");
    }
}

/// A program to start, or a URL of the streamable HTTP transport.
#[derive(Clone, Copy)]
enum Endpoint<'a> {
    Stdio(&'a str),
    Streamable(&'a reqwest::Client, &'a Url),
}

impl Connector<'_> {
    async fn list_tools(&mut self) -> Result<(Service, Vec<Tool>), String> {
        let service = match (&self.settings.command, &self.settings.url) {
            (Some(program), _) => self.negotiate(Endpoint::Stdio(program)).await?,
            (_, url) => self.find(http_client::parse_url(url.as_ref().map_or("", |url| &url.0))?).await?,
        };
        if service.peer_info().is_some_and(|info| info.capabilities.tools.is_none()) {
            return Err("it offers no tools".to_owned());
        }
        let listed = service.peer().list_all_tools_with_max_pages(LIST_PAGES_MAX).await;
        Ok((service, listed.map_err(|error| error.to_string())?.items))
    }

    /// Connects over whichever HTTP transport the server speaks, at `url` or where that redirects.
    async fn find(&mut self, mut url: Url) -> Result<Service, String> {
        let client = remote::client(&url, self.settings, self.variables)?;
        for _ in 0..=REDIRECTS_MAX {
            let is_sse_first = match self.settings.transport {
                Some(transport) => transport == HttpTransport::Sse,
                None => url.path().trim_end_matches('/').ends_with("/sse"),
            };
            if is_sse_first && let Some(service) = connect_by_sse(&client, &url).await? {
                return Ok(service);
            }
            let cause = match self.negotiate(Endpoint::Streamable(&client, &url)).await {
                Ok(service) => return Ok(service),
                Err(cause) => cause,
            };
            let cause = match remote::diagnose(&client, &url, self.settings.has_headers()).await {
                Diagnosis::Moved(to) => {
                    url = to;
                    continue;
                }
                Diagnosis::Refused(cause) => return Err(cause),
                Diagnosis::NoEndpoint(cause) => cause,
                Diagnosis::Reachable => cause,
            };
            return if is_sse_first { Err(cause) } else { connect_by_sse(&client, &url).await?.ok_or(cause) };
        }
        Err(format!("it redirects more than {REDIRECTS_MAX} times; set url to where it is"))
    }

    /// The handshake comes first: older servers ignore, or die of, the discovery that replaces it.
    async fn negotiate(&mut self, endpoint: Endpoint<'_>) -> Result<Service, String> {
        match self.connect(endpoint, ClientLifecycleMode::Initialize).await {
            Ok(service) => Ok(service),
            Err(ConnectError::Other(cause)) => Err(cause),
            Err(ConnectError::Rejected(cause)) => {
                let discover =
                    ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::LATEST] };
                self.connect(endpoint, discover).await.map_err(|_| cause)
            }
        }
    }

    async fn connect(
        &mut self,
        endpoint: Endpoint<'_>,
        mode: ClientLifecycleMode,
    ) -> Result<Service, ConnectError> {
        match endpoint {
            Endpoint::Stdio(program) => {
                let spawn = || async {
                    ServerProcess::spawn(
                        program,
                        self.settings,
                        self.variables,
                        self.workspace,
                        &self.redactor.mask,
                    )
                };
                let spawned = shortage::retry("an MCP server", spawn).await;
                let (process, streams) = spawned.map_err(|error| ConnectError::Other(error.to_string()))?;
                self.process = Some(process);
                handshake(streams, mode, false).await
            }
            Endpoint::Streamable(client, url) => {
                let config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
                handshake(StreamableHttpClientTransport::with_client(client.clone(), config), mode, true)
                    .await
            }
        }
    }
}

/// There is no service if `url` does not speak the older transport.
async fn connect_by_sse(client: &reqwest::Client, url: &Url) -> Result<Option<Service>, String> {
    let Some(transport) = SseTransport::open(client, url).await? else { return Ok(None) };
    let served = handshake(transport, ClientLifecycleMode::Initialize, true).await;
    served.map(Some).map_err(|(ConnectError::Rejected(cause) | ConnectError::Other(cause))| cause)
}

async fn handshake<E: std::error::Error + Send + Sync + 'static, A>(
    transport: impl IntoTransport<RoleClient, E, A>,
    mode: ClientLifecycleMode,
    is_http: bool,
) -> Result<Service, ConnectError> {
    // No capability is offered, so a server can neither call the model nor question the user.
    let identity = Implementation::new("turnhost", env!("CARGO_PKG_VERSION"));
    let client = ClientConfig::new(ClientCapabilities::default(), identity)
        .with_protocol_version(ProtocolVersion::LATEST_WITH_INITIALIZE);
    client.serve_with_lifecycle(transport, mode).await.map_err(|error| match error {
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
