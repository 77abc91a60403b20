"""Estimates when a queued task starts, if every attempt uses its whole time limit and nothing new arrives."""

from collections.abc import Iterable, Iterator
from copy import copy
from heapq import heapify, heappop, heappush, heapreplace
from itertools import takewhile

from dibs.core.claims.timeline import Timeline, needed_ms
from dibs.core.queue.queue import Lane
from dibs.core.scheduler import Scheduler
from dibs.core.workers.capacity import give, take
from dibs.core.workers.worker import WorkerState
from dibs.model.records import SchedulingSpec, TaskRange
from dibs.model.resources import Amounts
from dibs.model.text.timestamps import NEVER

_MOST_RANGES = 10_000
_MOST_STEPS = 50_000
"""No estimate is made when the tasks ahead times the workers exceed this, since it would take too long."""


def ahead_of(core: Scheduler, lane: Lane, task_range: TaskRange) -> list[tuple[TaskRange, int]]:
    """Returns the task ranges that now go before this one, each with how many of its tasks do."""
    ahead: list[tuple[TaskRange, int]] = []
    for other in core.ranking.heads():
        outranks = other.spec.priority > lane.spec.priority
        for theirs in takewhile(lambda _: len(ahead) < _MOST_RANGES, other):
            if outranks or (theirs < task_range and other.spec.user == lane.spec.user):
                ahead.append((theirs, theirs.size))
                continue
            if theirs is other.head and other is not lane:
                ahead.append((theirs, 1))
            break
        if other is lane or len(ahead) == _MOST_RANGES:
            break
    return ahead


def forecast(
    core: Scheduler,
    lane: Lane,
    task_range: TaskRange,
    ahead: list[tuple[TaskRange, int]],
    candidates: list[WorkerState],
    now: int,
) -> Iterable[int | None]:
    """Returns the steps of a forecast, for `Why.forecast`. They work on copies, so the site may change."""
    earmarked = [e.start for held in core.earmarks.values() for e in held if e.lane is lane]
    if earmarked and all(theirs.spec != task_range.spec for theirs, _ in ahead):
        return () if min(earmarked) == NEVER else [max(now, min(earmarked))]
    if (
        task_range.spec.nodes > 1
        or not candidates
        or len(ahead) >= _MOST_RANGES
        or (1 + sum(n for _, n in ahead)) * len(candidates) > _MOST_STEPS
    ):
        return ()
    futures = [_Forecast(worker, lane, now) for worker in candidates]
    return _steps(futures, [(theirs.spec, count) for theirs, count in ahead], task_range.spec)


def _steps(
    futures: list["_Forecast"], ahead: list[tuple[SchedulingSpec, int]], own: SchedulingSpec
) -> Iterator[int | None]:
    for spec, count in ahead:
        yield None
        eligible = [future for future in futures if future.worker.fit(spec.shape, future.worker.total)]
        starts = sorted((future.earliest(spec), index) for index, future in enumerate(eligible))
        for _ in range(count if eligible else 0):
            moment, index = starts[0]
            eligible[index].place(spec, moment)
            heapreplace(starts, (eligible[index].earliest(spec), index))
            yield None
    moment = min(future.earliest(own) for future in futures)
    yield None if moment >= NEVER else moment


class _Forecast:
    """The future of one worker, as tasks are placed on it in turn."""

    def __init__(self, worker: WorkerState, lane: Lane, now: int) -> None:
        self.worker = worker = copy(worker)  # The worker may rejoin with other resources meanwhile.
        self._now = now
        self._capacity = dict(worker.free)
        self._ends: list[tuple[int, Amounts]] = [(run.ends_at, run.grant) for run in worker.runs.values()]
        for run in worker.paused:
            # The task is taken to start only after the way back.
            if run.resumes_by is not None and not run.stays_paused_for(lane):
                take(self._capacity, run.lent)
                self._ends.append((run.ends_at, run.lent))
        heapify(self._ends)
        self._timeline = Timeline(worker) if worker.calendar else None

    def earliest(self, spec: SchedulingSpec) -> int:
        capacity, moment, ends = dict(self._capacity), self._now, list(self._ends)
        while not self.worker.fit(spec.shape, capacity):
            if not ends:
                return NEVER
            end, grant = heappop(ends)
            moment = max(moment, end)
            give(capacity, grant)
        if (
            self._timeline
            and moment < NEVER
            and self.worker.calendar.during(moment, moment + needed_ms(spec))
        ):
            found = self._timeline.earliest(spec.shape, needed_ms(spec), moment)
            return found[0] if found else NEVER
        return moment

    def place(self, spec: SchedulingSpec, moment: int) -> None:
        self._now = moment
        while self._ends and self._ends[0][0] <= self._now:
            give(self._capacity, heappop(self._ends)[1])
        if grant := self.worker.fit(spec.shape, self._capacity):
            take(self._capacity, grant)
            heappush(self._ends, (min(NEVER, self._now + spec.claim_ms), grant))
