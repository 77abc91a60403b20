"""Replays a workload through the core on a virtual clock."""
