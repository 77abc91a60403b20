"""Sends very short tasks to a worker ahead of their turn, to hide the round trip and the commit.

A windowed task holds no room: the worker starts it in place of a finished task with an equal grant, and
reports both at once. Windows are used only while one lane has the queue to itself, so they never change
whose turn it is, and they are recalled as soon as that stops being so.
"""

from collections.abc import Container

from dibs.core.events import Turn
from dibs.core.fleet import Fleet
from dibs.core.queue import Queue
from dibs.core.runs import Runs
from dibs.core.shares import Shares
from dibs.core.worker import Run, Worker
from dibs.model.messages import Recall
from dibs.model.records import Terms
from dibs.model.units import SECOND

_AHEAD_MS = 50
"""How much work a window holds for each running task. Longer tasks get no window."""
_DEEPEST = 32
_LATEST_START_MS = SECOND


class Windows:
    def __init__(self, turn: Turn, queue: Queue, fleet: Fleet, runs: Runs, shares: Shares) -> None:
        self._turn = turn
        self._queue = queue
        self._fleet = fleet
        self._runs = runs
        self._shares = shares
        self._terms: Terms | None = None
        self._run_ms = 0.0
        self._quick: dict[Worker, None] = {}
        self._open: dict[Worker, Terms] = {}

    def observe(self, run: Run, ran_ms: int) -> None:
        if run.worker.host:
            return
        if run.span.terms != self._terms:
            self._terms, self._run_ms = run.span.terms, max(ran_ms, _AHEAD_MS)
        self._run_ms += (ran_ms - self._run_ms) / 4
        if self._run_ms < _AHEAD_MS:
            self._quick[run.worker] = None

    def recall(self, worker: Worker) -> None:
        if worker.window and not worker.recalled:
            worker.recalled = True
            self._turn.order(worker.name, Recall())

    def recalling(self, jobs: Container[int]) -> bool:
        runs = (run for worker in self._open if worker.online for run in worker.window.values())
        return any(run.span.job in jobs and (run.worker.recalled or run.attempt.stop) for run in runs)

    def tend(self) -> None:
        for worker, terms in list(self._open.items()):
            if not worker.window:
                worker.recalled = False
                del self._open[worker]
            elif (
                not self._alone(terms)
                or worker.calendar.starts_before(self._reach(terms))
                or any(idle.fit(terms.shape, idle.free) for idle in self._fleet.with_room(terms.shape))
            ):
                self.recall(worker)
        while self._quick:
            worker, _ = self._quick.popitem()
            if self._terms and self._alone(self._terms):
                self._fill(worker, self._terms)

    def _reach(self, terms: Terms) -> int:
        """The latest that a task which is windowed now could end."""
        return self._turn.now + _LATEST_START_MS + terms.claim_ms

    def _alone(self, terms: Terms) -> bool:
        lanes = self._queue.lanes
        return len(lanes) == (terms in lanes) and terms.user not in self._shares.bounded

    def _fill(self, worker: Worker, terms: Terms) -> None:
        if not worker.usable or worker.recalled or self._open.get(worker, terms) != terms:
            return
        if (
            not terms.shape.fixed
            or terms.max_running
            or terms.queue_timeout_ms
            or terms.service
            or terms.nodes > 1
        ):
            return
        if (
            worker.calendar.starts_before(self._reach(terms))
            or min(self._fleet.pools_left.values(), default=0) < 0
        ):
            return
        if min(worker.free.values()) < 0:
            return  # The worker has shrunk, so what ends must not be replaced.
        slots = sum(run.span.terms == terms for run in worker.runs.values())
        size = slots * min(_DEEPEST, int(_AHEAD_MS / max(1.0, self._run_ms)))
        while len(worker.window) < size and (lane := self._queue.lanes.get(terms)):
            self._open[worker] = terms
            self._runs.dispatch(lane, worker, terms.shape.amounts, window_ms=_LATEST_START_MS)
