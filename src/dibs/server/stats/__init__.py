"""Keeps and serves the samples of what attempts and leases use."""
