"""For calls to use. It is sent by value, so that no host has to import the tests."""

import os
import sys
import time
from pathlib import Path

import cloudpickle


def gated(name, value=None):
    """Notes its pid in the file NAME.pid, and returns once the file NAME exists."""
    with open(f"{name}.pid", "a") as file:
        file.write(f"{os.getpid()}\n")
    while not Path(name).exists():
        time.sleep(0.02)
    return value


cloudpickle.register_pickle_by_value(sys.modules[__name__])
