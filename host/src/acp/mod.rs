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

use agent_client_protocol::{
    self as protocol, Agent, ByteStreams, Client, on_receive_notification, on_receive_request,
    schema::ProtocolVersion,
    v1::{
        ConnectionTo,
        schema::{
            AgentCapabilities, CancelNotification, Implementation, InitializeRequest, InitializeResponse,
            LoadSessionRequest, McpCapabilities, NewSessionRequest, PromptCapabilities, SessionId,
            SessionNotification, SessionUpdate, SetSessionConfigOptionRequest,
        },
    },
};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::compat::{TokioAsyncReadCompatExt, TokioAsyncWriteCompatExt};
use turnhost::{Error, ErrorCode};

pub use self::server::Server;

/// Serves one client until it hangs up or the server is stopped, and then cancels the turns in flight.
pub async fn serve(
    server: Server,
    input: impl AsyncRead + Send + 'static,
    output: impl AsyncWrite + Send + 'static,
) -> Result<(), Error> {
    let server = Arc::new(server);
    let [for_new, for_load, for_model, for_prompt, for_cancel] = std::array::repeat(server.clone());
    let connection = Agent
        .v1()
        .name("turnhost")
        .on_receive_request(
            async |_: InitializeRequest, responder, _| responder.respond(initialize_response()),
            on_receive_request!(),
        )
        .on_receive_request(
            async move |request: NewSessionRequest, responder, _| {
                responder.respond_with_result(for_new.open(request).await.map_err(protocol_error))
            },
            on_receive_request!(),
        )
        .on_receive_request(
            async move |request: LoadSessionRequest, responder, connection| {
                responder
                    .respond_with_result(for_load.load(request, connection).await.map_err(protocol_error))
            },
            on_receive_request!(),
        )
        .on_receive_request(
            async move |request: SetSessionConfigOptionRequest, responder, _| {
                responder.respond_with_result(for_model.set_option(&request).map_err(protocol_error))
            },
            on_receive_request!(),
        )
        .on_receive_request(
            async move |usage::MeteredPrompt(request): usage::MeteredPrompt, responder, connection| {
                match for_prompt.accept(request, connection) {
                    // Spawned, since no other message is read while a handler runs.
                    Ok(prompt) => {
                        tokio::spawn(async move {
                            responder.respond_with_result(prompt.answer().await.map_err(protocol_error))
                        });
                        Ok(())
                    }
                    Err(error) => responder.respond_with_error(protocol_error(error)),
                }
            },
            on_receive_request!(),
        )
        .on_receive_notification(
            async move |request: CancelNotification, _| {
                for_cancel.cancel(&request.session_id);
                Ok(())
            },
            on_receive_notification!(),
        )
        .connect_with(ByteStreams::new(output.compat_write(), input.compat()), async |connection| {
            server.stop.run_until_cancelled(connection.incoming_closed()).await;
            server.shut_down().await;
            Ok(())
        });
    let served = connection.await;
    // A connection that broke has not shut the server down yet.
    server.shut_down().await;
    served.map_err(|error| {
        Error::new(ErrorCode::OutputFailed, format!("the connection to the client broke: {error}"))
    })
}

fn initialize_response() -> InitializeResponse {
    let capabilities = AgentCapabilities::new()
        .load_session(true)
        .prompt_capabilities(PromptCapabilities::new().image(true).embedded_context(true))
        .mcp_capabilities(McpCapabilities::new().http(true).sse(true));
    InitializeResponse::new(ProtocolVersion::V1)
        .agent_capabilities(capabilities)
        .agent_info(Implementation::new("turnhost", env!("CARGO_PKG_VERSION")))
}

/// The client's end of one session.
#[derive(Clone)]
struct SessionClient {
    connection: ConnectionTo<Client>,
    session: SessionId,
}

impl SessionClient {
    fn send_updates(&self, updates: impl IntoIterator<Item = SessionUpdate>) {
        for update in updates {
            // This fails only once the client is gone, and `serve` then cancels the turn.
            let _ = self.connection.send_notification(SessionNotification::new(self.session.clone(), update));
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
