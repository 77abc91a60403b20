"""Handles the requests that concern many thousands of jobs, without stalling the server."""
