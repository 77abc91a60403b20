"""The near end of a tunnel, and what is built on it: commands in a job, forwarded ports and SSH."""
