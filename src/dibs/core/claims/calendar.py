"""Lists the bookings of one worker that have not opened yet."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from dibs.model.records import Claim

Changes = tuple[NDArray[np.int64], NDArray[np.int64]]
"""An array of times, and for each time a row of what it adds to the free capacity."""

_FEW = 16
_start = attrgetter("start")


class Calendar(list[Claim]):
    """Future bookings and downtime, in the order in which they start. Drop one before changing its times."""

    def __init__(self, claims: Iterable[Claim] = ()) -> None:
        super().__init__(sorted(claims, key=_start))
        self._longest_ms = max((claim.end - claim.start for claim in self), default=0)
        """No booking here is longer than this."""
        self._cached: tuple[tuple[str, ...], Changes] | None = None
        self._version = 0

    def add(self, claim: Claim) -> None:
        insort(self, claim, key=_start)
        self._longest_ms = max(self._longest_ms, claim.end - claim.start)
        self._cached, self._version = None, self._version + 1

    def drop(self, claim: Claim) -> None:
        del self[self.index(claim, bisect_left(self, claim.start, key=_start))]
        self._cached, self._version = None, self._version + 1

    @contextmanager
    def without(self, claims: Sequence[Claim]) -> Iterator[None]:
        """Leaves some bookings out during a block. What is cached survives, if nothing else changes."""
        cached = self._cached
        for claim in reversed(claims):
            self.drop(claim)
        version = self._version
        try:
            yield
        finally:
            unchanged = version == self._version
            for claim in claims:
                self.add(claim)
            self._cached = cached if unchanged else None

    def starts_before(self, moment: int) -> bool:
        return bool(self) and self[0].start < moment

    def nearly_over_by(self, moment: int) -> bool:
        """Whether it is certain that all but a few of many bookings have ended by then."""
        return len(self) > _FEW and self[-_FEW - 1].start + self._longest_ms <= moment

    def during(self, start: int, end: int) -> list[Claim]:
        """Returns the bookings that overlap [start, end), or the moment `start` if that is empty."""
        end = max(end, start + 1)
        first = bisect_right(self, start - self._longest_ms, key=_start)
        return [claim for claim in self[first : bisect_left(self, end, key=_start)] if start < claim.end]

    def changes(self, names: tuple[str, ...]) -> Changes:
        if self._cached is None or self._cached[0] != names:
            self._cached = names, changes_by(self, names)
        return self._cached[1]


def changes_by(claims: Sequence[Claim], names: tuple[str, ...]) -> Changes:
    """Returns how the bookings change these resources: all the starts, and then all the ends."""
    grants = [[granted.get(name, 0) for name in names] for claim in claims for granted in [dict(claim.grant)]]
    amounts = np.array(grants, np.int64).reshape(len(claims), len(names))
    moments = np.array([claim.start for claim in claims] + [claim.end for claim in claims], np.int64)
    return moments, np.concatenate((-amounts, amounts))
