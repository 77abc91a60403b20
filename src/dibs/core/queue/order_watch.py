"""Tells whose lanes may have changed places in the ranking, so that only their quotas are divided again.

The order changes when something happens to a user's lanes or holdings, and `take_reordered` names those
users. It also changes as time passes, and `first_until` says when that could next matter to one quota.
"""

from bisect import bisect_right

import numpy as np

from dibs.core.events import EventContext
from dibs.core.queue.fair_share import Share
from dibs.core.queue.group_table import GroupTable, RowFilter
from dibs.core.queue.queue import Lane, Queue
from dibs.core.queue.ranking import OVERDUE_MS, STALLED_MS, Ranking, may_be_overdue
from dibs.core.queue.usage_table import Indexes
from dibs.model.text.timestamps import NEVER


class OrderWatch:
    """Follows the rules of `Ranking`. A new rule there must be watched here too."""

    def __init__(self, context: EventContext, queue: Queue, ranking: Ranking) -> None:
        self._context = context
        self._queue = queue
        self._ranking = ranking
        self._in_front: list[Lane] = []
        self._stalled: dict[Lane, None] = {}
        self._alone: list[str] = []

    def take_reordered(self) -> dict[str, None]:
        """Returns the users whose lanes have changed, or come under another rule, since the last call."""
        queue, ranking = self._queue, self._ranking
        users, queue.changed_users = queue.changed_users, {}
        if (in_front := [*ranking.guaranteed, *ranking.pinned]) != self._in_front:
            users.update((lane.spec.user, None) for lane in (*in_front, *self._in_front))
        alone = [next(iter(level.users)) for level in queue.levels.values() if len(level.users) == 1]
        if alone != self._alone:
            users.update(dict.fromkeys((*alone, *self._alone)))
        stalled: dict[Lane, None] = {}
        for priority, level in queue.levels.items():
            if not ranking.goes_by_age(level):
                stalled.update(dict.fromkeys(ranking.stalled(level)))
                overdue = ranking.overdue_rows(table := ranking.table(priority))
                for row in (overdue != table.was_overdue).nonzero()[0]:
                    users[table.groups[row].spec.user], table.was_overdue[row] = None, overdue[row]
        users.update((lane.spec.user, None) for lane in stalled if lane not in self._stalled)
        self._in_front, self._alone, self._stalled = in_front, alone, stalled
        return users

    def first_until(self, lane: Lane, share: Share, rivals: RowFilter) -> int:
        """Returns a time before which no lane of the rivals passes this one, unless a user is reordered.

        The rivals are rows of one share. The answer may be too early, but is never too late.
        """
        ranking, now, level = self._ranking, self._context.now, self._queue.levels[lane.spec.priority]
        stalled = lane.moved_at <= now - STALLED_MS
        if lane.guaranteed or lane in ranking.pinned or stalled or ranking.goes_by_age(level):
            return NEVER
        table = ranking.table(lane.spec.priority)
        row, rows = table.rows[lane.group], rivals(table).nonzero()[0]
        if table.was_overdue[row] and lane.age[0] <= now - OVERDUE_MS and may_be_overdue(lane, level):
            return NEVER
        if not share.is_group and (table.top[rows] != table.top[row]).any():
            return now  # The user has lanes in several groups, whose usages all change at each start.
        safe_ms = min(self._by_overdue(table, rows), self._by_urgency(table, lane, rows))
        if share.is_group:
            safe_ms = min(safe_ms, table.usage.time_to_overtake_ms(table.own[row], table.own[rows]))
        return now + int(max(0, min(safe_ms, NEVER)))

    def _by_overdue(self, table: GroupTable, rows: Indexes) -> float:
        """Returns the time until another lane is overdue, in a row whose first lane already is."""
        cutoff, oldest = self._context.now - OVERDUE_MS, np.inf
        for row in rows[table.was_overdue[rows]]:
            lanes = table.groups[row].lanes
            if (index := bisect_right(lanes, cutoff, key=lambda lane: lane.age[0])) < len(lanes):
                oldest = min(oldest, lanes[index].age[0])
        return oldest - cutoff

    def _by_urgency(self, table: GroupTable, lane: Lane, rows: Indexes) -> float:
        """Returns the time until a shorter task that is tied in fair share has waited more for its length."""
        row, ranks, now = table.rows[lane.group], table.usage.ranks, self._context.now
        rows = rows[ranks[table.member[rows]] == ranks[table.member[row]]]
        if len(rows) == 1 or ((lead := lane.group.lead) and lead.heap and lane.age <= lead.age):
            return np.inf
        own_ms, theirs_ms = self._ranking.predicted_ms(lane), table.predicted_ms(rows)
        shorter = theirs_ms < own_ms
        theirs_ms, waited_ms = theirs_ms[shorter], now - table.oldest[rows[shorter]]
        crossings = ((now - lane.age[0]) * theirs_ms - waited_ms * own_ms) / (own_ms - theirs_ms)
        return float(crossings.min(initial=np.inf))
