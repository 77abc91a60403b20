"""The parts of a keeper that run function calls in a Python interpreter."""
