//! A pool of connections that drops dead ones, and retries requests while the server cannot be reached.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use deadpool_postgres::{Connect, Hook, HookError, Manager, ManagerConfig, Object, Pool, PoolError, Runtime};
use tokio::{
    task::{AbortHandle, JoinHandle},
    time::{sleep, timeout},
};
use tokio_postgres::{AsyncMessage, Client, Config, error::SqlState};
use turnhost_contracts::Error;

use super::{
    fault::{Fault, Result},
    hints::Hints,
    target::Target,
};

/// How long a request first waits for its answer. Each repeat on a new connection waits twice as long, so that a
/// dead connection costs little, and a slow request still gets through.
pub(super) const ANSWER_TIMEOUT_FIRST: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT_MAX: Duration = Duration::from_secs(32);
/// For a request whose time grows with the store.
pub(super) const ANSWER_TIMEOUT_BULK: Duration = Duration::from_secs(600);
const POOL_WAIT_MAX: Duration = Duration::from_secs(10);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Database {
    pub(super) target: Target,
    pool: Pool,
    /// Connections that were made before this are not used again.
    valid_from: Arc<Mutex<Instant>>,
}

impl Database {
    /// With `hints`, each connection listens for them.
    pub(super) fn new(
        target: Target,
        connections_max: usize,
        hints: Option<Arc<Hints>>,
    ) -> Result<Self, Error> {
        let valid_from = Arc::new(Mutex::new(Instant::now()));
        let threshold = valid_from.clone();
        let check_age = Hook::sync_fn(move |_, metrics| {
            let is_valid = metrics.created >= *threshold.lock().unwrap_or_else(PoisonError::into_inner);
            if is_valid { Ok(()) } else { Err(HookError::message("it may be dead")) }
        });
        let connector = Connector { target: target.clone(), hints };
        let pool =
            Pool::builder(Manager::from_connect(target.config.clone(), connector, ManagerConfig::default()))
                .max_size(connections_max)
                .pre_recycle(check_age)
                .runtime(Runtime::Tokio1)
                .wait_timeout(Some(POOL_WAIT_MAX))
                .create_timeout(Some(target.connect_timeout))
                .build();
        Ok(Self { pool: pool.map_err(|error| target.unavailable(error))?, target, valid_from })
    }

    /// Runs `job` once. After a fault, nobody knows whether it has committed, or whether it still will.
    pub(super) async fn attempt<T, F: Future<Output = Result<T>>>(
        &self,
        answer_timeout: Duration,
        job: impl FnOnce(Object) -> F,
    ) -> Result<T> {
        let connection = match self.pool.get().await {
            Ok(connection) => connection,
            Err(PoolError::Backend(error)) => return Err(error.into()),
            Err(_) => return Err(Fault::Unreachable),
        };
        let began = Instant::now();
        let result = timeout(answer_timeout, job(connection)).await.unwrap_or(Err(Fault::Silent));
        // What has cut one connection off, or has made its server a replica, has done so to the others too.
        if let Err(fault) = &result
            && (matches!(fault, Fault::Silent) || fault.is(&SqlState::READ_ONLY_SQL_TRANSACTION))
        {
            tracing::debug!(cause = %self.target.explain(fault), "dropping the store's connections");
            self.drop_connections(began);
        }
        result
    }

    /// As [`Self::attempt`], with the error for a person.
    pub(super) async fn run_once<T, F: Future<Output = Result<T>>>(
        &self,
        answer_timeout: Duration,
        job: impl FnOnce(Object) -> F,
    ) -> Result<T, Error> {
        self.attempt(answer_timeout, job).await.map_err(|fault| self.target.explain(&fault))
    }

    /// Runs `job`, which must be safe to repeat, and rides out an outage of up to one lease.
    pub(super) async fn run<T, F: Future<Output = Result<T>>>(
        &self,
        job: impl Fn(Object) -> F,
    ) -> Result<T, Error> {
        let mut answer_timeout = ANSWER_TIMEOUT_FIRST;
        let mut failing_since = None;
        loop {
            let began = Instant::now();
            match self.attempt(answer_timeout, &job).await {
                Ok(value) => return Ok(value),
                Err(Fault::Silent) if answer_timeout < ANSWER_TIMEOUT_MAX => answer_timeout *= 2,
                Err(fault)
                    if fault.is_transient()
                        && failing_since.get_or_insert(began).elapsed() < self.target.lease =>
                {
                    sleep(RETRY_PAUSE).await;
                }
                Err(fault) => return Err(self.target.explain(&fault)),
            }
        }
    }

    /// Closes the idle connections that were made before `moment`, and retires those that are in use.
    fn drop_connections(&self, moment: Instant) {
        {
            let mut valid_from = self.valid_from.lock().unwrap_or_else(PoisonError::into_inner);
            *valid_from = moment.max(*valid_from);
        }
        self.pool.retain(|_, metrics| metrics.created >= moment);
    }
}

struct Connector {
    target: Target,
    hints: Option<Arc<Hints>>,
}

/// A client, and the task that reads and writes its socket.
type Connected = Result<(Client, JoinHandle<()>), tokio_postgres::Error>;

impl Connect for Connector {
    fn connect(&self, _: &Config) -> Pin<Box<dyn Future<Output = Connected> + Send + '_>> {
        Box::pin(async move {
            let Self { target, hints } = self;
            tracing::debug!(store = target.name, listens = hints.is_some(), "connecting to the store");
            let (client, mut connection) = target.config.connect(target.tls.clone()).await?;
            let mut setup = target.session_setup();
            if hints.is_some() {
                setup += &format!("; LISTEN {}", target.schema);
            }
            let hints = hints.clone();
            let task = tokio::spawn(async move {
                while let Some(Ok(message)) = poll_fn(|context| connection.poll_message(context)).await {
                    if let (AsyncMessage::Notification(hint), Some(hints)) = (message, &hints) {
                        hints.deliver(hint.payload());
                    }
                }
            });
            let mut guard = AbortOnDrop(Some(task.abort_handle()));
            client.batch_execute(&setup).await?;
            guard.0 = None;
            Ok((client, task))
        })
    }
}

/// Closes the socket of a connection whose set-up is given up. It would otherwise wait for its answer for ever.
struct AbortOnDrop(Option<AbortHandle>);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        if let Some(task) = &self.0 {
            task.abort();
        }
    }
}
