//! The statements on blobs and on the list of snapshots.

use async_trait::async_trait;
use rusqlite::{Connection, OptionalExtension, Result, params};
use turnhost_contracts::{Error, SandboxId, record::Snapshot};

use super::{
    SqliteStore,
    sql::unsigned,
    thread::{
        JobKind::{Read, Write},
        OnFullDisk::{Fail, UseReserve},
    },
};
use crate::{
    Blob, Hash, Listing, NewSnapshot, SnapshotStore, Sweep, WorkspaceState,
    snapshots::{LISTED, PAGE_HASHES_MAX, UNLIST},
};

/// The blobs to delete in one transaction, which takes room in the log.
const REMOVALS_AT_ONCE: usize = 32;

#[async_trait]
impl SnapshotStore for SqliteStore {
    async fn sweeps(&self) -> Result<i64, Error> {
        self.database.run(Read, |db| Ok(sweeps(db)?.0)).await
    }

    async fn missing_blobs(&self, hashes: Vec<Hash>) -> Result<Vec<Hash>, Error> {
        self.database.run(Write(Fail), move |db| missing(db, &hashes)).await
    }

    async fn add_blobs(&self, blobs: Vec<Blob>, snapshot: Option<NewSnapshot>) -> Result<bool, Error> {
        let add = move |db: &_| {
            let (count, _) = sweeps(db)?;
            add(db, &blobs, count)?;
            snapshot.filter(|new| new.sweeps == count).map_or(Ok(false), |new| list(db, &new))
        };
        self.database.run(Write(Fail), add).await
    }

    async fn blobs(&self, hashes: Vec<Hash>) -> Result<Vec<Blob>, Error> {
        let read = move |db: &Connection| {
            let mut select = db.prepare_cached("SELECT data FROM blobs WHERE hash = ?")?;
            let read = |&hash: &Hash| select.query_row([hash.0], |row| Ok(Blob { hash, data: row.get(0)? }));
            hashes.iter().map(read).filter_map(|found| found.optional().transpose()).collect()
        };
        self.database.run(Read, read).await
    }

    async fn last_listing(&self, workspace: SandboxId) -> Result<Option<Listing>, Error> {
        let latest = "SELECT root, left_out, copy, number FROM snapshots WHERE workspace = ?
                      ORDER BY number DESC LIMIT 1";
        let listing = |row: &rusqlite::Row<'_>| {
            let state = WorkspaceState { snapshot: snapshot(row)?, copy: row.get(2)? };
            Ok(Listing { number: row.get(3)?, state })
        };
        self.database
            .run(Read, move |db| {
                db.prepare_cached(latest)?.query_row([workspace.to_string()], listing).optional()
            })
            .await
    }

    async fn begin_sweep(&self) -> Result<Sweep, Error> {
        let begin = |db: &Connection| {
            db.execute(UNLIST, [])?;
            let next = "UPDATE sweeps SET count = count + 1, active = true RETURNING count";
            let number = db.query_row(next, [], |row| row.get(0))?;
            let listed: Vec<_> = db.prepare(LISTED)?.query_map([], snapshot)?.collect::<Result<_>>()?;
            Ok(Sweep { number, snapshots: listed.into_iter().flatten().collect() })
        };
        self.database.run(Write(UseReserve), begin).await
    }

    async fn blob_hashes(&self, after: Option<Hash>) -> Result<Vec<Hash>, Error> {
        let page = move |db: &Connection| {
            let after = after.as_ref().map_or(&[][..], |hash| &hash.0);
            db.prepare_cached("SELECT hash FROM blobs WHERE hash > ? ORDER BY hash LIMIT ?")?
                .query_map(params![after, PAGE_HASHES_MAX as i64], |row| row.get(0).map(Hash))?
                .collect()
        };
        self.database.run(Read, page).await
    }

    async fn remove_blobs(&self, sweep: i64, hashes: Vec<Hash>) -> Result<u64, Error> {
        let mut bytes = 0;
        for batch in hashes.chunks(REMOVALS_AT_ONCE).map(<[Hash]>::to_vec).collect::<Vec<_>>() {
            bytes += self.database.run(Write(UseReserve), move |db| remove(db, sweep, &batch)).await?;
        }
        Ok(bytes)
    }

    async fn end_sweep(&self, sweep: i64) -> Result<(), Error> {
        let end =
            move |db: &Connection| db.execute("UPDATE sweeps SET active = false WHERE count = ?", [sweep]);
        self.database.run(Write(UseReserve), end).await?;
        // This also gives the freed pages to the disk.
        self.delete_journals(Vec::new()).await
    }
}

/// How many have begun, and whether the last has yet to end.
fn sweeps(db: &Connection) -> Result<(i64, bool)> {
    db.prepare_cached("SELECT count, active FROM sweeps")?.query_row([], |row| row.try_into())
}

fn missing(db: &Connection, hashes: &[Hash]) -> Result<Vec<Hash>> {
    let (count, is_sweeping) = sweeps(db)?;
    let mut find = db.prepare_cached("SELECT 1 FROM blobs WHERE hash = ?")?;
    let mut spare = db.prepare_cached("UPDATE blobs SET spared = ?1 WHERE hash = ?2 AND spared < ?1")?;
    let mut missing = Vec::new();
    for hash in hashes {
        if !find.exists([hash.0])? {
            missing.push(*hash);
        } else if is_sweeping {
            spare.execute(params![count, hash.0])?;
        }
    }
    Ok(missing)
}

fn add(db: &Connection, blobs: &[Blob], sweeps: i64) -> Result<()> {
    let mut insert = db.prepare_cached(
        "INSERT INTO blobs VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET spared = ?2 WHERE spared < ?2",
    )?;
    blobs.iter().try_for_each(|blob| insert.execute(params![blob.hash.0, sweeps, blob.data]).map(drop))
}

fn list(db: &Connection, new: &NewSnapshot) -> Result<bool> {
    let NewSnapshot { owner, state, replaces, .. } = new;
    let (run, epoch) = owner.run.map(|fence| (fence.run.to_string(), fence.epoch)).unzip();
    let (root, left_out) = state.snapshot.map(|snapshot| (snapshot.root, snapshot.left_out)).unzip();
    let workspace = owner.workspace.map(|workspace| workspace.to_string());
    db.prepare_cached(
        "INSERT INTO snapshots SELECT NULL, ?1, ?3, ?4, ?5, ?6, ?7
         WHERE CASE WHEN ?1 IS NULL
             THEN coalesce((SELECT copy = ?5 OR number IS ?8 FROM snapshots WHERE workspace = ?4
                            ORDER BY number DESC LIMIT 1), true)
             ELSE EXISTS (SELECT 1 FROM runs WHERE id = ?1 AND epoch = ?2 AND holder IS NOT NULL)
         END",
    )?
    .execute(params![run, epoch, owner.sandbox.to_string(), workspace, state.copy, root, left_out, replaces])
    .map(|added| added > 0)
}

fn snapshot(row: &rusqlite::Row<'_>) -> Result<Option<Snapshot>> {
    let (root, left_out): (Option<_>, Option<_>) = (row.get(0)?, row.get(1)?);
    Ok(root.zip(left_out).map(|(root, left_out)| Snapshot { root, left_out }))
}

fn remove(db: &Connection, sweep: i64, hashes: &[Hash]) -> Result<u64> {
    if sweeps(db)? != (sweep, true) {
        return Ok(0);
    }
    let mut delete =
        db.prepare_cached("DELETE FROM blobs WHERE hash = ? AND spared < ? RETURNING length(data)")?;
    let delete = |hash: &Hash| delete.query_row(params![hash.0, sweep], |row| unsigned(row, 0)).optional();
    hashes.iter().map(delete).map(|bytes| Ok(bytes?.unwrap_or(0))).sum()
}
