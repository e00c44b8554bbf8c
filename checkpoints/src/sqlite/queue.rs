//! The statements on who holds a run, and on when it is due.

use std::path::Path;

use rusqlite::{Connection, OptionalExtension, Result, params};
use turnhost_contracts::RunId;

use super::{presence::Seat, runs::parse};
use crate::{
    Request,
    store::{CRASHES_FORGIVEN, PAUSE_DOUBLINGS_MAX, PAUSE_FIRST_MS},
};

/// The store's clock, in milliseconds since the Unix epoch.
pub(super) const NOW: &str = "CAST(unixepoch('subsec') * 1000 AS INTEGER)";

/// The seat that holds `run`, whether or not its owner is alive.
pub(super) fn holder(db: &Connection, run: RunId) -> Result<Option<i64>> {
    let mut statement = db.prepare_cached("SELECT holder FROM runs WHERE id = ?")?;
    Ok(statement.query_row([run.to_string()], |row| row.get(0)).optional()?.flatten())
}

/// The seats that hold runs and whose owners have died. It takes one step for each seat, not for each run.
pub(super) fn deserted(db: &Connection, locks: &Path) -> Result<Vec<i64>> {
    let mut next = db.prepare_cached("SELECT min(holder) FROM runs WHERE holder > ?")?;
    let (mut seats, mut after) = (Vec::new(), -1);
    while let Some(seat) = next.query_row([after], |row| row.get(0))? {
        seats.extend((!Seat::is_taken(locks, seat)).then_some(seat));
        after = seat;
    }
    Ok(seats)
}

/// Frees the runs of a dead host, and lifts the pause that its claims put on them.
pub(super) fn vacate(db: &Connection, seat: i64) -> Result<()> {
    db.prepare_cached(
        "UPDATE runs SET holder = NULL, due = iif(tries BETWEEN 1 AND ?, created, due)
         WHERE holder = ?",
    )?
    .execute(params![CRASHES_FORGIVEN, seat])
    .map(drop)
}

/// Gives the new epoch, unless a live host holds the run.
pub(super) fn claim(db: &Connection, locks: &Path, run: RunId, seat: i64) -> Result<Option<i64>> {
    if holder(db, run)?.is_some_and(|holder| Seat::is_taken(locks, holder)) {
        return Ok(None);
    }
    db.prepare_cached("UPDATE runs SET holder = ?, epoch = epoch + 1 WHERE id = ? RETURNING epoch")?
        .query_row(params![seat, run.to_string()], |row| row.get(0))
        .optional()
}

pub(super) fn release(db: &Connection, run: RunId, epoch: i64, seat: i64) -> Result<()> {
    db.prepare_cached("UPDATE runs SET holder = NULL WHERE id = ? AND epoch = ? AND holder = ?")?
        .execute(params![run.to_string(), epoch, seat])
        .map(drop)
}

/// It takes one step for each lane, not for each run.
pub(super) fn due_lanes(db: &Connection) -> Result<Vec<String>> {
    let mut next = db.prepare_cached(&format!(
        "SELECT due, lane, due <= {NOW} FROM runs INDEXED BY waiting
         WHERE due IS NOT NULL AND holder IS NULL AND lane > ? ORDER BY lane, due LIMIT 1"
    ))?;
    let (mut lanes, mut after) = (Vec::new(), String::new());
    while let Some((due, lane, is_due)) =
        next.query_row([&after], |row| <(i64, String, bool)>::try_from(row)).optional()?
    {
        lanes.extend(is_due.then(|| (due, lane.clone())));
        after = lane;
    }
    lanes.sort();
    Ok(lanes.into_iter().map(|(_, lane)| lane).collect())
}

pub(super) fn claim_due(db: &Connection, lane: &str, limit: u32, seat: i64) -> Result<Vec<(RunId, i64)>> {
    db.prepare_cached(&format!(
        "UPDATE runs SET holder = ?, epoch = epoch + 1, tries = tries + 1,
                         due = {NOW} + ({PAUSE_FIRST_MS} << min(tries, {PAUSE_DOUBLINGS_MAX}))
         WHERE number IN (SELECT number FROM runs INDEXED BY waiting
                          WHERE lane = ? AND due <= {NOW} AND holder IS NULL ORDER BY due LIMIT ?)
         RETURNING id, epoch"
    ))?
    .query_map(params![seat, lane, limit], |row| Ok((parse(row.get(0)?)?, row.get(1)?)))?
    .collect()
}

pub(super) fn enqueue(db: &Connection, run: RunId, request: Option<Request>) -> Result<bool> {
    let (lane, options) = request.map(|request| (request.lane, request.options)).unzip();
    db.prepare_cached(&format!(
        "UPDATE runs SET status = 'queued', updated = {NOW}, due = created, tries = 0, refusal = NULL,
                         lane = coalesce(?, lane), options = coalesce(?, options)
         WHERE id = ? AND holder IS NULL AND status IN ('queued', 'running', 'parked')"
    ))?
    .execute(params![lane, options, run.to_string()])
    .map(|changed| changed > 0)
}

pub(super) fn is_full(db: &Connection, queue_max: u32) -> Result<bool> {
    db.prepare_cached("SELECT count(*) >= ?1 FROM (SELECT 1 FROM runs WHERE status = 'queued' LIMIT ?1)")?
        .query_row([queue_max], |row| row.get(0))
}
