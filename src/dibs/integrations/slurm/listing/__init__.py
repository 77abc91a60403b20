"""Describes a site's jobs and workers in Slurm's terms, for the commands that list, select or change them."""
