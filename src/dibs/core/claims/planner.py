"""Finds a worker and a time for a booking. Planning changes nothing: a `Book` event enters the result.

A booking counts on each attempt using its whole time limit, and on a preemptible attempt stopping within its
grace period. An attempt with no limit therefore blocks its capacity at every future time. A pausable attempt
gives up only its CPUs and GPUs. The booking must
also fit in its user's and group's quota, together with all else that they hold during its period. It must
leave other groups their guarantees, and must not delay the earmarked start of a job that goes before it.
What it needs of the site's pools must be free on their timeline as well.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial

from msgspec import Struct, field
from msgspec.structs import replace

from dibs.core.claims.calendar import Calendar
from dibs.core.claims.lifecycle import Claims
from dibs.core.claims.resizing import refit
from dibs.core.claims.timeline import Timeline, needed_ms, needed_of_pools
from dibs.core.jobs.user_limits import UserLimits
from dibs.core.placement.earmarks import Earmark, Earmarks
from dibs.core.queue.fair_share import Period, Share, least_left
from dibs.core.queue.guarantees import Guarantees, PlannedBookings
from dibs.core.queue.reclaimable import Reclaimable
from dibs.core.queue.shares import Shares
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import Capacity, exceeded, tightest, with_freed, within
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.gpu_access import Consider
from dibs.core.workers.worker import CLOSING, WorkerState
from dibs.model.errors import NotAllowedError
from dibs.model.records import Claim
from dibs.model.resources import Amounts, Shape, describe, settled
from dibs.model.states import Kind
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import MINUTE

_MOST_NAMED = 20
_MOST_STARTS_TRIED = 200
_LATE_START_MS = MINUTE
"""What bookings leave a waiting task beyond its length, since no task starts in the very first instant."""
_TOO_SOON = "the jobs in the way could not be stopped by then, given their grace periods"


class SlotSearch(Struct):
    """The result of a search: a booking with its worker and grant, or else what is in the way."""

    booking: Claim | None = None
    displaced: list[int] = field(default_factory=list)
    in_the_way: list[int] = field(default_factory=list)
    cause: str | None = None
    unknown: bool = False
    earmarked: list[int] = field(default_factory=list)
    """The queued jobs whose earmarks are in the way. `in_the_way` lists them too."""
    over_limit: bool = False
    """Whether the cause is a limit on the length or lead of bookings, so that no other slot would help."""

    def obstacle(self, named: Callable[[list[int]], str]) -> str:
        """Says what is in the way, as in `held by job 3`."""
        held = [holder for holder in self.in_the_way if holder not in self.earmarked]
        parts = [f"held by {named(held)}"] if held else []
        parts += [f"earmarked for {named(self.earmarked)}, which goes first"] if self.earmarked else []
        return ", and ".join(parts)


class Planner:
    """Plans the bookings of one request. Bookings that `add` was given count in its later answers."""

    def __init__(
        self,
        fleet: Fleet,
        claims: Claims,
        shares: Shares,
        earmarks: Earmarks,
        limits: UserLimits,
        guarantees: Guarantees,
        now: int,
    ) -> None:
        self._fleet = fleet
        self._claims = claims
        self._shares = shares
        self._earmarks = earmarks
        self._limits = limits
        self._guarantees = guarantees
        self._now = now
        self._guaranteed_to: str | None = None
        """The groups whose guarantees ruled out a place in the latest search."""
        self._planned = PlannedBookings()
        self._provisional = self._planned.bookings
        self._provisional_at: dict[WorkerState, list[Claim]] = {}
        self._booked: dict[Share, Calendar] = {}
        """Users' and groups' bookings with the provisional ones, kept for as long as there are such."""
        self._pool_timelines: dict[tuple[int, ...], Timeline] = {}
        """The pools' timelines of the latest search, since every worker has the same."""

    def add(self, booking: Claim) -> None:
        """Puts a booking on its calendar provisionally. Call `clear` before the scheduler goes on."""
        for place in self._claims.places_of(booking):
            place.calendar.add(booking)
            self._provisional_at.setdefault(place, []).append(booking)
        self._provisional.append(booking)
        for share in self._booked.keys() & self._limiting(booking):
            self._booked[share].add(booking)

    def clear(self) -> None:
        self._forget_accounts()
        self._provisional.clear()
        while self._provisional_at:
            place, bookings = self._provisional_at.popitem()
            for booking in reversed(bookings):
                place.calendar.drop(booking)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Takes the provisional bookings off their calendars during a block, in which the site may change."""
        self._forget_accounts()
        with ExitStack() as stack:
            for place, bookings in self._provisional_at.items():
                stack.enter_context(place.calendar.without(bookings))
            yield

    def _forget_accounts(self) -> None:
        self._booked.clear()
        self._planned.forget_accounts()

    def find(
        self, request: Claim, asap: bool = False, preempt: bool = False, admin: bool = False
    ) -> SlotSearch:
        """Finds a place at the request's start, or with `asap` at the earliest time from then.

        A request that already has a grant keeps exactly that grant. With `preempt`, other work may be
        displaced.
        """
        self._guaranteed_to, self._pool_timelines = None, {}
        if request.counts:
            group = self._shares.group_of(request.user, request.group)
            shape = (
                request.shape
                if request.grant
                else self._limits.with_memory(request.shape, request.user, group)
            )
            request = (
                request
                if (group, shape) == (request.group, request.shape)
                else replace(request, group=group, shape=shape)
            )
        before = self._claims.live.get(request.id)
        if cause := self._limits.booking_excess(request, before, self._now):
            return SlotSearch(cause=cause, over_limit=True)
        if before and (smaller := self._within(request, before)):
            return SlotSearch(smaller)
        name, everyone = request.worker, self._fleet.workers
        workers = everyone.values() if name is None else [everyone[name]] if name in everyone else []
        candidates = [
            w for w in workers if w.online and (request.kind is Kind.DOWNTIME or not w.machine.drained)
        ]
        if not request.shape.needs_worker:
            candidates = [self._fleet.pools]
        if request.shape.prefer:
            candidates.sort(key=lambda worker: -worker.preference_score(request.shape))
        if found := self._earliest(request, candidates, asap, lambda worker: ()):
            later = found.start != request.start
            if later and (cause := self._limits.booking_excess(found, before, self._now)):
                return SlotSearch(cause=f"at the first free time {cause}", over_limit=True)
            return SlotSearch(found)
        if cause := self._over_quota(request):
            return SlotSearch(cause=cause)
        if self._guaranteed_to:
            return SlotSearch(cause=f"what is free then is guaranteed to {self._guaranteed_to}")
        candidates = [worker for worker in candidates if worker.could_hold(request.shape)]
        if request.shape.user and not self._fleet.least_grant(request.shape):
            return SlotSearch(cause=f"no worker that could hold it runs {request.user}'s jobs")
        if not candidates:
            return SlotSearch(
                cause="every worker that could hold it is offline or drained, so their capacity is unknown",
                unknown=True,
            )
        if not any(w.fit(request.shape, w.total, gpus=self._gpus(request)) for w in candidates):
            return SlotSearch(cause=candidates[0].closed_gpus(request.shape, self._gpus(request))[0])
        if preempt:
            return self._displacing(request, candidates, admin)
        holders = [one for worker in candidates[:_MOST_NAMED] for one in self._holders(request, worker)]
        ids = list(dict.fromkeys(holder for holder, _ in holders))[:_MOST_NAMED]
        held = {holder for holder, priority in holders if priority != NEVER or holder == CLOSING}
        earmarked = [holder for holder in ids if holder not in held]
        return SlotSearch(in_the_way=ids, earmarked=earmarked, cause=None if ids else _TOO_SOON)

    def _within(self, request: Claim, before: Claim) -> Claim | None:
        """Fits a change that asks for nothing new. Neither a quota nor an absent worker forbids that."""
        if request.worker != before.worker or request.start < before.start or request.end > before.end:
            return None
        if request.grant or request.shape.most or request.shape.all_cpu:
            return request if request.grant == before.grant else None
        own = self._claims.worker_of(before).part(before.grant)
        grant = refit(own, request.shape, own.total, before, self._claims.open.get(before.id), Consider.ALL)
        return replace(request, grant=grant) if grant else None

    def _fit(self, request: Claim, worker: WorkerState, capacity: Capacity) -> Amounts | None:
        before, shape = self._claims.live.get(request.id), _shape_on(request, worker)
        if not before or before.worker != worker.name:
            return worker.fit(shape, capacity, gpus=self._gpus(request))
        if inner := self._claims.open.get(before.id):  # An open booking cannot wait for anything to stop.
            for place in self._places(request, worker):
                capacity = within(
                    capacity,
                    with_freed(place.free, [tuple(pair for pair in before.grant if pair[0] in place.free)]),
                )
        return refit(worker, shape, capacity, before, inner, self._gpus(request))

    def _gpus(self, request: Claim) -> Consider:
        """A booking for later may have a GPU that is in use outside dibs now."""
        return Consider.OPEN if request.start <= self._now else Consider.HEALTHY

    def _timeline(
        self, request: Claim, worker: WorkerState, ignored: Collection[int], until: int
    ) -> Timeline:
        """Returns a worker's timeline as the request sees it, which is right from its start until a time."""
        timeline = self._own_timeline(request, worker, ignored, until)
        for pools in self._places(request, worker)[1:]:
            if (key := (until, *ignored)) not in self._pool_timelines:
                self._pool_timelines[key] = self._own_timeline(request, pools, ignored, until)
            timeline.limit_by(self._pool_timelines[key])
        return timeline

    def _places(self, request: Claim, worker: WorkerState) -> tuple[WorkerState, ...]:
        return self._fleet.places(worker, request.grant or request.shape.amounts)

    def _end_of(self, request: Claim, ignored: Collection[int], run: ActiveAttempt) -> int:
        """Returns the time from which the request may count on an attempt's capacity."""
        if run.task_range.job == request.id:
            return 0
        if _gives_way(run, request) or run.task_range.job in ignored:
            return min(run.ends_at, self._now + self._grace_ms(run))
        return run.ends_at

    def _might_fit(self, request: Claim, worker: WorkerState, ignored: Collection[int], before: int) -> bool:
        """Whether the request would fit before a time if nothing were booked. No timeline is needed."""
        ended = [run.grant for run in worker.runs.values() if self._end_of(request, ignored, run) < before]
        free, shape = with_freed(worker.free, ended), _shape_on(request, worker)
        return worker.fit(shape, free, False, self._gpus(request)) is not None

    def _own_timeline(
        self, request: Claim, worker: WorkerState, ignored: Collection[int], until: int
    ) -> Timeline:
        end_of = partial(self._end_of, request, ignored)
        known = ignored or request.id in self._claims.live
        booked = worker.calendar.during(request.start, until) if known else ()
        without = {claim for claim in booked if claim.id == request.id or claim.id in ignored}
        timeline = Timeline(worker, end_of, without, (request.start, until))
        for run in worker.runs.values():
            if run.pausable and _gives_way(run, request) and run.task_range.job not in ignored:
                timeline.reserve(run.kept, end_of(run), run.own_end(run.task_range.spec))
        for earmark in self._protected(request, worker):
            if worker is self._fleet.pools:
                spec = earmark.lane.spec
                end = min(NEVER, earmark.start + needed_of_pools(spec) + _LATE_START_MS)
                period = 0 if earmark.start == NEVER else earmark.start, end
                timeline.reserve(self._fleet.pools.needed_by(spec), *period)
            elif earmark.start == NEVER:
                timeline.restrict(earmark.spare)
            else:
                start = max(self._now, earmark.start)
                spec = earmark.lane.spec  # A task within a guarantee must not be left just a gap.
                length_ms = spec.claim_ms if earmark.lane.guaranteed else needed_ms(spec)
                end = min(NEVER, start + length_ms + _LATE_START_MS)
                timeline.reserve(earmark.expected_grant(start, end), start, end)
        return timeline

    def _protected(self, request: Claim, worker: WorkerState) -> list[Earmark]:
        """Returns the earmarks that the request must not push back.

        Downtime may, and so may a booking that keeps within the time, place and size that it already has.
        """
        before = self._claims.live.get(request.id)
        if request.kind is Kind.DOWNTIME or (
            before
            and worker in self._claims.places_of(before)
            and before.start <= request.start
            and request.end <= before.end
            and request.shape in (before.shape, settled(before.shape, before.grant))
        ):
            return []
        if worker is self._fleet.pools:
            # A job can go to another worker, but not to another pool, so it also goes before its equals.
            return [
                earmark
                for earmark in self._pool_earmarks
                if earmark.goes_before(request.priority + (earmark.lane.spec.user == request.user))
            ]
        return [
            earmark
            for earmark in self._earmarks.get(worker, ())
            if earmark.lane.heap
            and earmark.goes_before(request.priority + 1)
            and (earmark.lane.spec.priority > request.priority or earmark.lane.user_group != request.group)
        ]

    @cached_property
    def _pool_earmarks(self) -> list[Earmark]:
        """When the first lane of each pool can have both its part of the pools and its earmarked worker."""
        pools, earmarks = self._fleet.pools, []
        for lane in pools.first_lanes():
            after = max(self._now, pools.earmarked.get(lane, 0))
            found = after < NEVER and pools.first_gap(lane.spec, pools.timeline(self._now), after)
            earmarks.append(Earmark(lane, lane.head.job, pools, -1, found[0] if found else NEVER, {}, []))
        return earmarks

    def _slot(
        self, request: Claim, worker: WorkerState, timeline: Timeline, after: int, before: int
    ) -> tuple[int, Capacity] | None:
        """Returns the first start on a worker that leaves the guarantees whole, and what is free then."""
        shape, length_ms = _shape_on(request, worker), request.end - request.start
        for _ in range(_MOST_STARTS_TRIED):
            if not (found := timeline.earliest(shape, length_ms, after, before, self._gpus(request))):
                break
            start, capacity = found
            period = replace(request, start=start, end=start + length_ms)
            if not (reclaimable := self._reclaimable(period)):
                return found
            if worker.fit(
                shape, capacity := within(capacity, reclaimable.caps(worker)), gpus=self._gpus(request)
            ):
                return start, capacity
            self._guaranteed_to, after = reclaimable.owed_to, self._guarantees.next_end(start)
            if after >= before:
                break
        return None

    def _reclaimable(self, request: Claim) -> Reclaimable | None:
        if not request.shape.needs_worker:  # No pool can be guaranteed.
            return None
        # A booking that exists is left out of its own account, so earlier answers do not hold for it.
        newest = self._provisional and request.id > self._provisional[-1].id
        planned = self._planned if newest and request.id not in self._claims.live else None
        return self._guarantees.for_booking(request, self._now, planned)

    def _breaks_guarantee(self, request: Claim, worker: WorkerState) -> bool:
        """Whether a request with a grant of its own needs capacity that is guaranteed to others."""
        before = self._claims.live.get(request.id)
        if before and before.start <= request.start and request.end <= before.end:
            return False
        reclaimable = self._reclaimable(request)
        if reclaimable and exceeded(reclaimable.caps(worker), request.grant):
            self._guaranteed_to = reclaimable.owed_to
            return True
        return False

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
                gone = ignored(worker)
                before = best[0] if best else NEVER if asap else self._latest(request, worker, gone) + 1
                if not (request.grant or self._might_fit(request, worker, gone, before)):
                    continue
                timeline = self._timeline(request, worker, gone, NEVER if asap else before + length_ms)
                if request.grant:
                    if timeline.holds_until(
                        request.grant, max(self._now, request.start)
                    ) >= request.end and not (
                        self._over_quota(request) or self._breaks_guarantee(request, worker)
                    ):
                        return request
                elif found := self._slot(request, worker, timeline, after, before):
                    best = found[0], worker, found[1]
                    if best[0] == after:
                        break
            if best is None:
                return None
            start, worker, capacity = best
            placed = replace(request, worker=worker.name, start=start, end=start + length_ms)
            caps = self._quota_left(placed)
            if grant := self._fit(request, worker, within(capacity, caps)):
                return replace(placed, grant=grant)
            ends = [end for _, end, _ in self.charged(placed) if end < NEVER]
            if not asap or not ends:
                return None
            after = min(ends)

    def _latest(self, request: Claim, worker: WorkerState, ignored: Collection[int]) -> int:
        """Returns the latest acceptable start. A booking for now may wait for the grace of what it stops."""
        if request.start > self._now or request.id in self._claims.live:
            return max(request.start, self._now)
        runs = (run for place in self._places(request, worker) for run in place.runs.values())
        leaving = (run for run in runs if _gives_way(run, request) or run.task_range.job in ignored)
        return self._now + max(map(self._grace_ms, leaving), default=0)

    def _grace_ms(self, run: ActiveAttempt) -> int:
        """Returns how long an attempt takes to stop. An open claim takes as long as the tasks inside it."""
        runs = self._claims.open[run.task_range.job].runs.values() if run.is_claim else (run,)
        return max((one.notice_ms() for one in runs), default=0)

    def charged(self, request: Claim, spared: Collection[int] = ()) -> list[Period]:
        """Returns all else that counts during the request against the quotas that limit it."""
        periods = [self._periods(request, share, spared) for share in self._limiting(request)]
        return max(periods, key=len, default=[])  # A group's periods include those of its members.

    def _limiting(self, request: Claim) -> tuple[Share, ...]:
        return () if request.kind is Kind.DOWNTIME else self._shares.limiting(request.user, request.group)

    def _periods(self, request: Claim, share: Share, spared: Collection[int] = ()) -> list[Period]:
        if not self._provisional:
            return share.periods(request.start, request.end, {request.id, *spared})
        if share not in self._booked:
            provisional = [one for one in self._provisional if share in self._limiting(one)]
            self._booked[share] = Calendar([*share.bookings.values(), *provisional])
        booked = self._booked[share].during(request.start, request.end)
        return share.periods(request.start, request.end, {request.id, *spared}, booked)

    def _quota_left(self, request: Claim) -> Capacity:
        return tightest(least_left(one.most, self._periods(request, one)) for one in self._limiting(request))

    def _over_quota(self, request: Claim) -> str | None:
        needed = request.grant or self._fleet.least_grant(request.shape) or ()
        for share in self._limiting(request):
            for name in exceeded(least_left(share.most, self._periods(request, share)), needed):
                quota = f"{share.name}'s quota of {describe(name, share.most[name])}"
                return f"with what else they hold it would exceed {quota}"
        return None

    def _holders(self, request: Claim, worker: WorkerState) -> list[tuple[int, int]]:
        """Returns the id and priority of each job or claim that holds a resource which the request lacks."""
        capacity = self._timeline(request, worker, (), request.end).capacity(request.start, request.end)
        needed = request.grant or worker.fit(
            _shape_on(request, worker), worker.total, False, self._gpus(request)
        )
        short = {name for name, amount in needed or () if capacity[name] < amount}
        places = self._places(request, worker)
        holders = (
            one for place in places for one in self._holders_at(request, place, short & {*place.total})
        )
        return [holder for holder in dict.fromkeys(holders) if holder[0] != request.id]

    def _holders_at(self, request: Claim, worker: WorkerState, short: set[str]) -> list[tuple[int, int]]:
        def matters(grant: Amounts) -> bool:
            return not short.isdisjoint(name for name, _ in grant)

        booked = [one for one in worker.calendar.during(request.start, request.end) if matters(one.grant)]
        runs = [run for run in worker.runs.values() if run.ends_at > request.start and matters(run.grant)]
        runs.sort(key=lambda run: run.attempt.started_at or 0)
        holders = [(claim.id, claim.priority) for claim in booked]
        holders += [
            (run.task_range.job, run.task_range.spec.priority)
            for run in runs
            if not _gives_way(run, request) or (run.pausable and matters(run.kept))
        ]
        # An earmark's job has not started, so it can be in the way but cannot be displaced.
        return holders + [(earmark.job, NEVER) for earmark in self._protected(request, worker) if short]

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


def _gives_way(run: ActiveAttempt, request: Claim) -> bool:
    """Whether a booking may count on preempting an attempt. One within another group's guarantee is safe."""
    safe = run.guaranteed and not run.beyond_quota and request.counts and run.attempt.group != request.group
    if run.pausable:
        return not safe and request.kind is not Kind.DOWNTIME and (run.is_paused or run.can_pause)
    return run.task_range.spec.preemptible and not safe


def _shape_on(request: Claim, worker: WorkerState) -> Shape:
    """Returns what the request needs of a worker. Downtime takes all that the worker has."""
    return (
        Shape(worker.whole, worker=request.shape.worker) if request.kind is Kind.DOWNTIME else request.shape
    )
