"""Adapters for tools that users already have: Slurm batch scripts and Snakemake."""
