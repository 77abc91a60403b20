"""The `dibs` command. Each subcommand is a thin layer over the client."""

import gc

# Importing makes tens of thousands of objects and no garbage, and searching them took 5% of a command's time.
gc.set_threshold(100_000)
