"""The Snakemake executor."""
