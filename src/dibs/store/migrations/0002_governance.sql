ALTER TABLE attempts ADD COLUMN grace_ms INTEGER;  -- set if its job's grace period was cut short
ALTER TABLE attempts ADD COLUMN group_name TEXT;

-- A group's use is in `accounts`, under its name with an @ in front.
CREATE TABLE user_groups (
    name TEXT PRIMARY KEY,
    definition BLOB NOT NULL  -- JSON
);

-- It has one row, or none.
CREATE TABLE default_quota (
    quota BLOB NOT NULL  -- JSON
);
