"""The worker's session with the server, over a Unix socket or NATS."""
