"""Starts the server, keeps it running as a leader or a standby, and stops it."""
