"""The worker's end of a keeper's prefetch queue, which `dibs.worker.keeper.prefetch` describes. No I/O."""

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from dibs.model.protocol.worker_messages import Result, Start
from dibs.model.records import AttemptKey
from dibs.worker.keeper.prefetch import REFILL_AT
from dibs.worker.keeper.protocol import Launch, PrefetchTasks

_WORK_MS = 24
"""How many milliseconds of work a prefetch queue holds, judged by how long the last task ran."""
_LEAST_MS = 0.25


class PrefetchFeeder:
    """Tracks which attempts are in one keeper's prefetch queue, and decides when to send more."""

    def __init__(self, first: Launch | None = None) -> None:
        self._first = first
        self.keys: deque[AttemptKey] = deque()

    def more(
        self, running: AttemptKey, last: Result, take: Callable[[Start, int], tuple[int, list[Start]]]
    ) -> PrefetchTasks | None:
        """Returns the tasks to add to the queue, if any, after `running` has replaced `last`.

        `take` removes tasks from the prefetch window, as `WorkerStateMachine.take_for_prefetch` does.
        """
        if self._first is None or len(self.keys) > REFILL_AT:
            return None
        if self._first.start.call and self._first.last_call:
            return None
        most = int(_WORK_MS / max(_LEAST_MS, last.outcome.ended_at - last.started_at)) - len(self.keys)
        latest, starts = take(self._first.start, max(0, most))
        if not starts:
            return None
        behind = self.keys[-1] if self.keys else running
        self.keys += [start.key for start in starts]
        return PrefetchTasks(behind, latest, [replace(self._first, start=start) for start in starts])
