//! The statements on runs, their journals and their checkpoints.

use std::sync::{LazyLock, atomic::Ordering};

use deadpool_postgres::{GenericClient, Object};
use tokio_postgres::{error::SqlState, types::ToSql};
use turnhost_contracts::{ParkReason, RunId, RunStatus, ThreadId, record::Millis};

use super::{
    deliveries,
    fault::{Fault, Result},
    queue::{self, Claim, SET_SCHEDULE},
    sandboxes,
    sql::{NUMBER, Values, bytes, execute, first, get, parse, query, signed, unsigned},
};
use crate::{
    Commit, Committed, Created, Dialect, Hash, IdKind, Idempotency, Lease, NewRun, Row, RunFilter, RunRow,
    RunSecret, SealedCheckpoint, schedule,
    store::{PAGE_BYTES_MAX, PAGE_ROWS_MAX},
};

async fn select(db: &impl GenericClient, condition: &str, values: Values<'_>) -> Result<Vec<RunRow>> {
    let columns = "id, thread, turn, sandbox, status, head, opened, secret, private, key, fingerprint, options, \
                   refusal, created, updated";
    let read = |row: &tokio_postgres::Row| {
        let key = get::<Option<&[u8]>>(row, "key")?.map(|key| String::from_utf8_lossy(key).into_owned());
        Ok(RunRow {
            id: parse(row, "id")?,
            thread: parse(row, "thread")?,
            turn: unsigned(row, "turn")?,
            sandbox: parse(row, "sandbox")?,
            status: RunStatus::from_name(get(row, "status")?).ok_or(Fault::Malformed)?,
            head: unsigned(row, "head")?,
            opened: unsigned(row, "opened")?,
            secret: RunSecret::new(bytes(row, "secret")?),
            private: get(row, "private")?,
            idempotency: key
                .zip(get(row, "fingerprint")?)
                .map(|(key, fingerprint)| Idempotency { key, fingerprint }),
            options: get(row, "options")?,
            refusal: get::<Option<&str>>(row, "refusal")?.and_then(|json| serde_json::from_str(json).ok()),
            created: unsigned(row, "created")?,
            updated: unsigned(row, "updated")?,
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
        RunFilter::Page(search) => {
            let (before, limit) = (search.before.map(|run| run.to_string()), i64::from(search.limit));
            let mut values: Vec<&(dyn ToSql + Sync)> = vec![&before, &limit];
            values.extend(search.terms.iter().map(|term| &term.0 as &(dyn ToSql + Sync)));
            select(db, &search.condition(Dialect::Postgres), &values).await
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
pub(super) async fn create(
    mut db: Object,
    new: &NewRun,
    terms: &[i64],
    claim: Option<Claim>,
) -> Result<Option<Created>> {
    match insert(&mut db, new, terms, claim).await {
        // A rival has committed since the checks, and this time they see it.
        Err(fault) if fault.is(&SqlState::UNIQUE_VIOLATION) => insert(&mut db, new, terms, claim).await,
        result => result,
    }
}

async fn insert(
    db: &mut Object,
    new: &NewRun,
    terms: &[i64],
    claim: Option<Claim>,
) -> Result<Option<Created>> {
    let run = &new.row;
    let db = db.transaction().await?;
    let (key, fingerprint) =
        run.idempotency.as_ref().map(|named| (named.key.as_bytes(), &named.fingerprint)).unzip();
    let [id, thread, sandbox] = [run.id.to_string(), run.thread.to_string(), run.sandbox.to_string()];
    let turn = i64::from(run.turn);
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
                                     created, updated, private, holder, ticket)
                   VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16)
                   RETURNING number, epoch
               ), appended AS (
                   INSERT INTO journal SELECT number, new.*
                   FROM added, unnest($17::bigint[], $18::text[], $19::bytea[], $20::text[]) AS new
               ), indexed AS (
                   INSERT INTO terms SELECT unnest($21::bigint[]), number FROM added
               )
               SELECT number, epoch, CASE WHEN $5 = 'queued' THEN pg_notify(current_schema(), 'work') END FROM added";
    let (holder, ticket) = claim.map(|claim| (claim.holder, claim.ticket)).unzip();
    let rows = Columns::of(&new.rows);
    let [head, opened, created, updated] = [run.head, run.opened, run.created, run.updated].map(signed);
    let status = run.status.as_str();
    let secret = &run.secret.bytes()[..];
    #[rustfmt::skip]
    let added = first(&db, add, &[
        &id, &thread, &turn, &sandbox, &status, &head, &opened, &new.lane, &secret, &key, &fingerprint,
        &created, &updated, &run.private, &holder, &ticket,
        &rows.seqs, &rows.bodies, &rows.hashes, &rows.contents, &terms,
    ]).await?.ok_or(Fault::Malformed)?;
    queue::reschedule(&db, &[(&added, schedule::on_enqueue())]).await?;
    if !new.deliveries.is_empty() {
        let (webhooks, ids, bodies) = deliveries::columns(&new.deliveries);
        execute(&db, &deliveries::insert(1), &[&webhooks, &ids, &bodies]).await?;
    }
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

/// Only a commit that has deliveries pays for the part that adds them.
fn commit_statement(deliveries: &str) -> String {
    include_str!("commit.sql").replace("{SET_SCHEDULE}", SET_SCHEDULE).replace("{DELIVERIES}", deliveries)
}

/// Makes the next commit of `lease`, unless an earlier attempt has. Returns `None` if the lease has ended, or if
/// the database has lost one of its commits.
pub(super) async fn commit(db: &Object, lease: &Lease, commit: &Commit) -> Result<Option<Committed>> {
    static PLAIN: LazyLock<String> = LazyLock::new(|| commit_statement(""));
    let Lease { run, epoch, tries, .. } = *lease;
    let id = run.to_string();
    let commits = lease.commits.load(Ordering::Relaxed);
    let rows = Columns::of(&commit.rows);
    let change = commit.transition.as_ref();
    let (status, at) = change.map(|change| (change.status.as_str(), signed(change.at))).unzip();
    let reason = change.and_then(|change| change.reason).map(ParkReason::as_str);
    let reschedule = change.map(|change| schedule::on_transition(change, tries)).unwrap_or_default();
    let (keeps_due, delay, tries, awaits) = queue::schedule_columns(reschedule);
    let (opened, lane) =
        change.and_then(|change| change.opened.as_ref()).map(|(seq, lane)| (signed(*seq), lane)).unzip();
    let (position, sealed) =
        commit.checkpoint.as_ref().map(|sealed| (signed(sealed.position), &sealed.bytes)).unzip();
    let (head, supersedes) = (rows.seqs.last(), commit.supersedes.map(signed));
    #[rustfmt::skip]
    let values: Values<'_> = &[
        &id, &epoch, &commits, &commit.read, &commit.unless_mail, &head,
        &status, &at, &opened, &lane,
        &keeps_due, &delay, &tries, &awaits,
        &rows.seqs, &rows.bodies, &rows.hashes, &rows.contents,
        &position, &sealed, &supersedes,
        &reason,
    ];
    let is_made = if commit.deliveries.is_empty() {
        execute(db, &PLAIN, values).await?
    } else {
        let insert = format!(
            ", announced AS ({} WHERE EXISTS (SELECT FROM fenced))",
            deliveries::insert(values.len() + 1)
        );
        let (webhooks, ids, bodies) = deliveries::columns(&commit.deliveries);
        execute(db, &commit_statement(&insert), &[values, &[&webhooks, &ids, &bodies]].concat()).await?
    };
    if is_made {
        return Ok(Some(Committed::Yes));
    }
    let why = "SELECT commits, unread FROM runs WHERE id = $1 AND epoch = $2";
    let Some(row) = first(db, why, &[&id, &epoch]).await? else { return Ok(None) };
    let has_mail = commit.unless_mail && unsigned::<usize>(&row, "unread")? > commit.read.len();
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
        Ok(Row { seq: unsigned(row, "seq")?, body, hash: Hash(bytes(row, "hash")?), content })
    };
    query(db, &page, &[&run.to_string(), &signed(from), &signed(until)]).await?.iter().map(read).collect()
}

pub(super) async fn checkpoint(db: &Object, run: RunId) -> Result<Option<SealedCheckpoint>> {
    let latest =
        format!("SELECT seq, sealed FROM checkpoints WHERE run = {NUMBER} ORDER BY seq DESC LIMIT 1");
    let Some(row) = first(db, &latest, &[&run.to_string()]).await? else { return Ok(None) };
    Ok(Some(SealedCheckpoint { position: unsigned(&row, "seq")?, bytes: get(&row, "sealed")? }))
}

pub(super) async fn remove_thread(db: &Object, thread: ThreadId, before: Millis) -> Result<bool> {
    let remove = "DELETE FROM runs WHERE thread = $1 AND NOT EXISTS (
                      SELECT FROM runs WHERE thread = $1 AND (status IN ('queued', 'running', 'parked') OR updated >= $2)
                  )";
    execute(db, remove, &[&thread.to_string(), &signed(before)]).await
}
