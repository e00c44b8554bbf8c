//! The Agent Client Protocol, by which editors and harnesses start an agent and talk to it.
//!
//! A session is a sandbox on the client's folder with one thread in it, and a prompt is a run. Tools work in that
//! sandbox, and never through the client's files or terminals, which would be a way around it.

mod content;
mod mcp;
mod permission;
mod prompt;
mod server;
mod session;
mod updates;
mod usage;

use std::sync::Arc;

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use turnhost::{Error, ErrorCode};
use turnhost_protocols::acp::{
    self as protocol, Agent, Client, Pending, ProtocolVersion,
    schema::{
        AgentCapabilities, Implementation, InitializeResponse, LoadSessionRequest, LoadSessionResponse,
        McpCapabilities, NewSessionRequest, NewSessionResponse, PromptCapabilities, PromptRequest, SessionId,
        SessionNotification, SessionUpdate, SetSessionConfigOptionRequest, SetSessionConfigOptionResponse,
    },
};

pub use self::server::Server;

/// Serves one client until it hangs up or the server is stopped, and then cancels the turns in flight.
pub async fn serve(
    server: Server,
    input: impl AsyncRead + Send + 'static,
    output: impl AsyncWrite + Send + 'static,
) -> Result<(), Error> {
    let server = Arc::new(server);
    let served = protocol::serve(server.clone(), Box::pin(input), Box::pin(output)).await;
    // A connection that broke has not shut the server down yet.
    server.shut_down().await;
    served.map_err(|error| {
        Error::new(ErrorCode::OutputFailed, format!("the connection to the client broke: {error}"))
    })
}

impl Agent for Server {
    fn initialize(&self) -> InitializeResponse {
        let capabilities = AgentCapabilities::new()
            .load_session(true)
            .prompt_capabilities(PromptCapabilities::new().image(true).embedded_context(true))
            .mcp_capabilities(McpCapabilities::new().http(true).sse(true));
        InitializeResponse::new(ProtocolVersion::V1)
            .agent_capabilities(capabilities)
            .agent_info(Implementation::new("turnhost", env!("CARGO_PKG_VERSION")))
    }

    fn new_session(&self, request: NewSessionRequest) -> Pending<'_, NewSessionResponse> {
        self.open(request).map_err(protocol_error).boxed()
    }

    fn load_session(&self, request: LoadSessionRequest, client: Client) -> Pending<'_, LoadSessionResponse> {
        self.load(request, client).map_err(protocol_error).boxed()
    }

    fn set_option(
        &self,
        request: SetSessionConfigOptionRequest,
    ) -> Result<SetSessionConfigOptionResponse, protocol::Error> {
        self.choose_model(&request).map_err(protocol_error)
    }

    fn prompt(
        &self,
        request: PromptRequest,
        client: Client,
    ) -> Result<Pending<'static, Value>, protocol::Error> {
        let prompt = self.accept(request, client).map_err(protocol_error)?;
        Ok(prompt.answer().map_err(protocol_error).boxed())
    }

    fn cancel(&self, session: &SessionId) {
        self.cancel_turn(session);
    }

    fn run<'a>(&'a self, hung_up: BoxFuture<'a, ()>) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            self.stop.run_until_cancelled(hung_up).await;
            self.shut_down().await;
        })
    }
}

/// The client's end of one session.
#[derive(Clone)]
struct SessionClient {
    connection: Client,
    session: SessionId,
}

impl SessionClient {
    fn send_updates(&self, updates: impl IntoIterator<Item = SessionUpdate>) {
        for update in updates {
            // This fails only once the client is gone, and `serve` then cancels the turn.
            let _ = self.connection.notify(SessionNotification::new(self.session.clone(), update));
        }
    }
}

/// Converts an error to the protocol's. turnhost's code goes in its `data`, for programs.
fn protocol_error(error: Error) -> protocol::Error {
    let code = match error.code {
        ErrorCode::NotFound => protocol::ErrorCode::RESOURCE_NOT_FOUND,
        ErrorCode::InvalidInput | ErrorCode::InvalidSettings | ErrorCode::LimitExceeded => {
            protocol::ErrorCode::INVALID_PARAMS
        }
        ErrorCode::ThreadBusy | ErrorCode::SandboxBusy => protocol::ErrorCode::INVALID_REQUEST,
        _ => protocol::ErrorCode::INTERNAL_ERROR,
    };
    protocol::Error::new(code, error.message).data(json!({ "code": error.code }))
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidInput, message)
}
