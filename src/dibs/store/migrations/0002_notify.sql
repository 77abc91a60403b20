-- What each user has set with `dibs notify`, and what has yet to be sent to them.
CREATE TABLE subscribers (
    owner TEXT PRIMARY KEY,
    subscriber BLOB NOT NULL  -- JSON
);
