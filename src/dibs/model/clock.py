"""The real clock, for the parts that may read it."""

import time


def now() -> int:
    return time.time_ns() // 1_000_000


def offset_ms(theirs: int, asked_at: int) -> int:
    """How far a clock that has just answered is ahead, beyond what the delay could explain."""
    return theirs - min(max(theirs, asked_at), now())


def steady() -> int:
    """Milliseconds that never jump, from an arbitrary beginning."""
    return time.monotonic_ns() // 1_000_000
