"""Runs Slurm's batch scripts as they are: `dibs submit --sbatch`."""
