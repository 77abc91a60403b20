-- The users who have connected through the socket of --local-users, or whom an admin has revoked.
CREATE TABLE users (
    name TEXT PRIMARY KEY,
    local_since INTEGER,  -- when they first connected through that socket
    revoked_at INTEGER,
    revoked_by TEXT
);
