"""Measures the machine and its GPUs, and holds the calls that only Linux has."""
