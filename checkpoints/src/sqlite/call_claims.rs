//! The statements on claims on deferred calls.

use rusqlite::{Connection, Result, params};
use turnhost_contracts::RunId;

use super::{inbox, sql::NOW};
use crate::{CallClaim, CallClaimed, Mail, mail::result_key};

pub(super) fn claim(db: &Connection, run: RunId, claim: &CallClaim) -> Result<CallClaimed> {
    let CallClaim { call, name, duration_ms, replay_safe } = claim;
    if inbox::has_key(db, run, &result_key(*call))? {
        return Ok(CallClaimed::Answered);
    }
    let mut unfinished =
        db.prepare_cached("SELECT 1 FROM runs WHERE id = ? AND status IN ('queued', 'running', 'parked')")?;
    if !unfinished.exists([run.to_string()])? || inbox::has_cancel(db, run)? {
        return Ok(CallClaimed::Finished);
    }
    let written = db
        .prepare_cached(&format!(
            "INSERT INTO call_claims VALUES (?, ?, ?, {NOW} + ?, ?)
             ON CONFLICT DO UPDATE SET name = excluded.name, expires = excluded.expires
             WHERE name = excluded.name OR replay_safe AND expires <= {NOW}"
        ))?
        .execute(params![run.to_string(), call.as_str(), name, duration_ms, replay_safe])?;
    Ok(if written == 0 { CallClaimed::Taken } else { CallClaimed::Yes })
}

pub(super) fn any_expired(db: &Connection) -> Result<bool> {
    db.prepare_cached(&format!("SELECT 1 FROM call_claims WHERE expires <= {NOW}"))?.exists([])
}

pub(super) fn expire(db: &Connection) -> Result<()> {
    let expired: Vec<(String, String, bool)> = db
        .prepare_cached(&format!(
            "DELETE FROM call_claims WHERE expires <= {NOW} RETURNING run, call, replay_safe"
        ))?
        .query_map([], |row| row.try_into())?
        .collect::<Result<_>>()?;
    for (run, call, replay_safe) in expired {
        // A damaged row is only removed, so that it holds up no other.
        if let (Ok(run), Ok(call), false) = (run.parse(), call.parse(), replay_safe) {
            inbox::post(db, run, &Mail::expired_claim(call))?;
        }
    }
    Ok(())
}
