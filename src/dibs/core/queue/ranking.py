"""Orders the lanes, which decides whose turn it is.

Lanes within their group's guarantee go first. Then a higher priority goes first, except that a preemptible
lane beyond its quota goes after the other lanes of its priority, or of priority 0. Within one priority the
order is:

1. Lanes with a pinned earmark: capacity is being gathered for them, or attempts were preempted for them.
2. Lanes that have started nothing for a week, so that the rules below cannot starve one.
3. Lanes whose first task has waited a day and whose user holds less than their share, oldest first. A lane of
   more than `BACKLOG_TASKS` tasks is left out, unless its user is alone at that priority.
4. The rest, by their groups' fair share, then by their users', and then by the longest wait per predicted run
   time. A lane that has had an earmark stays first among its user's lanes until it starts, or that user's own
   short tasks could overtake it for days.

A policy that is not `fair` has rule 1, and then takes the oldest first.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from heapq import merge
from itertools import groupby, islice, takewhile
from operator import itemgetter

from dibs.core.events import EventContext
from dibs.core.queue.queue import Lane, LaneGroup, PriorityLevel, Queue, by_age, precedence
from dibs.core.queue.shape_index import ShapeSet
from dibs.core.queue.shares import Shares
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
        self.guaranteed: list[Lane] = []
        """The lanes that `Guarantees` has put first."""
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
        lanes = self._by_priority(shape_filter, user)
        return self._by_rights(lanes, user) if self._shares.governed else lanes

    def _by_rights(self, lanes: Iterable[Lane], user: str | None = None) -> Iterator[Lane]:
        """Brings guaranteed lanes forward and puts those beyond a quota back, and notes which is which."""
        yield from (lane for lane in self.guaranteed if lane.heap and user in (None, lane.spec.user))
        deferred: list[Lane] = []
        for lane in lanes:
            if lane.guaranteed:
                continue
            if deferred and lane.spec.priority < min(0, deferred[0].spec.priority):
                yield from deferred
                deferred = []
            lane.user_group = self._shares.group_of(lane.spec.user, lane.spec.group)
            lane.beyond_quota = self._shares.beyond_quota(lane.spec)
            if lane.beyond_quota:
                deferred.append(lane)
            else:
                yield lane
        yield from deferred

    def _by_priority(self, shape_filter: ShapeFilter | None, user: str | None) -> Iterator[Lane]:
        seen: set[Lane] = set()
        for priority in sorted(self._queue.levels, reverse=True):
            for lane in self._in_level(priority, shape_filter, user):
                if lane not in seen and user in (None, lane.spec.user):
                    seen.add(lane)
                    yield lane

    def for_backfill(self, shape_filter: ShapeFilter) -> Iterator[Lane]:
        """Yields the lanes in the order in which they may backfill: shortest predicted run time first."""
        if not self._policy.fair:
            return self.heads(shape_filter)
        lanes = self._shortest_first(shape_filter)
        return self._by_rights(lanes) if self._shares.governed else lanes

    def _shortest_first(self, shape_filter: ShapeFilter) -> Iterator[Lane]:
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
        level, now = self._queue.levels[priority], self._context.now
        users = [user for user in level.users if only in (None, user)]
        yield from (lane for lane in self.pinned if lane.heap and lane.spec.priority == priority)
        # One user's tasks with one limit are served oldest first, which starves none of them.
        if not self._policy.fair or (len(level.users) == 1 and len(_groups(level, users)) == 1):
            yield from _merged(_lanes(_groups(level, users), shape_filter), by_age)
            return
        yield from takewhile(lambda lane: lane.moved_at <= now - STALLED_MS, level.by_last_start)
        yield from self._overdue(level, users, shape_filter)
        for tied in self._by_usage(level, users):
            for group in tied:
                if (
                    (lead := self._leads.get((priority, group.spec.user)))
                    and lead.group is group
                    and lead.heap
                ):
                    yield from islice(group.lanes, bisect_right(group.lanes, lead.age, key=by_age))
            yield from _merged(_lanes(tied, shape_filter), self._urgency)

    def _by_usage(self, level: PriorityLevel, users: list[str]) -> Iterator[list[LaneGroup]]:
        """Yields lists of the lane groups that are tied in fair share, with the least usage first."""
        now, shares = self._context.now, self._shares
        if shares.groups:
            ranked = [(shares.usage_rank(group.spec, now), group) for group in _groups(level, users)]
            for _, tied in groupby(sorted(ranked, key=itemgetter(0)), itemgetter(0)):
                yield [group for _, group in tied]
        else:  # The same order, worked out once for each user.
            usages = sorted([(shares[user].weighted_usage(now), user) for user in users])
            for _, entries in groupby(usages, itemgetter(0)):
                yield _groups(level, [user for _, user in entries])

    def _overdue(
        self, level: PriorityLevel, users: list[str], shape_filter: ShapeFilter | None
    ) -> Iterable[Lane]:
        cutoff = self._context.now - OVERDUE_MS
        groups = [group for group in _groups(level, users) if group.lanes[0].age[0] <= cutoff]
        if not groups:
            return ()
        shares, levels = self._shares, self._queue.levels.values()
        fractions = shares.fractions(
            group.spec for one in levels for own in one.users.values() for group in own.values()
        )
        short = [
            group
            for group in groups
            if shares[user := group.spec.user].dominant
            < fractions[user, shares.group_of(user, group.spec.group)]
        ]
        lanes = _merged(_lanes(short, shape_filter), by_age)
        old = takewhile(lambda lane: lane.age[0] <= cutoff, lanes)
        return (lane for lane in old if lane.tasks <= BACKLOG_TASKS or len(level.users) == 1)

    def _urgency(self, lane: Lane) -> tuple[float, tuple[int, int, int]]:
        waited_ms = self._context.now - lane.age[0]
        return -waited_ms / self._shares[lane.spec.user].predicted_ms(lane.spec), lane.age

    def approximate_rank(self, lane: Lane) -> tuple[object, ...]:
        """Returns a sort key for a few lanes, for when a walk through all lanes would cost too much."""
        rights = not lane.guaranteed, -precedence(lane.spec.priority, self._shares.beyond_quota(lane.spec))
        return rights, self._usage_and_age(lane) if self._policy.fair else lane.age

    def _usage_and_age(self, lane: Lane) -> tuple[object, ...]:
        return self._shares.usage_rank(lane.spec, self._context.now), lane.age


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
