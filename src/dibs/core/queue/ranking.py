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

`OrderWatch` must know every way in which these rules can change the order.
"""

from collections.abc import Callable, Iterable, Iterator
from heapq import heappop, heappush, heapreplace
from itertools import chain, islice, takewhile
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dibs.core.events import EventContext
from dibs.core.queue.group_table import GroupTable, RowFilter
from dibs.core.queue.queue import Lane, LaneGroup, PriorityLevel, Queue, precedence
from dibs.core.queue.shape_index import ShapeSet
from dibs.core.queue.shares import Shares
from dibs.core.queue.usage_table import Floats, Indexes, Mask
from dibs.model.policy import Policy
from dibs.model.records import SchedulingSpec
from dibs.model.text.units import DAY

OVERDUE_MS = DAY
STALLED_MS = 7 * DAY
BACKLOG_TASKS = 64
"""A longer lane is paced by fair share however old it is, or one old array would shut out every newcomer."""
_FEW_ROWS = 6
"""Up to this many lane groups, a loop is quicker than the arrays."""

ShapeFilter = Callable[[LaneGroup], ShapeSet | None]
"""A function that gives the shapes of a lane group that are worth looking at."""
_Part = tuple[float, int, float]
"""A row to merge: the key of its first lane, its number, and what its lanes' waits are divided by."""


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
        self._tables: dict[int, GroupTable] = {}

    def earmarked(self, lane: Lane) -> None:
        """Keeps a lane that has got an earmark first among its user's lanes, unless another is already."""
        if (lead := lane.group.lead) and lead.heap:
            return
        key = (lane.spec.priority, lane.spec.user)
        if key not in self._leads or not self._leads[key].heap:
            self._drop_lead(key)
            self._leads[key] = lane.group.lead = lane
            self._queue.touch(lane)

    def reopen(self, spec: SchedulingSpec) -> None:
        """Lets a preempted task have its place back, ahead of any later task of the same user."""
        self._drop_lead((spec.priority, spec.user))

    def starting(self, lane: Lane) -> None:
        self.pinned.pop(lane, None)
        if self._leads.get(key := (lane.spec.priority, lane.spec.user)) is lane:
            self._drop_lead(key)

    def _drop_lead(self, key: tuple[int, str]) -> None:
        if lead := self._leads.pop(key, None):
            lead.group.lead = None
            if lead.heap:
                self._queue.touch(lead)

    def table(self, priority: int) -> GroupTable:
        """Returns the lane groups of one priority, up to date."""
        levels, table = self._queue.levels, self._tables.get(priority)
        if table is None or levels[priority].stale is None or table.usage is not self._shares.usage:
            self._tables = {other: one for other, one in self._tables.items() if other in levels}
            table = self._tables[priority] = GroupTable(levels[priority], self._shares)
        table.update(self._context.now)
        return table

    def tables(self) -> list[GroupTable]:
        """Returns the tables of the priorities that have one."""
        return [
            self.table(priority) for priority, level in self._queue.levels.items() if level.stale is not None
        ]

    def heads(
        self,
        shape_filter: ShapeFilter | None = None,
        user: str | None = None,
        row_filter: RowFilter | None = None,
    ) -> Iterator[Lane]:
        """Yields the lanes in order. The queue must not change during the walk.

        The filters only save work: some lanes that they leave out may be yielded all the same.
        """
        lanes = self._by_priority(shape_filter, user, row_filter)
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

    def _by_priority(
        self, shape_filter: ShapeFilter | None, user: str | None, row_filter: RowFilter | None
    ) -> Iterator[Lane]:
        seen: set[Lane] = set()
        for priority in sorted(self._queue.levels, reverse=True):
            if user is None or user in self._queue.levels[priority].users:
                for lane in self._in_level(priority, shape_filter, user, row_filter):
                    if lane not in seen and (user is None or user == lane.spec.user):
                        seen.add(lane)
                        yield lane

    def for_backfill(self, shape_filter: ShapeFilter, row_filter: RowFilter) -> Iterator[Lane]:
        """Yields the lanes in the order in which they may backfill: shortest predicted run time first."""
        if not self._policy.fair:
            return self.heads(shape_filter, None, row_filter)
        lanes = self._shortest_first(shape_filter, row_filter)
        return self._by_rights(lanes) if self._shares.governed else lanes

    def _shortest_first(self, shape_filter: ShapeFilter, row_filter: RowFilter) -> Iterator[Lane]:
        for priority in sorted(self._queue.levels, reverse=True):
            if group := _sole_group(self._queue.levels[priority]):
                yield from _lanes(group, shape_filter)
                continue
            table = self.table(priority)
            rows = row_filter(table).nonzero()[0]
            for as_short in _ties(rows, table.predicted_ms(rows)) if len(rows) else ():
                for tied in _by_usage(table, as_short):
                    yield from self._oldest_first(table, tied, shape_filter)

    def _in_level(
        self, priority: int, shape_filter: ShapeFilter | None, user: str | None, row_filter: RowFilter | None
    ) -> Iterator[Lane]:
        level, cutoff = self._queue.levels[priority], self._context.now - OVERDUE_MS
        if self.pinned:
            yield from (lane for lane in self.pinned if lane.heap and lane.spec.priority == priority)
        if group := _sole_group(level):
            yield from _lanes(group, shape_filter)
            return
        table = self.table(priority)
        if not self._policy.fair:
            yield from self._oldest_first(table, self._rows(table, user, row_filter), shape_filter)
            return
        yield from self.stalled(level)
        if table.any_queued_by(cutoff):
            rows = self._rows(table, user, row_filter)
            lanes = self._oldest_first(table, rows[self.overdue_rows(table)[rows]], shape_filter)
            old = takewhile(lambda lane: lane.age[0] <= cutoff, lanes)
            yield from (lane for lane in old if may_be_overdue(lane, level))
        for tied in self._by_fair_share(table, user, row_filter):
            for lead in self._leads_among(priority, table, tied):
                for lane in lead.group.lanes:
                    yield lane
                    if lane is lead:
                        break
            yield from self._most_urgent_first(table, tied, shape_filter)

    def _by_fair_share(
        self, table: GroupTable, user: str | None, row_filter: RowFilter | None
    ) -> Iterator[Indexes]:
        # Unless quotas hold some back, the first user usually has a lane that serves, so the filter can wait.
        small = len(table.groups) <= _FEW_ROWS * len(table.level.users)
        may_wait = row_filter and small and user is None and not self._shares.governed
        if may_wait and len(first := table.least_used(table.all_rows)) <= _FEW_ROWS:
            yield first
        yield from _by_usage(table, self._rows(table, user, row_filter))

    def _rows(self, table: GroupTable, user: str | None, row_filter: RowFilter | None) -> Indexes:
        rows = row_filter(table).nonzero()[0] if row_filter else table.all_rows
        return rows if user is None else rows[table.of(self._shares[user])[rows]]

    def goes_by_age(self, level: PriorityLevel) -> bool:
        """Whether the oldest lane simply goes first. That starves none of one user's tasks with one limit."""
        return not self._policy.fair or _sole_group(level) is not None

    def stalled(self, level: PriorityLevel) -> Iterable[Lane]:
        cutoff = self._context.now - STALLED_MS
        return takewhile(lambda lane: lane.moved_at <= cutoff, level.by_last_start)

    def overdue_rows(self, table: GroupTable) -> Mask:
        """Marks the rows whose first task has waited a day, and whose user holds less than their share."""
        cutoff = self._context.now - OVERDUE_MS
        overdue = table.oldest <= cutoff
        if table.any_queued_by(cutoff):
            waiting = [self.table(priority).member for priority in self._queue.levels]
            overdue &= table.usage.under_share(waiting)[table.member]
        return overdue

    def _leads_among(self, priority: int, table: GroupTable, rows: Indexes) -> list[Lane]:
        # A lane may have become a lead during this walk, so a table must be updated before it is asked.
        led = rows if len(rows) <= _FEW_ROWS else rows[self.table(priority).has_lead[rows]]
        leads = [lead for row in led.tolist() if (lead := table.groups[row].lead) and lead.heap]
        return sorted(leads, key=lambda lane: lane.spec.user) if len(leads) > 1 else leads

    def _most_urgent_first(
        self, table: GroupTable, rows: Indexes, shape_filter: ShapeFilter | None
    ) -> Iterator[Lane]:
        """Merges the lanes of some rows by their wait per predicted run time."""
        now = self._context.now
        if len(rows) > _FEW_ROWS:
            return _merged(table, _parts(table, rows, table.predicted_ms(rows), now), shape_filter, now)
        parts = []
        for row in rows.tolist():
            group = table.groups[row]
            predicted_ms = self._shares[group.spec.user].predicted_ms(group.spec)
            parts.append(((group.lanes[0].age[0] - now) / predicted_ms, row, predicted_ms))
        parts.sort()
        return _merged(table, parts, shape_filter, now)

    def _oldest_first(
        self, table: GroupTable, rows: Indexes, shape_filter: ShapeFilter | None
    ) -> Iterable[Lane]:
        if len(rows) == 1:
            return _lanes(table.groups[rows[0]], shape_filter)
        now = self._context.now
        return _merged(table, _parts(table, rows, np.ones(len(rows)), now), shape_filter, now)

    def predicted_ms(self, lane: Lane) -> float:
        return self._shares[lane.spec.user].predicted_ms(lane.spec)

    def approximate_rank(self, lane: Lane) -> tuple[object, ...]:
        """Returns a sort key for a few lanes, for when a walk through all lanes would cost too much."""
        rights = not lane.guaranteed, -precedence(lane.spec.priority, self._shares.beyond_quota(lane.spec))
        return rights, self._usage_and_age(lane) if self._policy.fair else lane.age

    def _usage_and_age(self, lane: Lane) -> tuple[object, ...]:
        return self._shares.usage_rank(lane.spec, self._context.now), lane.age


def may_be_overdue(lane: Lane, level: PriorityLevel) -> bool:
    return lane.tasks <= BACKLOG_TASKS or len(level.users) == 1


def _sole_group(level: PriorityLevel) -> LaneGroup | None:
    if len(level.users) == 1 and len(groups := next(iter(level.users.values()))) == 1:
        return next(iter(groups.values()))
    return None


def _by_usage(table: GroupTable, rows: Indexes) -> Iterator[Indexes]:
    """Yields the sets of rows that are tied in fair share. The first usually serves, and needs no sort."""
    if len(rows):
        yield (first := table.least_used(rows) if len(rows) > 1 else rows)
        if len(first) < len(rows):
            yield from islice(_ties(rows, table.usage.ranks[table.member[rows]]), 1, None)


def _ties(rows: Indexes, keys: NDArray[Any]) -> Iterator[Indexes]:
    """Yields the sets of rows that have equal keys, with the least key first."""
    order = keys.argsort(kind="stable")
    rows, keys, start = rows[order], keys[order], 0
    while start < len(rows):
        end = int(keys.searchsorted(keys[start], "right"))
        yield rows[start:end]
        start = end


def _lanes(group: LaneGroup, shape_filter: ShapeFilter | None) -> Iterable[Lane]:
    if shape_filter is None:
        return group.lanes
    return group.among(fitting) if (fitting := shape_filter(group)) else ()


def _parts(table: GroupTable, rows: Indexes, divisors: Floats, now: int) -> Iterator[_Part]:
    keys = (table.oldest[rows] - now) / divisors
    return ((keys.item(index), rows.item(index), divisors.item(index)) for index in keys.argsort())


def _merged(
    table: GroupTable, parts: Iterable[_Part], shape_filter: ShapeFilter | None, now: int
) -> Iterator[Lane]:
    """Merges the lanes of rows that come in the order of their keys, and opens each only when it is due."""
    heap: list[tuple[float, tuple[int, int, int], Lane, float, Iterator[Lane]]] = []
    for start, row, divisor in chain(parts, [(inf, -1, 1.0)]):
        while heap and heap[0][0] < start:
            _, _, due, its_divisor, rest = heap[0]
            yield due
            if lane := next(rest, None):
                heapreplace(heap, ((lane.age[0] - now) / its_divisor, lane.age, lane, its_divisor, rest))
            else:
                heappop(heap)
        if row >= 0 and (lane := next(rest := iter(_lanes(table.groups[row], shape_filter)), None)):
            heappush(heap, ((lane.age[0] - now) / divisor, lane.age, lane, divisor, rest))
