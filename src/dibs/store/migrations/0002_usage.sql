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
