"""Room set aside on one worker for a blocked head, and what may still enter beside it."""

from operator import attrgetter

from msgspec import Struct

from dibs.core.claims.timeline import Timeline, needed_ms
from dibs.core.queue.queue import Lane
from dibs.core.workers.capacity import Capacity, give, lacking, take, with_freed, within
from dibs.core.workers.worker import ActiveAttempt, WorkerState
from dibs.model.records import SchedulingSpec
from dibs.model.resources import Amounts
from dibs.model.text.timestamps import NEVER

_ends_at = attrgetter("ends_at")


class Earmark(Struct, eq=False):
    lane: Lane
    job: int
    """That of the lane's head."""
    worker: WorkerState
    version: int
    """The worker's, when this was worked out."""
    start: int
    """When the room is certain to be free; NEVER if it waits for runs that have no limit."""
    spare: Capacity
    """What others can take, for as long as they like, without delaying it."""
    waits_for: list[ActiveAttempt]
    pinned: bool = False
    """It yields to nothing of its own priority."""
    preempting: bool = False

    @property
    def current(self) -> bool:
        return self.version == self.worker.version and self.job == self.lane.head.job

    def expected_grant(self, start: int, end: int) -> Amounts:
        """Gives what the head would take over that period. Only `spare` is kept, so it is fitted again."""
        worker, shape = self.worker, self.lane.spec.shape
        capacity = with_freed(worker.free, (run.grant for run in self.waits_for))
        booked = {
            name for one in worker.calendar if one.start < end and one.end > start for name, _ in one.grant
        }
        for gpu in worker.machine.devices:
            if gpu.resource in booked or self.spare.get(gpu.resource, 0) >= gpu.units:
                capacity[gpu.resource] = 0
        return (
            worker.fit(shape, capacity, stretch=False) or worker.fit(shape, worker.total, stretch=False) or ()
        )

    def allows_backfill(self, spec: SchedulingSpec, now: int, borrow: bool = True) -> bool:
        """Whether a task would be out of the way in time, wherever it stands."""
        if self.preempting:
            return False
        if now + spec.claim_ms <= self.start < NEVER:
            return True
        return borrow and spec.preemptible and spec.priority <= self.lane.spec.priority


Earmarks = dict[WorkerState, list[Earmark]]


def usable_capacity(
    capacity: Capacity, earmarks: list[Earmark] | None, spec: SchedulingSpec, now: int, borrow: bool = True
) -> Capacity:
    """The part of some room that a task with these terms may enter."""
    for earmark in earmarks or ():
        if not earmark.allows_backfill(spec, now, borrow):
            capacity = within(capacity, earmark.spare)
    return capacity


def plan(lane: Lane, worker: WorkerState, now: int) -> Earmark | None:
    """The earliest room for the lane's head on this worker. None if it would wait on a service."""
    head, shape = lane.head, lane.spec.shape
    if not worker.fit(shape, worker.total, stretch=False):
        return None
    if worker.allocation:  # There all runs have ends, and nothing comes after its own.
        return _around_bookings(lane, worker, now)
    if worker.calendar and (around := _around_bookings(lane, worker, now)):
        return around
    now_free, runs = dict(worker.free), []
    for run in worker.runs.values():
        if run.task_range.spec.preemptible and run.yields_to(head):
            give(now_free, run.grant)
        elif not run.never_ends:
            runs.append(run)
    runs.sort(key=_ends_at)
    capacity, start, freed = dict(now_free), 0, 0
    while not (grant := worker.fit(shape, capacity, stretch=False)):
        if freed == len(runs):
            return None
        start = runs[freed].ends_at
        while freed < len(runs) and runs[freed].ends_at == start:
            give(capacity, runs[freed].grant)
            freed += 1
    if start == NEVER:
        return _drain(lane, worker, grant, now_free, runs)
    take(capacity, grant)
    return Earmark(lane, lane.head.job, worker, worker.version, start, capacity, runs[:freed])


def _around_bookings(lane: Lane, worker: WorkerState, now: int) -> Earmark | None:
    """The first gap that is long enough, if limits make one certain."""
    head, shape = lane.head, lane.spec.shape
    timeline = Timeline(worker, lambda run: 0 if run.yields_to(head) else max(now + 1, run.ends_at))
    if not (found := timeline.earliest(shape, needed_ms(lane.spec), now)):
        return None
    start, spare = found
    take(spare, worker.fit(shape, spare, stretch=False) or ())
    waits_for = [run for run in worker.runs.values() if run.ends_at <= start]
    # As time passes the gap may close, so it is never current.
    return Earmark(lane, head.job, worker, -1, start, spare, waits_for)


def _drain(
    lane: Lane, worker: WorkerState, grant: Amounts, free: Capacity, runs: list[ActiveAttempt]
) -> Earmark:
    """With no end to count on, others may take only what cannot matter whichever run ends first."""
    needed = dict(grant)
    certain: Capacity = {}
    waits_for: dict[ActiveAttempt, None] = {}
    gathers = False
    held = [(run, dict(run.grant)) for run in runs]
    for missing in lacking(free, grant):
        holders = [(run, amounts) for run, amounts in held if amounts.get(missing)]
        waits_for.update((run, None) for run, _ in holders)
        # One of the holders must end first, and all else that it holds comes free with it.
        for name in needed:
            certain[name] = max(certain.get(name, 0), min(amounts.get(name, 0) for _, amounts in holders))
        # If any one end would do, the next free slot is simply a matter of rank.
        gathers |= any(amounts[missing] < needed[missing] for _, amounts in holders)
    spare = with_freed(free, [tuple(certain.items())])
    take(spare, grant)
    return Earmark(lane, lane.head.job, worker, worker.version, NEVER, spare, list(waits_for), pinned=gathers)


def earmark_rank(earmark: Earmark) -> tuple[int, float]:
    """Orders the earmarks that one head could have: soonest first, then with the least still missing.

    Runs that the head could preempt count as gone, or the earmark would hop about as they come and go.
    """
    head, worker = earmark.lane.head, earmark.worker
    free = with_freed(worker.free, (run.grant for run in worker.runs.values() if run.yields_to(head)))
    return earmark.start, max(1 - free.get(name, 0) / amount for name, amount in head.spec.shape.least)
