"""Confines the processes that a keeper starts, on a worker with `--enforce`."""
