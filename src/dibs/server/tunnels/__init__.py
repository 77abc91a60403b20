"""Opens tunnels between clients and running jobs, and relays their bytes."""
