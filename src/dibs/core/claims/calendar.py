"""Lists the bookings of one worker that have not opened yet."""

from bisect import insort
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from dibs.model.records import Claim

Changes = tuple[NDArray[np.int64], NDArray[np.int64]]
"""An array of times, and for each time a row of what it adds to the free capacity."""

_start = attrgetter("start")


class Calendar(list[Claim]):
    """One worker's future bookings and downtime, in the order in which they start."""

    _cached: tuple[tuple[str, ...], Changes] | None = None

    def add(self, claim: Claim) -> None:
        insort(self, claim, key=_start)
        self._cached = None

    def drop(self, claim: Claim) -> None:
        self.remove(claim)
        self._cached = None

    def starts_before(self, moment: int) -> bool:
        return bool(self) and self[0].start < moment

    def changes(self, names: tuple[str, ...]) -> Changes:
        """Returns how the bookings change these resources: all the starts, and then all the ends."""
        if self._cached is None or self._cached[0] != names:
            grants = [
                [granted.get(name, 0) for name in names] for claim in self for granted in [dict(claim.grant)]
            ]
            amounts = np.array(grants, np.int64).reshape(len(self), len(names))
            moments = np.array([claim.start for claim in self] + [claim.end for claim in self], np.int64)
            self._cached = names, (moments, np.concatenate((-amounts, amounts)))
        return self._cached[1]
