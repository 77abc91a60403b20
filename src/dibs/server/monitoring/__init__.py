"""Metrics, webhooks and traces."""
