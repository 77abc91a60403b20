"""Limits what a lane may take of its user's quota, its group's quota and the site's pools.

The first lane in the ranking reserves what its next task needs, and the other lanes share the rest. For
example, Ada's quota is 8 CPUs, she uses 4, and her first job needs 6. Her later 1-CPU jobs may not start, or
they could keep the large job waiting for ever. A task must also leave enough for the bookings that open
while it runs.

Only a preemptible task may exceed a quota. It then goes last in `Ranking`, and yields to others.

A quota is divided again only when its holdings change, or when `OrderWatch` says that its lanes may have
changed places. A user who merely waits therefore adds nothing to the cost of an event.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile

import numpy as np

from dibs.core.claims.timeline import Timeline, needed_of_pools
from dibs.core.due_times import DueTimes
from dibs.core.events import EventContext
from dibs.core.queue import pool_quotas
from dibs.core.queue.fair_share import Share
from dibs.core.queue.group_table import GroupTable, RowFilter
from dibs.core.queue.order_watch import OrderWatch
from dibs.core.queue.queue import Lane, LaneGroup, Queue
from dibs.core.queue.ranking import Ranking, ShapeFilter
from dibs.core.queue.shape_index import ShapeSet
from dibs.core.queue.shares import Shares
from dibs.core.queue.usage_table import Mask
from dibs.core.workers.capacity import Capacity, exceeded, take, tightest, within
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.site_pools import PoolDivision
from dibs.core.workers.worker import WorkerState
from dibs.model.records import SchedulingSpec
from dibs.model.resources import CPU
from dibs.model.text.timestamps import NEVER

_NOTHING: Capacity = {CPU: 0}
"""Caps that every task exceeds."""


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
        self._watch = OrderWatch(context, queue, ranking)
        self._expiries = DueTimes[Share]()
        """When time alone may give each quota another first lane."""
        self._version = -1
        self._booked: set[Share] = set()
        """The quotas that had bookings when they were last divided."""
        self._left: dict[tuple[Share, int], Capacity] = {}
        """What each quota has left for a task of some length, as of the last review."""
        self._caps: dict[Lane, Capacity] = {}
        """What `quota` has answered since the last review."""
        self._loosened: dict[Share, Capacity] = {}
        """The quotas that may now allow a lane which they held back, each with what it allowed before."""
        self._pools = fleet.pools
        self._pool_versions = (-1, -1)
        self._pool_timeline: Timeline | None = None
        """The pools' timeline as of the last review, if they have bookings."""
        self._seen: dict[str, tuple[int, int]] = {}
        """What each pool had left when it was last divided, and the pools' version if they had bookings."""
        self._seen_inside: dict[int, int] = {}
        """The version of each open pool booking when its lanes were last to be tried."""

    def review(self) -> None:
        """Divides quotas and pools again.

        Call this when the ranking, a quota or what anyone holds may have changed.
        """
        if self._shares.governed:
            self._review_quotas()
        if self._pools.total and self._queue.lanes:
            self._review_pools()

    @property
    def enabled(self) -> bool:
        return self._shares.governed

    @property
    def may_hold_back(self) -> bool:
        """Whether a quota, a guarantee or a pool may hold a lane back."""
        return self._shares.governed or bool(self._pools.total)

    def _review_quotas(self) -> None:
        shares, self._left, self._caps = self._shares, {}, {}
        changed, users = dict.fromkeys(shares.mark_attempts()), self._watch.take_reordered()
        if self._version != self._fleet.capacity_version:
            self._version = self._fleet.capacity_version
            users.update(dict.fromkeys(self._queue.users()))
        due = changed | shares.touched | dict.fromkeys(self._expiries.take_due(self._context.now))
        due.update((shares[user], None) for user in users)
        shares.touched.clear()
        for share in list(due):
            due.update(
                (shares.group_shares[name], None) for name in shares.memberships.get(share.account.user, ())
            )
        # Users come before groups, so that a lane which its user's quota holds back takes no group's part.
        for share in sorted(due, key=lambda share: share.is_group):
            self._divide_again(share, share in changed)
        self._caps.clear()  # Those answers left out the groups that had yet to be divided.

    def _divide_again(self, share: Share, changed: bool) -> None:
        before, booked = self._divisions.pop(share, None), share in self._booked
        self._booked.discard(share)
        until, levels = NEVER, self._queue.levels.values()
        if share.most and (share.is_group or any(share.account.user in level.users for level in levels)):
            first, _ = self._divisions[share] = self._divide(share)
            if share.bookings:
                self._booked.add(share)
                until = self._context.now
            elif first:
                until = self._watch.first_until(first, share, lambda table: _rivals(table, share))
        self._expiries.set(share, until)
        if before or share in self._divisions:
            self._mark_rows(share)
        if changed and share.guarantee:
            self._loosen(share, _NOTHING)
        elif before and (changed or before != self._divisions.get(share)):
            self._loosen(share, _NOTHING if booked else before[1])

    def _mark_rows(self, share: Share) -> None:
        """Marks the lane groups that the quota holds back entirely, so that a walk can skip them."""
        first, rest = self._divisions.get(share, (None, {}))
        for table in self._ranking.tables():
            rows, over = table.of(share), table.over_group_quota if share.is_group else table.over_user_quota
            np.copyto(over, ~(table.may_fit(rest) | table.preemptible), where=rows)
            if (
                first
                and first.group in table.rows
                and not exceeded(share.quota_left(), self._pools.undrawn(first.spec, first.spec.shape.least))
            ):
                over[table.rows[first.group]] = False

    def _loosen(self, share: Share, allowed: Capacity) -> None:
        """Has the lanes that exceeded `allowed` tried again on every worker, if there can be any."""
        if self._queue.uneven_lanes or self._queue.shapes.any_exceeds(allowed):
            self._loosened[share] = tightest((allowed, self._loosened.get(share, {})))

    def may_have_released(self, lane: Lane) -> bool:
        """Whether a quota that held the lane back may have ceased to, since the lane was last tried."""
        spec = lane.spec
        return bool(self._loosened) and any(
            spec.shape.varies or exceeded(self._loosened[share], self._shares.least(spec))
            for share in self._shares.of(spec.user, spec.group)
            if share in self._loosened
        )

    def released(self) -> Iterator[Lane]:
        """Yields, in order, the lanes for which `may_have_released` holds and that may fit somewhere.

        Once the walk has reached its end, those lanes count as tried.
        """
        free = self._fleet.index.most_free() if self._loosened and self._fleet.workers else None
        if free and (fitting := self._queue.shapes.fitting(free)):

            def row_filter(table: GroupTable) -> Mask:
                return table.may_fit(free) & table.of_any(self._loosened)

            yield from filter(self.may_have_released, self.heads(lambda group: fitting, row_filter))
        self._loosened.clear()

    def _review_pools(self) -> None:
        pools = self._pools
        if self._pool_versions != (versions := (pools.version, self._fleet.capacity_version)):
            self._pool_versions = versions
            pools.beyond_quota_at = pool_quotas.pushed_beyond(self._shares, pools)
        self._pool_timeline = pools.timeline(self._context.now) if pools.booked else None
        for name in pools.total:
            self._review_pool(name)
        seen, self._seen_inside = (
            self._seen_inside,
            {claim: pools.open[claim].version for claim in self._queue.by_claim},
        )
        for claim, version in self._seen_inside.items():
            if version != seen.get(claim):
                self._queue.untried_lanes.update(self._queue.by_claim[claim])

    def _review_pool(self, name: str) -> None:
        """Divides a pool. The first lane reserves its part, so that small tasks cannot starve it."""
        fleet, pools, shapes = self._fleet, self._pools, self._queue.shapes
        needing = ShapeSet(shapes.under({}) & ~shapes.under({name: 0}))
        left = pools.free[name]

        def lanes() -> Iterable[Lane]:
            walk = () if needing.empty else self._ranking.heads(lambda group: needing)
            return (lane for lane in walk if needing.flags[lane.slot])

        def could_start(lane: Lane) -> bool:
            least = self._shares.least(lane.spec)
            possible = (
                fleet.least_grant(lane.spec.shape) and lane.unschedulable_at_version != fleet.capacity_version
            )
            attainable = dict(least)[name] <= pools.attainable(name, lane)
            return bool(possible and attainable and not exceeded(self.quota(lane) or {}, least))

        division, walk = PoolDivision(), iter(lanes())
        if first := next(filter(could_start, walk), None):
            within_quota = takewhile(lambda lane: self.enabled and not lane.beyond_quota, walk)
            others = (lane for lane in within_quota if lane.spec.user != first.spec.user)
            needed = dict(self._shares.least(first.spec))[name]
            division = PoolDivision(
                first,
                self._reserve(name, first, needed),
                next(filter(could_start, others), None),
                pool_quotas.excess_of(self._shares, first.spec, name, needed, pools.attainable(name, first)),
            )
        seen = left, pools.version if self._pool_timeline else 0
        if (division, seen) != (pools.divisions.get(name), self._seen.get(name)):
            pools.divisions[name], self._seen[name] = division, seen
            self._queue.untried_lanes.update(dict.fromkeys(lanes()))

    def _reserve(self, name: str, first: Lane, needed: int) -> tuple[tuple[int, int], ...]:
        """Reserves the first lane's part: in the first gap between bookings that suits it, or else now.

        If the lane's earmark starts later, the part is also reserved in the first gap from then on.
        """
        pools, timeline, now = self._pools, self._pool_timeline, self._context.now
        afters = sorted({now, max(now, pools.earmarked.get(first, 0))} - {NEVER})
        gaps = (
            filter(None, (pools.first_gap(first.spec, timeline, one) for one in afters)) if timeline else ()
        )
        reserved = tuple((start if start > now else 0, free[name] - needed) for start, free in gaps)
        return reserved or ((0, pools.free[name] - needed),)

    def has_reserved_part(self, lane: Lane) -> bool:
        firsts = map(self.first, self._shares.of(lane.spec.user, lane.spec.group))
        return lane in firsts or any(one.first is lane for one in self._pools.divisions.values())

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

        for lane in self._ranking.heads(
            lambda group: possible if counted(group.spec) else None,
            None if share.is_group else share.account.user,
            lambda table: _rivals(table, share),
        ):
            spec = lane.spec
            if (
                counted(spec)
                and self._fleet.least_grant(spec.shape)
                and lane.unschedulable_at_version != self._fleet.capacity_version
                and not exceeded(attainable, least := self._shares.least(lane.spec))
                and not (share.is_group and exceeded(self.quota(lane) or {}, least))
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
        caps, spec, pools = self.quota(lane), lane.spec, self._pools
        if not (pools.divisions and (needed := pools.pooled(spec.shape.amounts))):
            return caps
        if spec.claim is not None:
            return (caps or {}) | {name: pools.open[spec.claim].free.get(name, 0) for name, _ in needed}
        left = {name: pools.free[name] for name, _ in needed}
        for name in left:
            if lane is not (division := pools.divisions[name]).first:
                end = self._context.now + spec.claim_ms
                left[name] = division.left_until(end, left[name], spec.user, lane.beyond_quota)
            if lane.beyond_quota and division.second:
                left[name] -= dict(pools.needed_by(division.second.spec))[name]
        return tightest((caps or {}, left, self._unbooked(spec, needed_of_pools(spec))))

    def node_caps(self, lane: Lane) -> tuple[Capacity | None, Capacity | None]:
        """Divides `caps` among the nodes of the lane's first task.

        The first caps apply if the task may be stopped for a booking of a pool, and the second if it may not.
        They are one object where no booking makes a difference.
        """
        spec, caps = lane.spec, self.caps(lane)
        if caps and spec.nodes > 1:
            caps = _divided(caps, spec.nodes)
        if not (self._pools.calendar and (unbooked := self._unbooked(spec, spec.claim_ms))):
            return caps, caps
        return caps, tightest((caps or {}, _divided(unbooked, spec.nodes)))

    def _unbooked(self, spec: SchedulingSpec, length_ms: int) -> Capacity:
        """Returns what bookings leave for that long of each pool that a task needs, if they limit any."""
        if not self._pool_timeline or spec.claim is not None:
            return {}
        free = self._pool_timeline.capacity(self._context.now, min(NEVER, self._context.now + length_ms))
        return {name: free[name] for name, _ in self._pools.pooled(spec.shape.amounts)}

    def quota(self, lane: Lane) -> Capacity | None:
        """Returns the most that the quotas let the lane's first task have, or None if they set no limit."""
        if lane in self._caps:
            return self._caps[lane]
        spec = lane.spec
        if not self._divisions or not (shares := self._shares.limiting(spec.user, spec.group)):
            return None
        if spec.preemptible:  # A task that takes its turn as within the quota must not stretch beyond it.
            return None if self._shares.beyond_quota(spec) else tightest(s.quota_unused() for s in shares)
        self._caps[lane] = tightest(self.allowance(one, lane) for one in shares if one in self._divisions)
        return self._caps[lane]

    def allowance(self, share: Share, lane: Lane) -> Capacity:
        """Returns the most that one quota lets the lane's first task have."""
        first, rest = self._divisions.get(share, (lane, {}))
        key = share, lane.spec.claim_ms if share.bookings else 0
        if key not in self._left:
            self._left[key] = self._shares.left_for(share, self._context.now, key[1])
        return self._left[key] if lane is first else tightest((self._left[key], rest))

    def exceeded_by(self, lane: Lane) -> list[str]:
        if not (caps := self.caps(lane)):
            return []
        drawn = () if lane.spec.claim is None else self._pools.needed_by(lane.spec)
        return exceeded(caps, self._shares.least(lane.spec) + drawn)

    def suitability(self, lane: Lane) -> Callable[[WorkerState], bool] | None:
        """Returns a test for the workers on which the lane's first task would stay within its quota.

        The result is None if the answer is the same on every worker.
        """
        shape = lane.spec.shape
        if shape.varies and (caps := self.node_caps(lane)[0]):
            return lambda worker: worker.fit(shape, within(worker.total, caps)) is not None
        return None

    def heads(
        self, shape_filter: ShapeFilter | None = None, row_filter: RowFilter | None = None
    ) -> Iterator[Lane]:
        """Walks the ranking, and skips what quotas hold back, so that a user at their quota costs nothing."""
        if not self._divisions:
            return self._ranking.heads(shape_filter, None, row_filter)
        return self._ranking.heads(self._narrow(shape_filter), None, _within_quotas(row_filter))

    def for_backfill(self, shape_filter: ShapeFilter, row_filter: RowFilter) -> Iterator[Lane]:
        """Works like `heads`, in the order for backfill."""
        if not self._divisions:
            return self._ranking.for_backfill(shape_filter, row_filter)
        return self._ranking.for_backfill(self._narrow(shape_filter), _within_quotas(row_filter))

    def _narrow(self, shape_filter: ShapeFilter | None) -> ShapeFilter:
        shapes = self._queue.shapes
        everything = shapes.everything()
        narrowed: dict[tuple[Share, ShapeSet], ShapeSet] = {}

        def narrow_by(share: Share, fitting: ShapeSet) -> ShapeSet:
            first, rest = self._divisions.get(share, (None, {}))
            if not shapes.any_exceeds(rest):
                return fitting
            allowed = shapes.under(rest)
            if first and not self.exceeded_by(first):
                allowed[first.slot] = True
            return ShapeSet(fitting.mask & allowed)

        def narrower(group: LaneGroup) -> ShapeSet | None:
            fitting, spec = shape_filter(group) if shape_filter else everything, group.spec
            if fitting is None or spec.preemptible:
                return fitting
            for share in self._shares.of(spec.user, spec.group):
                if (share, fitting) not in narrowed:
                    narrowed[share, fitting] = narrow_by(share, fitting)
                fitting = narrowed[share, fitting]
            return fitting

        return narrower


def _divided(caps: Capacity, parts: int) -> Capacity:
    return {name: most // parts for name, most in caps.items()}


def _rivals(table: GroupTable, share: Share) -> Mask:
    """Marks the rows that may have the first lane of a quota."""
    excluded = table.preemptible | table.over_user_quota if share.is_group else table.preemptible
    return table.of(share) & ~excluded


def _within_quotas(row_filter: RowFilter | None) -> RowFilter:
    def narrower(table: GroupTable) -> Mask:
        allowed = ~(table.over_user_quota | table.over_group_quota)
        return allowed & row_filter(table) if row_filter else allowed

    return narrower
