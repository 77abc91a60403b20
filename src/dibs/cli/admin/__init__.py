"""The commands that set up and administer a site."""
