//! The connection to one server, over stdio or HTTP.

use std::{path::Path, time::Duration};

use turnhost_contracts::{Error, ErrorCode};
use turnhost_protocols::mcp::{ConnectError, Opening, Peer, Session, SseTransport, Tool, Transport};
use url::Url;

use super::{
    process::{ServerProcess, ServerStderr, search_path},
    remote::{self, Diagnosis, REDIRECTS_MAX},
    settings::{HttpTransport, McpSettings},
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

pub(super) struct Connection {
    session: Session,
    process: Option<ServerProcess>,
    handle: ServerHandle,
    instructions: String,
}

/// What a tool needs in order to call its server.
#[derive(Clone)]
pub(super) struct ServerHandle {
    pub(super) server: String,
    pub(super) peer: Peer,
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
            Ok((session, tools)) => {
                tracing::debug!(server = name, tools = tools.len(), "started an MCP server");
                let mut instructions = redactor.mask.text(session.instructions().trim()).into_owned();
                if instructions.len() > INSTRUCTIONS_BYTES_MAX {
                    let end = instructions.floor_char_boundary(INSTRUCTIONS_BYTES_MAX);
                    instructions.replace_range(end.., "\n[The rest was left out.]");
                }
                let handle = ServerHandle {
                    server: name.to_owned(),
                    peer: session.peer(),
                    timeout: settings.call_timeout(),
                    stderr,
                    redactor,
                };
                Ok((Self { session, process, handle, instructions }, tools))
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

    pub(super) async fn close(self) {
        self.session.close(CLOSE_TIMEOUT).await;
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
    async fn list_tools(&mut self) -> Result<(Session, Vec<Tool>), String> {
        let session = match (&self.settings.command, &self.settings.url) {
            (Some(program), _) => self.negotiate(Endpoint::Stdio(program)).await?,
            (_, url) => self.find(http_client::parse_url(url.as_ref().map_or("", |url| &url.0))?).await?,
        };
        let tools = session.list_tools(LIST_PAGES_MAX).await?;
        Ok((session, tools))
    }

    /// Connects over whichever HTTP transport the server speaks, at `url` or where that redirects.
    async fn find(&mut self, mut url: Url) -> Result<Session, String> {
        let client = remote::client(&url, self.settings, self.variables)?;
        for _ in 0..=REDIRECTS_MAX {
            let is_sse_first = match self.settings.transport {
                Some(transport) => transport == HttpTransport::Sse,
                None => url.path().trim_end_matches('/').ends_with("/sse"),
            };
            if is_sse_first && let Some(session) = connect_by_sse(&client, &url).await? {
                return Ok(session);
            }
            let cause = match self.negotiate(Endpoint::Streamable(&client, &url)).await {
                Ok(session) => return Ok(session),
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
    async fn negotiate(&mut self, endpoint: Endpoint<'_>) -> Result<Session, String> {
        match self.connect(endpoint, Opening::Initialize).await {
            Ok(session) => Ok(session),
            Err(ConnectError::Other(cause)) => Err(cause),
            Err(ConnectError::Rejected(cause)) => {
                self.connect(endpoint, Opening::Discover).await.map_err(|_| cause)
            }
        }
    }

    async fn connect(&mut self, endpoint: Endpoint<'_>, opening: Opening) -> Result<Session, ConnectError> {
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
                let (process, (output, input)) =
                    spawned.map_err(|error| ConnectError::Other(error.to_string()))?;
                self.process = Some(process);
                Session::open(Transport::Stdio(output, input), opening).await
            }
            Endpoint::Streamable(client, url) => {
                Session::open(Transport::Streamable(client.clone(), url.clone()), opening).await
            }
        }
    }
}

/// There is no session if `url` does not speak the older transport.
async fn connect_by_sse(client: &reqwest::Client, url: &Url) -> Result<Option<Session>, String> {
    let Some(transport) = SseTransport::open(client, url, http_client::cause).await else { return Ok(None) };
    if transport.endpoint().origin() != url.origin() {
        return Err(format!(
            "it wants its messages at {}, and headers are never taken to another origin; give url that origin",
            http_client::shown(transport.endpoint())
        ));
    }
    let opened = Session::open(Transport::Sse(transport), Opening::Initialize).await;
    opened.map(Some).map_err(|(ConnectError::Rejected(cause) | ConnectError::Other(cause))| cause)
}
