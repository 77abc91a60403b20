"""Copies the usage of every user and group into NumPy arrays, so that all of them are ranked at once.

Each `Share` has a *slot* in the arrays. A *member* is a user together with one group that their work counts
against. The member's *top* share is that group's, or the user's own if there is no group.
"""

from array import array
from collections.abc import Iterable
from math import exp

import numpy as np
from numpy.typing import NDArray

from dibs.core.queue.fair_share import ADVANCE_MS, DECAY_MS, Share
from dibs.model.text.units import DAY

Floats = NDArray[np.float64]
Indexes = NDArray[np.intp]
Mask = NDArray[np.bool_]

_FIGURES = 5
_EPOCH_MS = 100 * DAY
"""Gaps are kept as of the last multiple of this, so that one factor decays them all and none overflows."""


class UsageTable:
    """Call `update` before reading the arrays. It copies only the shares that are in `stale`."""

    def __init__(self) -> None:
        self.stale: dict[Share, None] = {}
        self.slots: dict[Share, int] = {}
        self._members: dict[tuple[Share, ...], int] = {}
        self._now = self._epoch = -1
        self._kept = 1.0
        """The part of a gap that is left after the time from `_epoch` until `_now`."""
        self.has_groups = False
        # By slot:
        self._name_columns(np.zeros((_FIGURES, 0)))
        self.weighted = np.zeros(0)
        # By member:
        self.own: Indexes = np.zeros(0, np.intp)
        self.top: Indexes = np.zeros(0, np.intp)
        self._attempts = array("q")
        self._order: Indexes = np.zeros(0, np.intp)
        self._ranks: NDArray[np.unsignedinteger] | None = None

    def _name_columns(self, figures: Floats) -> None:
        self._figures = figures
        self._limit: Floats = figures[0]
        """The value that a share's weighted usage approaches while its holdings stay as they are."""
        self._gap: Floats = figures[1]
        """How far the weighted usage is above that limit, as of `_epoch`. The gap decays with time."""
        self._dominant: Floats = figures[2]
        self._weight: Floats = figures[3]
        self.used_fractions: Floats = figures[4]
        """Each share's `fraction`."""

    def slot(self, share: Share) -> int:
        if share not in self.slots:
            self.slots[share], self.stale[share] = len(self.slots), None
            self._name_columns(np.hstack((self._figures, np.zeros((_FIGURES, 1)))))
            self._now = -1
        return self.slots[share]

    def among(self, shares: Iterable[Share]) -> Mask:
        """Marks the slots of these shares."""
        mask = np.zeros(len(self.slots), np.bool_)
        mask[[self.slots[share] for share in shares if share in self.slots]] = True
        return mask

    def member(self, shares: tuple[Share, ...]) -> int:
        """Returns the number of the member who has these shares, as `Shares.of` gives them."""
        if shares not in self._members:
            number = self._members[shares] = len(self._members)
            self.own = np.append(self.own, self.slot(shares[0]))
            self.top = np.append(self.top, self.slot(shares[-1]))
            self._order = np.append(self._order, number)
            self._attempts.append(0)
            self._ranks = None
            self.has_groups |= len(shares) > 1
        return self._members[shares]

    def count_attempt(self, shares: tuple[Share, ...], step: int) -> None:
        number = self._members.get(shares)
        self._attempts[self.member(shares) if number is None else number] += step

    def update(self, now: int) -> None:
        """Works out `Share.weighted_usage` for every share."""
        if now == self._now and not self.stale:
            return
        if (epoch := now - now % _EPOCH_MS) != self._epoch:
            self._epoch, self.stale = epoch, dict.fromkeys(self.slots)
        for share in self.stale:
            if (slot := self.slots.get(share)) is not None:
                self._copy(share, slot, now)
        self.stale.clear()
        self._ranks = None
        if now != self._now:
            self._now, self._kept = now, exp((epoch - now) / DECAY_MS)
            self.weighted = self._limit + self._gap * self._kept

    def _copy(self, share: Share, slot: int, now: int) -> None:
        account, dominant, weight = share.account, share.dominant, share.weight
        limit = dominant * (DECAY_MS + ADVANCE_MS) / weight
        gap = (account.usage_ms - dominant * DECAY_MS) / weight
        gap *= exp((min(account.usage_at, now) - self._epoch) / DECAY_MS)
        self._limit[slot], self._gap[slot] = limit, gap
        self._dominant[slot], self._weight[slot], self.used_fractions[slot] = dominant, weight, share.fraction
        if now == self._now:  # No time has passed, as between two starts.
            self.weighted[slot] = limit + gap * self._kept

    @property
    def ranks(self) -> NDArray[np.unsignedinteger]:
        """Each member's place in the order of `Shares.usage_rank`. Members who are tied have the same."""
        if self._ranks is None:
            # NumPy orders complex numbers as pairs, and sorts quickly what is nearly in order already.
            pairs = (self.weighted[self.top] + 1j * self.weighted[self.own])[self._order]
            moves = pairs.argsort(kind="stable")
            self._order, pairs = self._order[moves], pairs[moves]
            self._ranks = np.zeros(len(pairs), np.min_scalar_type(len(pairs)))
            self._ranks[self._order[1:]] = (pairs[1:] != pairs[:-1]).cumsum()
        return self._ranks

    def under_share(self, waiting: list[Indexes]) -> Mask:
        """Marks the members who hold less than their part of the site.

        The site is divided as in `Shares.divide`, among the members who hold something or are `waiting`.
        """
        dominant, weight, active = self._dominant, self._weight, np.array(self._attempts) > 0
        for members in waiting:
            active[members] = True
        own, top = self.own[active], self.top[active]
        inside = np.bincount(top, weight[own], len(weight))
        active[active] = dominant[own] < weight[top] / weight[inside > 0].sum() * weight[own] / inside[top]
        return active

    def time_to_overtake_ms(self, slot: int, others: Indexes) -> float:
        """Returns a time within which none of the other shares can pass this one, if no holdings change.

        A gap between two usages closes ever more slowly, so today's speeds give a safe bound.
        """
        speeds = self._gap * (-self._kept / DECAY_MS)
        gaps, closing = self.weighted[others] - self.weighted[slot], speeds[slot] - speeds[others]
        catching_up = (gaps >= 0) & (closing > 0)
        return float((gaps[catching_up] / closing[catching_up]).min(initial=np.inf))
