//! The statements on runs, their journals and their checkpoints.

use rusqlite::{
    Connection, OptionalExtension, Params, Result, params, params_from_iter,
    types::{FromSqlError, Value},
};
use turnhost_contracts::{ParkReason, RunId, RunStatus};

use super::{
    deliveries, inbox, queue, sandboxes,
    sql::{number, parse, unsigned},
    terms,
};
use crate::{
    Commit, Committed, Created, Dialect, Hash, Idempotency, NewRun, Row, RunFilter, RunRow, RunSecret,
    SealedCheckpoint,
    lease::Claimed,
    schedule,
    store::{PAGE_BYTES_MAX, PAGE_ROWS_MAX},
};

const SEQ_MAX: u64 = u32::MAX as u64;

/// The key of a record or a checkpoint, which is stored in the column `place`.
fn row_key(number: i64, seq: u64) -> i64 {
    number << 32 | seq.min(SEQ_MAX) as i64
}

/// The first and the last key that a run can have.
pub(super) fn key_range(number: i64) -> [i64; 2] {
    [row_key(number, 0), row_key(number, SEQ_MAX)]
}

fn select(db: &Connection, condition: &str, values: impl Params) -> Result<Vec<RunRow>> {
    let columns = "id, thread, turn, sandbox, status, head, opened, secret, private, key, fingerprint, \
                   created, updated, options, refusal";
    let mut statement = db.prepare_cached(&format!("SELECT {columns} FROM runs WHERE {condition}"))?;
    let rows = statement.query_map(values, |row| {
        let key: Option<String> = row.get(9)?;
        Ok(RunRow {
            id: parse(row.get(0)?)?,
            thread: parse(row.get(1)?)?,
            turn: row.get(2)?,
            sandbox: parse(row.get(3)?)?,
            status: RunStatus::from_name(&row.get::<_, String>(4)?).ok_or(FromSqlError::InvalidType)?,
            head: unsigned(row, 5)?,
            opened: unsigned(row, 6)?,
            secret: RunSecret::new(row.get(7)?),
            private: row.get(8)?,
            idempotency: key.zip(row.get(10)?).map(|(key, fingerprint)| Idempotency { key, fingerprint }),
            options: row.get(13)?,
            refusal: row.get::<_, Option<String>>(14)?.and_then(|json| serde_json::from_str(&json).ok()),
            created: unsigned(row, 11)?,
            updated: unsigned(row, 12)?,
        })
    })?;
    rows.collect()
}

pub(super) fn list(db: &Connection, filter: &RunFilter) -> Result<Vec<RunRow>> {
    match filter {
        RunFilter::Id(run) => select(db, "id = ?", [run.to_string()]),
        RunFilter::Key(key) => select(db, "key = ?", [key]),
        RunFilter::Thread(thread) => select(db, "thread = ? ORDER BY turn DESC", [thread.to_string()]),
        RunFilter::Page(search) => {
            let page = [search.before.map(|run| run.to_string()).into(), Value::from(search.limit)];
            let values = page.into_iter().chain(search.terms.iter().map(|term| term.0.into()));
            select(db, &search.condition(Dialect::Sqlite), params_from_iter(values))
        }
    }
}

/// Stores a run with epoch 0 that `holder` holds, or returns what prevents that.
pub(super) fn create(
    db: &Connection,
    new: &NewRun,
    terms: &[i64],
    holder: Option<i64>,
) -> Result<Option<Created>> {
    let run = &new.row;
    let (key, fingerprint) = run.idempotency.as_ref().map(|named| (&named.key, &named.fingerprint)).unzip();
    if let Some(earlier) = select(db, "key = ?", [key])?.pop() {
        return Ok(Some(Created::Repeated(earlier.into())));
    }
    let thread = run.thread.to_string();
    let sandbox = run.sandbox.to_string();
    let rival = select(db, "thread = ? AND turn = ?", params![thread, run.turn])?.pop();
    let sandbox_user =
        select(db, "sandbox = ? AND status IN ('queued', 'running', 'parked')", [&sandbox])?.pop();
    if let Some(blocker) = rival.or(sandbox_user) {
        return Ok(Some(Created::Blocked(blocker.into())));
    }
    if let Some(queue_max) = new.queue_max
        && queue::is_full(db, queue_max)?
    {
        return Ok(Some(Created::QueueFull));
    }
    match &new.sandbox {
        Some(sandbox) => sandboxes::add(db, sandbox)?,
        None if sandboxes::touch(db, run.sandbox, run.created, false)?
            .is_some_and(|found| !found.stopped) => {}
        None => return Ok(Some(Created::NoSandbox)),
    }
    db.prepare_cached(
        "INSERT INTO runs (id, thread, turn, sandbox, status, head, opened, epoch, lane, secret, key,
                           fingerprint, created, updated, private, holder)
         VALUES (?, ?, ?, ?, ?, ?, ?, 0, ?, ?, ?, ?, ?, ?, ?, ?)",
    )?
    .execute(params![
        run.id.to_string(),
        thread,
        run.turn,
        sandbox,
        run.status.as_str(),
        run.head as i64,
        run.opened as i64,
        new.lane,
        run.secret.bytes(),
        key,
        fingerprint,
        run.created as i64,
        run.updated as i64,
        run.private,
        holder,
    ])?;
    let number = db.last_insert_rowid();
    queue::reschedule(db, number, schedule::on_enqueue())?;
    terms::add(db, number, terms)?;
    deliveries::add(db, &new.deliveries)?;
    append(db, number, &new.rows).map(|()| None)
}

/// Returns `None` if the lease from this claim has ended.
pub(super) fn commit(db: &Connection, claimed: Claimed, commit: &Commit) -> Result<Option<Committed>> {
    let Claimed { run, epoch, tries } = claimed;
    let mut fence =
        db.prepare_cached("SELECT number FROM runs WHERE id = ? AND epoch = ? AND holder IS NOT NULL")?;
    let Some(number) = fence.query_row(params![run.to_string(), epoch], |row| row.get(0)).optional()? else {
        return Ok(None);
    };
    if commit.unless_mail && inbox::unread(db, number)?.iter().any(|(id, _)| !commit.read.contains(id)) {
        return Ok(Some(Committed::MailWaits));
    }
    append(db, number, &commit.rows)?;
    deliveries::add(db, &commit.deliveries)?;
    if let Some(last) = commit.rows.last() {
        db.prepare_cached("UPDATE runs SET head = ? WHERE number = ?")?.execute([last.seq as i64, number])?;
    }
    for &id in &commit.read {
        inbox::mark_read(db, number, id)?;
    }
    if let Some(sealed) = &commit.checkpoint {
        let superseded = commit.supersedes.map(|position| row_key(number, position));
        db.prepare_cached("DELETE FROM checkpoints WHERE place = ?")?.execute([superseded])?;
        db.prepare_cached("INSERT OR IGNORE INTO checkpoints VALUES (?, ?)")?
            .execute(params![row_key(number, sealed.position), sealed.bytes])?;
    }
    if let Some(change) = &commit.transition {
        let at = change.at as i64;
        queue::reschedule(db, number, schedule::on_transition(change, tries))?;
        let (opened, lane) = change.opened.as_ref().map(|(seq, lane)| (*seq as i64, lane)).unzip();
        db.prepare_cached(
            "UPDATE runs SET status = ?1, updated = ?2, opened = coalesce(?3, opened), lane = coalesce(?4, lane),
                             holder = iif(?1 = 'running', holder, NULL), options = NULL, refusal = NULL, reason = ?6
             WHERE number = ?5",
        )?
        .execute(params![change.status.as_str(), at, opened, lane, number, change.reason.map(ParkReason::as_str)])?;
        db.prepare_cached(
            "UPDATE sandboxes SET used = ? WHERE id = (SELECT sandbox FROM runs WHERE number = ?)",
        )?
        .execute([at, number])?;
    }
    Ok(Some(Committed::Yes))
}

fn append(db: &Connection, number: i64, rows: &[Row]) -> Result<()> {
    let mut insert = db.prepare_cached("INSERT INTO journal VALUES (?, ?, ?, ?)")?;
    for row in rows {
        insert.execute(params![row_key(number, row.seq), row.body, row.hash.0, row.content])?;
    }
    Ok(())
}

pub(super) fn rows(db: &Connection, run: RunId, from: u64, until: u64) -> Result<Vec<Row>> {
    let Some(number) = number(db, run)? else { return Ok(Vec::new()) };
    let mut statement =
        db.prepare_cached("SELECT * FROM journal WHERE place BETWEEN ? AND ? ORDER BY place")?;
    let mut found = statement.query([row_key(number, from), row_key(number, until)])?;
    let (mut page, mut bytes) = (Vec::new(), 0);
    while page.len() < PAGE_ROWS_MAX
        && bytes < PAGE_BYTES_MAX
        && let Some(row) = found.next()?
    {
        let row = Row {
            seq: unsigned(row, 0)? & SEQ_MAX,
            body: row.get(1)?,
            hash: Hash(row.get(2)?),
            content: row.get(3)?,
        };
        bytes += row.bytes();
        page.push(row);
    }
    Ok(page)
}

pub(super) fn checkpoint(db: &Connection, run: RunId) -> Result<Option<SealedCheckpoint>> {
    let Some(number) = number(db, run)? else { return Ok(None) };
    db.prepare_cached("SELECT * FROM checkpoints WHERE place BETWEEN ? AND ? ORDER BY place DESC LIMIT 1")?
        .query_row(key_range(number), |row| {
            Ok(SealedCheckpoint { position: unsigned(row, 0)? & SEQ_MAX, bytes: row.get(1)? })
        })
        .optional()
}
