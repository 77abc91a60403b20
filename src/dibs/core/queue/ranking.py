"""Whose turn it is. Within each priority, largest first:

1. heads that room is being gathered for, or that have had runs preempted;
2. heads of lanes that have started nothing for a week, so that no order below can starve one;
3. heads that have waited a day and whose user holds less than their share, oldest first, unless
   they lead a backlog;
4. by the user's fair share, and then by the largest wait per predicted run time. But a head that has had an
   earmark stays first among its user's until it starts, or their own short tasks could pass it for days.

A policy that is not `fair` has the first of these, and then oldest first.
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

Sieve = Callable[[LaneGroup], ShapeSet | None]
"""Gives the shapes of a row that are worth looking at."""


class Ranking:
    def __init__(self, turn: EventContext, queue: Queue, shares: Shares, policy: Policy) -> None:
        self._turn = turn
        self._queue = queue
        self._shares = shares
        self._policy = policy
        self.pinned: dict[Lane, None] = {}
        self._leads: dict[tuple[int, str], Lane] = {}

    def earmarked(self, lane: Lane) -> None:
        key = (lane.terms.priority, lane.terms.user)
        if key not in self._leads or not self._leads[key].heap:
            self._leads[key] = lane

    def reopen(self, terms: SchedulingSpec) -> None:
        """A preempted task is to have its place back, ahead of whatever of its user's came later."""
        self._leads.pop((terms.priority, terms.user), None)

    def starting(self, lane: Lane) -> None:
        self.pinned.pop(lane, None)
        if self._leads.get(key := (lane.terms.priority, lane.terms.user)) is lane:
            del self._leads[key]

    def heads(self, sieve: Sieve | None = None, user: str | None = None) -> Iterator[Lane]:
        """Lanes in order. The queue must not change during the walk."""
        seen: set[Lane] = set()
        for priority in sorted(self._queue.levels, reverse=True):
            for lane in self._in_level(priority, sieve, user):
                if lane not in seen and user in (None, lane.terms.user):
                    seen.add(lane)
                    yield lane

    def for_backfill(self, sieve: Sieve) -> Iterator[Lane]:
        """Lanes in the order in which they may slip in ahead of an earmark: shortest predicted first."""
        if not self._policy.fair:
            yield from self.heads(sieve)
            return
        rows = [
            ((-priority, self._shares[user].predicted_ms(row.terms)), row, fitting)
            for priority, level in self._queue.levels.items()
            for user, rows in level.users.items()
            for row in rows.values()
            if (fitting := sieve(row)) and row.bits & fitting.bits
        ]
        rows.sort(key=itemgetter(0))
        for _, tied in groupby(rows, itemgetter(0)):
            yield from _merged([row.among(fitting) for _, row, fitting in tied], self._standing_and_age)

    def _in_level(self, priority: int, sieve: Sieve | None, only: str | None) -> Iterator[Lane]:
        level, now, shares = self._queue.levels[priority], self._turn.now, self._shares
        users = [user for user in level.users if only in (None, user)]
        yield from (lane for lane in self.pinned if lane.heap and lane.terms.priority == priority)
        # One user's tasks with one limit are served oldest first, which starves none of them.
        if not self._policy.fair or (len(level.users) == 1 and len(_rows(level, users)) == 1):
            yield from _merged(_lanes(_rows(level, users), sieve), by_age)
            return
        yield from takewhile(lambda lane: lane.moved_at <= now - STALLED_MS, level.stalest)
        yield from self._overdue(level, users, sieve)
        standings = sorted([(shares[user].standing(now), user) for user in users])
        for _, entries in groupby(standings, itemgetter(0)):
            tied = [user for _, user in entries]
            for user in tied:
                if (lead := self._leads.get((priority, user))) and lead.heap:
                    yield from islice(lead.row.lanes, bisect_right(lead.row.lanes, lead.age, key=by_age))
            yield from _merged(_lanes(_rows(level, tied), sieve), self._urgency)

    def _overdue(self, level: PriorityLevel, users: list[str], sieve: Sieve | None) -> Iterable[Lane]:
        cutoff = self._turn.now - OVERDUE_MS
        rows = [row for row in _rows(level, users) if row.lanes[0].age[0] <= cutoff]
        if not rows:
            return ()
        shares = self._shares
        weight = shares.total_weight(self._queue.users())
        short = {u for u in users if shares[u].dominant * weight < shares[u].account.quota.weight}
        lanes = _merged(_lanes([row for row in rows if row.terms.user in short], sieve), by_age)
        old = takewhile(lambda lane: lane.age[0] <= cutoff, lanes)
        return (lane for lane in old if lane.tasks <= BACKLOG_TASKS or len(level.users) == 1)

    def _urgency(self, lane: Lane) -> tuple[float, tuple[int, int, int]]:
        waited_ms = self._turn.now - lane.age[0]
        return -waited_ms / self._shares[lane.terms.user].predicted_ms(lane.terms), lane.age

    def roughly(self, lane: Lane) -> tuple[object, ...]:
        """A key for a few lanes, where a walk through all of them would cost too much."""
        return -lane.terms.priority, self._standing_and_age(lane) if self._policy.fair else lane.age

    def _standing_and_age(self, lane: Lane) -> tuple[float, tuple[int, int, int]]:
        return self._shares[lane.terms.user].standing(self._turn.now), lane.age


def _rows(level: PriorityLevel, users: list[str]) -> list[LaneGroup]:
    return [row for user in users for row in level.users[user].values()]


def _lanes(rows: list[LaneGroup], sieve: Sieve | None) -> list[Iterable[Lane]]:
    if sieve is None:
        return [row.lanes for row in rows]
    return [row.among(fitting) for row in rows if (fitting := sieve(row)) and row.bits & fitting.bits]


def _merged(rows: list[Iterable[Lane]], key: Callable[[Lane], tuple[object, ...]]) -> Iterable[Lane]:
    return merge(*rows, key=key) if len(rows) > 1 else rows[0] if rows else ()
