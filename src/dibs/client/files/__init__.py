"""Uploads a job's inputs, and downloads its outputs."""
