-- One statement, so that it takes one round trip, and a host that stalls holds no lock. All else hangs on
-- the update of the run, whose conditions are judged on its latest version once it is locked.
WITH given AS (
    SELECT $1::text AS id, $2::bigint AS epoch, $3::bigint AS commits, $4::bigint[] AS read,
           $5::boolean AS unless_mail, $6::bigint AS head
), fenced AS (
    UPDATE runs SET
        commits = runs.commits + 1,
        head    = coalesce(given.head, runs.head),
        unread  = unread - cardinality(given.read),
        -- A transition: $7 status, $8 at, $9 awaits, $10 opened, $11 lane, $12 wait.
        status  = coalesce($7::text, status),
        updated = coalesce($8::bigint, updated),
        awaits  = coalesce($9::bigint, awaits),
        opened  = coalesce($10::bigint, opened),
        lane    = coalesce($11::text, lane),
        options = CASE WHEN $7 IS NULL THEN options END,
        refusal = CASE WHEN $7 IS NULL THEN refusal END,
        holder  = CASE WHEN $7 <> 'running' THEN NULL ELSE holder END,
        tries   = CASE WHEN $7 <> 'running' THEN 0 ELSE tries END,
        due     = CASE WHEN $7 IS NULL OR $7 = 'running' AND tries > 0 THEN due
                       WHEN $7 IN ('running', 'queued') THEN least(created, now_ms())
                       WHEN $7 = 'parked' THEN now_ms() + $12::bigint END
    FROM given
    WHERE runs.id = given.id AND runs.epoch = given.epoch AND runs.commits = given.commits
      AND holder IN (SELECT id FROM holders WHERE expires > now_ms())
      AND (NOT given.unless_mail OR unread = cardinality(given.read))
    RETURNING number, sandbox
), appended AS (
    INSERT INTO journal
    SELECT number, new.* FROM fenced, unnest($13::bigint[], $14::text[], $15::bytea[], $16::text[]) AS new
), marked AS (
    UPDATE inbox SET unread = false, body = CASE WHEN key NOT LIKE 'input/%' THEN body END
    FROM fenced WHERE run = number AND id = ANY ($4)
), kept AS (
    -- A checkpoint: $17 position, $18 bytes, $19 the position that it supersedes.
    INSERT INTO checkpoints SELECT number, $17::bigint, $18::bytea FROM fenced WHERE $17 IS NOT NULL
    ON CONFLICT (run, seq) DO UPDATE SET sealed = excluded.sealed WHERE checkpoints.seq = $19::bigint
), superseded AS (
    DELETE FROM checkpoints USING fenced WHERE run = number AND seq = $19 AND seq <> $17
), used AS (
    UPDATE sandboxes SET used = $8 FROM fenced WHERE id = sandbox AND $8 IS NOT NULL
)
SELECT CASE WHEN $7 = 'queued' THEN pg_notify(current_schema(), 'work') END FROM fenced
