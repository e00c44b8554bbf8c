//! The statements on claims on deferred calls. Each write holds the lock on the run's row, as mail does.

use deadpool_postgres::Object;
use turnhost_contracts::{CallId, RunId};

use super::{
    fault::Result,
    inbox,
    sql::{NUMBER, execute, first, get, parse, query},
};
use crate::{
    CallClaim, CallClaimed, Mail,
    mail::{CANCEL_KEY, result_key},
};

pub(super) async fn claim(mut db: Object, run: RunId, claim: &CallClaim) -> Result<CallClaimed> {
    let CallClaim { call, name, duration_ms, replay_safe } = claim;
    let db = db.transaction().await?;
    let Some(row) = inbox::lock_run(&db, run).await? else { return Ok(CallClaimed::Finished) };
    let run = run.to_string();
    let has_key = format!("SELECT FROM inbox WHERE run = {NUMBER} AND key = $2");
    if execute(&db, &has_key, &[&run, &result_key(*call)]).await? {
        return Ok(CallClaimed::Answered);
    }
    if inbox::is_finished(&row)? || execute(&db, &has_key, &[&run, &CANCEL_KEY]).await? {
        return Ok(CallClaimed::Finished);
    }
    let write = "INSERT INTO call_claims AS held VALUES ($1, $2, $3, now_ms() + $4, $5)
                 ON CONFLICT (run, call) DO UPDATE SET name = excluded.name, expires = excluded.expires
                 WHERE held.name = excluded.name OR held.replay_safe AND held.expires <= now_ms()";
    let is_written =
        execute(&db, write, &[&run, &call.as_str(), name, &i64::from(*duration_ms), replay_safe]).await?;
    db.commit().await?;
    Ok(if is_written { CallClaimed::Yes } else { CallClaimed::Taken })
}

/// A damaged row is left out.
pub(super) async fn expired(db: &Object) -> Result<Vec<(RunId, CallId)>> {
    let rows = query(db, "SELECT run, call FROM call_claims WHERE expires <= (SELECT now_ms())", &[]).await?;
    Ok(rows.iter().filter_map(|row| parse(row, "run").ok().zip(parse(row, "call").ok())).collect())
}

/// Does nothing if the claim has been renewed or removed since [`expired`] gave it.
pub(super) async fn expire(mut db: Object, run: RunId, call: CallId) -> Result<()> {
    let db = db.transaction().await?;
    let locked = inbox::lock_run(&db, run).await?;
    let remove =
        "DELETE FROM call_claims WHERE run = $1 AND call = $2 AND expires <= now_ms() RETURNING replay_safe";
    let removed = first(&db, remove, &[&run.to_string(), &call.as_str()]).await?;
    if let Some((row, claim)) = locked.zip(removed)
        && !get::<bool>(&claim, "replay_safe")?
    {
        inbox::post_to_locked(&db, &row, &Mail::expired_claim(call), 0).await?;
    }
    Ok(db.commit().await?)
}
