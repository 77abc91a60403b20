"""Talks to a server over its HTTP API."""
