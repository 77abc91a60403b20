"""The worker process: what it holds, what it owes the server, and its main loop."""
