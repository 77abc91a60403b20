"""Sends an executor's function calls to the server, and collects their results."""
