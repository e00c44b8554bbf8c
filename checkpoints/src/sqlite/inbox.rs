//! The statements on the inbox.

use rusqlite::{Connection, OptionalExtension, Result, params, types::FromSqlError};
use turnhost_contracts::{RunId, RunStatus};

use super::{queue, sql::parse};
use crate::{Mail, MailId, Posted, guard, mail::CANCEL_KEY, schedule, unguard};

fn mail(body: String) -> Result<Mail> {
    unguard(&body).ok_or_else(|| FromSqlError::Other("mail does not match its checksum".into()).into())
}

pub(super) fn post(db: &Connection, run: RunId, new: &Mail) -> Result<Posted> {
    let mut find = db.prepare_cached("SELECT number, status, awaits FROM runs WHERE id = ?")?;
    let found = find.query_row([run.to_string()], |row| <(i64, String, u32)>::try_from(row)).optional()?;
    let Some((number, status, awaits)) = found else { return Ok(Posted::Finished) };
    let key = new.key();
    let mut earlier = db.prepare_cached("SELECT body FROM inbox WHERE run = ? AND key = ?")?;
    if let Some(earlier) = earlier.query_row(params![number, key], |row| mail(row.get(0)?)).optional()? {
        return Ok(Posted::Preceded(earlier));
    }
    if RunStatus::from_name(&status).ok_or(FromSqlError::InvalidType)?.is_finished() {
        return Ok(Posted::Finished);
    }
    db.prepare_cached("INSERT INTO inbox (run, key, unread, body) VALUES (?, ?, 1, ?)")?.execute(params![
        number,
        key,
        guard(new)
    ])?;
    db.prepare_cached("UPDATE runs SET unread = unread + 1 WHERE number = ?")?.execute([number])?;
    if new.is_answer() {
        queue::reschedule(db, number, schedule::on_answer(awaits))?;
    }
    Ok(Posted::Accepted)
}

pub(super) fn unread(db: &Connection, number: i64) -> Result<Vec<(MailId, Mail)>> {
    db.prepare_cached("SELECT id, body FROM inbox WHERE run = ? AND unread ORDER BY id")?
        .query_map([number], |row| Ok((row.get(0)?, mail(row.get(1)?)?)))?
        .collect()
}

pub(super) fn mark_read(db: &Connection, number: i64, id: MailId) -> Result<()> {
    db.prepare_cached("UPDATE runs SET unread = unread - 1 WHERE number = ?")?.execute([number])?;
    db.prepare_cached("DELETE FROM inbox WHERE id = ? AND key IS NULL")?.execute([id])?;
    db.prepare_cached("UPDATE inbox SET unread = 0 WHERE id = ?")?.execute([id]).map(drop)
}

/// Whether someone has asked to cancel `run`, even if its driver has read that already.
pub(super) fn has_cancel(db: &Connection, run: RunId) -> Result<bool> {
    has_key(db, run, CANCEL_KEY)
}

/// Whether `run` has had mail with this key, read or not.
pub(super) fn has_key(db: &Connection, run: RunId, key: &str) -> Result<bool> {
    db.prepare_cached("SELECT 1 FROM inbox JOIN runs ON number = run WHERE runs.id = ? AND inbox.key = ?")?
        .exists([&run.to_string(), key])
}

pub(super) fn held_with_mail(db: &Connection, holder: i64) -> Result<Vec<RunId>> {
    db.prepare_cached("SELECT id FROM runs WHERE holder = ? AND unread > 0")?
        .query_map([holder], |row| parse(row.get(0)?))?
        .collect()
}
