"""The commands that set a site up and look after it."""
