"""Decides how a worker with `--enforce` holds each attempt to its grant. A keeper applies the decision."""
