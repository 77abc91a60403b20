"""Paces the moves of bookings off the workers that are lost or removed.

Each move needs a search, so one event makes only a few, and each `Tick` goes on from there. A *pass* tries
each booking of one worker, and the workers take turns. A removed worker is stored as lost and `removed` until
its last booking has gone, so that a new scheduler can go on.

Bookings move only to workers that are online. After a restart, or when a worker disconnects, a removed worker
therefore keeps the bookings that cannot move for another minute, before they end.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from dibs.core.claims.bookings import Bookings
from dibs.core.events import EventContext
from dibs.core.workers.worker import CLOSING, WorkerState
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import MINUTE

MOST_AT_ONCE = 10
_RECONNECT_MS = MINUTE


class BookingMoves:
    """Holds the passes that are under way or still to come."""

    def __init__(
        self, context: EventContext, bookings: Bookings, forget: Callable[[WorkerState], None]
    ) -> None:
        """`forget` is called for a removed worker once it has no booking."""
        self._context = context
        self._bookings = bookings
        self._forget = forget
        self._passes: dict[WorkerState, Iterator[None]] = {}
        self._again: dict[WorkerState, None] = {}
        """The workers that need another pass after the one that is under way."""
        self._waiting_until: dict[WorkerState, int] = {}
        """The workers that get a pass once other workers have had time to reconnect."""

    @property
    def under_way(self) -> bool:
        return bool(self._passes)

    @property
    def next_due(self) -> int:
        return self._context.now if self._passes else min(self._waiting_until.values(), default=NEVER)

    def start(self, workers: Iterable[WorkerState]) -> None:
        """Begins at once unless moves are under way, so that a thousand joins do not each make searches."""
        under_way = self.under_way
        for worker in filter(_has_bookings, workers):
            self._add_pass(worker)
        if not under_way:
            self.advance()

    def await_reconnections(self, workers: Iterable[WorkerState]) -> None:
        for worker in workers:
            if worker.machine.removed or _has_bookings(worker):
                self._waiting_until.setdefault(worker, self._context.now + _RECONNECT_MS)

    def stop(self, worker: WorkerState) -> None:
        for held in (self._passes, self._again, self._waiting_until):
            held.pop(worker, None)

    def advance(self) -> None:
        for worker in [one for one, until in self._waiting_until.items() if until <= self._context.now]:
            del self._waiting_until[worker]
            self._add_pass(worker)
        left = MOST_AT_ONCE
        while self._passes and left:
            moves = self._passes.pop(worker := next(iter(self._passes)))
            left -= sum(1 for _ in islice(moves, left))
            if worker.machine.removed and not _has_bookings(worker):
                self._forget(worker)
            elif not left:
                self._passes[worker] = moves
            elif worker in self._again:
                del self._again[worker]
                self._add_pass(worker)

    def _add_pass(self, worker: WorkerState) -> None:
        if worker in self._passes:
            self._again[worker] = None
        else:
            self._passes[worker] = self._bookings.move_off(worker, lambda: worker in self._waiting_until)


def _has_bookings(worker: WorkerState) -> bool:
    return any(booking.id != CLOSING for booking in worker.calendar)
