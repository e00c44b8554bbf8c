//! Relays one request to a provider.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use hyper::{
    HeaderMap, Response, StatusCode,
    header::{AUTHORIZATION, HeaderValue},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    Caller, RelayRequest, Relayed, error_response,
    filter::{Filter, SecretInPieces, ends_a_line},
    request::BETA_HEADER,
    whole_response,
};
use crate::{
    model::{
        Delta, ModelError, ModelReply,
        access::MESSAGES_VERSION,
        draft::StreamStage,
        endpoint::{Endpoint, addresses, path},
        failure::AttemptError,
        presets::Api,
        reader::{EVENT_BYTES_MAX, ResponseReader},
        remote::{ERROR_BODY_BYTES_MAX, RemoteModel, read_start, wait_after},
        report::ProviderError,
    },
    network::Chunks,
    secret::Mask,
};

/// How long a response is still read once the program has hung up or ended. Its usage comes last.
const ABANDONED_WAIT: Duration = Duration::from_secs(1);
/// Chunks that may wait for the program to read them, and the size of each.
const UNREAD_CHUNKS_MAX: usize = 64;
const CHUNK_BYTES_MAX: usize = 16 * 1024;
/// The only headers of a response that a program sees. Others can name the account.
const RESPONSE_HEADERS: [&str; 4] = ["content-type", "retry-after", "retry-after-ms", "x-should-retry"];

pub(super) async fn send(model: &RemoteModel, request: RelayRequest, caller: Caller) -> Relayed {
    let Caller { mut respond, ended, mask, .. } = caller;
    let (endpoint, api) = (&model.endpoint, request.route.0);
    if respond.is_closed() {
        return Relayed::Failed(ModelError::fatal("the program hung up before its request was sent"));
    }
    let deadline = Instant::now() + endpoint.first_token_timeout;
    let response = tokio::select! {
        response = timeout_at(deadline, post(model, &request)) => response,
        () = abandoned(respond.closed(), &ended) => return cut_short(hung_up()),
    };
    let response = match response.unwrap_or(Err(AttemptError::NoFirstToken)) {
        Ok(response) if response.status().is_success() => response,
        Ok(response) => return Relayed::Failed(pass_on_error(endpoint, api, response, respond, &mask).await),
        Err(failure) => {
            let may_have_worked = matches!(failure, AttemptError::NoFirstToken);
            let error = failure.classify(endpoint);
            // Not the message, which has the provider's address.
            _ = respond.send(error_response(StatusCode::BAD_GATEWAY, "the model's provider did not answer"));
            return if may_have_worked { cut_short(error) } else { Relayed::Failed(error) };
        }
    };

    let (program, unread) = mpsc::channel(UNREAD_CHUNKS_MAX);
    let mut passed = Response::new(stream::unfold(unread, next_chunk).boxed());
    copy_headers(response.headers(), &mut passed, &mask);
    _ = respond.send(passed);
    let mut ignore = |_: Delta<'_>| {};
    let mut transfer = Transfer {
        endpoint,
        reader: ResponseReader::new(api, &mut ignore),
        filter: Filter::new(mask, request.hides_usage),
        program: &program,
        failure: None,
        document_bytes: 0,
    };
    let ending = tokio::select! {
        ending = transfer.copy(response, deadline, request.is_stream) => ending,
        () = abandoned(program.closed(), &ended) => TransferEnd::Abandoned,
    };
    transfer.finish(ending)
}

async fn post(model: &RemoteModel, request: &RelayRequest) -> Result<reqwest::Response, AttemptError> {
    let (endpoint, api) = (&model.endpoint, request.route.0);
    let (_, url) = addresses(endpoint.base.clone(), api, &endpoint.model);
    let mut headers = endpoint.headers.clone();
    if api == Api::Messages {
        if let Some(betas) = HeaderValue::from_str(&request.betas).ok().filter(|betas| !betas.is_empty()) {
            headers.append(BETA_HEADER, betas);
        }
        if endpoint.api != api {
            headers.insert("anthropic-version", HeaderValue::from_static(MESSAGES_VERSION));
        }
    } else if let Some(key) = headers.get("x-api-key").filter(|_| endpoint.api == Api::Messages)
        && let Ok(mut bearer) = HeaderValue::from_bytes(&[b"Bearer ", key.as_bytes()].concat())
    {
        bearer.set_sensitive(true);
        headers.entry(AUTHORIZATION).or_insert(bearer);
    }
    let body = Bytes::from_owner(Arc::<[u8]>::from(request.body.clone()));
    model
        .clients
        .get(&url)?
        .post(url)
        .headers(headers)
        .body(body)
        .send()
        .await
        .map_err(AttemptError::Transport)
}

/// The program gets the provider's own status and words, by which it decides to retry or to compact.
async fn pass_on_error(
    endpoint: &Endpoint,
    api: Api,
    mut response: reqwest::Response,
    respond: oneshot::Sender<Response<Chunks>>,
    mask: &Mask,
) -> ModelError {
    let (status, body) = (response.status(), read_start(&mut response, ERROR_BODY_BYTES_MAX).await);
    let mut passed =
        whole_response("application/json", mask.text(&String::from_utf8_lossy(&body)).into_owned());
    *passed.status_mut() = status;
    copy_headers(response.headers(), &mut passed, mask);
    _ = respond.send(passed);
    if status == StatusCode::NOT_FOUND && api != endpoint.api {
        return ModelError::fatal(format!(
            "{} answered 404 at /{}, and requests are not translated; set the program to use /{}",
            endpoint.info.name,
            path(api),
            path(endpoint.api)
        ));
    }
    AttemptError::Reported(ProviderError::from_http(status.as_u16(), response.headers(), &body))
        .classify(endpoint)
}

type Unread = mpsc::Receiver<io::Result<Bytes>>;

async fn next_chunk(mut unread: Unread) -> Option<(io::Result<Bytes>, Unread)> {
    let chunk = unread.recv().await?;
    if chunk.is_err() {
        // At an error hyper drops what it has not written, and it writes only while a body is pending.
        tokio::task::yield_now().await;
    }
    Some((chunk, unread))
}

fn copy_headers(from: &HeaderMap, to: &mut Response<Chunks>, mask: &Mask) {
    for name in RESPONSE_HEADERS {
        if let Some(value) = from.get(name).filter(|value| mask.count(value.as_bytes()) == 0) {
            to.headers_mut().insert(name, value.clone());
        }
    }
}

/// Ends a while after the program has hung up or ended.
async fn abandoned(hung_up: impl Future<Output = ()>, ended: &CancellationToken) {
    ended.run_until_cancelled(hung_up).await;
    sleep(ABANDONED_WAIT).await;
}

fn hung_up() -> ModelError {
    ModelError::fatal("the program did not wait for the whole reply")
}

fn cut_short(cause: ModelError) -> Relayed {
    Relayed::CutShort { reply: ModelReply::default(), output_bytes: 0, cause }
}

/// A successful response on its way to the program.
struct Transfer<'a> {
    endpoint: &'a Endpoint,
    reader: ResponseReader<'a>,
    filter: Filter,
    program: &'a mpsc::Sender<io::Result<Bytes>>,
    /// The first thing that was wrong with it. The rest still goes to the program, which judges for itself.
    failure: Option<AttemptError>,
    /// The size of a response that is not a stream.
    document_bytes: usize,
}

/// Why no more of a response is read.
enum TransferEnd {
    Eof,
    Broken(AttemptError),
    Abandoned,
    SecretInPieces,
}

impl Transfer<'_> {
    async fn copy(
        &mut self,
        mut response: reqwest::Response,
        mut deadline: Instant,
        is_stream: bool,
    ) -> TransferEnd {
        loop {
            let before = self.progress();
            let mut passed = Vec::new();
            // A timeout is noticed only while waiting, and a flood of pings never waits.
            let chunk =
                timeout_at(deadline, response.chunk()).await.ok().filter(|_| Instant::now() < deadline);
            let ending = match chunk {
                Some(Ok(Some(chunk))) => {
                    self.document_bytes += if is_stream { 0 } else { chunk.len() };
                    self.take(&chunk, &mut passed).err()
                }
                Some(Ok(None)) => Some(
                    self.filter
                        .end_line(&mut passed)
                        .map_or(TransferEnd::SecretInPieces, |()| TransferEnd::Eof),
                ),
                Some(Err(error)) => Some(TransferEnd::Broken(AttemptError::Transport(error))),
                None => Some(TransferEnd::Broken(AttemptError::NoProgress)),
            };
            for piece in passed.chunks(CHUNK_BYTES_MAX) {
                let sent = self.program.send(Ok(Bytes::copy_from_slice(piece)));
                if timeout(self.endpoint.progress_timeout, sent).await.is_err() {
                    return TransferEnd::Abandoned;
                }
            }
            if let Some(ending) = ending {
                return ending;
            }
            if self.progress() != before {
                deadline = Instant::now() + wait_after(self.reader.draft.stage, self.endpoint);
            }
        }
    }

    fn take(&mut self, chunk: &[u8], passed: &mut Vec<u8>) -> Result<(), TransferEnd> {
        for line in chunk.split_inclusive(ends_a_line) {
            if self.filter.held_bytes() > EVENT_BYTES_MAX {
                return Err(TransferEnd::Broken(AttemptError::TooLarge));
            }
            match self.reader.push(line) {
                Err(AttemptError::TooLarge) => return Err(TransferEnd::Broken(AttemptError::TooLarge)),
                read => self.failure = self.failure.take().or(read.err()),
            }
            self.filter.push(line, passed).map_err(|SecretInPieces| TransferEnd::SecretInPieces)?;
        }
        Ok(())
    }

    fn progress(&self) -> (usize, StreamStage) {
        (self.reader.draft.bytes.max(self.filter.output_bytes), self.reader.draft.stage)
    }

    fn finish(self, ending: TransferEnd) -> Relayed {
        let (streamed_bytes, stage) = self.progress();
        let Self { endpoint, reader, program, failure, document_bytes, .. } = self;
        let (reply, output_bytes) = (reader.draft.reply.clone(), streamed_bytes.max(document_bytes));
        let is_withheld = matches!(ending, TransferEnd::SecretInPieces);
        if is_withheld || (stage == StreamStage::Open && !matches!(ending, TransferEnd::Eof)) {
            _ = program.try_send(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        let read = match ending {
            TransferEnd::SecretInPieces => Err(ModelError::fatal("the reply held one of the host's secrets")),
            TransferEnd::Abandoned => reader.finish(endpoint, AttemptError::CutOff).map_err(|_| hung_up()),
            TransferEnd::Eof => reader
                .finish(endpoint, failure.unwrap_or(AttemptError::CutOff))
                .map_err(|it| it.classify(endpoint)),
            TransferEnd::Broken(broken) => {
                reader.finish(endpoint, failure.unwrap_or(broken)).map_err(|it| it.classify(endpoint))
            }
        };
        read.map_or_else(|cause| Relayed::CutShort { reply, output_bytes, cause }, Relayed::Reply)
    }
}
