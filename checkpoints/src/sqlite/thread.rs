//! The one thread that owns the connection. Writes that arrive together share a transaction and a sync.

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc, Weak,
        mpsc::{self, RecvTimeoutError},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use rusqlite::Connection;
use tokio::sync::oneshot;
use turnhost_contracts::{Error, ErrorCode, RunId};

use super::{
    error::{explain, may_be_full_disk, unavailable},
    inbox,
    reserve::Reserve,
};

const GROUP_WRITES_MAX: usize = 256;
/// How often failed background writes are tried again, and a reserve that is short is refilled.
const UPKEEP_INTERVAL: Duration = Duration::from_millis(250);

/// What a job needs from its transaction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum JobKind {
    Read,
    /// No transaction, and no write of its own.
    Maintenance,
    /// A write that must survive the process, and need not survive the machine.
    Write(OnFullDisk),
    SyncedWrite(OnFullDisk),
}

/// Only the writes that it takes to make room may use the [`Reserve`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OnFullDisk {
    Fail,
    UseReserve,
    UseReserveIfCancelled(RunId),
}

/// Statements, and someone who wants their result.
trait Work: Send {
    /// It runs again if its transaction is rolled back, so it must have no effect outside the database.
    fn execute(&mut self, db: &Connection) -> rusqlite::Result<()>;

    /// Takes the outcome of the transaction. Returns itself if it is to be tried again later.
    fn finish(self: Box<Self>, outcome: Result<(), Error>) -> Option<Box<dyn Work>>;
}

struct Job {
    kind: JobKind,
    work: Box<dyn Work>,
}

struct Awaited<S, T, R> {
    statements: S,
    value: Option<T>,
    reply: R,
}

impl<S, T, R> Work for Awaited<S, T, R>
where
    S: Fn(&Connection) -> rusqlite::Result<T> + Send,
    T: Send,
    R: FnOnce(Result<T, Error>) + Send,
{
    fn execute(&mut self, db: &Connection) -> rusqlite::Result<()> {
        self.value = Some((self.statements)(db)?);
        Ok(())
    }

    fn finish(self: Box<Self>, outcome: Result<(), Error>) -> Option<Box<dyn Work>> {
        let Self { value, reply, .. } = *self;
        reply(outcome.and_then(|()| value.ok_or_else(stopped)));
        None
    }
}

struct Unawaited<S>(S);

impl<S: Fn(&Connection) -> rusqlite::Result<()> + Send + 'static> Work for Unawaited<S> {
    fn execute(&mut self, db: &Connection) -> rusqlite::Result<()> {
        self.0(db)
    }

    fn finish(self: Box<Self>, outcome: Result<(), Error>) -> Option<Box<dyn Work>> {
        if outcome.is_ok() { None } else { Some(self) }
    }
}

pub(super) struct DatabaseThread {
    running: Option<(Arc<mpsc::Sender<Job>>, JoinHandle<()>)>,
}

/// Sends writes that nobody waits for, and that are retried until they succeed. It does not keep the thread alive.
#[derive(Clone)]
pub(super) struct BackgroundWrites(Weak<mpsc::Sender<Job>>);

impl BackgroundWrites {
    pub(super) fn send(
        &self,
        kind: JobKind,
        statements: impl Fn(&Connection) -> rusqlite::Result<()> + Send + 'static,
    ) {
        if let Some(jobs) = self.0.upgrade() {
            let _ = jobs.send(Job { kind, work: Box::new(Unawaited(statements)) });
        }
    }
}

impl DatabaseThread {
    pub(super) fn start(connection: Connection, path: &Path, reserve: Arc<Reserve>) -> Result<Self, Error> {
        let (sender, jobs) = mpsc::channel();
        let mut database =
            Database { connection, path: path.to_owned(), reserve, syncing: None, retries: Vec::new() };
        let thread =
            std::thread::Builder::new().name("turnhost-store".into()).spawn(move || database.serve(&jobs));
        Ok(Self { running: Some((Arc::new(sender), thread.map_err(|error| unavailable(path, error))?)) })
    }

    pub(super) fn background(&self) -> BackgroundWrites {
        BackgroundWrites(self.running.as_ref().map(|(jobs, _)| Arc::downgrade(jobs)).unwrap_or_default())
    }

    /// Runs `statements` in a transaction. If they decide against writing, they must do so before their first write.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        kind: JobKind,
        statements: impl Fn(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        self.run_then(kind, statements, |value| value).await
    }

    /// Passes the result through `then` once it is committed, even if the caller has stopped waiting.
    pub(super) async fn run_then<T: Send + 'static, U: Send + 'static>(
        &self,
        kind: JobKind,
        statements: impl Fn(&Connection) -> rusqlite::Result<T> + Send + 'static,
        then: impl FnOnce(T) -> U + Send + 'static,
    ) -> Result<U, Error> {
        let (sender, receiver) = oneshot::channel();
        let reply = move |result: Result<T, Error>| {
            let _ = sender.send(result.map(then));
        };
        if let Some((jobs, _)) = &self.running {
            let _ = jobs.send(Job { kind, work: Box::new(Awaited { statements, value: None, reply }) });
        }
        receiver.await.unwrap_or_else(|_| Err(stopped()))
    }
}

fn stopped() -> Error {
    Error::new(ErrorCode::Internal, "the store's thread has stopped")
}

impl Drop for DatabaseThread {
    /// Waits for the connection to close, which folds the write-ahead log into the database.
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.running.take() {
            drop(jobs);
            let _ = thread.join();
        }
    }
}

struct Database {
    connection: Connection,
    path: PathBuf,
    reserve: Arc<Reserve>,
    /// Whether commits sync, once that has been set.
    syncing: Option<bool>,
    /// Background writes that have failed.
    retries: Vec<Job>,
}

impl Database {
    fn serve(&mut self, jobs: &mpsc::Receiver<Job>) {
        let mut next_upkeep = Instant::now();
        loop {
            let first = if self.retries.is_empty() {
                jobs.recv().map_err(Into::into)
            } else {
                jobs.recv_timeout(UPKEEP_INTERVAL)
            };
            if matches!(first, Err(RecvTimeoutError::Disconnected)) {
                return;
            }
            let mut writes = Vec::new();
            if next_upkeep <= Instant::now() {
                next_upkeep = Instant::now() + UPKEEP_INTERVAL;
                writes.append(&mut self.retries);
                self.reserve.refill();
                let _ = self.reserve.limit_log(&self.connection);
            }
            for mut job in first.into_iter().chain(jobs.try_iter()).take(GROUP_WRITES_MAX) {
                if matches!(job.kind, JobKind::Read | JobKind::Maintenance) {
                    let outcome = self.transact(std::slice::from_mut(&mut job));
                    self.finish(job, &outcome);
                } else {
                    writes.push(job);
                }
            }
            if !writes.is_empty() {
                self.write_group(writes);
            }
        }
    }

    fn write_group(&mut self, mut jobs: Vec<Job>) {
        let shared = self.transact(&mut jobs);
        let is_group = jobs.len() > 1;
        for mut job in jobs {
            match &shared {
                // One job may be at fault, with a damaged row or more bytes than fit. It must fail alone.
                Err(error)
                    if error.sqlite_error_code() != Some(rusqlite::ErrorCode::DatabaseBusy)
                        && (is_group || may_be_full_disk(error)) =>
                {
                    let outcome = self.write_alone(&mut job);
                    self.finish(job, &outcome);
                }
                _ => self.finish(job, &shared),
            }
        }
    }

    fn write_alone(&mut self, job: &mut Job) -> rusqlite::Result<()> {
        let is_full = |outcome: &rusqlite::Result<()>| outcome.as_ref().is_err_and(may_be_full_disk);
        let mut outcome = self.transact(std::slice::from_mut(job));
        if is_full(&outcome) && self.may_use_reserve(job.kind) {
            let _ = self.reserve.empty_log(&self.connection, &self.path);
            outcome = self.transact(std::slice::from_mut(job));
            while is_full(&outcome) && self.reserve.give_step() {
                outcome = self.transact(std::slice::from_mut(job));
            }
        }
        outcome
    }

    fn may_use_reserve(&self, kind: JobKind) -> bool {
        let (JobKind::Write(on_full_disk) | JobKind::SyncedWrite(on_full_disk)) = kind else { return false };
        match on_full_disk {
            OnFullDisk::Fail => false,
            OnFullDisk::UseReserve => true,
            OnFullDisk::UseReserveIfCancelled(run) => {
                inbox::has_cancel(&self.connection, run).unwrap_or(false)
            }
        }
    }

    /// Only writes can share a transaction.
    fn transact(&mut self, jobs: &mut [Job]) -> rusqlite::Result<()> {
        match jobs {
            [Job { kind: JobKind::Maintenance, work }] => return work.execute(&self.connection),
            [Job { kind: JobKind::Read, .. }] => self.execute("BEGIN")?,
            _ => {
                self.set_sync(jobs.iter().any(|job| matches!(job.kind, JobKind::SyncedWrite(_))))?;
                self.execute("BEGIN IMMEDIATE")?;
            }
        }
        let executed = jobs.iter_mut().try_for_each(|job| job.work.execute(&self.connection));
        let outcome = executed.and_then(|()| self.execute("COMMIT"));
        if !self.connection.is_autocommit() {
            let _ = self.execute("ROLLBACK");
        }
        outcome
    }

    fn finish(&mut self, Job { kind, work }: Job, outcome: &rusqlite::Result<()>) {
        let outcome = outcome.as_ref().copied().map_err(|error| explain(&self.path, error));
        if let Some(work) = work.finish(outcome) {
            self.retries.push(Job { kind, work });
        }
    }

    /// In WAL mode, a commit at `FULL` syncs the log, and with it every earlier commit.
    fn set_sync(&mut self, sync: bool) -> rusqlite::Result<()> {
        if self.syncing != Some(sync) {
            let pragma = if sync { "PRAGMA synchronous = FULL" } else { "PRAGMA synchronous = NORMAL" };
            self.connection.execute_batch(pragma)?;
            self.syncing = Some(sync);
        }
        Ok(())
    }

    fn execute(&self, statement: &str) -> rusqlite::Result<()> {
        self.connection.prepare_cached(statement)?.execute([]).map(drop)
    }
}
