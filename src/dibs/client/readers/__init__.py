"""Reads the files that people write: job files and lists."""
