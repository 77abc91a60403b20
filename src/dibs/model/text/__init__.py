"""Reads and writes values as people type them, such as sizes, durations and times."""
