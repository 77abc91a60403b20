"""The tasks of a window that a keeper starts one after another, without asking its worker. No I/O.

The worker takes a result to mean that the next in the lineup has begun. A keeper therefore always begins it,
unless it has said `Dropped` first. That voids the whole lineup, and any more of it that is on its way.
"""

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from dibs.model.protocol.worker_messages import Result, Start
from dibs.model.records import AttemptKey
from dibs.model.text.timestamps import NEVER
from dibs.worker.keeper.journal import Dropped, Launch, PrefetchTasks

_FEW = 4
"""With more than this lined up, a keeper saves up its results. With no more, its worker adds to them."""
_WORK_MS = 24
"""How much work a lineup holds."""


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
        return len(self.waiting) > _FEW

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


class PrefetchFeeder:
    """The worker's end."""

    def __init__(self, first: Launch | None = None) -> None:
        self._first = first
        self.keys: deque[AttemptKey] = deque()

    def more(
        self, running: AttemptKey, last: Result, take: Callable[[Start, int], tuple[int, list[Start]]]
    ) -> PrefetchTasks | None:
        """What to send, now that `running` has replaced `last`. `take` is the agent's `line_up`."""
        if self._first is None or len(self.keys) > _FEW:
            return None
        most = _WORK_MS // max(1, last.outcome.ended_at - last.started_at) - len(self.keys)
        latest, starts = take(self._first.start, max(0, most))
        if not starts:
            return None
        behind = self.keys[-1] if self.keys else running
        self.keys += [start.key for start in starts]
        return PrefetchTasks(behind, latest, [replace(self._first, start=start) for start in starts])
