//! The store's interface. A store keeps rows and enforces who may write; it interprets nothing.

use std::{pin::Pin, time::Duration};

use async_trait::async_trait;
use turnhost_contracts::{Error, ParkReason, RunId, RunStatus, SandboxId, ThreadId, record::Millis};

use crate::{
    CallClaim, CallClaimed, Delivery, DeliveryQueue, Lease, Mail, MailId, Posted, Row, RunSearch, RunSecret,
    SealedCheckpoint,
};

pub(crate) const PAGE_ROWS_MAX: usize = 1024;
pub(crate) const PAGE_BYTES_MAX: usize = 1024 * 1024;
pub(crate) const PING_TIMEOUT: Duration = Duration::from_secs(3);

/// Keeps runs. Every write is atomic, and is synced before it returns unless it says otherwise.
#[async_trait]
pub trait Store: DeliveryQueue + crate::SnapshotStore + Send + Sync + 'static {
    /// Adds a run with its first records, and claims it unless it is queued.
    async fn create(&self, run: NewRun) -> Result<Created, Error>;

    /// Becomes the driver of `run`, unless it has a live one.
    async fn claim(&self, run: RunId) -> Result<Option<Lease>, Error>;

    /// Frees the runs of dead hosts, and gives the lanes that have due runs, the longest due first.
    ///
    /// A run is due if nobody holds it and it is queued or running, or if it is parked and what it waits for
    /// has come. The cost does not grow with the number of runs.
    async fn due_lanes(&self) -> Result<Vec<String>, Error>;

    /// Becomes the driver of up to `limit` due runs of `lane`, the oldest first.
    async fn claim_due(&self, lane: &str, limit: u32) -> Result<Vec<Lease>, Error>;

    /// Queues `run`, unless it is held or finished. Says whether it did.
    async fn enqueue(&self, run: RunId, request: Option<Request>) -> Result<bool, Error>;

    /// Notes why a host could not resume `run`, until its status next changes. It need not be synced.
    async fn note_refusal(&self, run: RunId, refusal: &Error) -> Result<(), Error>;

    /// The same for each due run of `lane` that has no such note.
    async fn note_lane_refusal(&self, lane: &str, refusal: &Error) -> Result<(), Error>;

    /// Waits until it is worth looking for `news` again. There may still be none.
    fn news(&self, news: News) -> Pin<Box<dyn Future<Output = ()> + Send>>;

    /// Extends the run. It fails with `lease_lost` if the lease has ended.
    async fn commit(&self, lease: &Lease, commit: Commit) -> Result<Committed, Error>;

    /// Whether a live driver holds `run`.
    async fn is_held(&self, run: RunId) -> Result<bool, Error>;

    /// The runs that match `filter`, newest first.
    async fn runs(&self, filter: RunFilter) -> Result<Vec<RunRow>, Error>;

    /// The rows `from..=until` of `run`. A page ends early only once it has reached its bound on rows or on bytes.
    async fn rows(&self, run: RunId, from: u64, until: u64) -> Result<Vec<Row>, Error>;

    /// The latest checkpoint of `run`.
    async fn checkpoint(&self, run: RunId) -> Result<Option<SealedCheckpoint>, Error>;

    /// Puts mail in the inbox of `run`.
    async fn post(&self, run: RunId, mail: Mail) -> Result<Posted, Error>;

    /// The unread mail of `run`, oldest first.
    async fn unread(&self, run: RunId) -> Result<Vec<(MailId, Mail)>, Error>;

    /// Claims a deferred call of `run`, or renews the claim.
    async fn claim_call(&self, run: RunId, claim: CallClaim) -> Result<CallClaimed, Error>;

    /// Removes the claims on calls that have expired. Each call that is not safe to replay, and has no result, gets
    /// [`Mail::expired_claim`] in the same write.
    async fn expire_call_claims(&self) -> Result<(), Error>;

    /// The runs that this host holds and that have unread mail.
    async fn held_with_mail(&self) -> Result<Vec<RunId>, Error>;

    /// Up to three ids that start with `prefix`.
    async fn find(&self, kind: IdKind, prefix: &str) -> Result<Vec<String>, Error>;

    /// Removes every run of `thread`, if all have finished before `before`. Says whether it did.
    async fn remove_thread(&self, thread: ThreadId, before: Millis) -> Result<bool, Error>;

    /// Frees the room of threads whose removal was cut short.
    async fn finish_removals(&self) -> Result<(), Error> {
        Ok(())
    }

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

    /// Finds out, within three seconds, whether the store takes writes now. The error says why not.
    ///
    /// It is cheap, changes no data and remembers nothing, so it succeeds again once the cause is gone.
    async fn ping(&self) -> Result<(), Error>;

    /// Checks the store's own structures.
    async fn check(&self) -> Result<(), Error>;
}

/// What a host waits to hear of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    /// Mail for a run that it holds.
    Mail,
    /// A run that has become due.
    Work,
}

/// What a queued run is to go on with.
#[derive(Clone, Debug)]
pub struct Request {
    /// The lane that it will need.
    pub lane: String,
    /// JSON for the host that takes it.
    pub options: String,
}

/// A run to add.
#[derive(Debug)]
pub struct NewRun {
    /// The run.
    pub row: RunRow,
    /// Its sandbox, if that is new too.
    pub sandbox: Option<SandboxRow>,
    /// The lane that it needs.
    pub lane: String,
    /// For a queued run: how many may be queued, with it.
    pub queue_max: Option<u32>,
    /// Its first records.
    pub rows: Vec<Row>,
    /// The messages that tell webhooks of them.
    pub deliveries: Vec<Delivery>,
}

/// What became of a new run.
pub enum Created {
    /// It is stored, and claimed.
    Yes(Lease),
    /// It is stored, and waits for a host.
    Queued,
    /// The queue has no room for it.
    QueueFull,
    /// A run has this idempotency key already.
    Repeated(Box<RunRow>),
    /// This run has the same turn of the thread, or holds its sandbox.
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
    /// Its position in the thread, from 0.
    pub turn: u32,
    /// Its sandbox.
    pub sandbox: SandboxId,
    /// An index of the journal, written in the same transactions.
    pub status: RunStatus,
    /// The sequence number of the last record.
    pub head: u64,
    /// The sequence number of the latest `run.started` or `run.resumed`.
    pub opened: u64,
    /// Its secret.
    pub secret: RunSecret,
    /// JSON that the run needs and that no export may hold, such as the values of its variables.
    pub private: String,
    /// The caller's name for the request that started it.
    pub idempotency: Option<Idempotency>,
    /// What its queued [`Request`] asks for.
    pub options: Option<String>,
    /// Why a host last could not resume it.
    pub refusal: Option<Error>,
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
    /// A page of those that meet some conditions.
    Page(RunSearch),
}

/// One atomic write to a run.
#[derive(Clone, Debug, Default)]
pub struct Commit {
    /// The next records.
    pub rows: Vec<Row>,
    /// The messages that tell webhooks of them.
    pub deliveries: Vec<Delivery>,
    /// The mail that they record, which is marked as read.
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

impl Commit {
    pub(crate) fn ends_lease(&self) -> bool {
        self.transition.as_ref().is_some_and(|change| change.status != RunStatus::Running)
    }
}

/// A change of a run's status. Any other than to `running` ends the lease.
#[derive(Clone, Debug)]
pub struct Transition {
    /// The new status.
    pub status: RunStatus,
    /// Why, if the run parks.
    pub reason: Option<ParkReason>,
    /// When.
    pub at: Millis,
    /// For a resume: the sequence number of its record, and the lane that the run needs from now on.
    pub opened: Option<(u64, String)>,
    /// When a parked run is worth resuming unprompted.
    pub wake_at: Option<Millis>,
    /// How many decisions and results make a parked run due, if that is what it waits for.
    pub awaits: u32,
}

impl Transition {
    /// A change to `status` and nothing more.
    pub fn new(status: RunStatus, at: Millis) -> Self {
        Self { status, reason: None, at, opened: None, wake_at: None, awaits: 0 }
    }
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
