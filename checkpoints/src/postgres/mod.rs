//! The store in PostgreSQL, which hosts on any number of machines may share. It is their queue too.
//!
//! Every request is safe to repeat, so a restart of the server that is shorter than a lease costs no run
//! anything. Every commit is synced, whatever it asks for.

mod address;
mod call_claims;
mod database;
mod deliveries;
mod fault;
mod heartbeat;
mod hints;
mod inbox;
mod open;
mod queue;
mod runs;
mod sandboxes;
mod snapshots;
mod sql;
mod target;
mod terms;
mod tls;

use std::{
    pin::Pin,
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use turnhost_contracts::{Error, ErrorCode, RunId, RunStatus, SandboxId, ThreadId, record::Millis};

pub use self::address::PostgresAddress;
use self::{
    database::{ANSWER_TIMEOUT_BULK, ANSWER_TIMEOUT_FIRST, Database},
    heartbeat::{ClaimGuard, Heartbeat, HostLease},
    hints::Hints,
    queue::Claim,
    target::Target,
};
use crate::{
    CallClaim, CallClaimed, Commit, Committed, Created, IdKind, Lease, Mail, MailId, NewRun, News, Posted,
    PublicKey, Request, Row, RunFilter, RunRow, SandboxRow, SealedCheckpoint, Store,
    journal::to_json,
    lease::{self, Claimed},
    random,
    search::IndexEntry,
    store::PING_TIMEOUT,
};

const CONNECTIONS_MAX: usize = 16;
const CLAIM_TIMEOUT: Duration = Duration::from_secs(8);

/// The store in one schema of a PostgreSQL database.
pub struct PostgresStore {
    database: Database,
    hints: Arc<Hints>,
    /// A process that only reads or posts never needs one.
    heartbeat: OnceLock<Result<Heartbeat, Error>>,
}

impl PostgresStore {
    /// Opens the schema of `profile`, making or upgrading it if need be. It must belong to `key`.
    ///
    /// Other hosts take this one's runs once it has not reached the database for the time of `lease`.
    pub async fn open(
        address: &PostgresAddress,
        profile: &str,
        key: &PublicKey,
        lease: Duration,
    ) -> Result<Self, Error> {
        let database = Database::new(Target::new(address, profile, lease)?, CONNECTIONS_MAX, None)?;
        open::open(&database, key).await?;
        Ok(Self { database, hints: Arc::default(), heartbeat: OnceLock::new() })
    }

    fn heartbeat(&self) -> Result<&Heartbeat, Error> {
        let start = || Heartbeat::start(&self.database.target, self.hints.clone());
        self.heartbeat.get_or_init(start).as_ref().map_err(Error::clone)
    }

    async fn begin_claim(&self) -> Result<PendingClaim<'_>, Error> {
        let heartbeat = self.heartbeat()?;
        let host_lease = heartbeat.wait_for_lease(&self.database.target).await?;
        let claim = Claim { holder: host_lease.holder, ticket: i64::from_be_bytes(random()) };
        Ok(PendingClaim { heartbeat, host_lease, claim, guard: heartbeat.guard(claim.ticket, None) })
    }
}

/// A claim that is in flight. If it fails or is given up, whatever it may have taken is freed.
struct PendingClaim<'a> {
    heartbeat: &'a Heartbeat,
    host_lease: HostLease,
    claim: Claim,
    guard: ClaimGuard,
}

impl PendingClaim<'_> {
    /// Takes the database's answer.
    fn leases(mut self, claimed: impl IntoIterator<Item = Claimed>) -> Vec<Lease> {
        self.guard.may_hold_run = false;
        let lease = |claimed: Claimed| {
            let mut guard = self.heartbeat.guard(self.claim.ticket, Some(claimed.run));
            Lease::new(claimed, Some(self.host_lease.deadline.clone()), move |is_abandoned| {
                guard.may_hold_run = is_abandoned;
                drop(guard);
            })
        };
        claimed.into_iter().map(lease).collect()
    }
}

#[async_trait]
impl Store for PostgresStore {
    async fn create(&self, new: NewRun) -> Result<Created, Error> {
        let pending =
            if new.row.status == RunStatus::Queued { None } else { Some(self.begin_claim().await?) };
        let claim = pending.as_ref().map(|pending| pending.claim);
        let terms = IndexEntry::of(&new).terms();
        let refusal = self.database.run(|db| runs::create(db, &new, &terms, claim)).await?;
        let claimed = refusal.is_none().then_some(Claimed::new_run(new.row.id));
        let lease = pending.and_then(|pending| pending.leases(claimed).pop());
        Ok(refusal.or(lease.map(Created::Yes)).unwrap_or(Created::Queued))
    }

    async fn claim(&self, run: RunId) -> Result<Option<Lease>, Error> {
        lease::retry_claim(|| async {
            let pending = self.begin_claim().await?;
            let claim = pending.claim;
            let claimed = self.database.run(|db| async move { queue::claim(&db, run, claim).await }).await?;
            Ok(pending.leases(claimed).pop())
        })
        .await
    }

    async fn due_lanes(&self) -> Result<Vec<String>, Error> {
        self.database.run(|db| async move { queue::due_lanes(&db).await }).await
    }

    async fn claim_due(&self, lane: &str, limit: u32) -> Result<Vec<Lease>, Error> {
        let pending = self.begin_claim().await?;
        let claim = pending.claim;
        // Only once: a second attempt would take other runs, and hide those of the first.
        let claimed = self
            .database
            .run_once(CLAIM_TIMEOUT, |db| async move { queue::claim_due(&db, lane, limit, claim).await });
        Ok(pending.leases(claimed.await?))
    }

    async fn enqueue(&self, run: RunId, request: Option<Request>) -> Result<bool, Error> {
        let request = request.as_ref();
        self.database.run(|db| async move { queue::enqueue(&db, run, request).await }).await
    }

    async fn note_refusal(&self, run: RunId, refusal: &Error) -> Result<(), Error> {
        let note = "UPDATE runs SET refusal = $2 WHERE id = $1";
        let run = &run.to_string();
        let refusal = &to_json(refusal);
        self.database.run(|db| async move { sql::execute(&db, note, &[run, refusal]).await }).await.map(drop)
    }

    async fn note_lane_refusal(&self, lane: &str, refusal: &Error) -> Result<(), Error> {
        let note = "UPDATE runs SET refusal = $2 WHERE number = ANY (ARRAY(
                        SELECT number FROM runs WHERE lane = $1 AND due <= now_ms() AND holder IS NULL AND refusal IS NULL
                        FOR NO KEY UPDATE SKIP LOCKED
                    ))";
        let refusal = &to_json(refusal);
        self.database
            .run(|db| async move { sql::execute(&db, note, &[&lane, refusal]).await })
            .await
            .map(drop)
    }

    fn news(&self, news: News) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        // If it cannot start there are no hints, and the next claim says why.
        let _ = self.heartbeat();
        let hints = self.hints.clone();
        Box::pin(async move { hints.wait(news).await })
    }

    async fn commit(&self, lease: &Lease, commit: Commit) -> Result<Committed, Error> {
        let commit = &commit;
        let write = self.database.run(|db| async move {
            if lease.check().is_err() {
                return Ok(None);
            }
            runs::commit(&db, lease, commit).await
        });
        let committed = tokio::select! {
            committed = write => committed?,
            lost = lease.expired() => return Err(lost),
        };
        lease.settle(committed, commit.ends_lease())
    }

    async fn is_held(&self, run: RunId) -> Result<bool, Error> {
        self.database.run(|db| async move { queue::is_held(&db, run).await }).await
    }

    async fn runs(&self, filter: RunFilter) -> Result<Vec<RunRow>, Error> {
        let filter = &filter;
        self.database.run(|db| async move { runs::list(&db, filter).await }).await
    }

    async fn rows(&self, run: RunId, from: u64, until: u64) -> Result<Vec<Row>, Error> {
        self.database.run(|db| async move { runs::rows(&db, run, from, until).await }).await
    }

    async fn checkpoint(&self, run: RunId) -> Result<Option<SealedCheckpoint>, Error> {
        self.database.run(|db| async move { runs::checkpoint(&db, run).await }).await
    }

    async fn post(&self, run: RunId, mail: Mail) -> Result<Posted, Error> {
        let nonce = i64::from_be_bytes(random());
        self.database.run(|db| inbox::post(db, run, &mail, nonce)).await
    }

    async fn unread(&self, run: RunId) -> Result<Vec<(MailId, Mail)>, Error> {
        self.database.run(|db| async move { inbox::unread(&db, run).await }).await
    }

    async fn claim_call(&self, run: RunId, claim: CallClaim) -> Result<CallClaimed, Error> {
        self.database.run(|db| call_claims::claim(db, run, &claim)).await
    }

    async fn expire_call_claims(&self) -> Result<(), Error> {
        for (run, call) in self.database.run(|db| async move { call_claims::expired(&db).await }).await? {
            self.database.run(|db| call_claims::expire(db, run, call)).await?;
        }
        Ok(())
    }

    async fn held_with_mail(&self) -> Result<Vec<RunId>, Error> {
        let Some(HostLease { holder, .. }) = self.heartbeat()?.live_lease() else { return Ok(Vec::new()) };
        self.database.run(|db| async move { inbox::held_with_mail(&db, holder).await }).await
    }

    async fn find(&self, kind: IdKind, prefix: &str) -> Result<Vec<String>, Error> {
        self.database.run(|db| async move { runs::find(&db, kind, prefix).await }).await
    }

    async fn remove_thread(&self, thread: ThreadId, before: Millis) -> Result<bool, Error> {
        // The first request replaces dead connections, for which the second would wait long.
        self.runs(RunFilter::Thread(thread)).await?;
        let remove = |db| async move { runs::remove_thread(&db, thread, before).await };
        self.database.run_once(ANSWER_TIMEOUT_BULK, remove).await
    }

    async fn add_sandbox(&self, sandbox: SandboxRow) -> Result<(), Error> {
        let sandbox = &sandbox;
        self.database.run(|db| async move { sandboxes::add(&db, sandbox).await }).await
    }

    async fn sandboxes(&self, only: Option<SandboxId>) -> Result<Vec<SandboxRow>, Error> {
        self.database.run(|db| async move { sandboxes::list(&db, only).await }).await
    }

    async fn touch_sandbox(
        &self,
        id: SandboxId,
        at: Millis,
        stop: bool,
    ) -> Result<Option<SandboxRow>, Error> {
        let touch = |mut db: deadpool_postgres::Object| async move {
            let db = db.transaction().await?;
            let found = sandboxes::touch(&db, id, at, stop).await?;
            db.commit().await?;
            Ok(found)
        };
        self.database.run(touch).await
    }

    async fn remove_sandbox(&self, id: SandboxId) -> Result<(), Error> {
        self.database.run(|db| async move { sandboxes::remove(&db, id).await }).await
    }

    async fn ping(&self) -> Result<(), Error> {
        let target = &self.database.target;
        // It fails on a server that only reads.
        let write = |db: deadpool_postgres::Object| async move {
            sql::execute(&db, "UPDATE identity SET version = version WHERE false", &[]).await
        };
        let probe = async {
            // The first attempt may only have found a dead connection.
            if self.database.attempt(ANSWER_TIMEOUT_FIRST, write).await.is_err() {
                self.database.run_once(ANSWER_TIMEOUT_FIRST, write).await?;
            }
            let heartbeat = self.heartbeat.get().and_then(|started| started.as_ref().ok());
            heartbeat.and_then(Heartbeat::failure).map_or(Ok(()), Err)
        };
        let probed = tokio::time::timeout(PING_TIMEOUT, probe).await;
        probed.unwrap_or_else(|_| Err(target.unavailable("it does not answer")))
    }

    async fn check(&self) -> Result<(), Error> {
        let syncs = "SELECT WHERE current_setting('fsync') = 'on'";
        if self.database.run(|db| async move { sql::execute(&db, syncs, &[]).await }).await? {
            return Ok(());
        }
        let message = format!(
            "the store {} does not sync, so a loss of power could make an effect happen twice; set fsync = on",
            self.database.target.name
        );
        Err(Error::new(ErrorCode::InvalidSettings, message))
    }
}
