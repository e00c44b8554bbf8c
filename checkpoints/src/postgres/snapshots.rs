//! The statements on blobs and on the list of snapshots.
//!
//! A statement that relies on the number of sweeps locks that row, so that the next sweep begins after its commit.

use async_trait::async_trait;
use deadpool_postgres::Object;
use tokio_postgres::Row;
use turnhost_contracts::{Error, SandboxId, record::Snapshot};

use super::{
    PostgresStore,
    database::ANSWER_TIMEOUT_BULK,
    fault::{Fault, Result},
    sql::{bytes, execute, first, get, query, unsigned},
};
use crate::{
    Blob, Hash, Listing, NewSnapshot, SnapshotStore, Sweep, WorkspaceState,
    snapshots::{LISTED, PAGE_HASHES_MAX, UNLIST},
};

#[async_trait]
impl SnapshotStore for PostgresStore {
    async fn sweeps(&self) -> Result<i64, Error> {
        self.database.run(|db| async move { count(&db, "SELECT count FROM sweeps").await }).await
    }

    async fn missing_blobs(&self, hashes: Vec<Hash>) -> Result<Vec<Hash>, Error> {
        let hashes = &as_bytes(&hashes);
        self.database.run(|db| async move { missing(&db, hashes).await }).await
    }

    async fn add_blobs(&self, blobs: Vec<Blob>, snapshot: Option<NewSnapshot>) -> Result<bool, Error> {
        let (blobs, snapshot) = (&blobs, snapshot.as_ref());
        self.database.run(|db| async move { add(&db, blobs, snapshot).await }).await
    }

    async fn blobs(&self, hashes: Vec<Hash>) -> Result<Vec<Blob>, Error> {
        let hashes = &as_bytes(&hashes);
        let read = |db| async move {
            let rows = query(&db, "SELECT hash, data FROM blobs WHERE hash = ANY ($1)", &[hashes]).await?;
            rows.iter().map(|row| Ok(Blob { hash: hash(row)?, data: get(row, "data")? })).collect()
        };
        self.database.run(read).await
    }

    async fn last_listing(&self, workspace: SandboxId) -> Result<Option<Listing>, Error> {
        let latest = "SELECT root, left_out, copy, number FROM snapshots WHERE workspace = $1
                      ORDER BY number DESC LIMIT 1";
        let read = |db| async move {
            let Some(row) = first(&db, latest, &[&workspace.to_string()]).await? else { return Ok(None) };
            let snapshot = get::<Option<&[u8]>>(&row, "root")?.map(|_| snapshot(&row)).transpose()?;
            let state = WorkspaceState { copy: get(&row, "copy")?, snapshot };
            Ok(Some(Listing { number: get(&row, "number")?, state }))
        };
        self.database.run(read).await
    }

    async fn begin_sweep(&self) -> Result<Sweep, Error> {
        // The first request replaces dead connections, for which the second would wait long.
        let next = "UPDATE sweeps SET count = count + 1, active = true RETURNING count";
        let number = self.database.run(|db| async move { count(&db, next).await }).await?;
        let list = |db| async move {
            execute(&db, UNLIST, &[]).await?;
            query(&db, LISTED, &[]).await?.iter().map(snapshot).collect::<Result<_>>()
        };
        Ok(Sweep { number, snapshots: self.database.run_once(ANSWER_TIMEOUT_BULK, list).await? })
    }

    async fn blob_hashes(&self, after: Option<Hash>) -> Result<Vec<Hash>, Error> {
        let page = &format!("SELECT hash FROM blobs WHERE hash > $1 ORDER BY hash LIMIT {PAGE_HASHES_MAX}");
        let after = after.as_ref().map_or(&[][..], |hash| &hash.0);
        self.database
            .run(|db| async move { query(&db, page, &[&after]).await?.iter().map(hash).collect() })
            .await
    }

    async fn remove_blobs(&self, sweep: i64, hashes: Vec<Hash>) -> Result<u64, Error> {
        // A blob that is locked is one that a writer is sparing.
        let remove = "DELETE FROM blobs WHERE hash = ANY (ARRAY(
                          SELECT hash FROM blobs WHERE hash = ANY ($1) AND spared < $2 FOR UPDATE SKIP LOCKED
                      )) AND EXISTS (SELECT FROM sweeps WHERE count = $2 AND active FOR SHARE)
                      RETURNING octet_length(data)::bigint AS bytes";
        let hashes = &as_bytes(&hashes);
        let remove = |db| async move {
            query(&db, remove, &[hashes, &sweep]).await?.iter().map(|row| unsigned::<u64>(row, "bytes")).sum()
        };
        self.database.run(remove).await
    }

    async fn end_sweep(&self, sweep: i64) -> Result<(), Error> {
        let end = "UPDATE sweeps SET active = false WHERE count = $1";
        self.database.run(|db| async move { execute(&db, end, &[&sweep]).await }).await.map(drop)
    }
}

async fn count(db: &Object, statement: &str) -> Result<i64> {
    get(&first(db, statement, &[]).await?.ok_or(Fault::Malformed)?, "count")
}

async fn missing(db: &Object, hashes: &[&[u8]]) -> Result<Vec<Hash>> {
    let spare =
        "UPDATE blobs SET spared = count FROM sweeps WHERE active AND hash = ANY ($1) AND spared < count";
    execute(db, spare, &[&hashes]).await?;
    // A statement of its own, so that it sees the deletions that the last one waited for.
    let missing = "SELECT hash FROM unnest($1::bytea[]) AS wanted (hash)
                   WHERE NOT EXISTS (SELECT FROM blobs WHERE blobs.hash = wanted.hash)";
    query(db, missing, &[&hashes]).await?.iter().map(hash).collect()
}

async fn add(db: &Object, blobs: &[Blob], snapshot: Option<&NewSnapshot>) -> Result<bool> {
    // In order, so that two writers of the same blobs cannot deadlock.
    let add = "WITH sweep AS MATERIALIZED (SELECT count FROM sweeps FOR SHARE), added AS (
                   INSERT INTO blobs SELECT hash, count, data
                   FROM sweep, unnest($1::bytea[], $2::bytea[]) AS new (hash, data) ORDER BY hash
                   ON CONFLICT (hash) DO UPDATE SET spared = excluded.spared WHERE blobs.spared < excluded.spared
               )
               INSERT INTO snapshots (run, sandbox, workspace, copy, root, left_out)
               SELECT $4::text, $6::text, $7::text, $8::bigint, $9::bytea, $10::bytea FROM sweep
               WHERE count = $3::bigint AND CASE WHEN $4 IS NULL
                   THEN coalesce((SELECT copy = $8 OR number IS NOT DISTINCT FROM $11::bigint FROM snapshots
                                  WHERE workspace = $7 ORDER BY number DESC LIMIT 1), true)
                   ELSE EXISTS (SELECT FROM runs WHERE id = $4 AND epoch = $5::bigint AND holder IS NOT NULL)
               END";
    let (hashes, data): (Vec<_>, Vec<_>) =
        blobs.iter().map(|blob| (&blob.hash.0[..], &blob.data[..])).unzip();
    let (owner, state) = snapshot.map(|new| (&new.owner, &new.state)).unzip();
    let (run, epoch) =
        owner.and_then(|owner| owner.run).map(|fence| (fence.run.to_string(), fence.epoch)).unzip();
    let sandbox = owner.map(|owner| owner.sandbox.to_string());
    let workspace = owner.and_then(|owner| owner.workspace).map(|workspace| workspace.to_string());
    let trees = state.and_then(|state| state.snapshot.as_ref());
    let (root, left_out) = trees.map(|trees| (&trees.root[..], &trees.left_out[..])).unzip();
    #[rustfmt::skip]
    let is_listed = execute(db, add, &[
        &hashes, &data, &snapshot.map(|new| new.sweeps), &run, &epoch,
        &sandbox, &workspace, &state.map(|state| state.copy), &root, &left_out,
        &snapshot.and_then(|new| new.replaces),
    ]).await?;
    Ok(is_listed)
}

fn as_bytes(hashes: &[Hash]) -> Vec<&[u8]> {
    hashes.iter().map(|hash| &hash.0[..]).collect()
}

fn hash(row: &Row) -> Result<Hash> {
    bytes(row, "hash").map(Hash)
}

fn snapshot(row: &Row) -> Result<Snapshot> {
    Ok(Snapshot { root: bytes(row, "root")?, left_out: bytes(row, "left_out")? })
}
