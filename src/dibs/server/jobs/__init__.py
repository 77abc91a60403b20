"""The routes that submit, show and change jobs."""
