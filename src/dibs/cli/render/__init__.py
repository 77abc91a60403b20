"""Formats answers for a terminal."""
