"""The entry point of `python -m dibs.worker.borrowed CPUS MEMORY`, which runs a worker in an allocation.

Queued Slurm jobs contain this module's name, so it must not change.
"""

import sys

from dibs.worker.process.allocation import main

if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
