"""The worker process: its main loop, the state of its attempts, and the logs that it retains."""
