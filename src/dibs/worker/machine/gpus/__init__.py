"""Detects and measures the GPUs of a machine, with one driver module for each vendor."""
