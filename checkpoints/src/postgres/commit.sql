-- One statement, so that it takes one round trip, and a host that stalls holds no lock. All else depends on
-- the update of the run, whose conditions are checked against its latest version once it is locked.
WITH given AS (
    SELECT $1::text AS id, $2::bigint AS epoch, $3::bigint AS commits, $4::bigint[] AS read,
           $5::boolean AS unless_mail, $6::bigint AS head
), schedule (keeps_due, delay, new_tries, new_awaits) AS (
    VALUES ($11::boolean, $12::bigint, $13::bigint, $14::bigint)
), fenced AS (
    UPDATE runs SET
        commits = runs.commits + 1,
        head    = coalesce(given.head, runs.head),
        unread  = unread - cardinality(given.read),
        -- A transition: $7 status, $8 at, $9 opened, $10 lane, $22 reason.
        status  = coalesce($7::text, status),
        reason  = CASE WHEN $7 IS NULL THEN reason ELSE $22::text END,
        updated = coalesce($8::bigint, updated),
        opened  = coalesce($9::bigint, opened),
        lane    = coalesce($10::text, lane),
        options = CASE WHEN $7 IS NULL THEN options END,
        refusal = CASE WHEN $7 IS NULL THEN refusal END,
        holder  = CASE WHEN $7 <> 'running' THEN NULL ELSE holder END,
        {SET_SCHEDULE}
    FROM given, schedule
    WHERE runs.id = given.id AND runs.epoch = given.epoch AND runs.commits = given.commits
      AND holder IN (SELECT id FROM holders WHERE expires > now_ms())
      AND (NOT given.unless_mail OR unread = cardinality(given.read))
    RETURNING number, sandbox
), appended AS (
    INSERT INTO journal
    SELECT number, new.* FROM fenced, unnest($15::bigint[], $16::text[], $17::bytea[], $18::text[]) AS new
), marked AS (
    UPDATE inbox SET unread = false, body = CASE WHEN key NOT LIKE 'input/%' THEN body END
    FROM fenced WHERE run = number AND id = ANY ($4)
), saved AS (
    -- A checkpoint: $19 position, $20 bytes, $21 the position that it supersedes.
    INSERT INTO checkpoints SELECT number, $19::bigint, $20::bytea FROM fenced WHERE $19 IS NOT NULL
    ON CONFLICT (run, seq) DO UPDATE SET sealed = excluded.sealed WHERE checkpoints.seq = $21::bigint
), superseded AS (
    DELETE FROM checkpoints USING fenced WHERE run = number AND seq = $21 AND seq <> $19
), used AS (
    UPDATE sandboxes SET used = $8 FROM fenced WHERE id = sandbox AND $8 IS NOT NULL
) {DELIVERIES}
SELECT CASE WHEN $7 = 'queued' THEN pg_notify(current_schema(), 'work') END FROM fenced
