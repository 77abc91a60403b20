"""Limits what a lane may take of its user's quota, its group's quota and the site's pools.

The first lane in the ranking reserves what its next task needs, and the other lanes share the rest. For
example, Ada's quota is 8 CPUs, she uses 4, and her first job needs 6. Her later 1-CPU jobs may not start, or
they could keep the large job waiting for ever. A task must also leave enough for the bookings that open
while it runs.

Only a preemptible task may exceed a quota. It then goes last in `Ranking`, and yields to others.
"""

from collections.abc import Callable

from dibs.core.events import EventContext
from dibs.core.queue.fair_share import Share
from dibs.core.queue.queue import Lane, LaneGroup, Queue
from dibs.core.queue.ranking import Ranking, ShapeFilter
from dibs.core.queue.shape_index import ShapeSet
from dibs.core.queue.shares import Shares
from dibs.core.workers.capacity import Capacity, exceeded, take, tightest, within
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.records import SchedulingSpec


class Quotas:
    """Divides each quota and each pool between its first lane and the other lanes."""

    def __init__(
        self, context: EventContext, queue: Queue, shares: Shares, ranking: Ranking, fleet: Fleet
    ) -> None:
        self._context = context
        self._queue = queue
        self._shares = shares
        self._ranking = ranking
        self._fleet = fleet
        self._divisions: dict[Share, tuple[Lane | None, Capacity]] = {}
        """Maps each quota that has queued tasks to its first lane, and what is left for the others."""
        self._left: dict[tuple[Share, int], Capacity] = {}
        """What each quota has left for a task of some length, as of the last review."""
        self.users_to_recheck: dict[str, None] = {}
        """The users whose quota may now allow a lane that it held back before."""
        self._pooled: dict[str, tuple[Lane | None, int]] = {}
        """Maps each pool to the first lane that needs it, and what is left for the others."""
        self._seen: Capacity = {}
        """What each pool had left when it was last divided."""

    def review(self) -> None:
        """Divides quotas and pools again.

        Call this when the ranking, a quota or what anyone holds may have changed.
        """
        if self._shares.governed:
            self._review_quotas()
        for name in self._fleet.pools.free if self._queue.lanes else ():
            self._review_pool(name)

    @property
    def enabled(self) -> bool:
        return self._shares.governed

    def _review_quotas(self) -> None:
        shares, before, changed = self._shares, self._divisions, set(self._shares.mark_attempts())
        waiting: dict[Share, dict[str, None]] = {}
        for level in self._queue.levels.values():
            for user, groups in level.users.items():
                for chosen in dict.fromkeys(group.spec.group for group in groups.values()):
                    for share in shares.of(user, chosen):
                        waiting.setdefault(share, {})[user] = None
        self._divisions, self._left = {}, {}
        # Users come before groups, so that a lane which its user's quota holds back takes no group's part.
        for share in sorted(waiting, key=lambda share: share.account.user not in shares):
            if share.most:
                self._divisions[share] = self._divide(share)
            if share in changed or (share in before and self._divisions.get(share) != before[share]):
                self.users_to_recheck.update(waiting[share])

    def _review_pool(self, name: str) -> None:
        """Divides a pool. The first lane reserves its part, so that small tasks cannot starve it."""
        fleet, shapes = self._fleet, self._queue.shapes
        needing = ShapeSet(shapes.under({}) & ~shapes.under({name: 0}))
        left = fleet.pools.free[name]
        lanes = [lane for lane in self._ranking.heads(lambda group: needing) if needing.flags[lane.slot]]
        division: tuple[Lane | None, int] = None, left
        for lane in lanes:
            least = self._shares.least(lane.spec)
            possible = (
                fleet.least_grant(lane.spec.shape) and lane.unschedulable_at_version != fleet.capacity_version
            )
            attainable = dict(least)[name] <= fleet.pools.sizes[name] - fleet.pools.held_by_services.get(
                name, 0
            )
            if possible and attainable and not exceeded(self.quota(lane) or {}, least):
                division = lane, left - dict(least)[name]
                break
        before = self._pooled.get(name)
        if (*division, left) != (before and (*before, self._seen[name])):
            self._pooled[name], self._seen[name] = division, left
            self._queue.untried_lanes.update(dict.fromkeys(lanes))

    def has_reserved_part(self, lane: Lane) -> bool:
        return any(first is lane for first, _ in (*self._divisions.values(), *self._pooled.values()))

    def pool_first(self, name: str) -> Lane | None:
        return self._pooled[name][0] if name in self._pooled else None

    def _divide(self, share: Share) -> tuple[Lane | None, Capacity]:
        """Returns a quota's first lane, and what is left of the quota once that lane has its part.

        A lane that waits for a service to end, or for a booking to pass, reserves nothing, since it might
        hold its part for ever.
        """
        shares, left, now = self._shares, share.quota_left(), self._context.now
        attainable = {name: most - share.held_by_services.get(name, 0) for name, most in share.most.items()}
        possible = ShapeSet(self._queue.shapes.under(attainable))

        def counted(spec: SchedulingSpec) -> bool:
            return not spec.preemptible and share in shares.of(spec.user, spec.group)

        user = share.account.user if share.account.user in shares else None
        for lane in self._ranking.heads(lambda group: possible if counted(group.spec) else None, user):
            spec = lane.spec
            if (
                counted(spec)
                and self._fleet.least_grant(spec.shape)
                and lane.unschedulable_at_version != self._fleet.capacity_version
                and not exceeded(attainable, least := self._shares.least(lane.spec))
                and not exceeded(self.quota(lane) or {}, least)
                and not (
                    share.bookings and exceeded(shares.left_for(share, now, spec.claim_ms, share.runs), least)
                )
            ):
                kept = dict(least)
                return lane, {name: amount - kept.get(name, 0) for name, amount in left.items()}
        return None, left

    def first(self, share: Share) -> Lane | None:
        return self._divisions[share][0] if share in self._divisions else None

    def kept_from(self, spec: SchedulingSpec) -> tuple[Lane | None, Capacity]:
        """Returns another member's lane whose part of the group's quota a lease must leave, and the rest."""
        shares = self._shares.limiting(spec.user, spec.group)
        first, rest = self._divisions.get(shares[-1], (None, {})) if shares else (None, {})
        ahead = first and first.spec.user != spec.user and first.spec.priority >= spec.priority
        return (first, rest) if ahead else (None, {})

    def pushes_beyond(self, lane: Lane, ahead: Lane) -> bool:
        """Whether starting the lane's first task would put a preemptible lane ahead of it beyond a quota."""
        if lane is ahead or ahead.beyond_quota or not ahead.spec.preemptible:
            return False
        theirs = self._shares.limiting(ahead.spec.user, ahead.spec.group)
        for share in self._shares.limiting(lane.spec.user, lane.spec.group):
            take(left := share.quota_unused(), self._shares.least(lane.spec))
            if share in theirs and exceeded(within(share.most, left), self._shares.least(ahead.spec)):
                return True
        return False

    def caps(self, lane: Lane) -> Capacity | None:
        """Returns the most that the lane's first task may be granted, or None if nothing limits it."""
        caps = self.quota(lane)
        for name, _ in lane.spec.shape.amounts if self._pooled else ():
            if name in self._pooled:
                first, rest = self._pooled[name]
                left = self._fleet.pools.free[name]
                most = left if lane is first else min(left, rest)
                caps = (caps or {}) | {name: min(most, (caps or {}).get(name, most))}
        return caps

    def quota(self, lane: Lane) -> Capacity | None:
        """Returns the most that the quotas let the lane's first task have, or None if they set no limit."""
        spec = lane.spec
        if not self._divisions or not (shares := self._shares.limiting(spec.user, spec.group)):
            return None
        if spec.preemptible:  # A task that takes its turn as within the quota must not stretch beyond it.
            return None if self._shares.beyond_quota(spec) else tightest(s.quota_unused() for s in shares)
        return tightest(self.allowance(share, lane) for share in shares if share in self._divisions)

    def allowance(self, share: Share, lane: Lane) -> Capacity:
        """Returns the most that one quota lets the lane's first task have."""
        first, rest = self._divisions.get(share, (lane, {}))
        key = share, lane.spec.claim_ms if share.bookings else 0
        if key not in self._left:
            self._left[key] = self._shares.left_for(share, self._context.now, key[1])
        return self._left[key] if lane is first else tightest((self._left[key], rest))

    def exceeded_by(self, lane: Lane) -> list[str]:
        caps = self.caps(lane)
        return exceeded(caps, self._shares.least(lane.spec)) if caps else []

    def suitability(self, lane: Lane) -> Callable[[WorkerState], bool] | None:
        """Returns a test for the workers on which the lane's first task would stay within its quota.

        The result is None if the answer is the same on every worker.
        """
        caps, shape = self.caps(lane), lane.spec.shape
        if caps and shape.varies:
            return lambda worker: worker.fit(shape, within(worker.total, caps)) is not None
        return None

    def narrow(self, shape_filter: ShapeFilter | None) -> ShapeFilter | None:
        """Makes a filter also skip what quotas hold back, so a user at their quota adds nothing to a walk."""
        if not self._divisions:
            return shape_filter
        shapes = self._queue.shapes
        everything = ShapeSet(shapes.under({}))
        narrowed: dict[tuple[tuple[Share, ...], ShapeSet], ShapeSet] = {}

        def narrower(group: LaneGroup) -> ShapeSet | None:
            fitting, spec = shape_filter(group) if shape_filter else everything, group.spec
            if (
                fitting is None
                or spec.preemptible
                or not (own := self._shares.limiting(spec.user, spec.group))
            ):
                return fitting
            if (own, fitting) not in narrowed:
                mask = fitting.mask
                for first, rest in (self._divisions[share] for share in own if share in self._divisions):
                    allowed = shapes.under(rest)
                    if first and not self.exceeded_by(first):
                        allowed[first.slot] = True
                    mask = mask & allowed
                narrowed[own, fitting] = ShapeSet(mask)
            return narrowed[own, fitting]

        return narrower
