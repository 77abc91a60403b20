"""Decides when to borrow workers from a provider such as Slurm, and when to give them back."""
