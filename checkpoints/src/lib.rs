//! What survives a crash: the hash-chained journal with its content, sealed checkpoints, and the store
//! that keeps them.
//!
//! This crate serves the `turnhost` crate, and its API may change with any release. Its stored formats do
//! not: `docs/storage.md` describes them.

mod call_claim;
mod checkpoint;
mod deadline;
mod delivery;
mod file;
mod guard;
mod journal;
mod key;
mod lease;
mod mail;
#[cfg(feature = "postgres")]
mod postgres;
mod receipt;
mod schedule;
mod search;
mod secret;
mod snapshots;
mod sqlite;
mod store;

pub use call_claim::{CallClaim, CallClaimed};
pub use checkpoint::{Checkpoint, SealedCheckpoint};
pub use deadline::Deadline;
pub use delivery::{ClaimedDelivery, Delivery, DeliveryQueue};
pub use guard::{guard, unguard};
pub use journal::{Chain, Entry, Hash, Row, parse_content, read_journal};
pub use key::{PublicKey, Signature, SigningKey};
pub use lease::{Fence, Lease};
pub use mail::{Mail, MailId, Posted};
#[cfg(feature = "postgres")]
pub use postgres::{PostgresAddress, PostgresStore};
pub use receipt::{ReceiptWriter, Verified, read_receipt, verify_receipt};
pub use search::{Dialect, RunSearch, Term};
pub use secret::{RunSecret, random};
pub use snapshots::{Blob, Listing, NewSnapshot, Owner, SnapshotStore, Sweep, WorkspaceState};
pub use sqlite::SqliteStore;
pub use store::{
    Commit, Committed, Created, IdKind, Idempotency, NewRun, News, Request, RunFilter, RunRow, SandboxRow,
    Store, Transition,
};

use turnhost_contracts::{Error, ErrorCode};

fn damaged(what: impl std::fmt::Display) -> Error {
    let message = format!("{what}. Nothing was changed; restore the store from a backup");
    Error::new(ErrorCode::StoreDamaged, message)
}

fn too_new(what: impl std::fmt::Display, found: u32, known: u32) -> Error {
    let message = format!(
        "{what} has format version {found}, and this turnhost knows only up to {known}. \
         It was left untouched; upgrade turnhost"
    );
    Error::new(ErrorCode::FormatTooNew, message)
}

/// The one field that every version of every stored JSON format has.
#[derive(serde::Deserialize)]
struct Versioned {
    v: u32,
}
