"""Reports on past usage, and deletes old jobs and logs."""
