"""Chooses the worker on which a blocked lane gets its earmark. `earmarks.plan` works out each candidate."""

from collections.abc import Callable, Iterable

from dibs.core.claims.timeline import Timeline
from dibs.core.events import EventContext
from dibs.core.placement import multi_node
from dibs.core.placement.earmarks import Earmark, Earmarks, earmark_rank, plan
from dibs.core.placement.selector_scores import Selection
from dibs.core.queue.guarantees import Guarantees
from dibs.core.queue.queue import Lane, Queue
from dibs.core.queue.quotas import Quotas
from dibs.core.queue.ranking import Ranking
from dibs.core.workers.fleet import FEW, Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.text.timestamps import NEVER

_MOST_REMEMBERED = 10_000

_Test = Callable[[WorkerState], bool]


class EarmarkPlanner:
    """Makes the earmarks of one lane at a time, for the walk of `Placement`."""

    def __init__(
        self,
        context: EventContext,
        queue: Queue,
        fleet: Fleet,
        ranking: Ranking,
        quotas: Quotas,
        guarantees: Guarantees,
        selection: Selection,
        earmarks: Earmarks,
    ) -> None:
        self._context = context
        self._queue = queue
        self._fleet = fleet
        self._ranking = ranking
        self._quotas = quotas
        self._guarantees = guarantees
        self._selection = selection
        self._earmarks = earmarks
        """The earmarks of the last walk."""
        self._last_earmarks: dict[Lane, Earmark] = {}
        """Each lane's last earmark. Users take turns at the top, and searching a large fleet is slow."""

    def awaits_gap_in_pools(self, lane: Lane, has_earmark: bool) -> bool:
        """Whether a lane that bookings keep from a pool needs an earmark, to have a worker in its gap.

        A gap that never closes needs none, unless the lane already has one. Bookings could otherwise take
        that earmark away again and again.
        """
        pools, now = self._fleet.pools, self._context.now
        if not (pools.booked and lane in pools.first_lanes()) or self._guarantees.hold_back(lane):
            return False
        if not (gap := pools.first_gap(lane.spec, timeline := pools.timeline(now), now)):
            return False
        return has_earmark or timeline.holds_until(pools.needed_by(lane.spec), gap[0]) < NEVER

    def earmark(self, lane: Lane, old: Earmark | None, earmarks: Earmarks) -> list[Earmark]:
        """Returns the lane's earmarks beside those that better lanes have. `old` is one that it had."""
        if lane.spec.nodes > 1:
            return self._earmark_ranks(lane, earmarks)
        best, suits = old or self._last_earmarks.get(lane), self.suitability(lane)
        # In a large fleet an earmark stays where it is. In a small one it moves to wherever is soonest.
        large = len(self._fleet.workers) > FEW
        pools = self._fleet.pools.gaps_for(lane, self._context.now) if self._fleet.pools.total else None
        if pools or not (large and best and best.current and _is_open(best.worker, earmarks, suits)):
            if not (best := self._plan(lane, old, earmarks, suits, pools)):
                return []
            if len(self._last_earmarks) > _MOST_REMEMBERED:
                self._last_earmarks.clear()
            if large:
                self._last_earmarks[lane] = best
        if old and old.start == best.start and lane in self._ranking.pinned:
            best.pinned = True
        if best.start < NEVER:
            self._ranking.earmarked(lane)
        return [best]

    def _plan(
        self, lane: Lane, old: Earmark | None, earmarks: Earmarks, suits: _Test | None, pools: Timeline | None
    ) -> Earmark | None:
        """Returns the best earmark on a worker that has none yet."""
        fleet, now = self._fleet, self._context.now

        def plans(workers: Iterable[WorkerState]) -> list[Earmark | None]:
            return [plan(lane, worker, now, pools) for worker in workers if _is_open(worker, earmarks, suits)]

        options: list[Earmark | None] = []
        if old and _is_open(old.worker, earmarks, suits):
            options.append(old if old.current and not pools else plan(lane, old.worker, now, pools))
            if len(fleet.workers) <= FEW:
                options += plans(worker for worker in fleet.placement_dirty if worker is not old.worker)
        if not options or not options[0]:
            for group in fleet.earmark_candidates(lane.spec.shape, earmarks):
                if any(options := plans(group)):
                    break
        if possible := [earmark for earmark in options if earmark]:
            return min(possible, key=earmark_rank) if len(possible) > 1 else possible[0]
        if suits is None and not any(plan(lane, worker, now) for worker in earmarks):
            self._set_unschedulable(lane)
        return None

    def _set_unschedulable(self, lane: Lane) -> None:
        lane.unschedulable_at_version = self._fleet.capacity_version
        self._queue.touch(lane)

    def suitability(self, lane: Lane) -> _Test | None:
        """Returns a test for the workers that the lane may use, or None if it may use all that fit."""
        if not (self._quotas.may_hold_back or self._selection.enabled):
            return None
        tests = [self._quotas.suitability(lane), self._guarantees.suitability(lane)]
        if self._selection.deciding(lane.spec):
            tests.append(lambda worker: self._selection.score(lane.spec, worker) is not None)
        return (lambda worker: all(test(worker) for test in tests if test)) if any(tests) else None

    def _earmark_ranks(self, lane: Lane, earmarks: Earmarks) -> list[Earmark]:
        made = multi_node.earmark(
            lane, self._fleet, self._earmarks, earmarks, self._context.now, self.suitability(lane)
        )
        if not made and not multi_node.possible(lane, self._fleet, self._context.now):
            self._set_unschedulable(lane)
        if made and made[0].start < NEVER:
            self._ranking.earmarked(lane)
        return made


def _is_open(worker: WorkerState, earmarks: Earmarks, suits: _Test | None) -> bool:
    """Whether a lane may get an earmark on the worker."""
    return worker.usable and worker not in earmarks and (suits is None or suits(worker))
