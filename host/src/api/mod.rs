//! The server: the HTTP API, the console, metrics and traces.

mod body;
mod connections;
mod console;
mod control;
mod diff;
mod events;
mod exec;
mod files;
mod guard;
mod openapi;
mod problem;
mod request_limits;
mod requests;
mod results;
mod routes;
mod runs;
mod sandboxes;
mod schema;
mod telemetry;
mod token;

use std::{net::SocketAddr, sync::Arc};

use tokio::{net::TcpListener, sync::Semaphore, task::LocalSet};
use tokio_util::sync::CancellationToken;
use turnhost::{Error, ErrorCode, Host, Scheduler};

pub use self::token::{Token, TokenSource};
use self::{guard::Guard, request_limits::RequestLimits, telemetry::Telemetry};

/// The state that all routes share.
struct Api {
    host: Host,
    scheduler: Scheduler,
    guard: Guard,
    limits: RequestLimits,
    telemetry: Arc<Telemetry>,
    /// One permit for each command that may run at once.
    commands: Semaphore,
    /// One for each file that may be moved at once.
    transfers: Arc<Semaphore>,
    /// One for each patch that may be made at once.
    patches: Arc<Semaphore>,
    /// Cancelled once the host takes on no more runs.
    draining: CancellationToken,
    /// Cancelled once it has handed them all back.
    closing: CancellationToken,
}

type ApiState = axum::extract::State<Arc<Api>>;

pub struct Server {
    api: Arc<Api>,
    listener: TcpListener,
    address: SocketAddr,
}

impl Server {
    /// Binds the address, and starts driving queued runs.
    pub async fn start(
        host: Host,
        token: &Token,
        address: SocketAddr,
        hostnames: &[String],
        max_runs: usize,
    ) -> Result<Self, Error> {
        let guard = Guard::new(token, hostnames)?;
        let cannot_listen = |error| {
            let message =
                format!("cannot listen on {address}: {error}; choose another address with --listen");
            Error::new(ErrorCode::InvalidSettings, message)
        };
        let listener = connections::listen(address).map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;
        if !address.ip().is_loopback() {
            tracing::warn!(
                "{address} is not loopback, and the server has no TLS; put a proxy with TLS before it"
            );
        }
        let telemetry = Arc::new(Telemetry::from_env()?);
        let scheduler = host.scheduler(max_runs).await?;
        telemetry.metrics.max_runs.set(scheduler.capacity() as i64);
        let observer = telemetry.clone();
        scheduler.observe(move |run| observer.watch(run.events()));
        let api = Api {
            limits: RequestLimits::of(&host),
            host,
            scheduler,
            guard,
            telemetry,
            commands: Semaphore::new(exec::COMMANDS_MAX),
            transfers: Arc::new(Semaphore::new(files::TRANSFERS_MAX)),
            patches: Arc::new(Semaphore::new(diff::PATCHES_MAX)),
            draining: CancellationToken::new(),
            closing: CancellationToken::new(),
        };
        Ok(Self { api: Arc::new(api), listener, address })
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Answers requests until `stop`, and then for as long as it takes to hand back every run.
    pub async fn serve_until(self, stop: impl Future<Output = ()>) {
        let Self { api, listener, .. } = self;
        let drain = async {
            stop.await;
            api.draining.cancel();
            api.scheduler.drain().await;
            api.closing.cancel();
        };
        // Requests are answered on this thread. On the runtime's own, each of their steps would wait behind every
        // run that is ready, which on a busy host adds up to seconds.
        let requests = LocalSet::new();
        let accept = connections::accept(listener, routes::all(&api), api.closing.clone());
        requests.run_until(async { tokio::join!(drain, accept) }).await;
        requests.run_until(async { tokio::join!(api.telemetry.flush(), api.host.flush_webhooks()) }).await;
    }
}
