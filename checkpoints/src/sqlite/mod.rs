//! The store in one SQLite file, which any number of processes on one machine may share.

mod call_claims;
mod deliveries;
mod error;
mod host_lock;
mod inbox;
mod open;
mod queue;
mod removal;
mod reserve;
mod runs;
mod sandboxes;
mod snapshots;
mod sql;
mod terms;
mod thread;

use std::{
    fs,
    path::{Path, PathBuf},
    pin::Pin,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use async_trait::async_trait;
use tokio::sync::OnceCell;
use turnhost_contracts::{Error, RunId, RunStatus, SandboxId, ThreadId, record::Millis};

use self::{
    error::unavailable,
    host_lock::HostLock,
    reserve::Reserve,
    thread::{
        BackgroundWrites, DatabaseThread,
        JobKind::{Maintenance, Read, SyncedWrite, Write},
        OnFullDisk::{Fail, UseReserve, UseReserveIfCancelled},
    },
};
use crate::{
    CallClaim, CallClaimed, Commit, Committed, Created, IdKind, Lease, Mail, MailId, NewRun, News, Posted,
    Request, Row, RunFilter, RunRow, SandboxRow, SealedCheckpoint, Store, damaged,
    journal::to_json,
    lease::{self, Claimed},
    search::IndexEntry,
    store::PING_TIMEOUT,
};

/// SQLite tells nobody of a change, and looking costs a few microseconds.
const POLL: Duration = Duration::from_millis(50);
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// The store in one SQLite file.
pub struct SqliteStore {
    path: PathBuf,
    locks: PathBuf,
    database: DatabaseThread,
    reserve: Arc<Reserve>,
    /// Taken when this host first drives a run.
    lock: OnceCell<HostLock>,
    next_clock_check: Mutex<Instant>,
    /// Whether a removal, in this process or an earlier one, may have been interrupted.
    may_have_orphans: AtomicBool,
}

impl SqliteStore {
    /// Opens the store in `folder`, making both if they are missing, and upgrading the store if it is older.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let path = folder.join("store.db");
        let locks = folder.join("locks");
        let mut folders = fs::DirBuilder::new();
        std::os::unix::fs::DirBuilderExt::mode(&mut folders, 0o700);
        folders.recursive(true).create(&locks).map_err(|error| unavailable(&path, error))?;
        let reserve = Arc::new(Reserve::in_folder(folder));
        let connection = open::open(&path, open::MIGRATIONS, &reserve)?;
        Ok(Self {
            database: DatabaseThread::start(connection, &path, reserve.clone())?,
            path,
            locks,
            reserve,
            lock: OnceCell::new(),
            next_clock_check: Mutex::new(Instant::now()),
            may_have_orphans: AtomicBool::new(true),
        })
    }

    async fn lease_factory(&self) -> Result<LeaseFactory, Error> {
        let take = || async {
            let lock = HostLock::take(&self.locks).map_err(|error| unavailable(&self.path, error))?;
            let holder = lock.number;
            // The lock's last owner may have died with runs. This is also the first write of a cancellation.
            self.database.run(Write(UseReserve), move |db| queue::free_runs(db, holder)).await.map(|()| lock)
        };
        let holder = self.lock.get_or_try_init(take).await?.number;
        Ok(LeaseFactory { holder, background: self.database.background() })
    }

    /// Now and then, makes up for a clock that has been set back. It reads only runs that wait for a time.
    async fn check_clock(&self) -> Result<(), Error> {
        {
            let mut next = self.next_clock_check.lock().unwrap_or_else(PoisonError::into_inner);
            if Instant::now() < *next {
                return Ok(());
            }
            *next = Instant::now() + CLOCK_CHECK_INTERVAL;
        }
        if self.database.run(Read, queue::due_too_late).await?.is_empty() {
            return Ok(());
        }
        self.database.run(Write(Fail), queue::correct_due_times).await
    }

    /// Deletes the journals of runs that have been removed, and gives their room to the disk.
    async fn delete_journals(&self, mut numbers: Vec<i64>) -> Result<(), Error> {
        if self.may_have_orphans.swap(true, Ordering::Relaxed) {
            numbers = self.database.run(Read, removal::orphaned_journals).await?;
        }
        for number in numbers {
            while self
                .database
                .run(Write(UseReserve), move |db| removal::delete_some_records(db, number))
                .await?
            {}
        }
        self.may_have_orphans.store(false, Ordering::Relaxed);
        while self.database.run(Write(UseReserve), removal::free_some_pages).await? {}
        // The file gets shorter only when the log is next folded into it.
        if self.reserve.is_disk_nearly_full() {
            let reserve = self.reserve.clone();
            let path = self.path.clone();
            self.database.run(Maintenance, move |db| reserve.empty_log(db, &path)).await?;
        }
        Ok(())
    }
}

/// Makes leases on the database's thread, so that one is released even if its caller has stopped waiting.
#[derive(Clone)]
struct LeaseFactory {
    holder: i64,
    background: BackgroundWrites,
}

impl LeaseFactory {
    fn lease(&self, claimed: Claimed) -> Lease {
        let Self { holder, background } = self.clone();
        Lease::new(claimed, None, move |is_abandoned| {
            if is_abandoned {
                let kind = Write(UseReserveIfCancelled(claimed.run));
                background.send(kind, move |db| queue::release(db, claimed, holder));
            }
        })
    }
}

#[async_trait]
impl Store for SqliteStore {
    async fn create(&self, new: NewRun) -> Result<Created, Error> {
        let run = new.row.id;
        let leases =
            if new.row.status == RunStatus::Queued { None } else { Some(self.lease_factory().await?) };
        let holder = leases.as_ref().map(|leases| leases.holder);
        let outcome = move |refusal| match (refusal, leases) {
            (Some(refusal), _) => refusal,
            (None, Some(leases)) => Created::Yes(leases.lease(Claimed::new_run(run))),
            (None, None) => Created::Queued,
        };
        let terms = IndexEntry::of(&new).terms();
        self.database
            .run_then(SyncedWrite(Fail), move |db| runs::create(db, &new, &terms, holder), outcome)
            .await
    }

    async fn claim(&self, run: RunId) -> Result<Option<Lease>, Error> {
        lease::retry_claim(|| async {
            let leases = self.lease_factory().await?;
            let locks = self.locks.clone();
            let claim = move |db: &_| queue::claim(db, &locks, run, leases.holder);
            let lease = move |claimed: Option<_>| claimed.map(|claimed| leases.lease(claimed));
            self.database.run_then(Write(UseReserveIfCancelled(run)), claim, lease).await
        })
        .await
    }

    async fn due_lanes(&self) -> Result<Vec<String>, Error> {
        let locks = self.locks.clone();
        if !self.database.run(Read, move |db| queue::dead_holders(db, &locks)).await?.is_empty() {
            // Checked again under the write lock, since a host lock may have found a new owner meanwhile.
            let locks = self.locks.clone();
            let free = move |db: &_| {
                queue::dead_holders(db, &locks)?.into_iter().try_for_each(|dead| queue::free_runs(db, dead))
            };
            self.database.run(Write(Fail), free).await?;
        }
        self.check_clock().await?;
        self.database.run(Read, queue::due_lanes).await
    }

    async fn claim_due(&self, lane: &str, limit: u32) -> Result<Vec<Lease>, Error> {
        let leases = self.lease_factory().await?;
        let lane = lane.to_owned();
        let claim = move |db: &_| queue::claim_due(db, &lane, limit, leases.holder);
        let lease_each =
            move |claimed: Vec<_>| claimed.into_iter().map(|claimed| leases.lease(claimed)).collect();
        self.database.run_then(Write(Fail), claim, lease_each).await
    }

    async fn enqueue(&self, run: RunId, request: Option<Request>) -> Result<bool, Error> {
        self.database.run(SyncedWrite(Fail), move |db| queue::enqueue(db, run, request.as_ref())).await
    }

    async fn note_refusal(&self, run: RunId, refusal: &Error) -> Result<(), Error> {
        let refusal = to_json(refusal);
        let note = "UPDATE runs SET refusal = ? WHERE id = ?";
        self.database
            .run(Write(Fail), move |db| db.execute(note, [&refusal, &run.to_string()]).map(drop))
            .await
    }

    async fn note_lane_refusal(&self, lane: &str, refusal: &Error) -> Result<(), Error> {
        let values = [to_json(refusal), lane.to_owned()];
        let note = format!(
            "UPDATE runs SET refusal = ? WHERE lane = ? AND due <= {} AND holder IS NULL AND refusal IS NULL",
            sql::NOW
        );
        self.database.run(Write(Fail), move |db| db.execute(&note, values.each_ref()).map(drop)).await
    }

    fn news(&self, _: News) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(tokio::time::sleep(POLL))
    }

    async fn commit(&self, lease: &Lease, commit: Commit) -> Result<Committed, Error> {
        let claimed = Claimed { run: lease.run, epoch: lease.epoch, tries: lease.tries };
        let ends_lease = commit.ends_lease();
        let on_full_disk = UseReserveIfCancelled(lease.run);
        let kind = if commit.sync { SyncedWrite(on_full_disk) } else { Write(on_full_disk) };
        let committed = self.database.run(kind, move |db| runs::commit(db, claimed, &commit)).await?;
        lease.settle(committed, ends_lease)
    }

    async fn is_held(&self, run: RunId) -> Result<bool, Error> {
        let locks = self.locks.clone();
        self.database.run(Read, move |db| queue::is_held(db, &locks, run)).await
    }

    async fn runs(&self, filter: RunFilter) -> Result<Vec<RunRow>, Error> {
        self.database.run(Read, move |db| runs::list(db, &filter)).await
    }

    async fn rows(&self, run: RunId, from: u64, until: u64) -> Result<Vec<Row>, Error> {
        self.database.run(Read, move |db| runs::rows(db, run, from, until)).await
    }

    async fn checkpoint(&self, run: RunId) -> Result<Option<SealedCheckpoint>, Error> {
        self.database.run(Read, move |db| runs::checkpoint(db, run)).await
    }

    async fn post(&self, run: RunId, mail: Mail) -> Result<Posted, Error> {
        let on_full_disk = if matches!(mail, Mail::Cancel { .. }) { UseReserve } else { Fail };
        self.database.run(SyncedWrite(on_full_disk), move |db| inbox::post(db, run, &mail)).await
    }

    async fn unread(&self, run: RunId) -> Result<Vec<(MailId, Mail)>, Error> {
        let job =
            move |db: &_| sql::number(db, run)?.map_or(Ok(Vec::new()), |number| inbox::unread(db, number));
        self.database.run(Read, job).await
    }

    async fn claim_call(&self, run: RunId, claim: CallClaim) -> Result<CallClaimed, Error> {
        self.database.run(SyncedWrite(Fail), move |db| call_claims::claim(db, run, &claim)).await
    }

    async fn expire_call_claims(&self) -> Result<(), Error> {
        if self.database.run(Read, call_claims::any_expired).await? {
            self.database.run(SyncedWrite(Fail), call_claims::expire).await?;
        }
        Ok(())
    }

    async fn held_with_mail(&self) -> Result<Vec<RunId>, Error> {
        let Some(holder) = self.lock.get().map(|lock| lock.number) else { return Ok(Vec::new()) };
        self.database.run(Read, move |db| inbox::held_with_mail(db, holder)).await
    }

    async fn find(&self, kind: IdKind, prefix: &str) -> Result<Vec<String>, Error> {
        let query = match kind {
            IdKind::Run => "SELECT id FROM runs WHERE id BETWEEN ? AND ? LIMIT 3",
            IdKind::Thread => "SELECT DISTINCT thread FROM runs WHERE thread BETWEEN ? AND ? LIMIT 3",
            IdKind::Sandbox => "SELECT id FROM sandboxes WHERE id BETWEEN ? AND ? LIMIT 3",
        };
        let range = [prefix.to_owned(), format!("{prefix}~")];
        self.database
            .run(Read, move |db| {
                db.prepare_cached(query)?.query_map([&range[0], &range[1]], |row| row.get(0))?.collect()
            })
            .await
    }

    async fn remove_thread(&self, thread: ThreadId, before: Millis) -> Result<bool, Error> {
        let removed = self
            .database
            .run(SyncedWrite(UseReserve), move |db| removal::remove_runs(db, thread, before))
            .await?;
        if removed.is_empty() {
            return Ok(false);
        }
        self.delete_journals(removed).await.map(|()| true)
    }

    async fn finish_removals(&self) -> Result<(), Error> {
        self.delete_journals(Vec::new()).await
    }

    async fn add_sandbox(&self, sandbox: SandboxRow) -> Result<(), Error> {
        self.database.run(SyncedWrite(Fail), move |db| sandboxes::add(db, &sandbox)).await
    }

    async fn sandboxes(&self, only: Option<SandboxId>) -> Result<Vec<SandboxRow>, Error> {
        self.database.run(Read, move |db| sandboxes::list(db, only)).await
    }

    async fn touch_sandbox(
        &self,
        id: SandboxId,
        at: Millis,
        stop: bool,
    ) -> Result<Option<SandboxRow>, Error> {
        self.database
            .run(if stop { SyncedWrite(UseReserve) } else { Write(Fail) }, move |db| {
                sandboxes::touch(db, id, at, stop)
            })
            .await
    }

    async fn remove_sandbox(&self, id: SandboxId) -> Result<(), Error> {
        self.database.run(SyncedWrite(UseReserve), move |db| sandboxes::remove(db, id)).await
    }

    async fn ping(&self) -> Result<(), Error> {
        let reserve = self.reserve.clone();
        let probe = move |db: &_| open::write_application_id(db).map(|()| reserve.probe_disk());
        let probed = tokio::time::timeout(PING_TIMEOUT, self.database.run(Write(Fail), probe)).await;
        let disk =
            probed.map_err(|_| unavailable(&self.path, "it is locked, or its disk does not answer"))??;
        disk.map_err(|error| unavailable(&self.path, error))
    }

    async fn check(&self) -> Result<(), Error> {
        let job = |db: &rusqlite::Connection| db.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0));
        match self.database.run::<String>(Read, job).await? {
            verdict if verdict == "ok" => Ok(()),
            verdict => Err(damaged(format!("the store {} is damaged ({verdict})", self.path.display()))),
        }
    }
}
