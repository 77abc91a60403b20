"""The database, which keeps everything that the server has acknowledged, in SQLite or PostgreSQL."""
