-- Times are milliseconds since the Unix epoch. Columns marked JSON hold a type of dibs.model.
-- The scripts are in SQLite's dialect. dibs.store.postgres translates the types for PostgreSQL.

CREATE TABLE site (
    epoch INTEGER NOT NULL,   -- rises each time a server takes the store over
    last_id INTEGER NOT NULL  -- ids are never reused, whatever is pruned
);
INSERT INTO site VALUES (0, 0);

-- Apart from `site`, whose row a frozen leader may keep locked.
CREATE TABLE leadership (
    epoch INTEGER NOT NULL,
    server TEXT NOT NULL,
    ends_at INTEGER NOT NULL  -- on the database's clock
);
INSERT INTO leadership VALUES (0, '', 0);

CREATE TABLE servers (
    id TEXT PRIMARY KEY,
    server BLOB NOT NULL  -- JSON
);

CREATE TABLE secrets (
    name TEXT PRIMARY KEY,
    secret BLOB NOT NULL
);

CREATE TABLE tokens (
    id TEXT PRIMARY KEY,
    created_at INTEGER NOT NULL,
    token BLOB NOT NULL  -- JSON
);

CREATE TABLE notices (
    id INTEGER PRIMARY KEY,
    owner TEXT NOT NULL,
    notice TEXT NOT NULL
);

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    state TEXT NOT NULL,
    submitted_at INTEGER NOT NULL,
    started_at INTEGER,
    ended_at INTEGER,
    waiting INTEGER NOT NULL DEFAULT 0,
    queued INTEGER NOT NULL DEFAULT 0,
    running INTEGER NOT NULL DEFAULT 0,
    succeeded INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0,
    cancelled INTEGER NOT NULL DEFAULT 0,
    preparing INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX live_jobs ON jobs (id) WHERE ended_at IS NULL;

CREATE TABLE keys (
    owner TEXT NOT NULL,
    key TEXT NOT NULL,
    digest BLOB NOT NULL,  -- of what was submitted
    job INTEGER NOT NULL UNIQUE,
    PRIMARY KEY (owner, key)
) WITHOUT ROWID;

CREATE TABLE environments (
    id INTEGER PRIMARY KEY,
    digest BLOB NOT NULL UNIQUE,
    variables BLOB NOT NULL  -- JSON
);

CREATE TABLE programs (
    job INTEGER PRIMARY KEY,
    environment INTEGER NOT NULL,
    program BLOB NOT NULL  -- JSON
);

-- The lines or rows of an array, in blocks that begin at the position `first`.
CREATE TABLE items (
    job INTEGER NOT NULL,
    first INTEGER NOT NULL,
    block BLOB NOT NULL,  -- JSON
    PRIMARY KEY (job, first)
);

-- The calls of Python functions that are a job's tasks.
CREATE TABLE batches (
    job INTEGER PRIMARY KEY,
    batch BLOB NOT NULL  -- MessagePack
);

-- What each call last returned or raised: a pickle, or else its digest in the file store.
CREATE TABLE replies (
    job INTEGER NOT NULL,
    position INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    pickle BLOB NOT NULL,
    digest TEXT NOT NULL,
    PRIMARY KEY (job, position)
);

CREATE TABLE dependencies (
    job INTEGER NOT NULL,
    bit INTEGER NOT NULL,
    kind TEXT NOT NULL,
    upstream INTEGER NOT NULL,
    PRIMARY KEY (job, bit)
) WITHOUT ROWID;
CREATE INDEX dependents ON dependencies (upstream);

CREATE TABLE terms (
    id INTEGER PRIMARY KEY,
    digest BLOB NOT NULL UNIQUE,
    terms BLOB NOT NULL  -- JSON
);

-- The tasks at positions [first, stop) of a job.
CREATE TABLE spans (
    job INTEGER NOT NULL,
    stop INTEGER NOT NULL,
    first INTEGER NOT NULL,
    terms INTEGER NOT NULL,
    state TEXT NOT NULL,
    queued_at INTEGER NOT NULL,
    wake_at INTEGER,
    held INTEGER NOT NULL,
    unmet TEXT,  -- a mask, in hexadecimal, over the bits of the job's dependencies
    attempts INTEGER NOT NULL,
    failures INTEGER NOT NULL,
    losses INTEGER NOT NULL,
    verdict BLOB,  -- JSON
    identity TEXT,
    source_job INTEGER,
    source_position INTEGER,
    ended_at INTEGER,
    reason TEXT,
    exit_code INTEGER,
    detail TEXT,
    outputs TEXT,
    PRIMARY KEY (job, stop)
) WITHOUT ROWID;
CREATE INDEX live_spans ON spans (job, stop) WHERE ended_at IS NULL;
CREATE INDEX results ON spans (identity, ended_at) WHERE identity IS NOT NULL;
CREATE INDEX sources ON spans (source_job) WHERE source_job IS NOT NULL;
CREATE INDEX failed_spans ON spans (job, ended_at) WHERE state = 'failed';

CREATE TABLE attempts (
    job INTEGER NOT NULL,
    position INTEGER NOT NULL,
    number INTEGER NOT NULL,
    worker TEXT NOT NULL,
    granted BLOB NOT NULL,  -- JSON
    started_at INTEGER,     -- null while it is in a worker's window
    lender INTEGER,
    claim INTEGER,
    yields INTEGER NOT NULL,
    stop TEXT,
    stop_at INTEGER,
    staged_at INTEGER,
    heir_job INTEGER,
    heir_position INTEGER,
    ended_at INTEGER,
    reason TEXT,
    exit_code INTEGER,
    detail TEXT,
    outputs TEXT,
    folder TEXT,
    peak_mem_bytes INTEGER,
    cpu_ms INTEGER,
    stdout_bytes INTEGER,
    stderr_bytes INTEGER,
    PRIMARY KEY (job, position, number)
) WITHOUT ROWID;
CREATE INDEX live_attempts ON attempts (job, position) WHERE ended_at IS NULL;
-- By the number of digits in a run's length, so that a timeline finds the long runs among many short ones.
CREATE INDEX past_attempts ON attempts (worker, length(CAST(ended_at - started_at AS TEXT)), ended_at)
    WHERE ended_at IS NOT NULL;

-- What the file store holds. Digests are SHA-256, in hexadecimal.
CREATE TABLE blobs (
    digest TEXT PRIMARY KEY,
    size INTEGER NOT NULL,
    used_at INTEGER NOT NULL
) WITHOUT ROWID;

-- Knowing a digest is not enough to use a file: one must have sent it, or had a job make it.
CREATE TABLE blob_owners (
    digest TEXT NOT NULL,
    owner TEXT NOT NULL,
    PRIMARY KEY (digest, owner)
) WITHOUT ROWID;

-- The trees of files that jobs were submitted with.
CREATE TABLE job_trees (
    job INTEGER NOT NULL,
    tree TEXT NOT NULL,
    PRIMARY KEY (job, tree)
) WITHOUT ROWID;

-- What a task that may be reused had been passed when its identity was worked out. Tasks share lists.
CREATE TABLE passings (
    job INTEGER NOT NULL,
    position INTEGER NOT NULL,
    list TEXT NOT NULL,
    PRIMARY KEY (job, position)
) WITHOUT ROWID;

CREATE TABLE passed_lists (
    job INTEGER NOT NULL,
    list TEXT NOT NULL,   -- the digest of `trees`
    trees BLOB NOT NULL,  -- JSON
    PRIMARY KEY (job, list)
) WITHOUT ROWID;

CREATE TABLE webhooks (
    job INTEGER PRIMARY KEY,
    url TEXT NOT NULL
);

-- Each time that a job with a webhook or a trace has ended. A retry makes it end again.
CREATE TABLE endings (
    job INTEGER NOT NULL,
    number INTEGER NOT NULL,
    ending BLOB NOT NULL,  -- JSON
    due_at INTEGER,        -- set while its webhook has yet to be called
    delivery BLOB,         -- JSON
    PRIMARY KEY (job, number)
) WITHOUT ROWID;
CREATE INDEX due_endings ON endings (due_at) WHERE due_at IS NOT NULL;

-- The attempts that a collector of traces has yet to be sent. At the position -1, the number is an ending's.
CREATE TABLE unexported (
    job INTEGER NOT NULL,
    position INTEGER NOT NULL,
    number INTEGER NOT NULL,
    PRIMARY KEY (job, position, number)
) WITHOUT ROWID;

CREATE TABLE workers (
    name TEXT PRIMARY KEY,
    seniority INTEGER NOT NULL,
    incarnation TEXT NOT NULL,
    machine BLOB NOT NULL  -- JSON
);

-- What is borrowed from providers, by the name of its worker.
CREATE TABLE allocations (
    name TEXT PRIMARY KEY,
    asked_at INTEGER NOT NULL,
    allocation BLOB NOT NULL  -- JSON
);

CREATE TABLE accounts (
    owner TEXT PRIMARY KEY,
    account BLOB NOT NULL  -- JSON
) WITHOUT ROWID;

-- Leases, bookings and downtime. Their ids come from the same sequence as jobs'.
CREATE TABLE claims (
    id INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    closed_at INTEGER,   -- set once it has ended and holds no room
    claim BLOB NOT NULL  -- JSON
);
CREATE INDEX live_claims ON claims (id) WHERE closed_at IS NULL;
CREATE INDEX past_claims ON claims (closed_at) WHERE closed_at IS NOT NULL;

CREATE TABLE peers (
    name TEXT PRIMARY KEY,
    peer BLOB NOT NULL  -- JSON
);

-- Bookings across sites that this one coordinates.
CREATE TABLE joints (
    id TEXT PRIMARY KEY,
    closed_at INTEGER,   -- set once every site has let its part go
    joint BLOB NOT NULL  -- JSON
);
CREATE INDEX live_joints ON joints (id) WHERE closed_at IS NULL;

-- The parts that have their room here. A row outlasts its booking, so that a late message changes nothing.
CREATE TABLE loans (
    token TEXT NOT NULL,
    ref TEXT NOT NULL,
    kept_until INTEGER NOT NULL,
    loan BLOB NOT NULL,  -- JSON
    PRIMARY KEY (token, ref)
);

-- The jobs that stand for coordinators' attempts.
CREATE TABLE errands (
    token TEXT NOT NULL,
    ref TEXT NOT NULL,
    attempt TEXT NOT NULL,
    job INTEGER,  -- null if it was stopped before it came
    PRIMARY KEY (token, ref, attempt)
) WITHOUT ROWID;
