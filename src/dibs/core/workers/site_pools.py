"""Models the resources that belong to the whole site and to no one worker, such as licences or storage.

Together these *pools* are one more place with capacity, attempts and a calendar, so timelines, deadlines and
the planner treat them as they treat a worker. Whatever has a pool in its grant is listed here as well as on
its worker. A *pool booking* has nothing else in its grant, and is listed only here.

A task that was submitted to a pool booking joins the ordinary queue once the booking is open. It *draws* its
part of the pools from the booking, and takes the rest of its grant from a worker like any other task.
"""

from typing import NamedTuple

from dibs.core.claims.timeline import Timeline, needed_of_pools
from dibs.core.queue.queue import Lane, precedence
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import Capacity, give, take, times
from dibs.core.workers.gpu_access import Consider
from dibs.core.workers.worker import WorkerState
from dibs.model.records import SITE_POOLS, SchedulingSpec, WorkerInfo
from dibs.model.resources import Amounts, Shape
from dibs.model.text.timestamps import NEVER


class Excess(NamedTuple):
    """The part of a lane's need that is beyond a quota, and the users who share that quota."""

    amount: int = 0
    users: tuple[str, ...] = ()


class PoolDivision(NamedTuple):
    """How one pool is divided between the first lane that needs it and the other lanes."""

    first: Lane | None = None
    reserved: tuple[tuple[int, int], ...] = ()
    """Each time at which the first lane may start, or 0 for now, with what others may still hold then."""
    second: Lane | None = None
    """The next lane of another user. Work beyond a quota must leave that lane its part too."""
    excess: Excess = Excess()
    """What is not kept for the first lane from work that is within another quota."""

    def left_until(self, end: int, free: int, user: str, beyond_quota: bool = False) -> int:
        """Returns how much of what is free a user's other work may hold until that time."""
        spared = 0 if beyond_quota or user in self.excess.users else self.excess.amount
        return min([free, *(rest + spared for start, rest in self.reserved if end > start)])


class SitePools(WorkerState):
    """The pools of the setting `site_resource`, or the part of them that an open pool booking holds."""

    def __init__(self, sizes: Amounts, names: frozenset[str] | None = None) -> None:
        super().__init__(WorkerInfo(SITE_POOLS, sizes))
        self.names = frozenset(self.total) if names is None else names
        """The names of all the site's pools."""
        self.online = True
        self.held_by_services: Capacity = dict.fromkeys(self.total, 0)
        self.open: dict[int, WorkerState] = {}
        """Maps each open pool booking to its inside. `Claims` sets this."""
        self.divisions: dict[str, PoolDivision] = {}
        """`Quotas` sets this."""
        self.beyond_quota_at: dict[ActiveAttempt, int] = {}
        """When bookings will put preemptible attempts beyond a quota of a pool. `Quotas` sets this."""
        self.reclaimed_for: set[Lane] = set()
        """The lanes that will have their parts once preempted attempts have gone. `reclaim_pools` sets it."""
        self.earmarked: dict[Lane, int] = {}
        """When each lane's earmarks on workers start. `Placement` sets this."""
        self._open_on_workers = 0

    def pooled(self, amounts: Amounts) -> Amounts:
        """Returns the part of a grant or of a shape's needs that comes from the pools."""
        return tuple([pair for pair in amounts if pair[0] in self.names])

    def needed_by(self, spec: SchedulingSpec) -> Amounts:
        """Returns the least that a task needs of the pools, or that all the ranks of a job do."""
        return times(self.pooled(spec.shape.amounts), spec.nodes)

    def undrawn(self, spec: SchedulingSpec, amounts: Amounts) -> Amounts:
        """Returns a task's amounts without what it draws from its booking, which has been counted already."""
        return amounts if spec.claim is None else tuple(pair for pair in amounts if pair[0] not in self.names)

    def fit(
        self, shape: Shape, capacity: Capacity, stretch: bool = True, gpus: Consider = Consider.OPEN
    ) -> Amounts | None:
        """Fits what a shape needs of the pools, and ignores the rest. That may be nothing."""
        return super().fit(Shape(self.pooled(shape.amounts), most=self.pooled(shape.most)), capacity, stretch)

    def part(self, grant: Amounts, parent_claim: ActiveAttempt | None = None) -> WorkerState:
        inner = SitePools(grant, self.names)
        inner.parent_claim = parent_claim
        return inner

    def taken_by(self, run: ActiveAttempt) -> Amounts:
        return self.pooled(run.attempt.grant)

    def draw(self, run: ActiveAttempt) -> None:
        """Has a new attempt draw from its task's booking, if that is a pool booking."""
        if inner := self.open.get(run.task_range.spec.claim or 0):
            run.drawn_from, run.grant = inner, self.undrawn(run.task_range.spec, run.grant)

    def count(self, run: ActiveAttempt, spec: SchedulingSpec, step: int) -> None:
        """Takes the part of the pools that a run on a worker has with a step of 1, or returns it with -1."""
        if not ((amounts := self.taken_by(run)) or run.drawn_from):
            return
        place = run.drawn_from or self
        place.version += 1
        if step > 0:
            place.runs[run.key] = run
        else:
            del place.runs[run.key]
        (take if step > 0 else give)(place.free, amounts)
        if place is self and spec.service:
            (give if step > 0 else take)(self.held_by_services, amounts)
        self._open_on_workers += step * (run.is_claim and not spec.lease)

    @property
    def booked(self) -> bool:
        """Whether any booking holds a part of the pools, now or later."""
        return bool(self.calendar or self.open or self._open_on_workers)

    def reclaimable(self, name: str, lane: Lane) -> list[ActiveAttempt]:
        """Lists the attempts that hold a part of one pool beyond a quota, and must yield it to the lane."""
        beyond = (run for run in self.runs.values() if run.beyond_quota and run.yields_to(lane))
        return [run for run in beyond if name in dict(run.grant)]

    def attainable(self, name: str, lane: Lane) -> int:
        """Returns how much of one pool the lane can have without waiting for a service to end."""
        held = self.held_by_services[name]
        services = (
            (run for run in self.reclaimable(name, lane) if run.task_range.spec.service) if held else ()
        )
        return self.total[name] - held + sum(dict(run.grant)[name] for run in services)

    def first_lanes(self) -> list[Lane]:
        """Lists the lanes that have a part of some pool reserved."""
        return list(
            dict.fromkeys(one.first for one in self.divisions.values() if one.first and one.first.heap)
        )

    def timeline(self, now: int) -> Timeline:
        return Timeline(self, lambda run: self.held_until(run, now))

    def held_until(self, run: ActiveAttempt, now: int) -> int:
        """Returns when others may count on an attempt's part. One that should have ended counts for now."""
        stopped_at = max(self.beyond_quota_at.get(run, NEVER), now + run.short_grace_ms)
        return max(now + 1, min(run.ends_at, stopped_at))

    def first_gap(self, spec: SchedulingSpec, timeline: Timeline, after: int) -> tuple[int, Capacity] | None:
        """Finds the first time at which the pools are certain to let a task start, and what is free then."""
        return timeline.earliest(Shape(self.needed_by(spec)), needed_of_pools(spec), after)

    def gaps_for(self, lane: Lane, now: int) -> Timeline | None:
        """Returns the timeline that an earmark of a first lane must also fit, if bookings shape it."""
        if not (self.booked and lane in self.first_lanes()):
            return None
        timeline, spec = self.timeline(now), lane.spec
        timeline.reserve(times(self.pooled(spec.shape.amounts), spec.nodes - 1), 0, NEVER)
        return timeline

    def left_by_first_lanes(self, spec: SchedulingSpec, now: int) -> dict[str, tuple[Lane, int]]:
        """Maps each pool in which a lease must not overtake the first lane to that lane, and what is left."""
        return {
            name: (one.first, one.left_until(now + spec.claim_ms, self.free[name], spec.user))
            for name, one in self.divisions.items()
            if one.first and one.first.heap and one.first.precedence >= precedence(spec.priority)
        }
