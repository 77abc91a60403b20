"""Starts, reuses and adopts the keeper processes that run attempts."""
