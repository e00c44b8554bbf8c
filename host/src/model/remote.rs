//! A model behind HTTP: sends one request, and reads its response within the timeouts.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use reqwest::{Client, Response};
use tokio::time::{Instant, timeout, timeout_at};
use turnhost_contracts::Message;
use url::Url;

use super::{
    Defect, Delta, FailureKind, Model, ModelError, ModelInfo, ModelReply, ModelRequest, body,
    draft::{OnDelta, StreamStage},
    endpoint::Endpoint,
    failure::{AttemptError, quote},
    images::{self, ScaledImages},
    local_window,
    presets::Vendor,
    reader::ResponseReader,
    relay::{Relay, Source},
    report::ProviderError,
    text_calls,
};
use crate::http_client;

pub(super) const ERROR_BODY_BYTES_MAX: usize = 64 * 1024;
const SHORT_BODY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a complete reply waits for its usage.
const USAGE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a closed stream waits for the end of its body, without which the connection cannot be used again.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);

/// A host's clients, by scheme and by whether they go through a proxy. Its runs share their connections.
#[derive(Default)]
pub(crate) struct Clients([[OnceLock<Client>; 2]; 2]);

impl Clients {
    pub(super) fn get(&self, url: &Url) -> Result<&Client, AttemptError> {
        let cell = &self.0[usize::from(url.scheme() == "https")][usize::from(http_client::is_local(url))];
        if let Some(client) = cell.get() {
            return Ok(client);
        }
        let builder = http_client::builder(url).map_err(AttemptError::Setup)?;
        let client = builder.build().map_err(|error| AttemptError::Setup(http_client::cause(error)))?;
        Ok(cell.get_or_init(|| client))
    }
}

pub(super) struct RemoteModel {
    pub(super) endpoint: Endpoint,
    pub(super) clients: Arc<Clients>,
    scaled_images: ScaledImages,
    /// What a local server said of its window. It is asked until it has answered one request.
    served_window: OnceLock<Option<u64>>,
}

impl RemoteModel {
    pub(super) fn new(endpoint: Endpoint, clients: Arc<Clients>) -> Self {
        Self { endpoint, clients, scaled_images: ScaledImages::default(), served_window: OnceLock::new() }
    }

    /// Makes one attempt, unless the server's window turns out smaller than the run believes.
    /// A request that is refused for its form is sent again in a simpler one.
    async fn send(
        &self,
        request: &mut ModelRequest<'_>,
        on_delta: OnDelta<'_>,
    ) -> Result<ModelReply, ModelError> {
        let endpoint = &self.endpoint;
        let mut body = body::encode(endpoint, request);
        let asks = self.served_window.get().is_none() && local_window::is_worth_asking(endpoint, body.len());
        if asks
            && let Ok(client) = self.clients.get(&endpoint.url)
            && let Some(tokens) = local_window::ask(client, endpoint).await
        {
            self.served_window.get_or_init(|| Some(tokens));
        }
        if let Some(tokens) = self.served_window.get().copied().flatten().filter(|it| *it < request.window) {
            let message = format!("{} is served with a window of {tokens} tokens", endpoint.info.name);
            return Err(ModelError::new(FailureKind::SmallerWindow { tokens }, message));
        }
        let mut warning = None;
        let mut reply = loop {
            let failure = match self.attempt(body, on_delta).await {
                Ok(reply) => break reply,
                Err(failure) => failure,
            };
            let simplified = match &failure {
                AttemptError::Reported(refusal) => {
                    endpoint.dialect().simplify(refusal, !request.tools.is_empty())
                }
                _ => None,
            };
            if simplified.is_none() {
                return self.explain(failure, request.messages).await;
            }
            warning = simplified;
            body = body::encode(endpoint, request);
        };
        reply.warnings.extend(warning.map(str::to_owned));
        if asks {
            self.served_window.get_or_init(|| None);
        }
        if !request.is_from_loop {
            text_calls::check(&mut reply, request.tools, request.summary);
        }
        if !endpoint.has_known_window
            || endpoint.vendor == Vendor::Ollama
            || http_client::is_local(&endpoint.url)
        {
            let served = self.served_window.get().copied().flatten();
            let filled = reply.usage.input_tokens.and_then(local_window::filled_by);
            reply.filled_window = filled.filter(|filled| served.is_none_or(|served| served <= *filled));
        }
        Ok(reply)
    }

    /// The error for a failed attempt, or a defective reply if the fault is the model's.
    async fn explain(
        &self,
        failure: AttemptError,
        messages: &[Arc<Message>],
    ) -> Result<ModelReply, ModelError> {
        let mut complaint = String::new();
        if let AttemptError::Reported(report) = &failure {
            if report.is_malformed_call() {
                let defect = Defect::malformed_call(&quote(&report.message, &self.endpoint));
                return Ok(ModelReply { defect: Some(defect), ..ModelReply::default() });
            }
            complaint = report.text();
        }
        let mut error = failure.classify(&self.endpoint);
        if error.kind == FailureKind::Image {
            error.suspects = images::suspects(messages, complaint).await;
        }
        Err(error)
    }

    async fn attempt(&self, body: Bytes, on_delta: OnDelta<'_>) -> Result<ModelReply, AttemptError> {
        let endpoint = &self.endpoint;
        let request = self
            .clients
            .get(&endpoint.url)?
            .post(endpoint.url.clone())
            .headers(endpoint.headers.clone())
            .body(body);
        let mut deadline = Instant::now() + endpoint.first_token_timeout;
        let sent = timeout_at(deadline, request.send()).await.map_err(|_| AttemptError::NoFirstToken)?;
        let mut response = sent.map_err(AttemptError::Transport)?;
        if !response.status().is_success() {
            return Err(AttemptError::Reported(report(response).await));
        }

        let mut reader = ResponseReader::new(endpoint.api, on_delta);
        let if_incomplete = loop {
            let before = (reader.draft.bytes, reader.draft.stage);
            // A timeout is noticed only while waiting, and a flood of pings never waits.
            let chunk =
                timeout_at(deadline, response.chunk()).await.ok().filter(|_| Instant::now() < deadline);
            match chunk {
                Some(Ok(Some(chunk))) => reader.push(&chunk)?,
                Some(Ok(None)) => break AttemptError::CutOff,
                Some(Err(error)) => break AttemptError::Transport(error),
                None if reader.draft.bytes == 0 => break AttemptError::NoFirstToken,
                None => break AttemptError::NoProgress,
            }
            if (reader.draft.bytes, reader.draft.stage) != before {
                deadline = Instant::now() + wait_after(reader.draft.stage, endpoint);
            }
        };
        reader.finish(endpoint, if_incomplete)
    }
}

/// How long to wait for more of a response that has just made progress, and is now at `stage`.
pub(super) fn wait_after(stage: StreamStage, endpoint: &Endpoint) -> Duration {
    match stage {
        StreamStage::Open => endpoint.progress_timeout,
        StreamStage::Complete => USAGE_TIMEOUT.min(endpoint.progress_timeout),
        StreamStage::Closed => DRAIN_TIMEOUT,
    }
}

async fn report(mut response: Response) -> ProviderError {
    let body = read_start(&mut response, ERROR_BODY_BYTES_MAX).await;
    ProviderError::from_http(response.status().as_u16(), response.headers(), &body)
}

/// Reads about `bytes_max` of a body, or what has come when it takes too long.
pub(super) async fn read_start(response: &mut Response, bytes_max: usize) -> Vec<u8> {
    let mut body = Vec::new();
    let read = async {
        while body.len() < bytes_max
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk);
        }
    };
    let _ = timeout(SHORT_BODY_TIMEOUT, read).await;
    body
}

#[async_trait]
impl Model for RemoteModel {
    fn info(&self) -> ModelInfo {
        self.endpoint.info.clone()
    }

    fn relay(self: Arc<Self>) -> Option<Relay> {
        Some(Relay(Source::Remote(self)))
    }

    async fn complete(
        &self,
        request: ModelRequest<'_>,
        on_delta: &mut (dyn for<'a> FnMut(Delta<'a>) + Send),
    ) -> Result<ModelReply, ModelError> {
        let scaled = match self.endpoint.info.images {
            true => self.scaled_images.fit(request.messages, self.endpoint.image_side_max).await,
            false => None,
        };
        let messages = scaled.as_deref().unwrap_or(request.messages);
        self.send(&mut ModelRequest { messages, ..request }, on_delta).await
    }
}
