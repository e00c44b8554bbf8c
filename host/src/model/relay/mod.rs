//! Passes an agent program's request on to the run's model, and the response back, in the program's own API.
//!
//! Nothing is translated, so a program keeps every feature of that API. The response is read on its way through, for
//! the reply and its usage.

mod filter;
#[cfg(test)]
pub(crate) mod fuzz;
mod hosted;
mod remote;
mod request;
mod scripted;

use std::{io, sync::Arc};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use hyper::{
    HeaderMap, Response, StatusCode,
    header::{CONTENT_TYPE, HeaderValue},
};
use serde_json::json;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use turnhost_contracts::ThreadId;

pub(crate) use self::request::{RelayRequest, Route};
use super::{ModelError, ModelReply, remote::RemoteModel, script::Script};
use crate::{network::Chunks, secret::Mask};

/// A model that can answer an agent program.
#[derive(Clone)]
pub struct Relay(pub(super) Source);

#[derive(Clone)]
pub(super) enum Source {
    Remote(Arc<RemoteModel>),
    Script(Arc<Script>),
}

/// The program that waits for a response.
pub(crate) struct Caller {
    pub(crate) respond: oneshot::Sender<Response<Chunks>>,
    /// Fires when the program has ended.
    pub(crate) ended: CancellationToken,
    pub(crate) mask: Mask,
    pub(crate) thread: ThreadId,
    /// How many replies the run has had, or is waiting for.
    pub(crate) step: u32,
}

/// What came of a request. Its text is masked.
#[derive(Debug)]
pub(crate) enum Relayed {
    Reply(ModelReply),
    /// The model worked on it, and the response did not reach its end.
    CutShort {
        /// What had arrived. Its usage may be incomplete.
        reply: ModelReply,
        output_bytes: usize,
        cause: ModelError,
    },
    /// The model did no work.
    Failed(ModelError),
}

impl Relay {
    /// Turns what a program sent into what the model may be sent. The error is written for the program's user.
    pub(crate) fn check(
        &self,
        route: Route,
        headers: &HeaderMap,
        body: &[u8],
        mask: &Mask,
    ) -> Result<RelayRequest, String> {
        let endpoint = match &self.0 {
            Source::Remote(model) => Some(&model.endpoint),
            Source::Script(_) => None,
        };
        RelayRequest::new(route, endpoint, headers, body, mask)
            .map_err(|reason| mask.text(&reason).into_owned())
    }

    /// Makes one attempt. Retries are the program's.
    pub(crate) async fn send(&self, request: RelayRequest, caller: Caller) -> Relayed {
        let mask = caller.mask.clone();
        let mut relayed = match &self.0 {
            Source::Remote(model) => remote::send(model, request, caller).await,
            Source::Script(script) => scripted::send(script, &request, caller).await,
        };
        if let Relayed::Reply(reply) | Relayed::CutShort { reply, .. } = &mut relayed {
            reply.mask(&mask);
        }
        if let Relayed::Failed(cause) | Relayed::CutShort { cause, .. } = &mut relayed {
            mask.apply(&mut cause.message);
        }
        relayed
    }
}

/// An error of the host's, in a form that the clients of all three APIs show.
pub(crate) fn error_response(status: StatusCode, message: &str) -> Response<Chunks> {
    let kind = if status.is_client_error() { "invalid_request_error" } else { "api_error" };
    let error =
        json!({ "type": "error", "error": { "type": kind, "message": format!("turnhost: {message}") } });
    let mut response = whole_response("application/json", error.to_string());
    *response.status_mut() = status;
    response
}

fn whole_response(content_type: &'static str, body: impl Into<Bytes>) -> Response<Chunks> {
    let mut response = Response::new(stream::iter([io::Result::Ok(body.into())]).boxed());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
