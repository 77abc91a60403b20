"""Reads and writes values as users type them, such as sizes, durations and times."""
