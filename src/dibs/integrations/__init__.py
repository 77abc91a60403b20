"""Fits dibs to the tools that people already use."""
