"""Finds room on the timeline for bookings. It changes nothing: `events.Book` makes a plan real."""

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
_TOO_SOON = "what is in the way could not have its grace and be gone by then"


class SlotSearch(Struct):
    """A booking with its worker and grant, or else what is in its way."""

    booking: Claim | None = None
    displaced: list[int] = field(default_factory=list)
    in_the_way: list[int] = field(default_factory=list)
    cause: str | None = None
    unknown: bool = False


class Planner:
    """Lives for one request. What it has pencilled in counts for its later answers."""

    def __init__(self, fleet: Fleet, claims: Claims, shares: Shares, now: int) -> None:
        self._fleet = fleet
        self._claims = claims
        self._shares = shares
        self._now = now
        self._pencilled: list[Claim] = []

    @contextmanager
    def pencil(self) -> Iterator[Callable[[Claim], None]]:
        def add(booking: Claim) -> None:
            self._fleet.workers[booking.worker or ""].calendar.add(booking)
            self._pencilled.append(booking)

        try:
            yield add
        finally:
            while self._pencilled:
                booking = self._pencilled.pop()
                self._fleet.workers[booking.worker or ""].calendar.drop(booking)

    def find(self, wish: Claim, asap: bool = False, preempt: bool = False, admin: bool = False) -> SlotSearch:
        """At the wish's start, or with `asap` the earliest from then. One with a grant keeps just that."""
        workers = (w for w in self._fleet.workers.values() if w.online and wish.worker in (None, w.name))
        hosts = [w for w in workers if wish.kind is Kind.DOWNTIME or not w.machine.drained]
        if wish.shape.prefer:
            hosts.sort(key=lambda worker: -worker.appeal(wish.shape))
        if found := self._earliest(wish, hosts, asap, lambda worker: ()):
            return SlotSearch(found)
        if cause := self._over_quota(wish):
            return SlotSearch(cause=cause)
        hosts = [worker for worker in hosts if worker.fit(wish.shape, worker.total)]
        if wish.shape.user and not self._fleet.least_grant(wish.shape):
            return SlotSearch(cause=f"no worker that could hold it runs {wish.user}'s jobs")
        if not hosts:
            return SlotSearch(
                cause="every worker that could hold it is offline or drained, so their room is unknown",
                unknown=True,
            )
        if preempt:
            return self._displacing(wish, hosts, admin)
        ids = [holder for worker in hosts[:_MOST_NAMED] for holder, _ in self._holders(wish, worker)]
        return SlotSearch(in_the_way=list(dict.fromkeys(ids))[:_MOST_NAMED], cause=None if ids else _TOO_SOON)

    def _timeline(self, wish: Claim, worker: WorkerState, ignored: Collection[int]) -> Timeline:
        def end_of(run: ActiveAttempt) -> int:
            if run.task_range.job == wish.id:
                return 0
            if run.task_range.spec.preemptible or run.task_range.job in ignored:
                return min(run.ends_at, self._now + self._grace_ms(run))
            return run.ends_at

        known = ignored or wish.id in self._claims.live
        without = {c for c in worker.calendar if c.id == wish.id or c.id in ignored} if known else ()
        return Timeline(worker, end_of, without)

    def _earliest(
        self,
        wish: Claim,
        hosts: list[WorkerState],
        asap: bool,
        ignored: Callable[[WorkerState], Collection[int]],
    ) -> Claim | None:
        length_ms, after = wish.end - wish.start, wish.start
        while True:
            best: tuple[int, WorkerState, Capacity] | None = None
            for worker in hosts:
                timeline = self._timeline(wish, worker, gone := ignored(worker))
                before = best[0] if best else NEVER if asap else self._latest(wish, worker, gone) + 1
                if wish.grant:
                    if timeline.holds_until(
                        wish.grant, max(self._now, wish.start)
                    ) >= wish.end and not self._over_quota(wish):
                        return wish
                elif found := timeline.earliest(_shape_on(wish, worker), length_ms, after, before):
                    best = found[0], worker, found[1]
                    if best[0] == after:
                        break
            if best is None:
                return None
            start, worker, capacity = best
            placed = replace(wish, worker=worker.name, start=start, end=start + length_ms)
            caps = self._quota_left(placed)
            if grant := worker.fit(_shape_on(wish, worker), within(capacity, caps)):
                return replace(placed, grant=grant)
            ends = [end for _, end, _ in self.charged(placed) if end < NEVER]
            if not asap or not ends:
                return None
            after = min(ends)

    def _latest(self, wish: Claim, worker: WorkerState, ignored: Collection[int]) -> int:
        """A booking for now may wait out the grace of what has to stop for it."""
        if wish.start > self._now or wish.id in self._claims.live:
            return max(wish.start, self._now)
        leaving = (
            run
            for run in worker.runs.values()
            if run.task_range.spec.preemptible or run.task_range.job in ignored
        )
        return self._now + max(map(self._grace_ms, leaving), default=0)

    def _grace_ms(self, run: ActiveAttempt) -> int:
        """An open claim needs as long to clear as the tasks inside it do."""
        runs = self._claims.open[run.task_range.job].runs.values() if run.is_claim else (run,)
        return max((one.task_range.spec.grace_ms for one in runs), default=0)

    def charged(self, wish: Claim, spared: Collection[int] = ()) -> list[tuple[int, int, Amounts]]:
        """The start, end and grant of all else that counts against the user's quota during the wish."""
        if wish.kind is Kind.DOWNTIME or wish.user not in self._shares.bounded:
            return []
        held = [
            (claim.start, self._claims.end_of(claim), claim.grant)
            for claim in (*self._claims.live.values(), *self._pencilled)
            if claim.user == wish.user
            and claim.id != wish.id
            and claim.id not in spared
            and claim.counts
            and claim.state in LIVE_CLAIM
        ]
        for run in (run for worker in self._fleet.workers.values() for run in worker.runs.values()):
            if run.task_range.spec.user == wish.user and not (
                run.is_claim or run.task_range.spec.preemptible
            ):
                held.append((0, run.ends_at, run.grant))
        return [(start, end, grant) for start, end, grant in held if start < wish.end and wish.start < end]

    def _quota_left(self, wish: Claim) -> Capacity:
        left = {} if wish.kind is Kind.DOWNTIME else dict(self._shares.quota(wish.user).most)
        own, least = self.charged(wish), dict(left)
        changes = [(start, True, grant) for start, _, grant in own] + [
            (end, False, grant) for _, end, grant in own
        ]
        for _, begins, grant in sorted(changes):
            (take if begins else give)(left, grant)
            least = within(least, left)
        return least

    def _over_quota(self, wish: Claim) -> str | None:
        needed = wish.grant or self._fleet.least_grant(wish.shape) or ()
        for name in exceeded(self._quota_left(wish), needed):
            most = dict(self._shares.quota(wish.user).most)[name]
            return f"with what else they hold it would pass {wish.user}'s quota of {describe(name, most)}"
        return None

    def _holders(self, wish: Claim, worker: WorkerState) -> list[tuple[int, int]]:
        """The ids and priorities of what holds, during the wish, some resource that is short."""
        capacity = self._timeline(wish, worker, ()).capacity(wish.start, wish.end)
        needed = wish.grant or worker.fit(_shape_on(wish, worker), worker.total, stretch=False)
        short = {name for name, amount in needed or () if capacity[name] < amount}

        def matters(grant: Amounts) -> bool:
            return not short.isdisjoint(name for name, _ in grant)

        booked = [
            c for c in worker.calendar if c.start < wish.end and wish.start < c.end and matters(c.grant)
        ]
        runs = [run for run in worker.runs.values() if run.ends_at > wish.start and matters(run.grant)]
        runs.sort(key=lambda run: run.attempt.started_at or 0)
        holders = [(claim.id, claim.priority) for claim in booked]
        holders += [
            (run.task_range.job, run.task_range.spec.priority)
            for run in runs
            if not run.task_range.spec.preemptible
        ]
        return [holder for holder in dict.fromkeys(holders) if holder[0] != wish.id]

    def _displacing(self, wish: Claim, hosts: list[WorkerState], admin: bool) -> SlotSearch:
        """An admin may displace what has no higher priority, and others what has a lower one."""
        answers, firm = [], []
        for worker in hosts:
            holders = self._holders(wish, worker)
            movable = [
                holder
                for holder, priority in holders
                if priority < wish.priority + admin and self._movable(holder)
            ]
            firm += [holder for holder, _ in holders if holder not in movable]
            found = self._without(wish, worker, movable)
            for holder in list(movable) if found else ():
                if spared := self._without(wish, worker, [other for other in movable if other != holder]):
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
            f"it may not displace {self._claims.named(firm)}: only what has {rule} than {wish.priority}",
            "downtime is never displaced; for anything else, raise --priority if your quota allows it",
        )

    def _movable(self, holder: int) -> bool:
        claim = self._claims.live.get(holder)
        pencilled = any(booking.id == holder for booking in self._pencilled)
        return not pencilled and (claim is None or claim.kind is not Kind.DOWNTIME)

    def _without(self, wish: Claim, worker: WorkerState, gone: Collection[int]) -> Claim | None:
        return self._earliest(wish, [worker], False, lambda _: gone)


def _shape_on(wish: Claim, worker: WorkerState) -> Shape:
    """Downtime takes all that its worker has."""
    return Shape(worker.whole, worker=wish.shape.worker) if wish.kind is Kind.DOWNTIME else wish.shape
