//! The store's interface. A store keeps rows and enforces who may write; it interprets nothing.

use std::any::Any;

use async_trait::async_trait;
use turnhost_contracts::{Error, RunId, RunStatus, SandboxId, ThreadId, record::Millis};

use crate::{Mail, MailId, Posted, Row, RunSecret, SealedCheckpoint};

/// Keeps runs. Every write is atomic, and is synced before it returns unless it says otherwise.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// Adds a run with its first records, and claims it.
    async fn create(&self, run: NewRun) -> Result<Created, Error>;

    /// Becomes the driver of `run`, unless it has a live one.
    async fn claim(&self, run: RunId) -> Result<Option<Lease>, Error>;

    /// Extends the run. It fails with `lease_lost` if another driver has claimed it since.
    async fn commit(&self, lease: &Lease, commit: Commit) -> Result<Committed, Error>;

    /// Whether a live driver holds `run`.
    async fn is_held(&self, run: RunId) -> Result<bool, Error>;

    /// The runs that match `filter`, newest first.
    async fn runs(&self, filter: RunFilter) -> Result<Vec<RunRow>, Error>;

    /// Some of the rows `from..=until` of `run`, from the first on. A page's size is bounded.
    async fn rows(&self, run: RunId, from: u64, until: u64) -> Result<Vec<Row>, Error>;

    /// The latest checkpoint of `run`.
    async fn checkpoint(&self, run: RunId) -> Result<Option<SealedCheckpoint>, Error>;

    /// Puts mail in the inbox of `run`.
    async fn post(&self, run: RunId, mail: Mail) -> Result<Posted, Error>;

    /// The unread mail of `run`, oldest first.
    async fn unread(&self, run: RunId) -> Result<Vec<(MailId, Mail)>, Error>;

    /// The running runs that have unread mail.
    async fn running_with_mail(&self) -> Result<Vec<RunId>, Error>;

    /// Up to three ids that start with `prefix`.
    async fn find(&self, kind: IdKind, prefix: &str) -> Result<Vec<String>, Error>;

    /// Removes every run of `thread`, if all have finished before `before`. Says whether it did.
    async fn remove_thread(&self, thread: ThreadId, before: Millis) -> Result<bool, Error>;

    /// Adds a sandbox.
    async fn add_sandbox(&self, sandbox: SandboxRow) -> Result<(), Error>;

    /// One sandbox or all of them, newest first.
    async fn sandboxes(&self, only: Option<SandboxId>) -> Result<Vec<SandboxRow>, Error>;

    /// Notes a use of a sandbox and, with `stop`, closes it to further ones. It changes nothing if a run
    /// holds the sandbox. Returns the sandbox as it was.
    async fn touch_sandbox(&self, id: SandboxId, at: Millis, stop: bool)
    -> Result<Option<SandboxRow>, Error>;

    /// Forgets a stopped sandbox.
    async fn remove_sandbox(&self, id: SandboxId) -> Result<(), Error>;

    /// Checks the store's own structures.
    async fn check(&self) -> Result<(), Error>;
}

/// The right to drive one run. Dropping it lets go.
pub struct Lease {
    /// The run.
    pub run: RunId,
    /// Rises with each claim. Every write proves that it has the latest.
    pub(crate) epoch: i64,
    /// Whatever shows other hosts that this driver is alive.
    pub(crate) _presence: Box<dyn Any + Send + Sync>,
}

/// A run to add.
#[derive(Debug)]
pub struct NewRun {
    /// The run.
    pub row: RunRow,
    /// Its sandbox, if that is new too.
    pub sandbox: Option<SandboxRow>,
    /// The worker that it needs.
    pub worker: String,
    /// Its first records.
    pub rows: Vec<Row>,
}

/// What became of a new run.
pub enum Created {
    /// It is stored.
    Yes(Lease),
    /// A run has this idempotency key already.
    Repeated(Box<RunRow>),
    /// This run has taken its place in the thread, or holds its sandbox.
    Blocked(Box<RunRow>),
    /// Its sandbox is stopped or gone.
    NoSandbox,
}

/// A caller's name for a request to start a run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Idempotency {
    /// The name.
    pub key: String,
    /// A digest of the request, which tells a repeat from a misuse of the name.
    pub fingerprint: String,
}

/// What the store knows of a run beside its journal.
#[derive(Clone, Debug)]
pub struct RunRow {
    /// The run.
    pub id: RunId,
    /// Its thread.
    pub thread: ThreadId,
    /// Its place in the thread, from 0.
    pub turn: u32,
    /// Its sandbox.
    pub sandbox: SandboxId,
    /// An index of the journal, written in the same transactions.
    pub status: RunStatus,
    /// The place of the last record.
    pub head: u64,
    /// The place of the latest `run.started` or `run.resumed`.
    pub opened: u64,
    /// Its secret.
    pub secret: RunSecret,
    /// JSON that the run needs and that no export may hold, such as the values of its variables.
    pub private: String,
    /// The caller's name for the request that started it.
    pub idempotency: Option<Idempotency>,
    /// When it started.
    pub created: Millis,
    /// When its status last changed.
    pub updated: Millis,
}

/// Selects runs.
#[derive(Clone, Debug)]
pub enum RunFilter {
    /// This one.
    Id(RunId),
    /// The one with this idempotency key.
    Key(String),
    /// All of a thread.
    Thread(ThreadId),
    /// A page of all runs.
    Page {
        /// Only those with this status.
        status: Option<RunStatus>,
        /// Only those that started before this one.
        before: Option<RunId>,
        /// At most this many.
        limit: u32,
    },
}

/// One atomic write to a run.
#[derive(Clone, Debug, Default)]
pub struct Commit {
    /// The next records.
    pub rows: Vec<Row>,
    /// The mail that they account for.
    pub read: Vec<MailId>,
    /// A new checkpoint.
    pub checkpoint: Option<SealedCheckpoint>,
    /// The position of the checkpoint that it replaces. A refused one is never named, and so is kept.
    pub supersedes: Option<u64>,
    /// The change of status that the records make.
    pub transition: Option<Transition>,
    /// Whether it must survive a loss of power, along with all earlier commits.
    pub sync: bool,
    /// Whether to write nothing if mail would stay unread.
    pub unless_mail: bool,
}

/// A change of a run's status.
#[derive(Clone, Debug)]
pub struct Transition {
    /// The new status.
    pub status: RunStatus,
    /// When.
    pub at: Millis,
    /// For a resume: the place of its record, and the worker that the run needs from now on.
    pub opened: Option<(u64, String)>,
    /// When a parked run is worth resuming unprompted.
    pub wake_at: Option<Millis>,
}

/// What became of a commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Committed {
    /// It is stored.
    Yes,
    /// Nothing was written, because there is unread mail.
    MailWaits,
}

/// The things that have ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdKind {
    /// Runs.
    Run,
    /// Threads.
    Thread,
    /// Sandboxes.
    Sandbox,
}

/// A sandbox as it is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SandboxRow {
    /// The sandbox.
    pub id: SandboxId,
    /// The driver that it belongs to.
    pub kind: String,
    /// JSON that the driver understands.
    pub body: String,
    /// Whether it is closed to further use.
    pub stopped: bool,
    /// The unfinished run that holds it. Ignored when the sandbox is added.
    pub holder: Option<RunId>,
    /// When it was made.
    pub created: Millis,
    /// When it was last used.
    pub used: Millis,
}
