"""The data that webhooks, notifications and traces carry about jobs."""
