-- Times are milliseconds since the Unix epoch. `expires` and `due` are on this clock, and on no host's.
CREATE FUNCTION now_ms() RETURNS bigint LANGUAGE sql STABLE
    AS 'SELECT (extract(epoch FROM now()) * 1000)::bigint';

-- A host that drives runs. One heartbeat renews all of its leases.
CREATE TABLE holders (
    id      bigint PRIMARY KEY,
    expires bigint NOT NULL
);

CREATE TABLE runs (
    number      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id          text COLLATE "C" NOT NULL UNIQUE,
    thread      text COLLATE "C" NOT NULL,
    turn        bigint NOT NULL,
    sandbox     text COLLATE "C" NOT NULL,
    status      text NOT NULL,
    head        bigint NOT NULL,
    opened      bigint NOT NULL,
    epoch       bigint NOT NULL DEFAULT 0,
    holder      bigint REFERENCES holders ON DELETE SET NULL,
    -- The holder's name for its claim, and its commits since. With them, a request whose answer was lost
    -- can be repeated or undone.
    ticket      bigint,
    commits     bigint NOT NULL DEFAULT 0,
    lane        text COLLATE "C" NOT NULL,
    -- From when a scheduler should take it, and how often one has since it last stopped.
    due         bigint,
    tries       integer NOT NULL DEFAULT 0,
    -- The decisions that it is parked for, and its unread mail.
    awaits      bigint NOT NULL DEFAULT 0,
    unread      bigint NOT NULL DEFAULT 0,
    options     text,
    refusal     text,
    secret      bytea NOT NULL,
    key         bytea UNIQUE,
    fingerprint text,
    created     bigint NOT NULL,
    updated     bigint NOT NULL,
    private     text NOT NULL,
    UNIQUE (thread, turn)
) WITH (fillfactor = 70);
CREATE INDEX runs_by_status ON runs (status, number);
CREATE UNIQUE INDEX runs_by_sandbox ON runs (sandbox) WHERE status IN ('queued', 'running', 'parked');
CREATE INDEX held ON runs (holder, unread) WHERE holder IS NOT NULL;
CREATE INDEX waiting ON runs (lane, due) WHERE due IS NOT NULL AND holder IS NULL;

-- JSON is kept as text, because the chain covers its exact bytes.
CREATE TABLE journal (
    run     bigint NOT NULL REFERENCES runs ON DELETE CASCADE,
    seq     bigint NOT NULL,
    body    text NOT NULL,
    hash    bytea NOT NULL,
    content text,
    PRIMARY KEY (run, seq)
);

CREATE TABLE checkpoints (
    run    bigint NOT NULL REFERENCES runs ON DELETE CASCADE,
    seq    bigint NOT NULL,
    sealed bytea NOT NULL,
    PRIMARY KEY (run, seq)
);

-- Mail stays once it is read, so that a repeat can be told from news. Input then loses its body.
CREATE TABLE inbox (
    id     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    run    bigint NOT NULL REFERENCES runs ON DELETE CASCADE,
    key    text NOT NULL,
    unread boolean NOT NULL DEFAULT true,
    body   text,
    UNIQUE (run, key)
);

CREATE TABLE sandboxes (
    number  bigint GENERATED ALWAYS AS IDENTITY,
    id      text COLLATE "C" PRIMARY KEY,
    kind    text NOT NULL,
    stopped boolean NOT NULL,
    created bigint NOT NULL,
    used    bigint NOT NULL,
    body    text NOT NULL
);
