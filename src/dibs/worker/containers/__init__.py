"""Runs jobs in images, with podman, Docker or Apptainer."""
