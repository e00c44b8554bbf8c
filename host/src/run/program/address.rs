//! Takes a program's HTTP requests, and hands those that are acceptable to the run's driver.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Body, Incoming},
};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use turnhost_contracts::limits::CONTEXT_BYTES_MAX;

use crate::{
    model::{Relay, RelayRequest, Route, error_response},
    network::{Chunks, ModelAddress},
    secret::Mask,
    thread_pool,
};

/// The requests that the host holds for one program, and their size in all. Further ones wait, unread.
const REQUESTS_MAX: usize = 16;
const HELD_BYTES_MAX: usize = 64 << 20;
/// What a request counts as at the least, so that one semaphore keeps both limits.
const SHARE_BYTES_MIN: usize = HELD_BYTES_MAX / REQUESTS_MAX;
const BODY_TIMEOUT: Duration = Duration::from_secs(120);

/// A request that waits for the machine to let it through.
pub(super) struct Pending {
    pub(super) request: RelayRequest,
    pub(super) respond: oneshot::Sender<Response<Chunks>>,
    pub(super) permit: OwnedSemaphorePermit,
}

/// A request, or why it was refused.
pub(super) type Arrival = Result<Pending, String>;

struct Address {
    relay: Relay,
    mask: Mask,
    /// A permit for each byte.
    room: Arc<Semaphore>,
    /// Held while a request is parsed, when it takes many times its size.
    parser: Arc<Mutex<()>>,
    arrivals: mpsc::Sender<Arrival>,
}

pub(super) fn open(relay: Relay, mask: Mask) -> (ModelAddress, mpsc::Receiver<Arrival>) {
    let (arrivals, receiver) = mpsc::channel(REQUESTS_MAX);
    let room = Arc::new(Semaphore::new(HELD_BYTES_MAX));
    let address = Arc::new(Address { relay, mask, room, parser: Arc::default(), arrivals });
    (Box::new(move |path, request| address.clone().answer(path, request).boxed()), receiver)
}

impl Address {
    async fn answer(self: Arc<Self>, path: String, request: Request<Incoming>) -> Response<Chunks> {
        let Some(route) = Route::of(&path).filter(|_| request.method() == Method::POST) else {
            let message =
                "this address serves only POST to /v1/chat/completions, /v1/responses and /v1/messages";
            return error_response(StatusCode::NOT_FOUND, message);
        };
        let (request, permit) = match self.read(route, request).await {
            Ok(read) => read,
            Err((status, reason)) => {
                let response = error_response(status, &reason);
                _ = self.arrivals.send(Err(reason)).await;
                return response;
            }
        };
        let (respond, response) = oneshot::channel();
        _ = self.arrivals.send(Ok(Pending { request, respond, permit })).await;
        response.await.unwrap_or_else(|_| error_response(StatusCode::GONE, "the run's program has ended"))
    }

    async fn read(
        &self,
        route: Route,
        request: Request<Incoming>,
    ) -> Result<(RelayRequest, OwnedSemaphorePermit), (StatusCode, String)> {
        let (head, body) = request.into_parts();
        let declared = body.size_hint().upper().unwrap_or(u64::MAX);
        let share = declared.clamp(SHARE_BYTES_MIN as u64, CONTEXT_BYTES_MAX as u64) as u32;
        let mut permit =
            self.room.clone().acquire_many_owned(share).await.expect("the semaphore is never closed");
        let body = match tokio::time::timeout(BODY_TIMEOUT, read_within_limit(body)).await {
            Ok(Ok(Some(body))) => body,
            Ok(Ok(None)) => {
                let reason =
                    format!("the request is over its limit of {} MiB; send less", CONTEXT_BYTES_MAX >> 20);
                return Err((StatusCode::PAYLOAD_TOO_LARGE, reason));
            }
            _ => return Err((StatusCode::REQUEST_TIMEOUT, "the request's body did not arrive".to_owned())),
        };
        drop(permit.split(permit.num_permits().saturating_sub(body.len().max(SHARE_BYTES_MIN))));

        let (relay, mask, parser_lock) =
            (self.relay.clone(), self.mask.clone(), self.parser.clone().lock_owned().await);
        // It owns the lock and the permit, since it goes on if the program hangs up.
        let check = move || {
            let _parser_lock = parser_lock;
            relay.check(route, &head.headers, &body, &mask).map(|request| (request, permit))
        };
        let checked = thread_pool::spawn(check).await;
        checked
            .unwrap_or_else(|_| Err("the host could not read the request".to_owned()))
            .map_err(|reason| (StatusCode::BAD_REQUEST, reason))
    }
}

/// A body over the limit is still read to its end, since a client that is sending would see only a broken pipe.
async fn read_within_limit(mut body: Incoming) -> hyper::Result<Option<Vec<u8>>> {
    let mut kept = Some(Vec::new());
    while let Some(frame) = body.frame().await.transpose()? {
        let chunk = frame.into_data().unwrap_or_default();
        kept = kept.filter(|kept| kept.len() + chunk.len() <= CONTEXT_BYTES_MAX);
        if let Some(kept) = &mut kept {
            kept.extend_from_slice(&chunk);
        }
    }
    Ok(kept)
}
