"""The environments that `tests/install-soak-programs` makes."""

import sys
from pathlib import Path

from tests.support.requirements import lacking


def environment(name):
    folder = Path(sys.prefix) / name
    if not (folder / "installed").exists():
        lacking(f"{name} is missing; install it with: tests/install-soak-programs")
    return folder
