"""Samples what the worker's attempts use, for `dibs stats`."""
