"""Sends very short tasks to a worker ahead of their turn, to hide the round trip and the commit.

Those tasks form the worker's *prefetch window*. A task in the window holds no capacity: the worker starts it
in place of a finished task with an equal grant, and reports both at once. Windows are used only while one
lane has the queue to itself, so they never change whose turn it is. They are recalled as soon as other work
is queued.
"""

from collections.abc import Iterable
from operator import attrgetter

from dibs.core.events import EventContext, Target
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.tasks import Tasks
from dibs.core.placement.selector_scores import Selection
from dibs.core.queue.guarantees import Guarantees
from dibs.core.queue.queue import Queue
from dibs.core.queue.shares import Shares
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.jobs.options import OPTIONS
from dibs.model.protocol.worker_messages import Recall
from dibs.model.records import SchedulingSpec
from dibs.model.resources import ONE_CPU
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import SECOND

_SHORT_MS = 50
"""Tasks that run for longer than this are not prefetched."""
_AHEAD_MS = 200
"""How much work a prefetch window holds for each running task."""
_MOST_PER_RUNNING_TASK = 128
_MOST_TASKS = 1024
"""No window holds more, or refilling it would be a long commit. A few workers may share this many."""
_LATEST_START_MS = SECOND
_NO_BOOKING = 2 * NEVER
_excluding_fields = attrgetter(*sorted({option.field for option in OPTIONS if not option.rules.prefetch}))
"""Reads the fields of a `SchedulingSpec` that rule out prefetching unless they have their defaults."""
_NOTHING_EXCLUDING = _excluding_fields(SchedulingSpec("", ONE_CPU, grace_ms=0, lost_retries=0))


class Prefetch:
    """Measures how long tasks run, and fills and recalls the workers' prefetch windows."""

    def __init__(
        self,
        context: EventContext,
        queue: Queue,
        tasks: Tasks,
        fleet: Fleet,
        runs: Attempts,
        shares: Shares,
        guarantees: Guarantees,
        selection: Selection,
    ) -> None:
        self._context = context
        self._queue = queue
        self._tasks = tasks
        self._fleet = fleet
        self._runs = runs
        self._shares = shares
        self._guarantees = guarantees
        self._selection = selection
        self._spec: SchedulingSpec | None = None
        self._run_ms = 0.0
        self._to_refill: dict[WorkerState, None] = {}
        self._open: dict[WorkerState, None] = {}
        """The workers whose windows have not been recalled. All their tasks have `_open_spec`."""
        self._open_spec: SchedulingSpec | None = None
        self._first_booking = _NO_BOOKING

    def observe(self, run: ActiveAttempt, ran_ms: int) -> None:
        if run.worker.parent_claim:
            return
        if run.task_range.spec != self._spec:
            self._spec, self._run_ms = run.task_range.spec, max(ran_ms, _SHORT_MS)
        self._run_ms += (ran_ms - self._run_ms) / 4
        if self._run_ms < _SHORT_MS:
            self._to_refill[run.worker] = None

    def recall(self, worker: WorkerState) -> None:
        if worker.window and not worker.recalled:
            worker.recalled = True
            self._context.order(worker.name, Recall())

    def recalling(self, jobs: Iterable[int]) -> bool:
        """Whether a worker has yet to give back a prefetched task of these jobs."""
        runs = (
            self._runs.by_range.get(task_range)
            for job in jobs
            for task_range in self._tasks.find(Target(job))
        )
        windowed = (run for run in runs if run and run.key in run.worker.window and run.worker.online)
        return any(run.worker.recalled or run.attempt.stop for run in windowed)

    def refill(self) -> None:
        """Recalls the windows that must close, and fills those of workers that just ended short tasks.

        The cost must not grow with the fleet, so all windows are judged together where that is possible.
        """
        if self._open and (spec := self._open_spec):
            if not self._is_only_lane(spec) or any(
                w.fit(spec.shape, w.free) for w in self._fleet.with_capacity(spec.shape)
            ):
                self._close(list(self._open))
            elif self._context.changes.claims or self._latest_end(spec) > self._first_booking:
                self._close([w for w in self._open if self._claimed(w, spec)])
                self._first_booking = min(
                    (w.calendar[0].start for w in self._open if w.calendar), default=_NO_BOOKING
                )
        while self._to_refill:
            worker, _ = self._to_refill.popitem()
            if self._spec and self._is_only_lane(self._spec):
                self._fill(worker, self._spec)

    def _close(self, workers: list[WorkerState]) -> None:
        for worker in workers:
            self.recall(worker)
            del self._open[worker]

    def _latest_end(self, spec: SchedulingSpec) -> int:
        """Returns the latest time at which a task that is prefetched now could end."""
        return self._context.now + _LATEST_START_MS + spec.claim_ms

    def _claimed(self, worker: WorkerState, spec: SchedulingSpec) -> bool:
        """Whether the worker has a claim that is open or about to open, and so may have no window.

        The worker cannot tell a task in a claim from any other, and would replace it from the window. Nor
        does it know of a paused attempt's way back.
        """
        is_open = any(run.is_claim or run.pause for run in worker.runs.values())
        return is_open or worker.calendar.starts_before(self._latest_end(spec))

    def _is_only_lane(self, spec: SchedulingSpec) -> bool:
        lanes = self._queue.lanes
        others = len(lanes) > (spec in lanes) or self._tasks.unprepared.lanes
        if others or (self._fleet.pools.total and self._pools_claimed(spec)):
            return False
        return not (self._shares.governed and self._limited(spec))

    def _pools_claimed(self, spec: SchedulingSpec) -> bool:
        """Like `_claimed`, for the site's pools. The tasks of an open pool booking may be on any worker."""
        pools = self._fleet.pools
        claimed = pools.open or pools.calendar.starts_before(self._latest_end(spec))
        return bool(claimed) and (spec.claim is not None or bool(pools.needed_by(spec)))

    def _limited(self, spec: SchedulingSpec) -> bool:
        """Whether a quota or a guarantee may forbid a task to take the place of one that has ended."""
        guarantees = self._guarantees
        spare = guarantees.for_spec(spec, self._context.now).spare if guarantees.concern(spec) else {}
        return bool(self._shares.limiting(spec.user, spec.group)) or min(spare.values(), default=0) < 0

    def _fill(self, worker: WorkerState, spec: SchedulingSpec) -> None:
        worker.recalled &= bool(worker.window)
        if not worker.usable or worker.recalled or (self._open and self._open_spec != spec):
            return
        if worker.window and worker not in self._open:
            return
        if not spec.shape.fixed or _excluding_fields(spec) != _NOTHING_EXCLUDING:
            return
        if self._selection.enabled and self._selection.takes_state(spec):
            return
        if self._claimed(worker, spec) or min(self._fleet.pools.free.values(), default=0) < 0:
            return
        if min(worker.free.values()) < 0:
            return  # The worker has shrunk, so a task that ends must not be replaced.
        slots = sum(run.task_range.spec == spec for run in worker.runs.values())
        most = min(_MOST_TASKS, max(slots * _MOST_PER_RUNNING_TASK, _MOST_TASKS // len(self._fleet.workers)))
        size = min(most, slots * int(_AHEAD_MS / max(_AHEAD_MS / _MOST_TASKS, self._run_ms)))
        if lane := self._queue.lanes.get(spec):
            # If the first workers took all that is queued, the rest would idle and have it recalled.
            size = min(size, (lane.tasks + len(worker.window)) // len(self._fleet.workers))
        while len(worker.window) < size and (lane := self._queue.lanes.get(spec)):
            self._open[worker], self._open_spec = None, spec
            if worker.calendar:
                self._first_booking = min(self._first_booking, worker.calendar[0].start)
            self._runs.dispatch(lane, worker, spec.shape.amounts, window_ms=_LATEST_START_MS)
