"""Fetches a task's inputs before it runs, and stores its outputs afterwards."""
