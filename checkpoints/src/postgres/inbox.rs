//! The statements on the inbox.

use deadpool_postgres::{Object, Transaction};
use turnhost_contracts::{RunId, RunStatus};

use super::{
    fault::{Fault, Result},
    queue,
    sql::{NUMBER, execute, first, get, parse, query, unsigned},
};
use crate::{Mail, MailId, Posted, guard, schedule, unguard};

fn mail(row: &tokio_postgres::Row) -> Result<Mail> {
    unguard(get(row, "body")?).ok_or(Fault::Malformed)
}

/// Locks the row of `run`, which orders a write against the commit that stops the run, and against other mail.
pub(super) async fn lock_run(db: &Transaction<'_>, run: RunId) -> Result<Option<tokio_postgres::Row>> {
    let lock = "SELECT number, epoch, status, awaits FROM runs WHERE id = $1 FOR NO KEY UPDATE";
    first(db, lock, &[&run.to_string()]).await
}

pub(super) fn is_finished(run: &tokio_postgres::Row) -> Result<bool> {
    Ok(RunStatus::from_name(get(run, "status")?).ok_or(Fault::Malformed)?.is_finished())
}

/// `nonce` tells a repeated attempt from more input with the same words.
pub(super) async fn post(mut db: Object, run: RunId, new: &Mail, nonce: i64) -> Result<Posted> {
    let db = db.transaction().await?;
    let Some(row) = lock_run(&db, run).await? else { return Ok(Posted::Finished) };
    let posted = post_to_locked(&db, &row, new, nonce).await?;
    db.commit().await?;
    Ok(posted)
}

/// `row` is what [`lock_run`] gave.
pub(super) async fn post_to_locked(
    db: &Transaction<'_>,
    row: &tokio_postgres::Row,
    new: &Mail,
    nonce: i64,
) -> Result<Posted> {
    let key = new.key().unwrap_or_else(|| format!("input/{nonce}"));
    let number: i64 = get(row, "number")?;
    if let Some(earlier) =
        first(db, "SELECT body FROM inbox WHERE run = $1 AND key = $2", &[&number, &key]).await?
    {
        return if new.key().is_some() { mail(&earlier).map(Posted::Preceded) } else { Ok(Posted::Accepted) };
    }
    if is_finished(row)? {
        return Ok(Posted::Finished);
    }
    let add = "WITH added AS (INSERT INTO inbox (run, key, body) VALUES ($1, $2, $3))
               UPDATE runs SET unread = unread + 1 WHERE number = $1
               RETURNING pg_notify(current_schema(), CASE WHEN holder IS NULL THEN 'work' ELSE 'mail' END)";
    execute(db, add, &[&number, &key, &guard(new)]).await?;
    if new.is_answer() {
        queue::reschedule(db, &[(row, schedule::on_answer(unsigned(row, "awaits")?))]).await?;
    }
    Ok(Posted::Accepted)
}

pub(super) async fn unread(db: &Object, run: RunId) -> Result<Vec<(MailId, Mail)>> {
    let unread = format!("SELECT id, body FROM inbox WHERE run = {NUMBER} AND unread ORDER BY id");
    query(db, &unread, &[&run.to_string()])
        .await?
        .iter()
        .map(|row| Ok((get(row, "id")?, mail(row)?)))
        .collect()
}

pub(super) async fn held_with_mail(db: &Object, holder: i64) -> Result<Vec<RunId>> {
    let held = query(db, "SELECT id FROM runs WHERE holder = $1 AND unread > 0", &[&holder]).await?;
    held.iter().map(|row| parse(row, "id")).collect()
}
