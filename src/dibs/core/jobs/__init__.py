"""The life of jobs, tasks and attempts, from admission to retry."""
