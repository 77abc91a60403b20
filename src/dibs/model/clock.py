"""The real clock, for the parts that may read it."""

import time


def now() -> int:
    return time.time_ns() // 1_000_000


def steady() -> int:
    """Milliseconds that never jump, from an arbitrary beginning."""
    return time.monotonic_ns() // 1_000_000
