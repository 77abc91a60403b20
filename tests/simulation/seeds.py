import os

import pytest

FIRST, _, LAST = os.environ.get("DIBS_SEEDS", "0-39").partition("-")
seeds = pytest.mark.parametrize("seed", range(int(FIRST), int(LAST or FIRST) + 1))
