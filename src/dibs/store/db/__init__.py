"""Connections to SQLite and PostgreSQL, with backups and leader election."""
