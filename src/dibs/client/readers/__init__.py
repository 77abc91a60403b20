"""Reads the files that people write: job files, lists and sheets."""
