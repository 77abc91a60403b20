"""Measures the machine and its GPUs, and holds what only Linux has."""
