//! The store in one SQLite file, which any number of processes on one machine may share.

mod inbox;
mod open;
mod presence;
mod runs;
mod sandboxes;
mod thread;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use async_trait::async_trait;
use turnhost_contracts::{Error, ErrorCode, RunId, SandboxId, ThreadId, record::Millis};

use self::{
    open::unavailable,
    presence::Presence,
    thread::{
        Access::{Read, SyncedWrite, Write},
        DatabaseThread,
    },
};
use crate::{
    Commit, Committed, Created, IdKind, Lease, Mail, MailId, NewRun, Posted, Row, RunFilter, RunRow,
    SandboxRow, SealedCheckpoint, Store, damaged,
};

/// A killed driver's lock lasts until the kernel has torn the process down, so a claim tries this often.
const CLAIM_TRIES: u32 = 20;
const CLAIM_PAUSE: Duration = Duration::from_millis(10);

/// The store in one SQLite file.
pub struct SqliteStore {
    path: PathBuf,
    locks: PathBuf,
    database: DatabaseThread,
}

impl SqliteStore {
    /// Opens the store in `folder`, making both if they are missing.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let (path, locks) = (folder.join("store.db"), folder.join("locks"));
        let mut folders = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut folders, 0o700);
        folders.recursive(true).create(&locks).map_err(|error| unavailable(&path, error))?;
        let database = DatabaseThread::start(open::open(&path)?, &path)?;
        Ok(Self { path, locks, database })
    }

    fn presence(&self, run: RunId) -> Result<Option<Presence>, Error> {
        Presence::take(self.locks.join(run.to_string())).map_err(|error| unavailable(&self.path, error))
    }
}

#[async_trait]
impl Store for SqliteStore {
    async fn create(&self, new: NewRun) -> Result<Created, Error> {
        let run = new.row.id;
        // Lock first, so that nobody ever sees the run without its driver.
        let presence = self.presence(run)?;
        let refusal = self.database.run(SyncedWrite, move |db| runs::create(db, new)).await?;
        Ok(refusal.unwrap_or_else(|| Created::Yes(Lease { run, epoch: 0, _presence: Box::new(presence) })))
    }

    async fn claim(&self, run: RunId) -> Result<Option<Lease>, Error> {
        for _ in 0..CLAIM_TRIES {
            if let Some(presence) = self.presence(run)? {
                let epoch = self.database.run(Write, move |db| runs::claim(db, run)).await?;
                let epoch =
                    epoch.ok_or_else(|| Error::new(ErrorCode::NotFound, format!("there is no run {run}")))?;
                return Ok(Some(Lease { run, epoch, _presence: Box::new(presence) }));
            }
            tokio::time::sleep(CLAIM_PAUSE).await;
        }
        Ok(None)
    }

    async fn commit(&self, lease: &Lease, commit: Commit) -> Result<Committed, Error> {
        let (run, epoch) = (lease.run, lease.epoch);
        let access = if commit.sync { SyncedWrite } else { Write };
        self.database.run(access, move |db| runs::commit(db, run, epoch, commit)).await?.ok_or_else(|| {
            Error::new(
                ErrorCode::LeaseLost,
                format!("another host has taken over run {run}, so this one has let go"),
            )
        })
    }

    async fn is_held(&self, run: RunId) -> Result<bool, Error> {
        Ok(Presence::is_taken(&self.locks.join(run.to_string())))
    }

    async fn runs(&self, filter: RunFilter) -> Result<Vec<RunRow>, Error> {
        self.database.run(Read, move |db| runs::list(db, filter)).await
    }

    async fn rows(&self, run: RunId, from: u64, until: u64) -> Result<Vec<Row>, Error> {
        self.database.run(Read, move |db| runs::rows(db, run, from, until)).await
    }

    async fn checkpoint(&self, run: RunId) -> Result<Option<SealedCheckpoint>, Error> {
        self.database.run(Read, move |db| runs::checkpoint(db, run)).await
    }

    async fn post(&self, run: RunId, mail: Mail) -> Result<Posted, Error> {
        self.database.run(SyncedWrite, move |db| inbox::post(db, run, &mail)).await
    }

    async fn unread(&self, run: RunId) -> Result<Vec<(MailId, Mail)>, Error> {
        let job =
            move |db: &_| runs::number(db, run)?.map_or(Ok(Vec::new()), |number| inbox::unread(db, number));
        self.database.run(Read, job).await
    }

    async fn running_with_mail(&self) -> Result<Vec<RunId>, Error> {
        self.database.run(Read, inbox::running_with_mail).await
    }

    async fn find(&self, kind: IdKind, prefix: &str) -> Result<Vec<String>, Error> {
        let query = match kind {
            IdKind::Run => "SELECT id FROM runs WHERE id BETWEEN ? AND ? LIMIT 3",
            IdKind::Thread => "SELECT DISTINCT thread FROM runs WHERE thread BETWEEN ? AND ? LIMIT 3",
            IdKind::Sandbox => "SELECT id FROM sandboxes WHERE id BETWEEN ? AND ? LIMIT 3",
        };
        let range = [prefix.to_owned(), format!("{prefix}~")];
        self.database
            .run(Read, move |db| db.prepare_cached(query)?.query_map(range, |row| row.get(0))?.collect())
            .await
    }

    async fn remove_thread(&self, thread: ThreadId, before: Millis) -> Result<bool, Error> {
        self.database.run(SyncedWrite, move |db| runs::remove_thread(db, thread, before)).await
    }

    async fn add_sandbox(&self, sandbox: SandboxRow) -> Result<(), Error> {
        self.database.run(SyncedWrite, move |db| sandboxes::add(db, &sandbox)).await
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
            .run(if stop { SyncedWrite } else { Write }, move |db| sandboxes::touch(db, id, at, stop))
            .await
    }

    async fn remove_sandbox(&self, id: SandboxId) -> Result<(), Error> {
        self.database.run(SyncedWrite, move |db| sandboxes::remove(db, id)).await
    }

    async fn check(&self) -> Result<(), Error> {
        let job = |db: &rusqlite::Connection| db.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0));
        match self.database.run::<String>(Read, job).await? {
            verdict if verdict == "ok" => Ok(()),
            verdict => Err(damaged(format!("the store {} is damaged ({verdict})", self.path.display()))),
        }
    }
}
