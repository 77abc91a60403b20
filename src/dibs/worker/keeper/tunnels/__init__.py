"""The far end of a tunnel: a process among the job's own, which runs a command or connects to a port."""
