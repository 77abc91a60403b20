"""The commands that submit, inspect and change jobs."""
