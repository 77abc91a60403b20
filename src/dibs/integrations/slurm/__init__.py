"""Slurm's commands, as clients of a dibs site. `dibs slurm install` writes the launchers that run them."""
