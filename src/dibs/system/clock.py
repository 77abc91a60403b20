"""The real clock, for the parts that may read it."""

import time
from collections.abc import Callable


def now() -> int:
    return time.time_ns() // 1_000_000


def offset_ms(theirs: int, asked_at: int) -> int:
    """How far a clock that has just answered is ahead, beyond what the delay could explain."""
    return theirs - min(max(theirs, asked_at), now())


class StepDetector:
    """Notices when the wall clock has been set, or the machine suspended, which the steady clock ignores."""

    _MIN_STEP_MS = 1000

    def __init__(self, wall: Callable[[], int], monotonic: Callable[[], int]) -> None:
        self._wall, self._monotonic = wall, monotonic
        self._offset_ms = wall() - monotonic()

    def step_ms(self) -> int:
        """How far the wall clock has jumped ahead, or if negative back, beyond the accepted steps."""
        before, wall, after = self._monotonic(), self._wall(), self._monotonic()
        # The process may have been held up between the readings.
        step_ms = wall - min(max(wall, before + self._offset_ms), after + self._offset_ms)
        return step_ms if abs(step_ms) >= self._MIN_STEP_MS else 0

    def accept(self, step_ms: int) -> None:
        self._offset_ms += step_ms


def steady() -> int:
    """Milliseconds that never jump, from an arbitrary beginning."""
    return time.monotonic_ns() // 1_000_000
