"""Streams jobs' output to clients, and copies it from workers."""
