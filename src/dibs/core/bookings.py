"""Changes the calendar: makes plans real, displaces, and refits bookings to a worker of a new size."""

from collections.abc import Callable

from msgspec.structs import replace

from dibs.core.claims import Claims
from dibs.core.events import Book, Turn
from dibs.core.fleet import Fleet
from dibs.core.room import Room, lacking
from dibs.core.timeline import Timeline
from dibs.core.worker import Worker
from dibs.model.records import Claim
from dibs.model.states import ClaimState, Kind
from dibs.model.times import NEVER


class Bookings:
    def __init__(self, turn: Turn, fleet: Fleet, claims: Claims) -> None:
        self._turn = turn
        self._fleet = fleet
        self._claims = claims

    def book(self, plan: Book) -> None:
        displaced = set(plan.displaced)
        for new in plan.bookings:
            worker = self._claims.worker_of(new)
            for run in [
                run for run in worker.runs.values() if run.span.job in displaced and not run.is_claim
            ]:
                run.attempt.yields = True
                self._turn.changes.attempts[run.attempt.key] = run.attempt
            for other in [self._claims.live[claim] for claim in plan.displaced if claim in self._claims.live]:
                if other.worker == new.worker and other.start < new.end and new.start < other.end:
                    self._displace(other, new)
        for new in plan.bookings:
            if new.id in self._claims.open:
                self._set_end(self._claims.live[new.id], new.end)
                continue
            if old := self._claims.live.get(new.id):
                self._claims.unschedule(old)
            self._claims.live[new.id] = new
            self._claims.schedule(new)
            self._claims.touch(new)

    def _displace(self, claim: Claim, by: Claim) -> None:
        claim.note = f"{by.kind} {by.id} took its room"
        if claim.kind is Kind.LEASE:
            host = self._claims.open[claim.id].host
            assert host
            claim.yields = host.attempt.yields = True
            self._claims.touch(claim)
        elif claim.start < by.start or claim.id in self._claims.open:
            self._set_end(claim, max(by.start, self._turn.now))
        else:
            self._claims.end(claim, ClaimState.DISPLACED)

    def _set_end(self, claim: Claim, end: int) -> None:
        if claim.id in self._claims.open and (host := self._claims.open[claim.id].host):
            claim.end = end
            host.span.terms = self._claims.terms(claim)
            host.ends_at = host.end_under(host.span.terms)
            self._fleet.touch(host.worker)
        else:
            self._claims.unschedule(claim)
            claim.end = end
            self._claims.schedule(claim)
        self._claims.touch(claim)

    def refit(self, worker: Worker, find: Callable[[Claim], Claim | None]) -> None:
        """For a worker whose size has changed. A booking that fits no more is moved, or else ended."""
        whole = tuple(worker.total.items())
        for host in [run for run in worker.runs.values() if run.is_claim]:
            if (claim := self._claims.live[host.span.job]).kind is Kind.DOWNTIME:
                self._fleet.release(host)
                claim.grant = whole
                self._claims.activate(claim)
        for downtime in [booking for booking in worker.calendar if booking.kind is Kind.DOWNTIME]:
            self._claims.unschedule(downtime)
            downtime.grant = whole
            self._claims.schedule(downtime)
            self._claims.touch(downtime)
        # Free disk space differs at nearly every start, and mostly everything still fits.
        known = all(name in worker.total for booking in worker.calendar for name, _ in booking.grant)
        if known and min(self._unclaimed(worker, 0, NEVER).values()) >= 0:
            return
        bookings, misfits = sorted(worker.calendar, key=lambda booking: booking.id), []
        for booking in bookings:
            self._claims.unschedule(booking)
        for booking in bookings:
            if lacking(self._unclaimed(worker, booking.start, booking.end), booking.grant):
                misfits.append(booking)
            else:
                self._claims.schedule(booking)
        for booking in misfits:
            moved = find(replace(booking, worker=None, grant=()))
            booking = self._claims.live[booking.id] = moved or booking
            booking.note = f"{worker.name} no longer has its room" + (", so it was moved" if moved else "")
            self._claims.schedule(booking)
            self._claims.touch(booking)
            if not moved:
                self._claims.end(booking, ClaimState.DISPLACED)

    def _unclaimed(self, worker: Worker, start: int, end: int) -> Room:
        timeline = Timeline(worker, lambda run: run.ends_at if run.is_claim else 0)
        return timeline.room(max(start, self._turn.now), end)
