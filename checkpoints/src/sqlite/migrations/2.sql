-- Store format 2. docs/storage.md describes it.

-- Snapshots.

-- `spared` is the number of the last sweep that must leave the blob.
CREATE TABLE blobs (
    hash   BLOB PRIMARY KEY,
    spared INTEGER NOT NULL,
    data   BLOB NOT NULL
) STRICT;

-- A row with no root says that its workspace has changed, and cannot be captured.
CREATE TABLE snapshots (
    number    INTEGER PRIMARY KEY,
    run       TEXT,
    sandbox   TEXT NOT NULL,
    workspace TEXT,
    copy      INTEGER NOT NULL,
    root      BLOB,
    left_out  BLOB
) STRICT;
CREATE INDEX snapshots_by_workspace ON snapshots (workspace) WHERE workspace IS NOT NULL;

-- One row: how many sweeps of blobs have begun, and whether the last has yet to end.
CREATE TABLE sweeps (
    count  INTEGER NOT NULL,
    active INTEGER NOT NULL
) STRICT;
INSERT INTO sweeps VALUES (0, false);


-- Deferred calls.

-- A claim stays until it expires, whatever becomes of its call and its run.
CREATE TABLE call_claims (
    run         TEXT NOT NULL,
    call        TEXT NOT NULL,
    name        TEXT NOT NULL,
    expires     INTEGER NOT NULL,
    replay_safe INTEGER NOT NULL,
    PRIMARY KEY (run, call)
) STRICT, WITHOUT ROWID;
CREATE INDEX call_claims_by_expiry ON call_claims (expires);


-- Finding runs. The upgrade fills `reason` and `terms` from the journals.
-- `reason` is why the run last parked, and counts only while it is parked.
ALTER TABLE runs ADD COLUMN reason TEXT;
CREATE INDEX runs_by_reason ON runs (status, reason) WHERE reason IS NOT NULL;

-- A term is the start of a digest of a thread, an idempotency key, a label or a word of the prompt.
CREATE TABLE terms (
    term INTEGER NOT NULL,
    run  INTEGER NOT NULL,
    PRIMARY KEY (term, run)
) STRICT, WITHOUT ROWID;
CREATE INDEX terms_by_run ON terms (run);


-- Webhooks. A delivery stays until it is accepted. A new one is due at once, behind those that are overdue.
CREATE TABLE deliveries (
    number   INTEGER PRIMARY KEY AUTOINCREMENT,
    webhook  TEXT NOT NULL,
    id       TEXT NOT NULL,
    created  INTEGER NOT NULL,
    due      INTEGER NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0,
    body     TEXT NOT NULL
) STRICT;
CREATE INDEX due_deliveries ON deliveries (webhook, due);
