"""Pauses and resumes the attempt that a keeper runs."""
