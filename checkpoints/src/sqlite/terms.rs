//! The statements that fill and empty the index by which runs are found.

use rusqlite::{Connection, Result, params};

use super::runs::key_range;
use crate::search::IndexEntry;

pub(super) fn add(db: &Connection, number: i64, terms: &[i64]) -> Result<()> {
    let mut insert = db.prepare_cached("INSERT INTO terms VALUES (?, ?)")?;
    terms.iter().try_for_each(|term| insert.execute([*term, number]).map(drop))
}

/// Deletes up to `limit` terms of a run, and gives their count.
pub(super) fn delete_some(db: &Connection, number: i64, limit: u32) -> Result<usize> {
    db.prepare_cached(
        "DELETE FROM terms WHERE run = ?1 AND term IN (SELECT term FROM terms WHERE run = ?1 LIMIT ?2)",
    )?
    .execute(params![number, limit])
}

/// Indexes the runs of a format 1 store, as a part of its upgrade.
pub(super) fn backfill(db: &Connection) -> Result<()> {
    let is_prompt = IndexEntry::IS_PROMPT;
    let mut runs = db.prepare("SELECT number, thread, key, iif(status = 'parked', head, 0) FROM runs")?;
    let mut records = db.prepare(&format!(
        "SELECT body, iif({is_prompt}, content, NULL) FROM journal
         WHERE place BETWEEN ?1 AND ?2 AND (place - ?1 IN (1, ?3) OR {is_prompt})"
    ))?;
    let mut reasons = Vec::new();
    // Rows that cannot be read are left out here, and are reported when their run is used.
    let mut found = runs.query([])?;
    while let Some(run) = found.next()? {
        let Ok((number, thread, key, stop)) = <(i64, String, Option<String>, i64)>::try_from(run) else {
            continue;
        };
        let mut entry = IndexEntry::new(&thread, key.as_deref());
        let [first, last] = key_range(number);
        for record in
            records.query_map([first, last, stop], |row| Ok(<(String, Option<String>)>::try_from(row)))?
        {
            if let Ok((body, content)) = record? {
                entry.read(&body, content.as_deref());
            }
        }
        add(db, number, &entry.terms())?;
        reasons.extend(entry.reason.map(|reason| (reason, number)));
    }
    let mut note = db.prepare("UPDATE runs SET reason = ? WHERE number = ?")?;
    reasons.into_iter().try_for_each(|values| note.execute(values).map(drop))
}
