"""Decides which account a job runs as, and serves the users who have attached."""
