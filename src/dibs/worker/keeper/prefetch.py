"""A keeper's prefetch queue: short tasks that it starts one after another, without asking its worker.

The worker takes each result to mean that the next task in the queue has begun. A keeper therefore always
begins that task, unless it has sent `Dropped` first. `Dropped` cancels the whole queue, including any
additions that are still on their way. This module does no I/O.
"""

from collections import deque
from collections.abc import Callable

from dibs.model.records import AttemptKey
from dibs.model.text.timestamps import NEVER
from dibs.worker.keeper.protocol import Dropped, Launch, PrefetchTasks

REFILL_AT = 4
"""The worker refills a queue of this length or less. While it is longer, the keeper batches its results."""


class PrefetchQueue:
    """The keeper's end of the queue. `dibs.worker.pool.prefetch_feeder` has the worker's end."""

    def __init__(self, send: Callable[[Dropped], None]) -> None:
        self._send = send
        self.waiting: deque[tuple[int, Launch]] = deque()
        self._last: AttemptKey | None = None

    def begin(self, key: AttemptKey) -> None:
        """Notes an attempt that came in an ordinary `Launch`, so that others may queue behind it."""
        self._last = key

    def add(self, more: PrefetchTasks) -> None:
        """Adds tasks to the queue, unless they were sent before the worker learned that it was dropped."""
        if more.behind == self._last:
            self.waiting += [(more.latest, launch) for launch in more.launches]
            self._last = more.launches[-1].start.key

    def take(self) -> Launch:
        return self.waiting.popleft()[1]

    @property
    def report_can_wait(self) -> bool:
        return len(self.waiting) > REFILL_AT

    @property
    def late_at(self) -> int:
        return self.waiting[0][0] + 1 if self.waiting else NEVER

    def drop_if_late(self, now: int) -> None:
        if self.waiting and now > self.waiting[0][0]:
            self.drop()

    def drop(self) -> None:
        self.waiting.clear()
        self._last = None
        self._send(Dropped())
