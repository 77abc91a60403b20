"""Works out why a task waits, and when it may start."""
