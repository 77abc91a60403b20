"""How much of a user's quota a lane may take."""

from collections.abc import Callable

from dibs.core.fleet import Fleet
from dibs.core.queue import Lane, Queue, Row
from dibs.core.ranking import Ranking, Sieve
from dibs.core.room import Room, exceeded, within
from dibs.core.shapes import Fitting
from dibs.core.shares import Shares
from dibs.core.worker import Worker
from dibs.model.resources import Amounts


class Quotas:
    def __init__(self, queue: Queue, shares: Shares, ranking: Ranking, fleet: Fleet) -> None:
        self._queue = queue
        self._shares = shares
        self._ranking = ranking
        self._fleet = fleet
        self._bound: dict[str, tuple[Lane | None, Room]] = {}
        """For each queued user who has a quota: their first lane, and what is left for the others."""
        self.unsure: dict[str, None] = {}
        """Users whose quota may now let a lane start that it held back before."""

    def review(self) -> None:
        """Call when the ranking, a quota or what anyone holds may have changed."""
        users = (user for user in self._queue.users() if user in self._shares.bounded)
        bound = {user: self._divide(user) for user in users} if self._shares.bounded else {}
        if bound != self._bound:
            changed = (user for user in self._bound if bound.get(user) != self._bound[user])
            self.unsure.update(dict.fromkeys(changed))
            self._bound = bound

    def _divide(self, user: str) -> tuple[Lane | None, Room]:
        """The user's first lane keeps its part, or their own small tasks could starve a large one for ever.

        A lane that waits on a service keeps nothing, since it would keep it for ever.
        """
        share = self._shares[user]
        left = share.quota_left()
        attainable = {name: most - share.lasting.get(name, 0) for name, most in share.account.quota.most}
        possible = Fitting(self._queue.shapes.under(attainable))
        for lane in self._ranking.heads(lambda row: None if row.terms.preemptible else possible, user):
            grant = self._fleet.least_grant(lane.terms.shape)
            hopeless = not grant or exceeded(attainable, grant) or lane.hopeless_in == self._fleet.layout
            if not (hopeless or lane.terms.preemptible):
                kept = dict(grant or ())
                return lane, {name: amount - kept.get(name, 0) for name, amount in left.items()}
        return None, left

    def first(self, user: str) -> Lane | None:
        return self._bound[user][0] if user in self._bound else None

    def caps(self, lane: Lane) -> Room | None:
        """What the lane's head may be granted, or None where no quota applies."""
        user = lane.terms.user
        if user not in self._bound or lane.terms.preemptible:
            return None
        first, rest = self._bound[user]
        return self._shares[user].quota_left() if lane is first else rest

    def exceeded_by(self, lane: Lane) -> list[str]:
        caps = self.caps(lane)
        return exceeded(caps, self._least(lane)) if caps else []

    def suitability(self, lane: Lane) -> Callable[[Worker], bool] | None:
        """Tells the workers on which the head would stay within its quota, where that differs among them."""
        caps, shape = self.caps(lane), lane.terms.shape
        if caps and shape.varies:
            return lambda worker: worker.fit(shape, within(worker.total, caps)) is not None
        return None

    def _least(self, lane: Lane) -> Amounts:
        return self._fleet.least_grant(lane.terms.shape) or lane.terms.shape.least

    def narrow(self, sieve: Sieve | None) -> Sieve | None:
        """Also sifts out what quotas hold back, so that a user at their quota costs a walk nothing."""
        if not self._bound:
            return sieve
        shapes = self._queue.shapes
        everything = Fitting(shapes.under({}))
        narrowed: dict[tuple[str, Fitting], Fitting] = {}

        def narrower(row: Row) -> Fitting | None:
            fitting, user = sieve(row) if sieve else everything, row.terms.user
            if fitting is None or user not in self._bound or row.terms.preemptible:
                return fitting
            if (user, fitting) not in narrowed:
                first, rest = self._bound[user]
                allowed = shapes.under(rest)
                if first and not self.exceeded_by(first):
                    allowed[first.slot] = True
                narrowed[user, fitting] = Fitting(allowed & fitting.mask)
            return narrowed[user, fitting]

        return narrower
