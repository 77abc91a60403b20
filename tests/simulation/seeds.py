"""DIBS_SEEDS=5000-9999 runs other seeds. The tests share them out, so a seed belongs to one test."""

import os

import pytest

from tests.support.tiers import by_tier

USUAL = by_tier(check="0-9", test="0-19", soak="0-9999")
FIRST, _, LAST = os.environ.get("DIBS_SEEDS", USUAL).partition("-")


def seeds(*last_digits):
    chosen = [seed for seed in range(int(FIRST), int(LAST or FIRST) + 1) if seed % 10 in last_digits]
    return pytest.mark.parametrize("seed", chosen)
