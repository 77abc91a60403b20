"""The record: what has been acknowledged, kept in SQLite or PostgreSQL."""
