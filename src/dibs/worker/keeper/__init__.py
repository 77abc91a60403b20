"""The keeper process, which runs one attempt at a time and outlives its worker."""
