"""How much of a user's quota a lane may take."""

from dibs.core.fleet import Fleet
from dibs.core.queue import Lane
from dibs.core.ranking import Ranking
from dibs.core.room import Room, exceeded
from dibs.core.shares import Shares


class Quotas:
    def __init__(self, shares: Shares, ranking: Ranking, fleet: Fleet) -> None:
        self._shares = shares
        self._ranking = ranking
        self._fleet = fleet
        self._first: dict[str, Lane | None] = {}

    def forget(self) -> None:
        """Call when the ranking may have changed."""
        self._first.clear()

    def first(self, user: str) -> Lane | None:
        """The user's best-ranked lane that the quota binds and that could ever run."""
        if user not in self._first:
            most = dict(self._shares.quota(user).most)
            self._first[user] = next(
                (
                    lane
                    for lane in self._ranking.heads(user=user)
                    if not lane.terms.preemptible
                    and not exceeded(most, lane.terms.shape.least)
                    and self._fleet.could_host(lane.terms.shape)
                ),
                None,
            )
        return self._first[user]

    def caps(self, lane: Lane) -> Room | None:
        """What the lane's head may be granted, or None where no quota applies.

        The user's first lane keeps its part, or their own small tasks could starve a large one for ever.
        """
        share = self._shares[lane.terms.user]
        if not share.account.quota.most or lane.terms.preemptible:
            return None
        left = share.quota_left()
        first = self.first(lane.terms.user)
        if first is not None and first is not lane:
            for name, amount in first.terms.shape.least:
                if name in left:
                    left[name] -= amount
        return left
