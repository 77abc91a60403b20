"""The entry point of `python -m dibs.worker.keeper`, which workers of every version start."""

from dibs.worker.keeper.main import main

main()
