//! Fills the index by which runs are found, for the runs of an older store.

use std::collections::BTreeMap;

use deadpool_postgres::Object;

use super::{
    fault::Result,
    sql::{execute, get, query},
};
use crate::search::IndexEntry;

/// The runs whose prompts are in memory together.
const BATCH_RUNS: u32 = 100;

/// Indexes the runs of a format 1 store, in the transaction of its upgrade.
pub(super) async fn backfill(db: &Object) -> Result<()> {
    let is_prompt = IndexEntry::IS_PROMPT;
    let read = format!(
        "SELECT number, thread, key, body, content
         FROM (SELECT * FROM runs WHERE number > $1 ORDER BY number LIMIT {BATCH_RUNS}) AS batch
         LEFT JOIN LATERAL (
             SELECT body, CASE WHEN {is_prompt} THEN content END AS content FROM journal
             WHERE run = number AND (seq = 1 OR seq = head AND status = 'parked' OR {is_prompt}) ORDER BY seq
         ) AS records ON true"
    );
    let write = "WITH added AS (INSERT INTO terms SELECT * FROM unnest($1::bigint[], $2::bigint[]))
                 UPDATE runs SET reason = parked.reason FROM unnest($3::bigint[], $4::text[]) AS parked (run, reason)
                 WHERE number = ANY ($3) AND number = run";
    // Long prompts keep this host busy between two statements.
    db.batch_execute("SET LOCAL idle_in_transaction_session_timeout = '10min'").await?;
    let mut after = 0_i64;
    loop {
        let mut entries = BTreeMap::<i64, IndexEntry>::new();
        for row in query(db, &read, &[&after]).await? {
            let key = get::<Option<&[u8]>>(&row, "key")?.map(String::from_utf8_lossy);
            let thread = get(&row, "thread")?;
            let entry = entries
                .entry(get(&row, "number")?)
                .or_insert_with(|| IndexEntry::new(thread, key.as_deref()));
            entry.read(get::<Option<&str>>(&row, "body")?.unwrap_or_default(), get(&row, "content")?);
        }
        let Some((&last, _)) = entries.last_key_value() else { return Ok(()) };
        after = last;
        let pairs =
            entries.iter().flat_map(|(&run, entry)| entry.terms().into_iter().map(move |term| (term, run)));
        let (terms, runs): (Vec<_>, Vec<_>) = pairs.unzip();
        let (parked, reasons): (Vec<_>, Vec<_>) =
            entries.into_iter().filter_map(|(run, entry)| Some((run, entry.reason?))).unzip();
        execute(db, write, &[&terms, &runs, &parked, &reasons]).await?;
    }
}
