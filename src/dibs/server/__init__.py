"""The server process: the commit loop, the HTTP API and the sessions with workers."""
