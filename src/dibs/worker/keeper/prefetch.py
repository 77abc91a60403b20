"""The tasks of a window that a keeper starts one after another, without asking its worker. No I/O.

The worker takes a result to mean that the next in the lineup has begun. A keeper therefore always begins it,
unless it has said `Dropped` first. That voids the whole lineup, and any more of it that is on its way.
"""

from collections import deque
from collections.abc import Callable

from dibs.model.records import AttemptKey
from dibs.model.text.timestamps import NEVER
from dibs.worker.keeper.protocol import Dropped, Launch, PrefetchTasks

REFILL_AT = 4
"""With more than this lined up, a keeper saves up its results. With no more, its worker adds to them."""


class PrefetchQueue:
    """The keeper's end."""

    def __init__(self, send: Callable[[Dropped], None]) -> None:
        self._send = send
        self.waiting: deque[tuple[int, Launch]] = deque()
        self._last: AttemptKey | None = None

    def begin(self, key: AttemptKey) -> None:
        """The keeper was given an attempt in the ordinary way, and others may line up behind it."""
        self._last = key

    def add(self, more: PrefetchTasks) -> None:
        if more.behind == self._last:
            self.waiting += [(more.latest, launch) for launch in more.launches]
            self._last = more.launches[-1].start.key

    def take(self) -> Launch:
        return self.waiting.popleft()[1]

    @property
    def news_can_wait(self) -> bool:
        return len(self.waiting) > REFILL_AT

    @property
    def late_at(self) -> int:
        return self.waiting[0][0] + 1 if self.waiting else NEVER

    def drop_if_late(self, now: int) -> None:
        if now >= self.late_at:
            self.drop()

    def drop(self) -> None:
        self.waiting.clear()
        self._last = None
        self._send(Dropped())
