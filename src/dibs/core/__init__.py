"""The scheduler: events in, effects out. No I/O, clock, threads or randomness."""
