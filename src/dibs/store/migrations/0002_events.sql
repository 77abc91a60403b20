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
