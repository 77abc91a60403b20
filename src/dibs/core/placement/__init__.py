"""Chooses which queued task starts next, and on which worker."""
