"""Orders the lanes, which decides whose turn it is.

A higher priority always goes first. Within one priority the order is:

1. Lanes with a pinned earmark: capacity is being gathered for them, or attempts were preempted for them.
2. Lanes that have started nothing for a week, so that the rules below cannot starve one.
3. Lanes whose first task has waited a day and whose user holds less than their share, oldest first. A lane of
   more than `BACKLOG_TASKS` tasks is left out, unless its user is alone at that priority.
4. The rest, by their users' fair share, and then by the longest wait per predicted run time. A lane that has
   had an earmark stays first among its user's lanes until it starts, or that user's own short tasks could
   overtake it for days.

A policy that is not `fair` has rule 1, and then takes the oldest first.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from heapq import merge
from itertools import groupby, islice, takewhile
from operator import itemgetter

from dibs.core.events import EventContext
from dibs.core.queue.fair_share import Shares
from dibs.core.queue.queue import Lane, LaneGroup, PriorityLevel, Queue, by_age
from dibs.core.queue.shape_index import ShapeSet
from dibs.model.policy import Policy
from dibs.model.records import SchedulingSpec
from dibs.model.text.units import DAY

OVERDUE_MS = DAY
STALLED_MS = 7 * DAY
BACKLOG_TASKS = 64
"""A longer lane is paced by fair share however old it is, or one old array would shut out every newcomer."""

ShapeFilter = Callable[[LaneGroup], ShapeSet | None]
"""A function that gives the shapes of a lane group that are worth looking at."""


class Ranking:
    """Walks the lanes of one queue in order, lazily."""

    def __init__(self, context: EventContext, queue: Queue, shares: Shares, policy: Policy) -> None:
        self._context = context
        self._queue = queue
        self._shares = shares
        self._policy = policy
        self.pinned: dict[Lane, None] = {}
        self._leads: dict[tuple[int, str], Lane] = {}

    def earmarked(self, lane: Lane) -> None:
        """Keeps a lane that has got an earmark first among its user's lanes, unless another is already."""
        key = (lane.spec.priority, lane.spec.user)
        if key not in self._leads or not self._leads[key].heap:
            self._leads[key] = lane

    def reopen(self, spec: SchedulingSpec) -> None:
        """Lets a preempted task have its place back, ahead of any later task of the same user."""
        self._leads.pop((spec.priority, spec.user), None)

    def starting(self, lane: Lane) -> None:
        self.pinned.pop(lane, None)
        if self._leads.get(key := (lane.spec.priority, lane.spec.user)) is lane:
            del self._leads[key]

    def heads(self, shape_filter: ShapeFilter | None = None, user: str | None = None) -> Iterator[Lane]:
        """Yields the lanes in order. The queue must not change during the walk."""
        seen: set[Lane] = set()
        for priority in sorted(self._queue.levels, reverse=True):
            for lane in self._in_level(priority, shape_filter, user):
                if lane not in seen and user in (None, lane.spec.user):
                    seen.add(lane)
                    yield lane

    def for_backfill(self, shape_filter: ShapeFilter) -> Iterator[Lane]:
        """Yields the lanes in the order in which they may backfill: shortest predicted run time first."""
        if not self._policy.fair:
            yield from self.heads(shape_filter)
            return
        groups = [
            ((-priority, self._shares[user].predicted_ms(group.spec)), group, fitting)
            for priority, level in self._queue.levels.items()
            for user, groups in level.users.items()
            for group in groups.values()
            if (fitting := shape_filter(group)) and group.bits & fitting.bits
        ]
        groups.sort(key=itemgetter(0))
        for _, tied in groupby(groups, itemgetter(0)):
            yield from _merged([group.among(fitting) for _, group, fitting in tied], self._usage_and_age)

    def _in_level(self, priority: int, shape_filter: ShapeFilter | None, only: str | None) -> Iterator[Lane]:
        level, now, shares = self._queue.levels[priority], self._context.now, self._shares
        users = [user for user in level.users if only in (None, user)]
        yield from (lane for lane in self.pinned if lane.heap and lane.spec.priority == priority)
        # One user's tasks with one limit are served oldest first, which starves none of them.
        if not self._policy.fair or (len(level.users) == 1 and len(_groups(level, users)) == 1):
            yield from _merged(_lanes(_groups(level, users), shape_filter), by_age)
            return
        yield from takewhile(lambda lane: lane.moved_at <= now - STALLED_MS, level.by_last_start)
        yield from self._overdue(level, users, shape_filter)
        usages = sorted([(shares[user].weighted_usage(now), user) for user in users])
        for _, entries in groupby(usages, itemgetter(0)):
            tied = [user for _, user in entries]
            for user in tied:
                if (lead := self._leads.get((priority, user))) and lead.heap:
                    yield from islice(lead.group.lanes, bisect_right(lead.group.lanes, lead.age, key=by_age))
            yield from _merged(_lanes(_groups(level, tied), shape_filter), self._urgency)

    def _overdue(
        self, level: PriorityLevel, users: list[str], shape_filter: ShapeFilter | None
    ) -> Iterable[Lane]:
        cutoff = self._context.now - OVERDUE_MS
        groups = [group for group in _groups(level, users) if group.lanes[0].age[0] <= cutoff]
        if not groups:
            return ()
        shares = self._shares
        weight = shares.total_weight(self._queue.users())
        short = {u for u in users if shares[u].dominant * weight < shares[u].account.quota.weight}
        lanes = _merged(_lanes([group for group in groups if group.spec.user in short], shape_filter), by_age)
        old = takewhile(lambda lane: lane.age[0] <= cutoff, lanes)
        return (lane for lane in old if lane.tasks <= BACKLOG_TASKS or len(level.users) == 1)

    def _urgency(self, lane: Lane) -> tuple[float, tuple[int, int, int]]:
        waited_ms = self._context.now - lane.age[0]
        return -waited_ms / self._shares[lane.spec.user].predicted_ms(lane.spec), lane.age

    def approximate_rank(self, lane: Lane) -> tuple[object, ...]:
        """Returns a sort key for a few lanes, for when a walk through all lanes would cost too much."""
        return -lane.spec.priority, self._usage_and_age(lane) if self._policy.fair else lane.age

    def _usage_and_age(self, lane: Lane) -> tuple[float, tuple[int, int, int]]:
        return self._shares[lane.spec.user].weighted_usage(self._context.now), lane.age


def _groups(level: PriorityLevel, users: list[str]) -> list[LaneGroup]:
    return [group for user in users for group in level.users[user].values()]


def _lanes(groups: list[LaneGroup], shape_filter: ShapeFilter | None) -> list[Iterable[Lane]]:
    if shape_filter is None:
        return [group.lanes for group in groups]
    return [
        group.among(fitting)
        for group in groups
        if (fitting := shape_filter(group)) and group.bits & fitting.bits
    ]


def _merged(groups: list[Iterable[Lane]], key: Callable[[Lane], tuple[object, ...]]) -> Iterable[Lane]:
    return merge(*groups, key=key) if len(groups) > 1 else groups[0] if groups else ()
