"""Finds a worker and a time for a booking. Planning changes nothing: a `Book` event enters the result.

A booking counts on each attempt using its whole time limit, and on a preemptible attempt stopping within its
grace period. An attempt with no limit therefore blocks its capacity at every future time. The booking must
also fit in its user's quota, together with all else that the user holds during its period.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from msgspec import Struct, field
from msgspec.structs import replace

from dibs.core.claims.lifecycle import Claims
from dibs.core.claims.timeline import Timeline
from dibs.core.queue.fair_share import Shares
from dibs.core.workers.capacity import Capacity, exceeded, give, take, within
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import ActiveAttempt, WorkerState
from dibs.model.errors import NotAllowedError
from dibs.model.records import Claim
from dibs.model.resources import Amounts, Shape, describe
from dibs.model.states import LIVE_CLAIM, Kind
from dibs.model.text.timestamps import NEVER

_MOST_NAMED = 20
_TOO_SOON = "the jobs in the way could not be stopped by then, given their grace periods"


class SlotSearch(Struct):
    """The result of a search: a booking with its worker and grant, or else what is in the way."""

    booking: Claim | None = None
    displaced: list[int] = field(default_factory=list)
    in_the_way: list[int] = field(default_factory=list)
    cause: str | None = None
    unknown: bool = False


class Planner:
    """Plans the bookings of one request. Bookings added with `pencil` count in its later answers."""

    def __init__(self, fleet: Fleet, claims: Claims, shares: Shares, now: int) -> None:
        self._fleet = fleet
        self._claims = claims
        self._shares = shares
        self._now = now
        self._provisional: list[Claim] = []

    @contextmanager
    def pencil(self) -> Iterator[Callable[[Claim], None]]:
        """Yields a function that puts a booking on its calendar provisionally, until the block ends."""

        def add(booking: Claim) -> None:
            self._fleet.workers[booking.worker or ""].calendar.add(booking)
            self._provisional.append(booking)

        try:
            yield add
        finally:
            while self._provisional:
                booking = self._provisional.pop()
                self._fleet.workers[booking.worker or ""].calendar.drop(booking)

    def find(
        self, request: Claim, asap: bool = False, preempt: bool = False, admin: bool = False
    ) -> SlotSearch:
        """Finds a place at the request's start, or with `asap` at the earliest time from then.

        A request that already has a grant keeps exactly that grant. With `preempt`, other work may be
        displaced.
        """
        workers = (w for w in self._fleet.workers.values() if w.online and request.worker in (None, w.name))
        candidates = [w for w in workers if request.kind is Kind.DOWNTIME or not w.machine.drained]
        if request.shape.prefer:
            candidates.sort(key=lambda worker: -worker.preference_score(request.shape))
        if found := self._earliest(request, candidates, asap, lambda worker: ()):
            return SlotSearch(found)
        if cause := self._over_quota(request):
            return SlotSearch(cause=cause)
        candidates = [worker for worker in candidates if worker.fit(request.shape, worker.total)]
        if request.shape.user and not self._fleet.least_grant(request.shape):
            return SlotSearch(cause=f"no worker that could hold it runs {request.user}'s jobs")
        if not candidates:
            return SlotSearch(
                cause="every worker that could hold it is offline or drained, so their capacity is unknown",
                unknown=True,
            )
        if preempt:
            return self._displacing(request, candidates, admin)
        ids = [holder for worker in candidates[:_MOST_NAMED] for holder, _ in self._holders(request, worker)]
        return SlotSearch(in_the_way=list(dict.fromkeys(ids))[:_MOST_NAMED], cause=None if ids else _TOO_SOON)

    def _timeline(self, request: Claim, worker: WorkerState, ignored: Collection[int]) -> Timeline:
        def end_of(run: ActiveAttempt) -> int:
            if run.task_range.job == request.id:
                return 0
            if run.task_range.spec.preemptible or run.task_range.job in ignored:
                return min(run.ends_at, self._now + self._grace_ms(run))
            return run.ends_at

        known = ignored or request.id in self._claims.live
        without = {c for c in worker.calendar if c.id == request.id or c.id in ignored} if known else ()
        return Timeline(worker, end_of, without)

    def _earliest(
        self,
        request: Claim,
        candidates: list[WorkerState],
        asap: bool,
        ignored: Callable[[WorkerState], Collection[int]],
    ) -> Claim | None:
        length_ms, after = request.end - request.start, request.start
        while True:
            best: tuple[int, WorkerState, Capacity] | None = None
            for worker in candidates:
                timeline = self._timeline(request, worker, gone := ignored(worker))
                before = best[0] if best else NEVER if asap else self._latest(request, worker, gone) + 1
                if request.grant:
                    if timeline.holds_until(
                        request.grant, max(self._now, request.start)
                    ) >= request.end and not self._over_quota(request):
                        return request
                elif found := timeline.earliest(_shape_on(request, worker), length_ms, after, before):
                    best = found[0], worker, found[1]
                    if best[0] == after:
                        break
            if best is None:
                return None
            start, worker, capacity = best
            placed = replace(request, worker=worker.name, start=start, end=start + length_ms)
            caps = self._quota_left(placed)
            if grant := worker.fit(_shape_on(request, worker), within(capacity, caps)):
                return replace(placed, grant=grant)
            ends = [end for _, end, _ in self.charged(placed) if end < NEVER]
            if not asap or not ends:
                return None
            after = min(ends)

    def _latest(self, request: Claim, worker: WorkerState, ignored: Collection[int]) -> int:
        """Returns the latest acceptable start. A booking for now may wait for the grace of what it stops."""
        if request.start > self._now or request.id in self._claims.live:
            return max(request.start, self._now)
        leaving = (
            run
            for run in worker.runs.values()
            if run.task_range.spec.preemptible or run.task_range.job in ignored
        )
        return self._now + max(map(self._grace_ms, leaving), default=0)

    def _grace_ms(self, run: ActiveAttempt) -> int:
        """Returns how long an attempt takes to stop. An open claim takes as long as the tasks inside it."""
        runs = self._claims.open[run.task_range.job].runs.values() if run.is_claim else (run,)
        return max((one.task_range.spec.grace_ms for one in runs), default=0)

    def charged(self, request: Claim, spared: Collection[int] = ()) -> list[tuple[int, int, Amounts]]:
        """Returns the start, end and grant of all else that counts against the quota during the request."""
        if request.kind is Kind.DOWNTIME or request.user not in self._shares.limited_users:
            return []
        held = [
            (claim.start, self._claims.end_of(claim), claim.grant)
            for claim in (*self._claims.live.values(), *self._provisional)
            if claim.user == request.user
            and claim.id != request.id
            and claim.id not in spared
            and claim.counts
            and claim.state in LIVE_CLAIM
        ]
        for run in (run for worker in self._fleet.workers.values() for run in worker.runs.values()):
            if run.task_range.spec.user == request.user and not (
                run.is_claim or run.task_range.spec.preemptible
            ):
                held.append((0, run.ends_at, run.grant))
        return [
            (start, end, grant) for start, end, grant in held if start < request.end and request.start < end
        ]

    def _quota_left(self, request: Claim) -> Capacity:
        left = {} if request.kind is Kind.DOWNTIME else dict(self._shares.quota(request.user).most)
        own, least = self.charged(request), dict(left)
        changes = [(start, True, grant) for start, _, grant in own] + [
            (end, False, grant) for _, end, grant in own
        ]
        for _, begins, grant in sorted(changes):
            (take if begins else give)(left, grant)
            least = within(least, left)
        return least

    def _over_quota(self, request: Claim) -> str | None:
        needed = request.grant or self._fleet.least_grant(request.shape) or ()
        for name in exceeded(self._quota_left(request), needed):
            most = dict(self._shares.quota(request.user).most)[name]
            return (
                f"with what else they hold it would exceed {request.user}'s quota of {describe(name, most)}"
            )
        return None

    def _holders(self, request: Claim, worker: WorkerState) -> list[tuple[int, int]]:
        """Returns the id and priority of each job or claim that holds a resource which the request lacks."""
        capacity = self._timeline(request, worker, ()).capacity(request.start, request.end)
        needed = request.grant or worker.fit(_shape_on(request, worker), worker.total, stretch=False)
        short = {name for name, amount in needed or () if capacity[name] < amount}

        def matters(grant: Amounts) -> bool:
            return not short.isdisjoint(name for name, _ in grant)

        booked = [
            c for c in worker.calendar if c.start < request.end and request.start < c.end and matters(c.grant)
        ]
        runs = [run for run in worker.runs.values() if run.ends_at > request.start and matters(run.grant)]
        runs.sort(key=lambda run: run.attempt.started_at or 0)
        holders = [(claim.id, claim.priority) for claim in booked]
        holders += [
            (run.task_range.job, run.task_range.spec.priority)
            for run in runs
            if not run.task_range.spec.preemptible
        ]
        return [holder for holder in dict.fromkeys(holders) if holder[0] != request.id]

    def _displacing(self, request: Claim, candidates: list[WorkerState], admin: bool) -> SlotSearch:
        """Finds the place that displaces the fewest jobs and claims.

        An admin may displace work of the same or a lower priority, and other users only work of a lower one.
        """
        answers, firm = [], []
        for worker in candidates:
            holders = self._holders(request, worker)
            movable = [
                holder
                for holder, priority in holders
                if priority < request.priority + admin and self._movable(holder)
            ]
            firm += [holder for holder, _ in holders if holder not in movable]
            found = self._without(request, worker, movable)
            for holder in list(movable) if found else ():
                if spared := self._without(request, worker, [other for other in movable if other != holder]):
                    found = spared
                    movable.remove(holder)
            if found:
                answers.append(SlotSearch(found, movable))
        if answers:
            return min(answers, key=lambda answer: len(answer.displaced))
        if not firm:
            return SlotSearch(cause=_TOO_SOON)
        rule = "no higher priority" if admin else "a lower priority"
        raise NotAllowedError(
            f"it may not displace {self._claims.named(firm)}: only what has {rule} than {request.priority}",
            "downtime is never displaced; for anything else, raise --priority if your quota allows it",
        )

    def _movable(self, holder: int) -> bool:
        claim = self._claims.live.get(holder)
        provisional = any(booking.id == holder for booking in self._provisional)
        return not provisional and (claim is None or claim.kind is not Kind.DOWNTIME)

    def _without(self, request: Claim, worker: WorkerState, gone: Collection[int]) -> Claim | None:
        return self._earliest(request, [worker], False, lambda _: gone)


def _shape_on(request: Claim, worker: WorkerState) -> Shape:
    """Returns what the request needs of a worker. Downtime takes all that the worker has."""
    return (
        Shape(worker.whole, worker=request.shape.worker) if request.kind is Kind.DOWNTIME else request.shape
    )
