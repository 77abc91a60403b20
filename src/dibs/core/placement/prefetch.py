"""Sends very short tasks to a worker ahead of their turn, to hide the round trip and the commit.

A windowed task holds no room: the worker starts it in place of a finished task with an equal grant, and
reports both at once. Windows are used only while one lane has the queue to itself, so they never change
whose turn it is, and they are recalled as soon as that stops being so.
"""

from collections.abc import Iterable

from dibs.core.events import EventContext, Target
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.tasks import Tasks
from dibs.core.queue.fair_share import Shares
from dibs.core.queue.queue import Queue
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import ActiveAttempt, WorkerState
from dibs.model.protocol.worker_messages import Recall
from dibs.model.records import SchedulingSpec
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import SECOND

_SHORT_MS = 50
"""Longer tasks get no window."""
_AHEAD_MS = 100
"""How much work a window holds for each running task."""
_DEEPEST = 128
_LATEST_START_MS = SECOND
_NO_BOOKING = 2 * NEVER


class Prefetch:
    def __init__(
        self, turn: EventContext, queue: Queue, tasks: Tasks, fleet: Fleet, runs: Attempts, shares: Shares
    ) -> None:
        self._turn = turn
        self._queue = queue
        self._tasks = tasks
        self._fleet = fleet
        self._runs = runs
        self._shares = shares
        self._terms: SchedulingSpec | None = None
        self._run_ms = 0.0
        self._quick: dict[WorkerState, None] = {}
        self._open: dict[WorkerState, None] = {}
        """Workers that were given a window, all of `_open_terms`, and have not had it recalled."""
        self._open_terms: SchedulingSpec | None = None
        self._first_booking = _NO_BOOKING

    def observe(self, run: ActiveAttempt, ran_ms: int) -> None:
        if run.worker.host:
            return
        if run.span.terms != self._terms:
            self._terms, self._run_ms = run.span.terms, max(ran_ms, _SHORT_MS)
        self._run_ms += (ran_ms - self._run_ms) / 4
        if self._run_ms < _SHORT_MS:
            self._quick[run.worker] = None

    def recall(self, worker: WorkerState) -> None:
        if worker.window and not worker.recalled:
            worker.recalled = True
            self._turn.order(worker.name, Recall())

    def recalling(self, jobs: Iterable[int]) -> bool:
        runs = (self._runs.by_span.get(span) for job in jobs for span in self._tasks.find(Target(job)))
        windowed = (run for run in runs if run and run.attempt.key in run.worker.window and run.worker.online)
        return any(run.worker.recalled or run.attempt.stop for run in windowed)

    def tend(self) -> None:
        """Its cost must not grow with the fleet, so all the windows are judged as one where they can be."""
        if self._open and (terms := self._open_terms):
            if not self._alone(terms) or any(
                w.fit(terms.shape, w.free) for w in self._fleet.with_room(terms.shape)
            ):
                self._close(list(self._open))
            elif self._turn.changes.claims or self._reach(terms) > self._first_booking:
                self._close([w for w in self._open if self._claimed(w, terms)])
                self._first_booking = min(
                    (w.calendar[0].start for w in self._open if w.calendar), default=_NO_BOOKING
                )
        while self._quick:
            worker, _ = self._quick.popitem()
            if self._terms and self._alone(self._terms):
                self._fill(worker, self._terms)

    def _close(self, workers: list[WorkerState]) -> None:
        for worker in workers:
            self.recall(worker)
            del self._open[worker]

    def _reach(self, terms: SchedulingSpec) -> int:
        """The latest that a task which is windowed now could end."""
        return self._turn.now + _LATEST_START_MS + terms.claim_ms

    def _claimed(self, worker: WorkerState, terms: SchedulingSpec) -> bool:
        """The worker cannot tell a task in a claim from any other, and would replace it from the window."""
        is_open = any(run.is_claim for run in worker.runs.values())
        return is_open or worker.calendar.starts_before(self._reach(terms))

    def _alone(self, terms: SchedulingSpec) -> bool:
        lanes = self._queue.lanes
        others = len(lanes) > (terms in lanes) or self._tasks.unprepared.lanes
        return not others and terms.user not in self._shares.bounded

    def _fill(self, worker: WorkerState, terms: SchedulingSpec) -> None:
        worker.recalled &= bool(worker.window)
        if not worker.usable or worker.recalled or (self._open and self._open_terms != terms):
            return
        if worker.window and worker not in self._open:
            return
        if (
            not terms.shape.fixed
            or terms.max_running
            or terms.queue_timeout_ms
            or terms.service
            or terms.nodes > 1
            or terms.prepares
            or terms.cache
        ):
            return
        if self._claimed(worker, terms) or min(self._fleet.pools_left.values(), default=0) < 0:
            return
        if min(worker.free.values()) < 0:
            return  # The worker has shrunk, so what ends must not be replaced.
        slots = sum(run.span.terms == terms for run in worker.runs.values())
        size = slots * int(_AHEAD_MS / max(_AHEAD_MS / _DEEPEST, self._run_ms))
        if lane := self._queue.lanes.get(terms):
            # If the first workers took all that is queued, the rest would idle and have it recalled.
            size = min(size, (lane.tasks + len(worker.window)) // len(self._fleet.workers))
        while len(worker.window) < size and (lane := self._queue.lanes.get(terms)):
            self._open[worker], self._open_terms = None, terms
            if worker.calendar:
                self._first_booking = min(self._first_booking, worker.calendar[0].start)
            self._runs.dispatch(lane, worker, terms.shape.amounts, window_ms=_LATEST_START_MS)
