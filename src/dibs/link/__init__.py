"""Carries messages between the server, its workers and their keepers."""
