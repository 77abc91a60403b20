"""Sets capacity aside on one worker for a blocked task, and decides what may backfill beside it.

An earmark keeps small tasks from overtaking a large one for ever. It has the time by which the capacity is
certain to be free. Another task may start if it ends by then, fits in what the blocked task will not need, or
can be preempted for it.

For example, a worker has 4 CPUs, and a job holds 3 of them for another hour. A 4-CPU job gets an earmark for
an hour from now. A 1-CPU job may then start with a limit of 10 minutes, but not with one of 2 hours.

Earmarks are revised as decisions are made, and are never stored.
"""

from operator import attrgetter

from msgspec import Struct

from dibs.core.claims.timeline import Timeline, needed_of_pools, needed_on
from dibs.core.queue.queue import Lane, precedence
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import Capacity, give, lacking, take, with_freed, within
from dibs.core.workers.worker import WorkerState
from dibs.model.records import SchedulingSpec
from dibs.model.resources import Amounts
from dibs.model.states import Kind
from dibs.model.text.timestamps import NEVER

_ends_at = attrgetter("ends_at")


class Earmark(Struct, eq=False):
    """Capacity on one worker that is set aside for the first task of a lane."""

    lane: Lane
    job: int
    """The job of the lane's first task."""
    worker: WorkerState
    version: int
    """The worker's `version` when this earmark was worked out."""
    start: int
    """When the capacity is certain to be free, or NEVER if it waits for attempts with no time limit."""
    spare: Capacity
    """The capacity that others can take, for as long as they like, without delaying the task."""
    waits_for: list[ActiveAttempt]
    pinned: bool = False
    """Whether the lane goes before all other lanes of its priority."""
    preempting: bool = False
    after_downtime: bool = False
    """Whether a downtime comes first. That empties the worker, so no task that starts now is in the way."""
    rights: tuple[bool, bool] = (False, False)
    """The lane's `guaranteed` and `beyond_quota`, which decided what the earmark counts on preempting."""

    def __post_init__(self) -> None:
        self.rights = self.lane.guaranteed, self.lane.beyond_quota

    @property
    def current(self) -> bool:
        lane = self.lane
        unchanged = self.version == self.worker.version and self.job == lane.heap[0].job
        return unchanged and self.rights == (lane.guaranteed, lane.beyond_quota)

    def goes_before(self, priority: int) -> bool:
        """Whether the earmark holds back new work of that priority."""
        return self.lane.guaranteed or self.lane.precedence >= precedence(priority)

    def predates(self, run: ActiveAttempt) -> bool:
        """Whether the lane has been waiting, with no start, since before the attempt started."""
        return (self.lane.moved_at, self.job) < (run.attempt.started_at or 0, run.task_range.job)

    def expected_grant(self, start: int, end: int) -> Amounts:
        """Gives what the task would take over that period. Only `spare` is kept, so it is fitted again."""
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
        """Whether a task would be gone in time, so that it may use more than `spare`.

        With `borrow`, that includes a task that can be preempted for this earmark. A pausable task is left
        out, since it would keep its memory.
        """
        if spec.claim_ms <= self.gap_ms(now):
            return True
        stoppable = spec.preemptible and not spec.pausable
        return borrow and stoppable and not self.preempting and self.goes_before(spec.priority)

    def gap_ms(self, now: int) -> int:
        """Returns for how long a task that starts now may use more than `spare`, or less than 0."""
        if self.preempting:
            return -1
        return NEVER if self.after_downtime else self.start - now if self.start < NEVER else -1


Earmarks = dict[WorkerState, list[Earmark]]


def usable_capacity(
    capacity: Capacity, earmarks: list[Earmark] | None, spec: SchedulingSpec, now: int, borrow: bool = True
) -> Capacity:
    """Returns the part of `capacity` that a task with this spec may use beside the earmarks."""
    for earmark in earmarks or ():
        if not earmark.allows_backfill(spec, now, borrow):
            capacity = within(capacity, earmark.spare)
    return capacity


def plan(lane: Lane, worker: WorkerState, now: int, pools: Timeline | None = None) -> Earmark | None:
    """Returns the earliest earmark for the lane on this worker, if possible in a gap of the `pools` too.

    The result is None if the task could never fit there, as when it would have to wait for a service to end.
    """
    shape = lane.spec.shape
    if not worker.fit(shape, worker.total, stretch=False):
        return None
    if pools and (around := _around_bookings(lane, worker, now, pools)):
        return around
    if worker.allocation:
        # On a borrowed worker every attempt has an end, and nothing can run after the allocation's.
        return _around_bookings(lane, worker, now)
    if (worker.calendar or worker.paused) and (around := _around_bookings(lane, worker, now)):
        return around
    now_free, held = dict(worker.free), dict[ActiveAttempt, Amounts]()
    for run in worker.runs.values():
        amounts = run.grant
        if run.task_range.spec.preemptible and run.yields_to(lane):
            give(now_free, amounts)
            if not (run.pausable and (amounts := run.kept_from(lane))):
                continue
            take(now_free, amounts)
        elif run.resumes_by is not None and not run.stays_paused_for(lane):
            take(now_free, run.lent)
            amounts += run.lent
        if not run.never_ends:
            held[run] = amounts
    runs = sorted(held, key=_ends_at)
    capacity, start, freed = dict(now_free), 0, 0
    while not (grant := worker.fit(shape, capacity, stretch=False)):
        if freed == len(runs):
            return None
        start = runs[freed].ends_at
        while freed < len(runs) and runs[freed].ends_at == start:
            give(capacity, held[runs[freed]])
            freed += 1
    if start == NEVER:
        spare, waits_for, gathers = drain(grant, now_free, {run: held[run] for run in runs})
        return Earmark(lane, lane.head.job, worker, worker.version, NEVER, spare, waits_for, pinned=gathers)
    take(capacity, grant)
    return Earmark(lane, lane.head.job, worker, worker.version, start, capacity, runs[:freed])


def _around_bookings(
    lane: Lane, worker: WorkerState, now: int, pools: Timeline | None = None
) -> Earmark | None:
    """Earmarks the first gap between bookings and ways back that is long enough, if one is certain."""
    head, shape = lane.head, lane.spec.shape
    timeline = Timeline(worker, lambda run: 0 if run.yields_to(lane) else max(now + 1, run.ends_at))
    length_ms = needed_on(worker, lane.spec, now)
    for run in worker.runs.values():
        if run.pausable and run.yields_to(lane):
            timeline.reserve(run.kept_from(lane), 0, run.own_end(run.task_range.spec))
        elif run.resumes_by is not None and not run.stays_paused_for(lane):
            timeline.reserve(run.lent, now if run.resumes_by == NEVER else run.resumes_by, run.ends_at)
            length_ms = lane.spec.claim_ms
    if pools:
        timeline.limit_by(pools)
        length_ms = max(length_ms, needed_of_pools(lane.spec))
    if not (found := timeline.earliest(shape, length_ms, now)):
        return None
    start, spare = found
    take(spare, worker.fit(shape, spare, stretch=False) or ())
    waits_for = [run for run in worker.runs.values() if run.ends_at <= start]
    # The gap may close as time passes, so the version -1 makes the earmark never `current`.
    emptied = any(one.kind is Kind.DOWNTIME and one.start < start for one in worker.calendar)
    return Earmark(lane, head.job, worker, -1, start, spare, waits_for, after_downtime=emptied)


def drain(
    grant: Amounts, free: Capacity, runs: dict[ActiveAttempt, Amounts]
) -> tuple[Capacity, list[ActiveAttempt], bool]:
    """Plans for a grant that waits for attempts with no time limit, each of which holds the given amounts.

    With no end to count on, others may take only what the grant will not need whichever attempt ends first.
    Returns that capacity, the attempts that are waited for, and whether several of them must end.
    """
    needed = dict(grant)
    certain: Capacity = {}
    waits_for: dict[ActiveAttempt, None] = {}
    gathers = False
    held = [(run, dict(amounts)) for run, amounts in runs.items()]
    for missing in lacking(free, grant):
        holders = [(run, amounts) for run, amounts in held if amounts.get(missing)]
        waits_for.update((run, None) for run, _ in holders)
        # One of the holders must end first, and all else that it holds comes free with it.
        for name in needed:
            certain[name] = max(certain.get(name, 0), min(amounts.get(name, 0) for _, amounts in holders))
        # If the end of any one attempt would be enough, the ranking alone can decide who gets the next free
        # slot.
        gathers |= any(amounts[missing] < needed[missing] for _, amounts in holders)
    spare = with_freed(free, [tuple(certain.items())])
    take(spare, grant)
    return spare, list(waits_for), gathers


def earmark_rank(earmark: Earmark) -> tuple[int, float]:
    """Orders the earmarks that one task could have: the soonest first, then the one that lacks least.

    Attempts that the task could preempt count as gone, or the earmark would move about as they come and go.
    """
    lane, worker = earmark.lane, earmark.worker
    free = with_freed(worker.free, (run.grant for run in worker.runs.values() if run.yields_to(lane)))
    return earmark.start, max(1 - free.get(name, 0) / amount for name, amount in lane.spec.shape.least)
