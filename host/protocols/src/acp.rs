//! The agent's end of a connection in the Agent Client Protocol, version 1.

use std::{pin::Pin, sync::Arc};

use agent_client_protocol::{
    ByteStreams, JsonRpcRequest, on_receive_notification, on_receive_request, v1::ConnectionTo,
};
pub use agent_client_protocol::{
    Error, ErrorCode, is_incoming_transport_closed, schema::ProtocolVersion, v1::schema,
};
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::compat::{TokioAsyncReadCompatExt, TokioAsyncWriteCompatExt};

use self::schema::{
    CancelNotification, InitializeRequest, InitializeResponse, LoadSessionRequest, LoadSessionResponse,
    NewSessionRequest, NewSessionResponse, PromptRequest, RequestPermissionRequest,
    RequestPermissionResponse, SessionId, SessionNotification, SetSessionConfigOptionRequest,
    SetSessionConfigOptionResponse,
};

/// An answer that takes time.
pub type Pending<'a, T> = BoxFuture<'a, Result<T, Error>>;

/// Answers a client's requests. No other message is read while one of these methods or their futures runs, except
/// for the future that [`Agent::prompt`] gives.
pub trait Agent: Send + Sync {
    /// `initialize`.
    fn initialize(&self) -> InitializeResponse;

    /// `session/new`.
    fn new_session(&self, request: NewSessionRequest) -> Pending<'_, NewSessionResponse>;

    /// `session/load`.
    fn load_session(&self, request: LoadSessionRequest, client: Client) -> Pending<'_, LoadSessionResponse>;

    /// `session/set_config_option`.
    fn set_option(
        &self,
        request: SetSessionConfigOptionRequest,
    ) -> Result<SetSessionConfigOptionResponse, Error>;

    /// `session/prompt`. The response is JSON, since the protocol's own type lacks `usage`, which it still calls unstable.
    fn prompt(&self, request: PromptRequest, client: Client) -> Result<Pending<'static, Value>, Error>;

    /// `session/cancel`.
    fn cancel(&self, session: &SessionId);

    /// The connection stays open until this ends. `hung_up` ends when the client has closed its side.
    fn run<'a>(&'a self, hung_up: BoxFuture<'a, ()>) -> BoxFuture<'a, ()>;
}

/// The other end of the connection.
#[derive(Clone)]
pub struct Client(ConnectionTo<agent_client_protocol::Client>);

impl Client {
    /// Sends `session/update`. This fails only once the client is gone.
    pub fn notify(&self, notification: SessionNotification) -> Result<(), Error> {
        self.0.send_notification(notification)
    }

    /// Sends `session/request_permission`. Dropping the future withdraws the request.
    pub fn request_permission(
        &self,
        request: RequestPermissionRequest,
    ) -> Pending<'_, RequestPermissionResponse> {
        Box::pin(async move { self.0.send_request(request).block_task().await })
    }
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonRpcRequest)]
#[request(method = "session/prompt", response = Value)]
struct Prompt(PromptRequest);

/// Serves one client until [`Agent::run`] ends, or the connection breaks.
pub fn serve(
    agent: Arc<dyn Agent>,
    input: Pin<Box<dyn AsyncRead + Send>>,
    output: Pin<Box<dyn AsyncWrite + Send>>,
) -> Pending<'static, ()> {
    let [for_start, for_new, for_load, for_option, for_prompt, for_cancel] =
        std::array::repeat(agent.clone());
    let handlers = agent_client_protocol::Agent
        .v1()
        .name("turnhost")
        .on_receive_request(
            async move |_: InitializeRequest, responder, _| responder.respond(for_start.initialize()),
            on_receive_request!(),
        )
        .on_receive_request(
            async move |request: NewSessionRequest, responder, _| {
                responder.respond_with_result(for_new.new_session(request).await)
            },
            on_receive_request!(),
        )
        .on_receive_request(
            async move |request: LoadSessionRequest, responder, connection| {
                responder.respond_with_result(for_load.load_session(request, Client(connection)).await)
            },
            on_receive_request!(),
        )
        .on_receive_request(
            async move |request: SetSessionConfigOptionRequest, responder, _| {
                responder.respond_with_result(for_option.set_option(request))
            },
            on_receive_request!(),
        )
        .on_receive_request(
            async move |Prompt(request): Prompt, responder, connection| match for_prompt
                .prompt(request, Client(connection))
            {
                Ok(answer) => {
                    tokio::spawn(async move { responder.respond_with_result(answer.await) });
                    Ok(())
                }
                Err(error) => responder.respond_with_error(error),
            },
            on_receive_request!(),
        )
        .on_receive_notification(
            async move |request: CancelNotification, _| {
                for_cancel.cancel(&request.session_id);
                Ok(())
            },
            on_receive_notification!(),
        );
    let streams = ByteStreams::new(output.compat_write(), input.compat());
    Box::pin(handlers.connect_with(streams, async move |connection| {
        agent.run(Box::pin(connection.incoming_closed())).await;
        Ok(())
    }))
}
