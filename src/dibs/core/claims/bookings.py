"""Changes the calendar: enters planned bookings, displaces what is in their way, and moves bookings.

A booking whose worker is lost, removed or has shrunk is moved to another worker for the same period. If no
worker has capacity, the booking waits for a lost worker, and otherwise ends as displaced. Its owner is
notified either way. `planner.py` finds the places.
"""

from collections.abc import Callable, Iterator
from itertools import chain

from msgspec.structs import replace

from dibs.core.claims.lifecycle import Claims
from dibs.core.claims.planner import Planner
from dibs.core.claims.timeline import Timeline
from dibs.core.events import Book, EventContext
from dibs.core.workers.capacity import Capacity, exceeded, lacking, times, with_freed
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.gpu_access import Consider
from dibs.core.workers.worker import WorkerState
from dibs.model.records import Claim
from dibs.model.resources import describe, device_ids, is_named
from dibs.model.states import LIVE_CLAIM, ClaimState, Kind
from dibs.model.text.timestamps import NEVER

_NOT_GIVEN = "so no job gets that GPU for now"


class Bookings:
    """Applies `Book` events, and repairs the calendar when workers change."""

    def __init__(
        self, context: EventContext, fleet: Fleet, claims: Claims, planner: Callable[[int], Planner]
    ) -> None:
        self._planner = planner
        self._context = context
        self._fleet = fleet
        self._claims = claims
        self.pools_unchecked = True
        """Whether `refit_pools` has yet to run. A change to the pools' sizes makes a new scheduler."""

    def book(self, plan: Book) -> None:
        for claim in filter(None, map(self._claims.live.get, plan.replaced)):
            self._claims.end(claim, ClaimState.RELEASED)
        displaced = set(plan.displaced)
        for new in plan.bookings if displaced else ():
            places = self._claims.places_of(new)
            runs = (run for place in places for run in place.runs.values())
            for run in [run for run in runs if run.task_range.job in displaced and not run.is_claim]:
                run.attempt.yields = True
                self._context.changes.attempts[run.key] = run.attempt
            for other in [self._claims.live[claim] for claim in plan.displaced if claim in self._claims.live]:
                shared = not set(places).isdisjoint(self._claims.places_of(other))
                if shared and other.start < new.end and new.start < other.end:
                    self._displace(other, new)
        for new in plan.bookings:
            if new.id in self._claims.open:
                self._claims.live[new.id].name = new.name
                self._claims.regrant(self._claims.live[new.id], new.shape, new.grant)
                self._set_end(self._claims.live[new.id], new.end)
                continue
            if old := self._claims.live.get(new.id):
                self._claims.unschedule(old)
            self._claims.live[new.id] = new
            self._claims.schedule(new)
            self._claims.touch(new)
        for new in plan.bookings if plan.note else ():
            self._claims.notify_owner(self._claims.live[new.id], plan.note or "")

    def _displace(self, claim: Claim, by: Claim) -> None:
        self._claims.notify_owner(claim, f"{by.kind} {by.id} took its capacity")
        if claim.kind is Kind.LEASE:
            parent_claim = self._claims.open[claim.id].parent_claim
            assert parent_claim
            claim.yields = parent_claim.attempt.yields = True
            self._claims.touch(claim)
        elif claim.start < by.start or claim.id in self._claims.open:
            self._set_end(claim, max(by.start, self._context.now))
        else:
            self._claims.end(claim, ClaimState.DISPLACED)

    def _set_end(self, claim: Claim, end: int) -> None:
        if claim.id in self._claims.open and (parent_claim := self._claims.open[claim.id].parent_claim):
            claim.end = end
            parent_claim.task_range.spec = self._claims.spec(claim)
            parent_claim.ends_at = parent_claim.end_under(parent_claim.task_range.spec)
            for place in self._claims.places_of(claim):
                self._fleet.touch(place)
            self._claims.note_new_end(claim)
        else:
            self._claims.unschedule(claim)
            claim.end = end
            self._claims.schedule(claim)
        self._claims.touch(claim)

    def refit(self, worker: WorkerState) -> None:
        """Moves or ends each booking that has stopped fitting a worker whose size or labels changed."""
        whole = worker.whole
        for parent_claim in [run for run in worker.runs.values() if run.is_claim]:
            if (claim := self._claims.live[parent_claim.task_range.job]).kind is Kind.DOWNTIME:
                self._fleet.release(parent_claim)
                claim.grant = whole
                self._claims.activate(claim)
        for downtime in [booking for booking in worker.calendar if booking.kind is Kind.DOWNTIME]:
            self._claims.unschedule(downtime)
            downtime.grant = whole
            self._claims.schedule(downtime)
            self._claims.touch(downtime)
        # Free disk space differs at nearly every start of a worker, and usually everything still fits.
        known = all(name in worker.total for booking in worker.calendar for name, _ in booking.grant)
        known &= all(_matches(worker, booking) for booking in worker.calendar)
        if known and min(self._unclaimed(worker, 0, NEVER).values()) >= 0:
            return
        for booking in self._misfits(worker):
            self._give_up(booking, f"{worker.name} no longer has the capacity for it")

    def _misfits(self, worker: WorkerState) -> Iterator[Claim]:
        """Yields the bookings that do not fit beside those that were made before them. Each must then go."""
        bookings, misfits = sorted(worker.calendar, key=lambda booking: booking.id), []
        for booking in bookings:
            self._claims.unschedule(booking)
        for booking in bookings:
            unclaimed = self._unclaimed(worker, booking.start, booking.end)
            if worker is self._fleet.pools:
                fits = not exceeded(unclaimed, booking.grant)
            else:
                fits = _matches(worker, booking) and not lacking(unclaimed, booking.grant)
            if not fits:
                misfits.append(booking)
            else:
                self._claims.schedule(booking)
        for booking in misfits:
            self._claims.schedule(booking)
            yield booking

    def refit_pools(self) -> None:
        """Ends the bookings for which the settings have left too little of a pool, and tells their owners.

        An open claim keeps what it has. Its owner is told too.
        """
        self.pools_unchecked, claims, pools = False, self._claims, self._fleet.pools
        for claim in [one for one in claims.live.values() if one.counts and one.state in LIVE_CLAIM]:
            named = [name for name, _ in claim.grant if is_named(name)]
            if gone := [name for name in named if name not in claims.worker_of(claim).total]:
                self._lose_pool(claim, f"the site no longer has {gone[0]}")
        if pools.total and (short := _negative(self._unclaimed(pools, 0, NEVER))):
            self._shrink_pools(short)
        self._warn_of_delays()

    def _shrink_pools(self, short: list[str]) -> None:
        claims, pools = self._claims, self._fleet.pools
        opened = [claims.live[run.task_range.job] for run in pools.runs.values() if run.is_claim]
        over = _negative(with_freed(pools.total, (times(claim.grant, -1) for claim in opened)))
        for claim in chain(opened, self._misfits(pools)):
            names = [
                name for name, _ in claim.grant if name in short and (name in over or claim not in opened)
            ]
            if names and claim.state in LIVE_CLAIM:
                self._lose_pool(claim, f"the site now has only {describe(names[0], pools.total[names[0]])}")

    def _lose_pool(self, claim: Claim, cause: str) -> None:
        if claim.id in self._claims.open:
            self._claims.notify_owner(claim, f"{cause}, but it stays open")
        else:
            self._claims.notify_owner(claim, cause)
            self._claims.end(claim, ClaimState.DISPLACED)

    def _warn_of_delays(self) -> None:
        """Tells the owners of the bookings that must wait for jobs which started in a larger pool."""
        pools, now = self._fleet.pools, self._context.now
        if not pools.calendar:
            return
        timeline = Timeline(pools, lambda run: 0 if run.flexible else run.ends_at)
        for booking in pools.calendar:
            short = _negative(timeline.capacity(max(now, booking.start), booking.end))
            for name in [name for name, _ in booking.grant if name in short][:1]:
                note = f"running jobs hold too much of {name} for its size, so it may open late"
                self._claims.notify_owner(booking, note)

    def move_off(self, worker: WorkerState, may_wait: Callable[[], bool]) -> Iterator[None]:
        """Moves the bookings of a worker that is lost or removed, soonest first, and yields after each.

        A booking that cannot move stays on a lost worker, in case the worker returns. On a removed worker the
        booking ends, unless it `may_wait` for another worker to reconnect.
        """
        for listed in list(worker.calendar):
            booking = self._claims.live.get(listed.id)
            if not booking or booking.worker != worker.name:
                continue
            if worker.machine.removed and booking.kind is Kind.BOOKING and may_wait():
                self._move(booking, f"{worker.name} was removed")
            elif worker.machine.removed:
                self._give_up(booking, f"{worker.name} was removed")
            elif booking.kind is Kind.BOOKING and not self._move(booking, f"{worker.name} is lost"):
                note = f"{worker.name} is lost and no other worker has capacity, so it waits for one"
                self._claims.notify_owner(booking, note)
            yield

    def avoid_closed_gpus(self) -> None:
        """Moves the bookings whose GPUs their owners cannot have, and tells the owners of claims that stay.

        A booking leaves a GPU that is set aside at once, and one that is used outside dibs when it is due.
        """
        fleet, claims = self._fleet, self._claims
        if not (fleet.gpus_changed or claims.next_start <= self._context.now):
            return
        changed, fleet.gpus_changed = fleet.gpus_changed, {}
        for worker in [w for w in fleet.workers.values() if w in changed or w.gpus.closed]:
            opened = [claims.live[run.task_range.job] for run in worker.runs.values() if run.is_claim]
            for claim in [one for one in (*opened, *worker.calendar) if one.kind is not Kind.DOWNTIME]:
                due = claim.start <= self._context.now
                if claim.state in LIVE_CLAIM and (due or worker in changed):
                    self._check_gpus(claim, worker, Consider.OPEN if due else Consider.HEALTHY)

    def _check_gpus(self, claim: Claim, worker: WorkerState, consider: Consider) -> None:
        for one in worker.gpus.denied(device_ids(claim.grant), claim.user, consider):
            cause = f"GPU {one} of {worker.name} {worker.gpus.faults.get(one, 'is in use outside dibs')}"
            if claim.id in self._claims.open or not self._move(claim, cause):
                self._claims.notify_owner(claim, f"{cause}, {_NOT_GIVEN}")
            return
        if (claim.note or "").endswith(_NOT_GIVEN):
            self._claims.notify_owner(claim, "its GPUs can be used again")

    def notify_worker_back(self, worker: WorkerState) -> None:
        for booking in worker.calendar:
            if (booking.note or "").startswith(f"{worker.name} is lost and"):
                self._claims.notify_owner(booking, f"{worker.name} is back")

    def _give_up(self, booking: Claim, cause: str) -> None:
        if booking.kind is Kind.DOWNTIME or not self._move(booking, cause):
            self._claims.notify_owner(booking, cause)
            self._claims.end(booking, ClaimState.DISPLACED)

    def _move(self, booking: Claim, cause: str) -> bool:
        """Moves a booking to another place for what is left of its period. Returns whether it could."""
        now = self._context.now
        request = replace(booking, worker=None, grant=(), start=max(now, booking.start))
        if request.end <= now or not (moved := self._new_place(request, booking.worker)):
            return False
        self._claims.unschedule(booking)
        self._claims.live[booking.id] = moved
        self._claims.schedule(moved)
        gpus = f"GPU {', '.join(device_ids(moved.grant))} of " * cause.startswith("GPU ")
        self._claims.notify_owner(moved, f"{cause}, so it was moved to {gpus}{moved.worker}")
        return True

    def _new_place(self, request: Claim, old_worker: str | None) -> Claim | None:
        """An occurrence of a series follows the one before it if it can, which spares a search for each."""
        planner, before = self._planner(self._context.now), self._claims.live.get(request.id - 1)
        found = None
        if before and request.recurs and before.series == request.series and before.worker != old_worker:
            found = planner.find(replace(request, worker=before.worker)).booking
        return found or planner.find(request).booking

    def _unclaimed(self, worker: WorkerState, start: int, end: int) -> Capacity:
        timeline = Timeline(worker, lambda run: run.ends_at if run.is_claim else 0)
        return timeline.capacity(max(start, self._context.now), end)


def _negative(capacity: Capacity) -> list[str]:
    return [name for name, amount in capacity.items() if amount < 0]


def _matches(worker: WorkerState, booking: Claim) -> bool:
    """Whether a worker suits a booking. The user is ignored, since one who detached may attach in time."""
    return booking.kind is Kind.DOWNTIME or worker.matches(replace(booking.shape, user=None))
