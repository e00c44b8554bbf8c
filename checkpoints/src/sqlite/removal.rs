//! The statements that remove threads. Deleting rows takes room in the log, so a journal goes a few rows at a time.

use rusqlite::{Connection, Result, params};
use turnhost_contracts::{ThreadId, record::Millis};

use super::{runs, sql::number, terms};
use crate::RunFilter;

/// The rows to delete, or the pages to free, in one transaction.
const BATCH: u32 = 32;

/// Removes all of `thread` but its journals and terms, if its runs have finished before `before`. Gives their numbers.
pub(super) fn remove_runs(db: &Connection, thread: ThreadId, before: Millis) -> Result<Vec<i64>> {
    let runs = runs::list(db, &RunFilter::Thread(thread))?;
    let mut removed = Vec::new();
    if runs.iter().any(|run| !run.status.is_finished() || run.updated >= before) {
        return Ok(removed);
    }
    for run in runs {
        let Some(number) = number(db, run.id)? else { continue };
        db.execute("DELETE FROM checkpoints WHERE place BETWEEN ? AND ?", runs::key_range(number))?;
        db.execute("DELETE FROM inbox WHERE run = ?", [number])?;
        db.execute("DELETE FROM runs WHERE number = ?", [number])?;
        removed.push(number);
    }
    Ok(removed)
}

/// The numbers of the journals that an interrupted removal has left. It takes one step for each run.
pub(super) fn orphaned_journals(db: &Connection) -> Result<Vec<i64>> {
    db.prepare(
        "WITH RECURSIVE journals (number) AS (
             SELECT min(place) >> 32 FROM journal
             UNION ALL
             SELECT (SELECT min(place) >> 32 FROM journal WHERE place >= (number + 1) << 32)
             FROM journals WHERE number IS NOT NULL
         )
         SELECT number FROM journals WHERE number IS NOT NULL AND number NOT IN (SELECT number FROM runs)",
    )?
    .query_map([], |row| row.get(0))?
    .collect()
}

/// Says whether there may be more. The run's terms go first, since what an interruption leaves is found by its journal.
pub(super) fn delete_some_records(db: &Connection, number: i64) -> Result<bool> {
    if terms::delete_some(db, number, BATCH)? == BATCH as usize {
        return Ok(true);
    }
    let [first, last] = runs::key_range(number);
    db.prepare_cached(
        "DELETE FROM journal WHERE place IN (SELECT place FROM journal WHERE place BETWEEN ? AND ? LIMIT ?)",
    )?
    .execute(params![first, last, BATCH])
    .map(|deleted| deleted == BATCH as usize)
}

/// Shortens the file by some unused pages, if it was made to allow that. Says whether there may be more.
pub(super) fn free_some_pages(db: &Connection) -> Result<bool> {
    let mut vacuum = db.prepare(&format!("PRAGMA incremental_vacuum({BATCH})"))?;
    let freed = vacuum.query_map([], |_| Ok(()))?.collect::<Result<Vec<()>>>()?;
    Ok(freed.len() == BATCH as usize)
}
