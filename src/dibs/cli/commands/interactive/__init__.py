"""The commands that connect the user's terminal or programs to a running job."""
