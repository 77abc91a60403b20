"""The simulator, which replays a workload through the scheduling core on a virtual clock."""
