"""The commands that every user has."""
