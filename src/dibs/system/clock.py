"""Reads the real clocks, for the parts of dibs that may. The scheduling core is given the time instead."""

import time
from collections.abc import Callable


def now() -> int:
    return time.time_ns() // 1_000_000


def offset_ms(theirs: int, asked_at: int) -> int:
    """Returns how far another machine's clock is ahead, beyond what the delay of its answer could explain."""
    return theirs - min(max(theirs, asked_at), now())


class StepDetector:
    """Detects that the wall clock was set or the machine suspended, by comparing with the monotonic clock."""

    _MIN_STEP_MS = 1000

    def __init__(self, wall: Callable[[], int], monotonic: Callable[[], int]) -> None:
        self._wall, self._monotonic = wall, monotonic
        self._offset_ms = wall() - monotonic()

    def step_ms(self) -> int:
        """Returns how far the wall clock has jumped beyond the accepted steps. A jump back is negative."""
        before, wall, after = self._monotonic(), self._wall(), self._monotonic()
        # The process may have been held up between the readings.
        step_ms = wall - min(max(wall, before + self._offset_ms), after + self._offset_ms)
        return step_ms if abs(step_ms) >= self._MIN_STEP_MS else 0

    def accept(self, step_ms: int) -> None:
        self._offset_ms += step_ms


def steady() -> int:
    """Returns the monotonic clock: milliseconds that never jump, from an arbitrary beginning."""
    return time.monotonic_ns() // 1_000_000
