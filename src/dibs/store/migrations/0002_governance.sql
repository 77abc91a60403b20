ALTER TABLE attempts ADD COLUMN grace_ms INTEGER;  -- set if its job's grace period was cut short
ALTER TABLE attempts ADD COLUMN group_name TEXT;
ALTER TABLE attempts ADD COLUMN pauses BLOB;  -- JSON

-- A group's use is in `accounts`, under its name with an @ in front.
CREATE TABLE user_groups (
    name TEXT PRIMARY KEY,
    definition BLOB NOT NULL  -- JSON
);

-- It has one row, or none.
CREATE TABLE default_quota (
    quota BLOB NOT NULL  -- JSON
);

-- The audit log that `dibs events` shows. A prune leaves it alone.
CREATE TABLE events (
    id INTEGER PRIMARY KEY,  -- never reused, since the newest row is never deleted
    at INTEGER NOT NULL,
    actor TEXT,              -- null if dibs acted by itself
    action TEXT NOT NULL,
    subject TEXT NOT NULL,
    owner TEXT,
    detail TEXT NOT NULL,
    reason TEXT
);

-- Who cancelled, held or limited the tasks at positions [first, stop) of a job. Rows of a kind never overlap.
CREATE TABLE marks (
    job INTEGER NOT NULL,
    kind TEXT NOT NULL,
    stop INTEGER NOT NULL,
    first INTEGER NOT NULL,
    mark BLOB NOT NULL,  -- JSON
    PRIMARY KEY (job, kind, stop)
) WITHOUT ROWID;

-- The users who have connected through the socket of --local-users, or whom an admin has revoked.
CREATE TABLE users (
    name TEXT PRIMARY KEY,
    local_since INTEGER,  -- when they first connected through that socket
    revoked_at INTEGER,
    revoked_by TEXT
);

ALTER TABLE site ADD COLUMN usage_counted INTEGER NOT NULL DEFAULT 0;  -- 1 once `usage_ledger` has the old runs
ALTER TABLE site ADD COLUMN logs_expired_by INTEGER NOT NULL DEFAULT 0;  -- attempts that ended by then have no logs

-- The hours behind `dibs usage`, which `dibs.store.tables.usage` describes. A prune leaves them alone.
CREATE TABLE usage_ledger (
    length_ms INTEGER NOT NULL,
    start INTEGER NOT NULL,
    owner TEXT NOT NULL,
    group_name TEXT NOT NULL,  -- empty for work in no group
    cpu_change DOUBLE PRECISION NOT NULL,
    gpu_change DOUBLE PRECISION NOT NULL,
    cpu_used DOUBLE PRECISION NOT NULL,
    gpu_used DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (length_ms, start, owner, group_name)
) WITHOUT ROWID;

-- What each user has set with `dibs notify`, and what has yet to be sent to them.
CREATE TABLE subscribers (
    owner TEXT PRIMARY KEY,
    subscriber BLOB NOT NULL  -- JSON
);

-- What each sampled attempt used over time. A lease or booking has its own id as `job`, and the number 0.
CREATE TABLE use_histories (
    job INTEGER NOT NULL,
    position INTEGER NOT NULL,
    number INTEGER NOT NULL,
    peak_cpu DOUBLE PRECISION,
    gpus_used INTEGER,  -- how many of its GPUs did any work
    gpu_mem_bytes INTEGER,
    gpu_utilisation DOUBLE PRECISION NOT NULL,  -- the sum over `gpu_samples` samples
    gpu_samples INTEGER NOT NULL,
    history BLOB NOT NULL,  -- MessagePack
    PRIMARY KEY (job, position, number)
);
-- An array is added up from this index alone, without reading past its histories.
CREATE INDEX use_figures
    ON use_histories (job, position, peak_cpu, gpus_used, gpu_mem_bytes, gpu_utilisation, gpu_samples);

ALTER TABLE usage_ledger ADD COLUMN idle_gpu_change DOUBLE PRECISION NOT NULL DEFAULT 0;
ALTER TABLE usage_ledger ADD COLUMN idle_gpu_used DOUBLE PRECISION NOT NULL DEFAULT 0;

-- What is left to do of a cancel, hold or release of very many jobs.
CREATE TABLE pending_changes (
    id INTEGER PRIMARY KEY,
    piece BLOB NOT NULL  -- JSON
);

ALTER TABLE blobs ADD COLUMN for_builds INTEGER NOT NULL DEFAULT 0;  -- 1 once a build has used the file
CREATE INDEX blobs_by_use ON blobs (for_builds, used_at, digest);

-- The action cache of the Remote Execution API. A row is deleted with the file that describes its action.
CREATE TABLE action_results (
    digest TEXT NOT NULL,     -- of the action
    owner TEXT NOT NULL,
    shared INTEGER NOT NULL,  -- 1 if a worker made the result while the site had share_cache
    result BLOB NOT NULL,     -- an ActionResult, in Protocol Buffers
    PRIMARY KEY (digest, owner)
);

-- The arrays that have been pruned, and whose tasks still have rows.
CREATE TABLE pruned_jobs (
    job INTEGER PRIMARY KEY
);

ALTER TABLE site ADD COLUMN serials_used INTEGER NOT NULL DEFAULT 0;

-- The first of the serial numbers that the tasks of a batch script's array have.
CREATE TABLE serials (
    first INTEGER PRIMARY KEY,
    job INTEGER NOT NULL UNIQUE
);

ALTER TABLE dependencies ADD COLUMN position INTEGER;  -- set if only this task of `upstream` is waited for

ALTER TABLE jobs ADD COLUMN build TEXT;  -- set if the job is an action of a build
CREATE INDEX actions ON jobs (build, owner) WHERE build IS NOT NULL;
CREATE INDEX live_actions ON jobs (id) WHERE build IS NOT NULL AND ended_at IS NULL;
CREATE INDEX ended_actions ON jobs (ended_at) WHERE build IS NOT NULL;
