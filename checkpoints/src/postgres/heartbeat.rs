//! Keeps this host's leases alive, frees the runs that it no longer drives, and listens for hints.
//!
//! It has a thread and a connection of its own, so that neither a busy runtime nor a busy pool delays it.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
    time::Duration,
};

use deadpool_postgres::Object;
use tokio::{
    sync::{Notify, oneshot, watch},
    time::timeout,
};
use turnhost_contracts::{Error, RunId};

use super::{
    database::{Database, RETRY_PAUSE},
    fault::{Fault, Result},
    hints::Hints,
    queue,
    sql::execute,
    target::Target,
};
use crate::{Deadline, random};

const BEATS_PER_LEASE: u32 = 5;
/// With a long lease too, a dead connection is noticed within seconds.
const BEAT_INTERVAL_MAX: Duration = Duration::from_secs(2);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// A row of `holders`. Once its deadline passes, all of its runs' leases are lost and the host begins another.
#[derive(Clone)]
pub(super) struct HostLease {
    pub(super) holder: i64,
    pub(super) deadline: Arc<Deadline>,
}

/// What the host and its heartbeat's thread share.
#[derive(Default)]
struct HeartbeatState {
    lease: watch::Sender<Option<HostLease>>,
    /// Why the latest beat failed, if it did.
    failure: Mutex<Option<Error>>,
    /// Tickets with the runs that this host drives under them, or with none while the claim is in flight.
    claims: Mutex<HashSet<(i64, Option<RunId>)>>,
    beat_now: Notify,
}

impl HeartbeatState {
    fn live_lease(&self) -> Option<HostLease> {
        self.lease.borrow().clone().filter(|lease| !lease.deadline.has_passed())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps the heartbeat from freeing a run. Every beat frees the host's runs that have no guard, so it does not
/// matter if a release fails, or if a claim that was given up reaches the server much later.
pub(super) struct ClaimGuard {
    state: Arc<HeartbeatState>,
    key: (i64, Option<RunId>),
    /// Whether dropping it may leave a run to be freed, which is then done at once.
    pub(super) may_hold_run: bool,
}

impl Drop for ClaimGuard {
    fn drop(&mut self) {
        lock(&self.state.claims).remove(&self.key);
        if self.may_hold_run {
            self.state.beat_now.notify_one();
        }
    }
}

pub(super) struct Heartbeat {
    state: Arc<HeartbeatState>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Heartbeat {
    pub(super) fn start(target: &Target, hints: Arc<Hints>) -> Result<Self, Error> {
        let state = Arc::<HeartbeatState>::default();
        let (close, closed) = oneshot::channel();
        let task =
            HeartbeatTask { database: Database::new(target.clone(), 1, Some(hints))?, state: state.clone() };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| target.unavailable(error))?;
        let thread = thread::Builder::new().name("turnhost-heartbeat".into()).spawn(move || {
            runtime.block_on(task.serve(closed));
            runtime.shutdown_background();
        });
        Ok(Self { state, running: Some((close, thread.map_err(|error| target.unavailable(error))?)) })
    }

    pub(super) fn live_lease(&self) -> Option<HostLease> {
        self.state.live_lease()
    }

    /// Why the host has no lease, if it has tried to get one.
    pub(super) fn failure(&self) -> Option<Error> {
        lock(&self.state.failure).clone().filter(|_| self.live_lease().is_none())
    }

    /// Waits until the host has a lease, for as long as one lasts.
    pub(super) async fn wait_for_lease(&self, target: &Target) -> Result<HostLease, Error> {
        let mut leases = self.state.lease.subscribe();
        let is_live = |lease: &Option<HostLease>| lease.as_ref().is_some_and(|it| !it.deadline.has_passed());
        let live =
            timeout(target.lease, leases.wait_for(is_live)).await.ok().and_then(|live| live.ok()?.clone());
        live.ok_or_else(|| self.failure().unwrap_or_else(|| target.unavailable("no heartbeat reaches it")))
    }

    /// Guards one run of the claim with this `ticket`, or all of them.
    pub(super) fn guard(&self, ticket: i64, run: Option<RunId>) -> ClaimGuard {
        lock(&self.state.claims).insert((ticket, run));
        ClaimGuard { state: self.state.clone(), key: (ticket, run), may_hold_run: true }
    }
}

impl Drop for Heartbeat {
    /// Waits until the host's lease is ended, so that what this process held is free as soon as it exits.
    fn drop(&mut self) {
        if let Some((close, thread)) = self.running.take() {
            drop(close);
            let _ = thread.join();
        }
    }
}

struct HeartbeatTask {
    database: Database,
    state: Arc<HeartbeatState>,
}

impl HeartbeatTask {
    async fn serve(self, closed: oneshot::Receiver<()>) {
        tokio::select! {
            _ = closed => {}
            () = self.keep_beating() => {}
        }
        if let Some(HostLease { holder, deadline }) = self.state.lease.send_replace(None) {
            deadline.move_to(Deadline::now());
            let end = |db: Object| async move {
                execute(&db, "UPDATE holders SET expires = 0 WHERE id = $1", &[&holder]).await?;
                queue::free_expired(&db).await
            };
            let _ = timeout(SHUTDOWN_TIMEOUT, self.database.attempt(SHUTDOWN_TIMEOUT, end)).await;
        }
    }

    async fn keep_beating(&self) {
        let target = &self.database.target;
        let interval = BEAT_INTERVAL_MAX.min(target.lease / BEATS_PER_LEASE);
        let mut answer_timeout = 2 * interval;
        loop {
            let result = self.database.attempt(answer_timeout, |db| self.beat(db)).await;
            // A server that is slow, and not gone, must get the time that a long lease allows.
            answer_timeout = match result {
                Err(Fault::Silent) => (2 * answer_timeout).min(2 * target.lease / BEATS_PER_LEASE),
                _ => 2 * interval,
            };
            let failure = result.err().map(|fault| target.explain(&fault));
            let pause = if failure.is_some() { RETRY_PAUSE } else { interval };
            if let Some(error) = &failure {
                tracing::debug!(%error, "a heartbeat failed");
            }
            *lock(&self.state.failure) = failure;
            let _ = timeout(pause, self.state.beat_now.notified()).await;
        }
    }

    async fn beat(&self, db: Object) -> Result<()> {
        // Counted from before the request, and a fifth short, so that tools are dead before the database gives
        // their runs to another host.
        let lease = self.database.target.lease;
        let until = Deadline::now() + lease - lease / BEATS_PER_LEASE;
        let lease_ms = lease.as_millis() as i64;
        if let Some(HostLease { holder, deadline }) = self.state.live_lease() {
            let renew = "UPDATE holders SET expires = now_ms() + $2 WHERE id = $1 AND expires > now_ms()";
            if execute(&db, renew, &[&holder, &lease_ms]).await? {
                deadline.move_to(until);
                return self.free_unguarded(&db, holder).await;
            }
            deadline.move_to(Deadline::now());
            deadline.announce().await;
        }
        let holder = i64::from_be_bytes(random()) & i64::MAX;
        execute(&db, "INSERT INTO holders VALUES ($1, now_ms() + $2)", &[&holder, &lease_ms]).await?;
        let deadline = Arc::new(Deadline::new(until).or(Err(Fault::Unreachable))?);
        tracing::debug!(holder, "this host has a new lease");
        self.state.lease.send_replace(Some(HostLease { holder, deadline: deadline.clone() }));
        tokio::spawn(async move {
            deadline.announce().await;
            tracing::debug!(holder, "this host's lease has ended");
        });
        Ok(())
    }

    /// A claim is guarded before it is sent, so one that is stored and has no guard will never have one again.
    async fn free_unguarded(&self, db: &Object, holder: i64) -> Result<()> {
        let mut held = queue::held_by(db, holder).await?;
        {
            let claims = lock(&self.state.claims);
            held.retain(|&(ticket, run)| {
                !claims.contains(&(ticket, None)) && !claims.contains(&(ticket, Some(run)))
            });
        }
        queue::release(db, holder, &held).await
    }
}
