//! The store's interface for snapshots: blobs by their hash, and the list of snapshots that keeps them.
//!
//! Only the host can tell which blobs a snapshot needs, so it sweeps the others while writers go on. That is safe since:
//!
//! 1. A sweep spares the blobs of the snapshots that were listed when it began.
//! 2. It also spares each blob that a writer has added or found since it began.
//! 3. A snapshot is listed only if no sweep has begun since its writer added or found the first of its new blobs.

use async_trait::async_trait;
use turnhost_contracts::{Error, SandboxId, record::Snapshot};

use crate::{Fence, Hash};

/// Keeps snapshots. Its writes are synced no later than the next write that is.
#[async_trait]
pub trait SnapshotStore {
    /// The number of sweeps that have begun.
    async fn sweeps(&self) -> Result<i64, Error>;

    /// Those of `hashes` that no blob has. The others count as found.
    async fn missing_blobs(&self, hashes: Vec<Hash>) -> Result<Vec<Hash>, Error>;

    /// Adds `blobs`, which have distinct hashes, and then lists `snapshot`. Says whether it did the latter.
    async fn add_blobs(&self, blobs: Vec<Blob>, snapshot: Option<NewSnapshot>) -> Result<bool, Error>;

    /// The blobs that have any of these hashes, in no order.
    async fn blobs(&self, hashes: Vec<Hash>) -> Result<Vec<Blob>, Error>;

    /// What was last listed for a workspace.
    async fn last_listing(&self, workspace: SandboxId) -> Result<Option<Listing>, Error>;

    /// Unlists the snapshots that neither a run nor a workspace needs, and begins a sweep. That ends an earlier one.
    async fn begin_sweep(&self) -> Result<Sweep, Error>;

    /// A page of all blobs' hashes in order, from behind `after`.
    async fn blob_hashes(&self, after: Option<Hash>) -> Result<Vec<Hash>, Error>;

    /// Deletes those of these blobs that the sweep need not spare for a writer. Gives the bytes that they took.
    async fn remove_blobs(&self, sweep: i64, hashes: Vec<Hash>) -> Result<u64, Error>;

    /// Ends a sweep, so that finding a blob takes no write.
    async fn end_sweep(&self, sweep: i64) -> Result<(), Error>;
}

pub(crate) const PAGE_HASHES_MAX: usize = 4096;

/// A piece of a snapshot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blob {
    /// The hash of its content.
    pub hash: Hash,
    /// Its content as the host has encoded it, perhaps compressed.
    pub data: Vec<u8>,
}

/// Where a workspace stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkspaceState {
    /// Which of the folders that hosts have for it is the current one. The first is 0.
    pub copy: i64,
    /// There is none if it has changed and cannot be captured.
    pub snapshot: Option<Snapshot>,
}

/// An entry in the list of snapshots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listing {
    /// A later entry has a higher one.
    pub number: i64,
    /// What it says of its workspace.
    pub state: WorkspaceState,
}

/// Who needs a snapshot.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    /// The run that takes it. It is kept as long as that is, and is not listed once the lease has ended.
    pub run: Option<Fence>,
    /// The sandbox that it is taken in.
    pub sandbox: SandboxId,
    /// For a workspace that turnhost made, the sandbox that it was made for. The latest snapshot of that workspace is
    /// kept as long as either sandbox is.
    pub workspace: Option<SandboxId>,
}

/// A snapshot to list. Outside a run, that is refused if another copy of the workspace has become the current one.
#[derive(Clone, Copy, Debug)]
pub struct NewSnapshot {
    /// Who needs it.
    pub owner: Owner,
    /// What it says of its workspace.
    pub state: WorkspaceState,
    /// [`SnapshotStore::sweeps`], from before its writer added or found the first of its new blobs.
    pub sweeps: i64,
    /// The number of the listing that its copy was restored from. If that is still the last, the copy takes over.
    pub replaces: Option<i64>,
}

/// A sweep that has begun.
#[derive(Debug)]
pub struct Sweep {
    /// Its number.
    pub number: i64,
    /// The snapshots that it must spare.
    pub snapshots: Vec<Snapshot>,
}

/// The statement by which both stores unlist snapshots.
pub(crate) const UNLIST: &str = "
    DELETE FROM snapshots WHERE NOT EXISTS (SELECT 1 FROM runs WHERE id = snapshots.run) AND NOT (
        workspace IS NOT NULL
        AND EXISTS (SELECT 1 FROM sandboxes WHERE id IN (snapshots.sandbox, snapshots.workspace))
        AND NOT EXISTS (SELECT 1 FROM snapshots AS later WHERE later.workspace = snapshots.workspace
                                                           AND later.number > snapshots.number)
    )";

pub(crate) const LISTED: &str = "SELECT DISTINCT root, left_out FROM snapshots WHERE root IS NOT NULL";
