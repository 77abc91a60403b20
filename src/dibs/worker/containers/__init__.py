"""Runs jobs in container images, with podman, Docker or Apptainer."""
