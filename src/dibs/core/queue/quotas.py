"""Limits what a lane may take of its user's quota and of the site's pools.

The first lane in the ranking reserves what its next task needs, and the other lanes share the rest. For
example, Ada's quota is 8 CPUs, she uses 4, and her first job needs 6. Her later 1-CPU jobs may not start, or
they could keep the large job waiting for ever. Preemptible tasks do not count against a quota.
"""

from collections.abc import Callable

from dibs.core.queue.fair_share import Shares
from dibs.core.queue.queue import Lane, LaneGroup, Queue
from dibs.core.queue.ranking import Ranking, ShapeFilter
from dibs.core.queue.shape_index import ShapeSet
from dibs.core.workers.capacity import Capacity, exceeded, times, within
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.resources import Amounts


class Quotas:
    """Divides each quota and each pool between its first lane and the other lanes."""

    def __init__(self, queue: Queue, shares: Shares, ranking: Ranking, fleet: Fleet) -> None:
        self._queue = queue
        self._shares = shares
        self._ranking = ranking
        self._fleet = fleet
        self._divisions: dict[str, tuple[Lane | None, Capacity]] = {}
        """Maps each queued user who has a quota to their first lane, and what is left for the others."""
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
        users = (user for user in self._queue.users() if user in self._shares.limited_users)
        divisions = {user: self._divide(user) for user in users} if self._shares.limited_users else {}
        if divisions != self._divisions:
            changed = (user for user in self._divisions if divisions.get(user) != self._divisions[user])
            self.users_to_recheck.update(dict.fromkeys(changed))
            self._divisions = divisions
        for name in self._fleet.pools.free:
            self._review_pool(name)

    def _review_pool(self, name: str) -> None:
        """Divides a pool. The first lane reserves its part, so that small tasks cannot starve it."""
        fleet, shapes = self._fleet, self._queue.shapes
        needing = ShapeSet(shapes.under({}) & ~shapes.under({name: 0}))
        left = fleet.pools.free[name]
        lanes = [lane for lane in self._ranking.heads(lambda group: needing) if needing.flags[lane.slot]]
        division: tuple[Lane | None, int] = None, left
        for lane in lanes:
            least = self._least(lane)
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
        return self.first(lane.spec.user) is lane or any(first is lane for first, _ in self._pooled.values())

    def pool_first(self, name: str) -> Lane | None:
        return self._pooled[name][0] if name in self._pooled else None

    def _divide(self, user: str) -> tuple[Lane | None, Capacity]:
        """Returns the user's first lane, and what is left of their quota once that lane has its part.

        A lane that waits for a service to end reserves nothing, since it would hold its part for ever.
        """
        share = self._shares[user]
        left = share.quota_left()
        attainable = {
            name: most - share.held_by_services.get(name, 0) for name, most in share.account.quota.most
        }
        possible = ShapeSet(self._queue.shapes.under(attainable))
        for lane in self._ranking.heads(lambda group: None if group.spec.preemptible else possible, user):
            grant = times(self._fleet.least_grant(lane.spec.shape) or (), lane.spec.nodes)
            impossible = (
                not grant
                or exceeded(attainable, grant)
                or lane.unschedulable_at_version == self._fleet.capacity_version
            )
            if not (impossible or lane.spec.preemptible):
                kept = dict(grant)
                return lane, {name: amount - kept.get(name, 0) for name, amount in left.items()}
        return None, left

    def first(self, user: str) -> Lane | None:
        return self._divisions[user][0] if user in self._divisions else None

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
        user = lane.spec.user
        if user not in self._divisions or lane.spec.preemptible:
            return None
        first, rest = self._divisions[user]
        return self._shares[user].quota_left() if lane is first else rest

    def exceeded_by(self, lane: Lane) -> list[str]:
        caps = self.caps(lane)
        return exceeded(caps, self._least(lane)) if caps else []

    def suitability(self, lane: Lane) -> Callable[[WorkerState], bool] | None:
        """Returns a test for the workers on which the lane's first task would stay within its quota.

        The result is None if the answer is the same on every worker.
        """
        caps, shape = self.caps(lane), lane.spec.shape
        if caps and shape.varies:
            return lambda worker: worker.fit(shape, within(worker.total, caps)) is not None
        return None

    def _least(self, lane: Lane) -> Amounts:
        return times(self._fleet.least_grant(lane.spec.shape) or lane.spec.shape.least, lane.spec.nodes)

    def narrow(self, shape_filter: ShapeFilter | None) -> ShapeFilter | None:
        """Makes a filter also skip what quotas hold back, so a user at their quota adds nothing to a walk."""
        if not self._divisions:
            return shape_filter
        shapes = self._queue.shapes
        everything = ShapeSet(shapes.under({}))
        narrowed: dict[tuple[str, ShapeSet], ShapeSet] = {}

        def narrower(group: LaneGroup) -> ShapeSet | None:
            fitting, user = shape_filter(group) if shape_filter else everything, group.spec.user
            if fitting is None or user not in self._divisions or group.spec.preemptible:
                return fitting
            if (user, fitting) not in narrowed:
                first, rest = self._divisions[user]
                allowed = shapes.under(rest)
                if first and not self.exceeded_by(first):
                    allowed[first.slot] = True
                narrowed[user, fitting] = ShapeSet(allowed & fitting.mask)
            return narrowed[user, fitting]

        return narrower
