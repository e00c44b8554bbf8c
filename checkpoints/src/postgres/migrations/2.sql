-- Store format 2. docs/storage.md describes it.

-- Snapshots.

-- `spared` is the number of the last sweep that must leave the blob. The host has compressed `data`.
CREATE TABLE blobs (
    hash   bytea PRIMARY KEY,
    spared bigint NOT NULL,
    data   bytea NOT NULL
);
ALTER TABLE blobs ALTER data SET STORAGE EXTERNAL;

-- A row with no root says that its workspace has changed, and cannot be captured.
CREATE TABLE snapshots (
    number    bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    run       text COLLATE "C",
    sandbox   text COLLATE "C" NOT NULL,
    workspace text COLLATE "C",
    copy      bigint NOT NULL,
    root      bytea,
    left_out  bytea
);
CREATE INDEX snapshots_by_workspace ON snapshots (workspace, number) WHERE workspace IS NOT NULL;

-- One row: how many sweeps of blobs have begun, and whether the last has yet to end.
CREATE TABLE sweeps (
    count  bigint NOT NULL,
    active boolean NOT NULL
);
INSERT INTO sweeps VALUES (0, false);


-- Deferred calls.

-- A claim stays until it expires, whatever becomes of its call and its run.
CREATE TABLE call_claims (
    run         text NOT NULL,
    call        text NOT NULL,
    name        text NOT NULL,
    expires     bigint NOT NULL,
    replay_safe boolean NOT NULL,
    PRIMARY KEY (run, call)
);
CREATE INDEX call_claims_by_expiry ON call_claims (expires);


-- Finding runs. The upgrade fills `reason` and `terms` from the journals.
-- `reason` is why the run last parked, and counts only while it is parked.
ALTER TABLE runs ADD COLUMN reason text;
CREATE INDEX runs_by_reason ON runs (status, reason, number) WHERE reason IS NOT NULL;

-- A term is the start of a digest of a thread, an idempotency key, a label or a word of the prompt.
CREATE TABLE terms (
    term bigint NOT NULL,
    run  bigint NOT NULL REFERENCES runs ON DELETE CASCADE,
    PRIMARY KEY (term, run)
);
-- It serves removals. A hash has no order, so the planner cannot choose to search by walking it.
CREATE INDEX terms_by_run ON terms USING hash (run);


-- Webhooks. A delivery stays until it is accepted. A new one is due at once, behind those that are overdue.
CREATE TABLE deliveries (
    number   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    webhook  text COLLATE "C" NOT NULL,
    id       text NOT NULL,
    created  bigint NOT NULL DEFAULT now_ms(),
    due      bigint NOT NULL DEFAULT now_ms(),
    attempts bigint NOT NULL DEFAULT 0,
    body     text NOT NULL
);
CREATE INDEX due_deliveries ON deliveries (webhook, due, number);
