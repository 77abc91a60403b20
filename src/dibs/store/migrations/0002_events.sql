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
