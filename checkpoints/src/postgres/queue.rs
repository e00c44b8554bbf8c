//! The statements on who holds a run, and on when it is due.

use deadpool_postgres::{GenericClient, Object};
use turnhost_contracts::RunId;

use super::{
    database::Result,
    sql::{execute, first, get, parse, query},
};
use crate::{
    Request,
    store::{CRASHES_FORGIVEN, PAUSE_DOUBLINGS_MAX, PAUSE_FIRST_MS},
};

/// In whose name runs are claimed.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub(super) holder: i64,
    pub(super) ticket: i64,
}

/// The statement that frees the runs of hosts whose leases have expired, and lifts the pause that their
/// claims put on them.
pub(super) fn reap() -> String {
    format!(
        "WITH dead AS MATERIALIZED (
             SELECT id FROM holders WHERE expires <= now_ms() FOR UPDATE SKIP LOCKED
         ), freed AS (
             UPDATE runs SET holder = NULL,
                 due = CASE WHEN tries BETWEEN 1 AND {CRASHES_FORGIVEN} THEN least(created, now_ms()) ELSE due END
             WHERE holder = ANY (ARRAY(SELECT id FROM dead))
         )
         DELETE FROM holders WHERE id IN (SELECT id FROM dead)"
    )
}

pub(super) async fn is_held(db: &Object, run: RunId) -> Result<bool> {
    let held =
        "SELECT FROM runs JOIN holders ON holders.id = holder WHERE runs.id = $1 AND expires > now_ms()";
    execute(db, held, &[&run.to_string()]).await
}

/// Gives the new epoch, unless a live host holds the run.
pub(super) async fn claim(db: &Object, run: RunId, claim: Claim) -> Result<Option<i64>> {
    execute(db, &reap(), &[]).await?;
    let take = "UPDATE runs SET holder = $2, ticket = $3, epoch = epoch + 1, commits = 0
                WHERE id = $1 AND (holder IS NULL OR holder = $2 AND ticket = $3) RETURNING epoch";
    let taken = first(db, take, &[&run.to_string(), &claim.holder, &claim.ticket]).await?;
    taken.map(|row| get(&row, "epoch")).transpose()
}

/// It takes one step of the index for each lane, not for each run.
pub(super) async fn due_lanes(db: &Object) -> Result<Vec<String>> {
    execute(db, &reap(), &[]).await?;
    let lanes = "WITH RECURSIVE heads (lane, due) AS (
                     VALUES (''::text COLLATE \"C\", NULL::bigint)
                     UNION ALL
                     SELECT next.* FROM heads, LATERAL (
                         SELECT lane, due FROM runs WHERE due IS NOT NULL AND holder IS NULL AND lane > heads.lane
                         ORDER BY lane, due LIMIT 1
                     ) AS next
                 )
                 SELECT lane FROM heads WHERE due <= now_ms() ORDER BY due";
    query(db, lanes, &[]).await?.iter().map(|row| get(row, "lane")).collect()
}

pub(super) async fn claim_due(
    db: &Object,
    lane: &str,
    limit: u32,
    claim: Claim,
) -> Result<Vec<(RunId, i64)>> {
    let take = format!(
        "UPDATE runs SET holder = $3, ticket = $4, epoch = epoch + 1, commits = 0, tries = tries + 1,
                         due = now_ms() + ({PAUSE_FIRST_MS} << least(tries, {PAUSE_DOUBLINGS_MAX}))
         WHERE number = ANY (ARRAY(SELECT number FROM runs WHERE lane = $1 AND due <= now_ms() AND holder IS NULL
                                   ORDER BY due LIMIT $2 FOR UPDATE SKIP LOCKED))
         RETURNING id, epoch"
    );
    let taken = query(db, &take, &[&lane, &i64::from(limit), &claim.holder, &claim.ticket]).await?;
    taken.iter().map(|row| Ok((parse(row, "id")?, get(row, "epoch")?))).collect()
}

pub(super) async fn enqueue(db: &Object, run: RunId, request: Option<&Request>) -> Result<bool> {
    let (lane, options) = request.map(|request| (&request.lane, &request.options)).unzip();
    let queue =
        "UPDATE runs SET status = 'queued', updated = now_ms(), due = least(created, now_ms()), tries = 0,
                                 refusal = NULL, lane = coalesce($2, lane), options = coalesce($3, options)
                 WHERE id = $1 AND holder IS NULL AND status IN ('queued', 'running', 'parked')
                 RETURNING pg_notify(current_schema(), 'work')";
    execute(db, queue, &[&run.to_string(), &lane, &options]).await
}

/// Requests that arrive together may each find the last place free.
pub(super) async fn is_full(db: &impl GenericClient, queue_max: u32) -> Result<bool> {
    let full =
        "SELECT FROM (SELECT FROM runs WHERE status = 'queued' LIMIT $1) AS queued HAVING count(*) >= $1";
    execute(db, full, &[&i64::from(queue_max)]).await
}
