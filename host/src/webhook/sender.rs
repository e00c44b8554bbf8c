//! Empties the store's queue of deliveries, in the background.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::{sync::Mutex, task::JoinSet, time::sleep};
use turnhost_checkpoints::{ClaimedDelivery, Store};
use turnhost_contracts::Error;

use super::{
    Endpoint,
    endpoint::{ATTEMPT_TIMEOUT, Rejection},
};

/// For each webhook and host.
const ATTEMPTS_AT_ONCE: u32 = 16;
/// If a host dies with an attempt in flight, the delivery is due again after this.
const HOLD: Duration = ATTEMPT_TIMEOUT.saturating_add(Duration::from_secs(5));
const POLL: Duration = Duration::from_millis(250);
/// The longest wait between rounds while a receiver is away.
const OUTAGE_PAUSE_MAX: Duration = Duration::from_secs(15);
const FLUSH_WAIT_MAX: Duration = Duration::from_secs(5);

/// Each webhook has a task of its own, so that a slow receiver holds up no other. Dropping this ends them.
pub(crate) struct Sender {
    queues: Vec<Arc<Queue>>,
    _tasks: JoinSet<()>,
}

/// One webhook's part of the store's queue.
struct Queue {
    endpoint: Endpoint,
    store: Arc<dyn Store>,
    /// Locked for a round. It counts the rounds in a row that have had a failure.
    failed_rounds: Mutex<u32>,
}

/// How a round of attempts went.
#[derive(PartialEq)]
enum Round {
    Idle,
    Answered,
    /// The receiver or the store is away, and this many rounds in a row have failed.
    Outage(u32),
}

impl Sender {
    pub(crate) fn start(store: &Arc<dyn Store>, endpoints: impl Iterator<Item = Endpoint>) -> Self {
        let queue =
            |endpoint| Arc::new(Queue { endpoint, store: store.clone(), failed_rounds: Mutex::default() });
        let queues: Vec<_> = endpoints.map(queue).collect();
        Self { _tasks: queues.iter().map(|queue| queue.clone().keep_sending()).collect(), queues }
    }

    /// Waits, for five seconds at most, until all that is due has been attempted.
    pub(crate) async fn flush(&self) {
        let emptied = self.queues.iter().map(async |queue| while queue.round().await == Round::Answered {});
        _ = tokio::time::timeout(FLUSH_WAIT_MAX, join_all(emptied)).await;
    }
}

impl Queue {
    async fn keep_sending(self: Arc<Self>) {
        loop {
            match self.round().await {
                Round::Answered => {}
                Round::Idle => sleep(POLL).await,
                // However long the queue grows, a receiver that is away gets only a round now and then.
                Round::Outage(rounds) => sleep(backoff(rounds).min(OUTAGE_PAUSE_MAX)).await,
            }
        }
    }

    async fn round(&self) -> Round {
        let mut failed_rounds = self.failed_rounds.lock().await;
        let webhook = &self.endpoint.name;
        let attempts = match self.store.claim_deliveries(webhook, ATTEMPTS_AT_ONCE, HOLD).await {
            Ok(claimed) if claimed.is_empty() => return Round::Idle,
            Ok(claimed) => join_all(claimed.into_iter().map(|claimed| self.attempt(claimed))).await,
            Err(error) => vec![Err(error.into())],
        };
        let Some(failure) = attempts.iter().find_map(|attempt| attempt.as_ref().err()) else {
            *failed_rounds = 0;
            return Round::Answered;
        };
        if *failed_rounds == 0 {
            tracing::warn!("the webhook {webhook} was not delivered, and stays queued: {}", failure.cause);
        }
        *failed_rounds = failed_rounds.saturating_add(1);
        let is_outage =
            attempts.iter().all(|attempt| attempt.as_ref().is_err_and(|failure| failure.is_outage));
        if is_outage { Round::Outage(*failed_rounds) } else { Round::Answered }
    }

    async fn attempt(&self, claimed: ClaimedDelivery) -> Result<(), Rejection> {
        let ClaimedDelivery { number, attempts, delivery } = claimed;
        let id = delivery.id.clone();
        let posted = self.endpoint.post(delivery).await;
        let cause = posted.as_ref().err().map(|rejection| rejection.cause.as_str());
        tracing::debug!(webhook = self.endpoint.name, id, attempts, cause, "attempted a delivery");
        match &posted {
            Ok(()) => self.store.remove_delivery(number).await?,
            Err(rejection) => {
                self.store.postpone_delivery(number, backoff(attempts).max(rejection.retry_after)).await?
            }
        }
        posted
    }
}

impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        Self { cause: error.message, is_outage: true, retry_after: Duration::ZERO }
    }
}

/// A second after the first failure, and twice as long after each further one. The store caps it.
fn backoff(failures: u32) -> Duration {
    Duration::from_secs(2_u64.saturating_pow(failures.saturating_sub(1)))
}
