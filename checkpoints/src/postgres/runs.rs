//! The statements on runs, their journals and their checkpoints.

use deadpool_postgres::{GenericClient, Object};
use tokio_postgres::error::SqlState;
use turnhost_contracts::{RunId, RunStatus, ThreadId, record::Millis};

use super::{
    database::{Fault, Result},
    queue::{self, Claim},
    sandboxes,
    sql::{Values, bytes, execute, first, get, number, parse, query, signed},
};
use crate::{
    Commit, Committed, Created, Hash, IdKind, Idempotency, NewRun, Row, RunFilter, RunRow, RunSecret,
    SealedCheckpoint,
    store::{PAGE_BYTES_MAX, PAGE_ROWS_MAX},
};

/// The key of the run whose id is `$1`.
pub(super) const NUMBER: &str = "(SELECT number FROM runs WHERE id = $1)";

async fn select(db: &impl GenericClient, condition: &str, values: Values<'_>) -> Result<Vec<RunRow>> {
    let columns = "id, thread, turn, sandbox, status, head, opened, secret, private, key, fingerprint, options, \
                   refusal, created, updated";
    let read = |row: &tokio_postgres::Row| {
        let key = get::<Option<&[u8]>>(row, "key")?.map(|key| String::from_utf8_lossy(key).into_owned());
        Ok(RunRow {
            id: parse(row, "id")?,
            thread: parse(row, "thread")?,
            turn: number(row, "turn")?,
            sandbox: parse(row, "sandbox")?,
            status: RunStatus::from_name(get(row, "status")?).ok_or(Fault::Malformed)?,
            head: number(row, "head")?,
            opened: number(row, "opened")?,
            secret: RunSecret::new(bytes(row, "secret")?),
            private: get(row, "private")?,
            idempotency: key
                .zip(get(row, "fingerprint")?)
                .map(|(key, fingerprint)| Idempotency { key, fingerprint }),
            options: get(row, "options")?,
            refusal: get::<Option<&str>>(row, "refusal")?.and_then(|json| serde_json::from_str(json).ok()),
            created: number(row, "created")?,
            updated: number(row, "updated")?,
        })
    };
    query(db, &format!("SELECT {columns} FROM runs WHERE {condition}"), values)
        .await?
        .iter()
        .map(read)
        .collect()
}

pub(super) async fn list(db: &Object, filter: &RunFilter) -> Result<Vec<RunRow>> {
    match filter {
        RunFilter::Id(run) => select(db, "id = $1", &[&run.to_string()]).await,
        RunFilter::Key(key) => select(db, "key = $1", &[&key.as_bytes()]).await,
        RunFilter::Thread(thread) => {
            select(db, "thread = $1 ORDER BY turn DESC", &[&thread.to_string()]).await
        }
        RunFilter::Page { status, before, limit } => {
            let (before, limit) = (before.map(|run| run.to_string()), i64::from(*limit));
            let page = format!(
                "number < CASE WHEN $1::text IS NULL THEN {} ELSE {NUMBER} END ORDER BY number DESC LIMIT $2",
                i64::MAX
            );
            // A statement for each status, since one plan cannot suit both a rare status and a common one.
            let status = status.map(|status| format!("status = '{}' AND ", status.as_str()));
            select(db, &(status.unwrap_or_default() + &page), &[&before, &limit]).await
        }
    }
}

pub(super) async fn find(db: &Object, kind: IdKind, prefix: &str) -> Result<Vec<String>> {
    let (column, table) = match kind {
        IdKind::Run => ("id", "runs"),
        IdKind::Thread => ("thread", "runs"),
        IdKind::Sandbox => ("id", "sandboxes"),
    };
    let find = format!(
        "SELECT DISTINCT {column} AS id FROM {table} WHERE {column} BETWEEN $1 AND $1 || '~' ORDER BY 1 LIMIT 3"
    );
    // PostgreSQL's text cannot hold a NUL, and no id holds a space.
    query(db, &find, &[&prefix.replace('\0', " ")]).await?.iter().map(|row| get(row, "id")).collect()
}

/// Stores a run with epoch 0, or returns what prevents that.
pub(super) async fn create(mut db: Object, new: &NewRun, claim: Option<Claim>) -> Result<Option<Created>> {
    match insert(&mut db, new, claim).await {
        // A rival has committed since the checks, and this time they see it.
        Err(fault) if fault.is(&SqlState::UNIQUE_VIOLATION) => insert(&mut db, new, claim).await,
        result => result,
    }
}

async fn insert(db: &mut Object, new: &NewRun, claim: Option<Claim>) -> Result<Option<Created>> {
    let (run, db) = (&new.row, db.transaction().await?);
    let (key, fingerprint) =
        run.idempotency.as_ref().map(|named| (named.key.as_bytes(), &named.fingerprint)).unzip();
    let (id, thread, turn, sandbox) =
        (run.id.to_string(), run.thread.to_string(), i64::from(run.turn), run.sandbox.to_string());
    let rivals =
        "key = $1 OR (thread, turn) = ($2, $3) OR sandbox = $4 AND status IN ('queued', 'running', 'parked')
                  ORDER BY (key = $1) IS TRUE, thread = $2";
    match select(&db, rivals, &[&key, &thread, &turn, &sandbox]).await?.pop() {
        // The answer to an earlier attempt was lost.
        Some(rival) if rival.id == run.id => return Ok(None),
        Some(rival)
            if key.is_some() && rival.idempotency.as_ref().map(|named| named.key.as_bytes()) == key =>
        {
            return Ok(Some(Created::Repeated(rival.into())));
        }
        Some(rival) => return Ok(Some(Created::Blocked(rival.into()))),
        None => {}
    }
    if let Some(queue_max) = new.queue_max
        && queue::is_full(&db, queue_max).await?
    {
        return Ok(Some(Created::QueueFull));
    }
    match &new.sandbox {
        Some(sandbox) => sandboxes::add(&db, sandbox).await?,
        None if sandboxes::touch(&db, run.sandbox, run.created, false)
            .await?
            .is_some_and(|found| !found.stopped) => {}
        None => return Ok(Some(Created::NoSandbox)),
    }
    let add = "WITH added AS (
                   INSERT INTO runs (id, thread, turn, sandbox, status, head, opened, lane, secret, key, fingerprint,
                                     created, updated, private, holder, ticket, due)
                   VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, least($12, now_ms()))
                   RETURNING number
               ), appended AS (
                   INSERT INTO journal SELECT number, new.*
                   FROM added, unnest($17::bigint[], $18::text[], $19::bytea[], $20::text[]) AS new
               )
               SELECT pg_notify(current_schema(), 'work') WHERE $5 = 'queued'";
    let ((holder, ticket), rows) =
        (claim.map(|claim| (claim.holder, claim.ticket)).unzip(), Columns::of(&new.rows));
    let [head, opened, created, updated] = [run.head, run.opened, run.created, run.updated].map(signed);
    let (status, secret) = (run.status.as_str(), &run.secret.bytes()[..]);
    #[rustfmt::skip]
    execute(&db, add, &[
        &id, &thread, &turn, &sandbox, &status, &head, &opened, &new.lane, &secret, &key, &fingerprint,
        &created, &updated, &run.private, &holder, &ticket,
        &rows.seqs, &rows.bodies, &rows.hashes, &rows.contents,
    ]).await?;
    db.commit().await?;
    Ok(None)
}

/// Rows of the journal, as one array for each column.
struct Columns<'a> {
    seqs: Vec<i64>,
    bodies: Vec<&'a str>,
    hashes: Vec<&'a [u8]>,
    contents: Vec<Option<&'a str>>,
}

impl<'a> Columns<'a> {
    fn of(rows: &'a [Row]) -> Self {
        let fields =
            |row: &'a Row| (signed(row.seq), row.body.as_str(), &row.hash.0[..], row.content.as_deref());
        let (seqs, bodies, hashes, contents) = rows.iter().map(fields).collect();
        Self { seqs, bodies, hashes, contents }
    }
}

/// Makes the commit that follows `commits` others of the lease with this `epoch`, unless it is made already.
/// Returns `None` if that lease has ended, or if the database has lost one of those commits.
pub(super) async fn commit(
    db: &Object,
    run: RunId,
    epoch: i64,
    commits: i64,
    commit: &Commit,
) -> Result<Option<Committed>> {
    let (id, rows, change) = (run.to_string(), Columns::of(&commit.rows), commit.transition.as_ref());
    let (status, at) = change.map(|change| (change.status.as_str(), signed(change.at))).unzip();
    let (awaits, wait) =
        (change.map(|change| i64::from(change.awaits)), change.and_then(|change| change.wait_ms()));
    let (opened, lane) =
        change.and_then(|change| change.opened.as_ref()).map(|(seq, lane)| (signed(*seq), lane)).unzip();
    let (position, sealed) =
        commit.checkpoint.as_ref().map(|sealed| (signed(sealed.position), &sealed.bytes)).unzip();
    #[rustfmt::skip]
    let is_made = execute(db, include_str!("commit.sql"), &[
        &id, &epoch, &commits, &commit.read, &commit.unless_mail, &rows.seqs.last(),
        &status, &at, &awaits, &opened, &lane, &wait,
        &rows.seqs, &rows.bodies, &rows.hashes, &rows.contents,
        &position, &sealed, &commit.supersedes.map(signed),
    ]).await?;
    if is_made {
        return Ok(Some(Committed::Yes));
    }
    let why = "SELECT commits, unread FROM runs WHERE id = $1 AND epoch = $2";
    let Some(row) = first(db, why, &[&id, &epoch]).await? else { return Ok(None) };
    let has_mail = commit.unless_mail && number::<usize>(&row, "unread")? > commit.read.len();
    Ok(match get::<i64>(&row, "commits")? - commits {
        1 => Some(Committed::Yes),
        0 if has_mail && queue::is_held(db, run).await? => Some(Committed::MailWaits),
        _ => None,
    })
}

pub(super) async fn rows(db: &Object, run: RunId, from: u64, until: u64) -> Result<Vec<Row>> {
    let page = format!(
        "SELECT seq, body, hash, content FROM (
             SELECT *, sum(octet_length(body) + coalesce(octet_length(content), 0))
                       OVER (ORDER BY seq ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS before
             FROM journal WHERE run = {NUMBER} AND seq BETWEEN $2 AND $3 ORDER BY seq LIMIT {PAGE_ROWS_MAX}
         ) AS page WHERE coalesce(before, 0) < {PAGE_BYTES_MAX} ORDER BY seq"
    );
    let read = |row: &tokio_postgres::Row| {
        let (body, content) = (get(row, "body")?, get(row, "content")?);
        Ok(Row { seq: number(row, "seq")?, body, hash: Hash(bytes(row, "hash")?), content })
    };
    query(db, &page, &[&run.to_string(), &signed(from), &signed(until)]).await?.iter().map(read).collect()
}

pub(super) async fn checkpoint(db: &Object, run: RunId) -> Result<Option<SealedCheckpoint>> {
    let latest =
        format!("SELECT seq, sealed FROM checkpoints WHERE run = {NUMBER} ORDER BY seq DESC LIMIT 1");
    let Some(row) = first(db, &latest, &[&run.to_string()]).await? else { return Ok(None) };
    Ok(Some(SealedCheckpoint { position: number(&row, "seq")?, bytes: get(&row, "sealed")? }))
}

pub(super) async fn remove_thread(db: &Object, thread: ThreadId, before: Millis) -> Result<bool> {
    let remove = "DELETE FROM runs WHERE thread = $1 AND NOT EXISTS (
                      SELECT FROM runs WHERE thread = $1 AND (status IN ('queued', 'running', 'parked') OR updated >= $2)
                  )";
    execute(db, remove, &[&thread.to_string(), &signed(before)]).await
}
