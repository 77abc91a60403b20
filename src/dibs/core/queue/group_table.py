"""Copies the lane groups of one priority into NumPy arrays, so that a walk need not visit each of them.

Each lane group is a *row*. The arrays pick the rows that are worth a look and put them in order, and only the
first few rows are then looked at in Python. The cost of a walk thus hardly grows with users or time limits.
"""

from collections.abc import Callable, Iterable

import numpy as np

from dibs.core.queue.fair_share import UNLIMITED_RUN_MS, Share
from dibs.core.queue.queue import MAIN_RESOURCES, LaneGroup, PriorityLevel
from dibs.core.queue.shares import Shares
from dibs.core.queue.usage_table import Floats, Indexes, Mask
from dibs.core.workers.capacity import Capacity
from dibs.model.resources import CPU, GPU, MEM
from dibs.model.text.timestamps import NEVER

_NUMBERS = 6 + len(MAIN_RESOURCES)
_FLAGS = 5


class GroupTable:
    """Call `update` before reading the arrays. It copies only the groups in `PriorityLevel.stale`."""

    def __init__(self, level: PriorityLevel, shares: Shares) -> None:
        self.level = level
        self.usage = shares.usage
        self._shares = shares
        self.groups: list[LaneGroup] = []
        self.rows: dict[LaneGroup, int] = {}
        self._numbers = np.zeros((_NUMBERS, 16), np.int64)
        self._flags = np.zeros((_FLAGS, 16), np.bool_)
        self._numbered = np.arange(16)
        self._name_columns()
        self._oldest_of_all = 0
        """No row's `oldest` is less than this."""
        level.stale = {group: None for groups in level.users.values() for group in groups.values()}

    def _name_columns(self) -> None:
        numbers, flags = self._numbers[:, : len(self.groups)], self._flags[:, : len(self.groups)]
        self.all_rows: Indexes = self._numbered[: len(self.groups)]
        self.member: Indexes = numbers[0]
        self.own: Indexes = numbers[1]
        self.top: Indexes = numbers[2]
        self.oldest: Indexes = numbers[3]
        """When the group's first task was queued."""
        self._limit_ms: Indexes = numbers[4]
        self.claim_ms: Indexes = numbers[5]
        self._least: dict[str, Indexes] = dict(zip(MAIN_RESOURCES, numbers[6:], strict=True))
        self.preemptible: Mask = flags[0]
        self.has_lead: Mask = flags[1]
        self.over_user_quota: Mask = flags[2]
        self.over_group_quota: Mask = flags[3]
        """Whether that quota holds back every lane of the row. `Quotas` sets these two."""
        self.was_overdue: Mask = flags[4]
        """What `OrderWatch` last saw."""

    def update(self, now: int) -> None:
        if stale := self.level.stale:
            size, numbers = len(self.groups), self._numbers
            for group in stale:
                if group.lanes:
                    self._write(group)
                elif group in self.rows:
                    self._remove(group)
            stale.clear()
            if len(self.groups) != size or numbers is not self._numbers:
                self._name_columns()
        self.usage.update(now)

    def _write(self, group: LaneGroup) -> None:
        row = self.rows[group] if group in self.rows else self._add(group)
        numbers, flags = self._numbers, self._flags
        numbers[3, row] = oldest = group.lanes[0].age[0]
        if oldest < self._oldest_of_all:
            self._oldest_of_all = oldest
        numbers[6, row], numbers[7, row], numbers[8, row] = group.least
        flags[1, row], flags[2, row], flags[3, row] = group.lead is not None, False, False

    def _add(self, group: LaneGroup) -> int:
        """Adds a row, and fills in the columns that never change."""
        spec, usage = group.spec, self.usage
        row = self.rows[group] = len(self.groups)
        self.groups.append(group)
        if row == self._numbers.shape[1]:
            self._numbers, self._flags = np.tile(self._numbers, 2), np.tile(self._flags, 2)
            self._numbered = np.arange(2 * row)
        shares = self._shares.of(spec.user, spec.group)
        self._numbers[:3, row] = usage.member(shares), usage.slot(shares[0]), usage.slot(shares[-1])
        self._numbers[4:6, row] = -1 if spec.limit_ms is None else spec.limit_ms, spec.claim_ms
        self._flags[0, row], self._flags[4, row] = spec.preemptible, False
        return row

    def _remove(self, group: LaneGroup) -> None:
        """Moves the last row into the gap."""
        row, last = self.rows.pop(group), self.groups.pop()
        if last is not group:
            self.groups[row], self.rows[last] = last, row
            self._numbers[:, row] = self._numbers[:, len(self.groups)]
            self._flags[:, row] = self._flags[:, len(self.groups)]

    def any_queued_by(self, moment: int) -> bool:
        """Whether the first task of some row was queued at or before that moment."""
        if self._oldest_of_all <= moment:
            self._oldest_of_all = self.oldest.item(self.oldest.argmin())
        return self._oldest_of_all <= moment

    def of(self, share: Share) -> Mask:
        """Marks the rows that count against a user or a group of users."""
        mask: Mask = (self.top if share.is_group else self.own) == self.usage.slots.get(share, -1)
        return mask

    def of_any(self, shares: Iterable[Share]) -> Mask:
        chosen = self.usage.among(shares)
        return chosen[self.own] | chosen[self.top]

    def may_fit(self, caps: Capacity) -> Mask:
        """Marks the rows that may have a lane within the caps. A resource with no cap is unlimited."""
        mask = self._least[CPU] <= max(0, caps.get(CPU, NEVER))
        for name in (MEM, GPU):
            if name in caps:
                mask &= self._least[name] <= max(0, caps[name])
        return mask

    def least_used(self, rows: Indexes) -> Indexes:
        """Returns those of the rows that come first in fair share."""
        for slots in (self.top, self.own) if self.usage.has_groups else (self.own,):
            weighted = self.usage.weighted[slots if rows is self.all_rows else slots[rows]]
            least = (weighted == weighted[weighted.argmin()]).nonzero()[0]
            rows = least if rows is self.all_rows else rows[least]
        return rows

    def predicted_ms(self, rows: Indexes) -> Floats:
        """Works out `Share.predicted_ms` for these rows."""
        limits_ms = self._limit_ms[rows]
        predicted_ms: Floats = np.maximum(1.0, limits_ms * self.usage.used_fractions[self.own[rows]])
        predicted_ms[limits_ms < 0] = UNLIMITED_RUN_MS
        return predicted_ms


RowFilter = Callable[[GroupTable], Mask]
"""A function that marks the rows that are worth looking at. It may mark too many, but never too few."""
