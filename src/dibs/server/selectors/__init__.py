"""Runs the site's selectors, which are plugins that filter and score the workers for each task."""
