"""Chooses the preemptible attempts to stop or pause so that a blocked task can start.

The fewest attempts are stopped, and among equally few the youngest, so that the least work is lost. Attempts
that stop within a minute are preferred, or else the soonest. Those that are already stopping count as gone.
`ActiveAttempt.yields_to` decides who may preempt whom.

A pausable attempt is paused, which frees only its CPUs and GPUs. It is stopped only if that will not do, and
it is beyond a quota or the task is within a guarantee.
"""

from collections.abc import Iterable
from itertools import combinations, islice
from math import comb

from dibs.core.claims.timeline import Timeline, beside_paused, needed_on
from dibs.core.placement.earmarks import Earmark, Earmarks, usable_capacity
from dibs.core.queue.queue import Lane
from dibs.core.queue.shares import SHORT_GRACE_MS
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import Capacity, give, take, with_freed, within
from dibs.core.workers.worker import WorkerState
from dibs.model.jobs.pauses import PauseCause
from dibs.model.records import SchedulingSpec
from dibs.model.resources import MEM, PEAK
from dibs.model.text.timestamps import NEVER

_MOST_TASKS = 64
"""Capacity is freed for at most this many tasks of one lane at a time."""
_MOST_WORKERS = 64
"""The best worker is chosen among at most this many on which preemption would help."""
_MOST_TRIALS = 2000
"""If there are more sets of victims of one size than this, a greedy choice replaces the full search."""

Victims = dict[ActiveAttempt, bool]
"""Attempts that must make way, each with whether it is paused and not stopped."""


class _WorkerPlan:
    """The victims on one worker, and its capacity once the attempts that are stopping have gone."""

    def __init__(
        self,
        lane: Lane,
        worker: WorkerState,
        earmarks: list[Earmark] | None,
        now: int,
        after: int,
        slow: bool = False,
    ) -> None:
        """The task starts no sooner than `after`.

        Only a `slow` plan counts on attempts that may take longer than `SHORT_GRACE_MS` to stop.
        """
        self.worker, self.slow, self._after = worker, slow, after
        self._spec, self._earmarks, self._now = lane.spec, earmarks, now
        self._lane, self._guaranteed = lane, lane.guaranteed
        latest = NEVER if slow else now + SHORT_GRACE_MS
        runs = [run for run in worker.runs.values() if min(run.ends_at, self._gone_at(run)) <= latest]
        # An attempt that is stopping is a candidate too, if preempting it would cut its grace short.
        self._candidates = [
            run
            for run in runs
            if run.yields_to(lane) and (not run.attempt.stop or self._gone_at(run) < run.ends_at)
        ]
        self._candidates.sort(key=lambda run: (run.attempt.started_at, run.key), reverse=True)
        self.leaving = [
            run for run in runs if run.attempt.stop and run not in self._candidates and run.ends_at <= latest
        ]
        self._yielding = [run for run in self._candidates if run.pause and (run.is_paused or run.is_pausing)]
        """The attempts whose ways back do not hold the lane up."""
        self._pausing = {
            run: None
            for run in runs
            if run.pause and run.is_pausing and (run.pause.held_by or run in self._yielding)
        }
        """The attempts that count as paused, and not as stopped, when they leave."""
        self.leaving += self._pausing
        self._candidates = [
            run
            for run in self._candidates
            if run not in self._pausing and (run not in self._yielding or run.owes(lane) or not run.pausable)
            if not (run.attempt.pauses and run.pausable and run.just_paused_in_vain(now))
        ]
        self._candidates.sort(key=lambda run: not run.pausable)
        self._yielding += [run for run in worker.staying_paused_for(lane) if not run.yields_to(lane)]
        self.capacity = self._without(worker.free, self.leaving)
        self._taken: Capacity = {}
        self._ram_bytes = self.tasks = 0
        self.victims = self._choose()

    @classmethod
    def best(cls, lane: Lane, worker: WorkerState, earmarks: Earmarks, now: int, after: int) -> "_WorkerPlan":
        """Returns a quick plan if one works, so that nobody waits for a long grace period needlessly."""
        quick = cls(lane, worker, earmarks.get(worker), now, after)
        lingering = any(run.task_range.spec.grace_ms > SHORT_GRACE_MS for run in worker.runs.values())
        return (
            cls(lane, worker, earmarks.get(worker), now, after, True)
            if quick.victims is None and lingering
            else quick
        )

    def _gone_at(self, run: ActiveAttempt) -> int:
        return self._now + run.notice_ms(self._guaranteed)

    def _without(self, capacity: Capacity, gone: Iterable[ActiveAttempt]) -> Capacity:
        capacity = dict(capacity)
        for run in gone:
            give(capacity, run.grant)
            if run in self._pausing:
                take(capacity, run.kept)
        return capacity

    def _unbooked_without(self, victims: Iterable[ActiveAttempt]) -> Capacity:
        victims = list(victims)
        capacity = self._without(self.capacity, victims)
        # The task can start only once they have gone, and no booking may be in its way from then on.
        gone = {*victims, *self.leaving}
        start = max([self._after, *map(self._gone_at, gone)])
        worker, spec = self.worker, self._spec
        if worker.calendar and worker.calendar.starts_before(end := start + needed_on(worker, spec, start)):
            timeline = Timeline(worker, lambda run: 0 if run in gone else run.ends_at)
            for run in gone.intersection(self._pausing):
                timeline.reserve(run.kept, 0, NEVER)
            capacity = within(capacity, timeline.capacity(self._now, end))
        if worker.paused:
            return beside_paused(worker, capacity, spec.claim_ms, start, gone.union(self._yielding))
        return capacity

    def _capacity_without(self, victims: Iterable[ActiveAttempt]) -> Capacity:
        unbooked = self._unbooked_without(victims)
        capacity = usable_capacity(unbooked, self._earmarks, self._spec, self._now, borrow=False)
        return with_freed(capacity, [tuple(self._taken.items())])

    def _enough(self, victims: Iterable[ActiveAttempt]) -> bool:
        return self.worker.fit(self._spec.shape, self._capacity_without(victims), stretch=False) is not None

    def _choose(self) -> list[ActiveAttempt] | None:
        """Returns the victims that would let one more task start, or None if no victims would."""
        pausable = [run for run in self._candidates if run.pausable]
        pausable = [run for run in pausable if not run.attempt.stop and (run.is_paused or run.can_pause)]
        self._pausing.update(dict.fromkeys(pausable))
        victims = self._fewest()
        if victims is None and (owing := [run for run in pausable if run.owes(self._lane)]):
            for run in owing:
                del self._pausing[run]
            for run in (victims := self._fewest()) or ():
                if run in owing and not run.gpu_bytes:
                    self._pausing[run] = None
                    if not self._enough(victims or ()):
                        del self._pausing[run]
        return victims

    def _fewest(self) -> list[ActiveAttempt] | None:
        candidates = self._candidates
        if self._pausing:
            left = dict(self.worker.free)
            take(left, ((MEM, self._ram_bytes), (PEAK, self._ram_bytes)))
            paused = [run for run in candidates if run in self._pausing]
            fitting = within_ram(paused, left, self._spec)
            candidates = [run for run in candidates if run in fitting or run not in paused]
        if not self._enough(candidates):
            return None
        for size in range(len(candidates) + 1):
            if comb(len(candidates), size) > _MOST_TRIALS:
                break
            for victims in combinations(candidates, size):
                if self._enough(victims):
                    return list(victims)
        # Spare whichever can be spared: the smallest first, and the oldest among equals.
        chosen = list(candidates)
        for run in sorted(candidates, key=lambda run: (self._size(run), run.attempt.started_at)):
            if self._enough(other for other in chosen if other is not run):
                chosen.remove(run)
        return chosen

    def _size(self, run: ActiveAttempt) -> float:
        needed = dict(self._spec.shape.least)
        return sum(min(1.0, amount / needed[name]) for name, amount in run.grant if name in needed)

    def cost(self) -> tuple[int, bool, int, int]:
        victims = self.victims or []
        stopped = [run for run in victims if run not in self._pausing]
        lost_ms = sum(self._now - (run.attempt.started_at or 0) for run in stopped)
        late = self._ready_at(victims) if self.slow else 0
        return late, any(run.pausable for run in stopped), len(victims), lost_ms

    def _ready_at(self, victims: list[ActiveAttempt]) -> int:
        """Returns when the victims will have gone, and as many of those that are stopping as are needed."""
        capacity, gone_at = self._capacity_without(victims), max([self._now, *map(self._gone_at, victims)])
        for run in sorted((run for run in self.leaving if run.attempt.stop), key=lambda run: -run.ends_at):
            take(capacity, run.grant)
            if not self.worker.fit(self._spec.shape, capacity, stretch=False):
                return max(gone_at, run.ends_at)
        return gone_at

    def accept(self) -> Victims:
        """Plans on the chosen victims' going. Returns them, but for those that need only stay paused."""
        victims = {run: run in self._pausing for run in self.victims or ()}
        grant = self.worker.fit(self._spec.shape, self._capacity_without(victims), stretch=False)
        assert grant is not None
        self.capacity = self._without(self.capacity, victims)
        self._ram_bytes += sum(run.gpu_bytes for run, paused in victims.items() if paused)
        take(self._taken, grant)
        self.leaving += victims
        self._candidates = [run for run in self._candidates if run not in victims]
        self.tasks += 1
        self.victims = self._choose()
        return {run: paused for run, paused in victims.items() if not (paused and run.is_paused)}

    def earmark(self, lane: Lane) -> Earmark:
        ends = (min(run.ends_at, self._gone_at(run)) for run in self.leaving)
        start = max(ends, default=self._now)
        # What a booking needs is not spare. A task that took it would be preempted at once, again and again.
        spare = with_freed(self._unbooked_without(()), [tuple(self._taken.items())])
        return Earmark(
            lane, lane.head.job, self.worker, -1, start, spare, self.leaving, pinned=True, preempting=True
        )


def pause_cause(run: ActiveAttempt, lane: Lane) -> PauseCause:
    if not run.owes(lane):
        return PauseCause.PRIORITY
    return PauseCause.QUOTA if run.beyond_quota else PauseCause.GUARANTEE


def within_ram(runs: Iterable[ActiveAttempt], free: Capacity, spec: SchedulingSpec) -> list[ActiveAttempt]:
    """Returns the first attempts whose GPU memory would fit in the free RAM together, beside a task's own."""
    needs, chosen = dict(spec.shape.amounts), []
    left = max(0, min(free.get(name, 0) - needs.get(name, 0) for name in (MEM, PEAK)))
    for run in runs:
        if (more := 0 if run.is_paused else run.gpu_bytes) <= left:
            chosen.append(run)
            left -= more
    return chosen


def choose_victims(
    lane: Lane,
    tasks: int,
    workers: Iterable[WorkerState],
    earmarks: Earmarks,
    now: int,
    pool_freed_at: int | None = None,
) -> tuple[Victims, list[Earmark]]:
    """Returns the victims for some of the lane's tasks, and earmarks for the freed capacity.

    A lane that waits until `pool_freed_at` anyway may also be given capacity that is free already.
    """
    everywhere = (
        _WorkerPlan.best(lane, worker, earmarks, now, pool_freed_at or now)
        for worker in workers
        if pool_freed_at
        or any(run.attempt.stop or run.is_pausing or run.yields_to(lane) for run in worker.runs.values())
        if worker.usable
    )
    useful = (p for p in everywhere if p.victims or (p.victims == [] and (p.leaving or pool_freed_at)))
    plans = list(islice(useful, _MOST_WORKERS))
    victims: Victims = {}
    for _ in range(min(tasks, _MOST_TASKS)):
        possible = [plan for plan in plans if plan.victims is not None]
        if not possible:
            break
        victims |= min(possible, key=_WorkerPlan.cost).accept()
    return victims, [plan.earmark(lane) for plan in plans if plan.tasks]


def choose_victims_for_ranks(
    lane: Lane, workers: Iterable[WorkerState], earmarks: Earmarks, now: int
) -> tuple[Victims, list[Earmark]]:
    """Works like `choose_victims`, but frees capacity for every rank of one job or for none."""
    everywhere = (_WorkerPlan.best(lane, worker, earmarks, now, now) for worker in workers if worker.usable)
    possible = islice((p for p in everywhere if p.victims is not None), lane.spec.nodes + _MOST_WORKERS)
    plans = sorted(possible, key=_WorkerPlan.cost)[: lane.spec.nodes]
    if len(plans) < lane.spec.nodes:
        return {}, []
    victims = {run: paused for plan in plans for run, paused in plan.accept().items()}
    return victims, [plan.earmark(lane) for plan in plans]
