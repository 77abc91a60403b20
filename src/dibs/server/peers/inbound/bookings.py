"""Carries out the steps of a multi-site booking, or of a peer's lease, at the site that owns the capacity.

The coordinator sends the steps. This module does no I/O of its own, and runs inside a step of the commit
loop.
"""

import logging

from msgspec import Struct
from msgspec.structs import replace

from dibs.core.events import Book, EndClaims
from dibs.core.view import (
    Worker,
)
from dibs.model import labels, limits
from dibs.model.access.roles import Token
from dibs.model.errors import BusyError, DibsError, InvalidError, StoreError
from dibs.model.multi_site import PeerBooking
from dibs.model.protocol.peer_messages import BookingRequest, Gpu, PeerWorker, Place, Standing, Step, Verb
from dibs.model.records import SITE_POOLS, Claim
from dibs.model.resources import Amounts, Needs, Shape, written
from dibs.model.states import LIVE_CLAIM, ClaimState, Kind
from dibs.model.text.escaping import printable
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import DAY, MINUTE, SECOND
from dibs.server.audit.claims import audit_claims
from dibs.server.claims import site_resources
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.jobs import validate
from dibs.server.peers.inbound import leases, lent_pools

log = logging.getLogger(__name__)

HOLD_MS = 30 * SECOND
"""How long a tentative claim lasts. A lease outlasts its ttl by as much, in case a renewal is late."""
_KEPT_MS = DAY
"""A peer booking is remembered for this long after its end, which is longer than any message takes."""
_LATE_MS = MINUTE
"""A booking whose start passed while its request was in transit keeps that start, up to this long ago."""


class Rights(Struct, frozen=True):
    """The rights of a peer's token: the user its jobs run as, its priority and what it may use."""

    token: str
    """The id of the peer's token. Empty for one of this site's own users."""
    user: str
    priority: int = 0
    require: tuple[str, ...] = ()
    expires_at: int | None = None
    lends: Amounts = ()

    @classmethod
    def of(cls, token: Token) -> "Rights":
        return cls(token.id, token.user or "", token.priority, token.require, token.expires_at, token.lends)

    def lendable_shape(self, commit_loop: CommitLoop, needs: Needs, on_worker: bool = True) -> Shape:
        """Returns the shape that a peer's needs have here, kept to what the peer may use."""
        if on_worker:
            shape = validate.shape(needs, self.user, commit_loop.settings)
            shape = replace(shape, require=labels.normalised((*shape.require, *self.require)))
        elif alone := site_resources.alone(needs, self.user, commit_loop.settings):
            shape = alone
        else:
            raise InvalidError("a booking with no CPU can hold only resources of the whole site")
        lent_pools.refuse_unlent(commit_loop, self, shape)
        return shape

    def may_use(self, worker: Worker) -> bool:
        return worker.matches(Shape((), require=self.require, user=self.user))


def host_of(worker: Worker) -> PeerWorker:
    gpus = tuple(Gpu(device.id, device.mem_bytes) for device in worker.machine.devices)
    return PeerWorker("site" if worker.name == SITE_POOLS else worker.name, gpus, worker.machine.labels)


def recall(commit_loop: CommitLoop, token: str) -> None:
    """Ends every booking, lease and tentative claim that a peer's token holds here."""
    claims = [
        one
        for peer_booking in commit_loop.store.peers.peer_bookings(token)
        for one in (peer_booking.booking, peer_booking.hold)
        if one
    ]
    commit_loop.apply(EndClaims(claims))


def has_booking(commit_loop: CommitLoop, token: str) -> bool:
    return any(
        peer_booking.booking in commit_loop.view.claims
        for peer_booking in commit_loop.store.peers.peer_bookings(token)
    )


class PeerBookings:
    """Holds, confirms, changes and cancels one peer's bookings at this site."""

    def __init__(self, commit_loop: CommitLoop, rights: Rights) -> None:
        self._commit_loop = commit_loop
        self._rights = rights
        self._peer_table = commit_loop.store.peers

    def take(self, step: Step, like: Claim | None = None) -> Standing:
        """Applies a step and returns the booking's standing. A repeated or outdated step changes nothing.

        If `like` is given, a new claim copies its name and its other descriptive fields.
        """
        if (
            peer_booking := self._peer_table.peer_booking(self._rights.token, step.ref)
            or self._open(step.ref)
        ) is None:
            full = f"this peer has {limits.PEER_BOOKINGS:,} bookings here, counting a day of old ones"
            return Standing(step.ref, step.change, step.verb, note=full)
        if peer_booking.verb is not Verb.CANCEL and (
            step.verb is Verb.CANCEL or (step.change, step.verb) > (peer_booking.change, peer_booking.verb)
        ):
            if step.change > peer_booking.change or step.verb >= Verb.DROP:
                self._drop(peer_booking)
            peer_booking.change, peer_booking.verb = max(step.change, peer_booking.change), step.verb
            if step.verb is Verb.HOLD or (step.verb is Verb.SETTLE and step.wish and step.wish.lease):
                self._hold(peer_booking, step.wish, like)
            elif step.verb is Verb.CONFIRM:
                self._confirm(peer_booking)
            elif step.verb is Verb.SETTLE and peer_booking.held and peer_booking.change > 1:
                self._settle(peer_booking)
            elif step.verb is Verb.CANCEL and (claim := self._live(peer_booking.booking)):
                self._audit("release" if claim.kind is Kind.LEASE else "cancel", claim)
                self._commit_loop.apply(EndClaims([claim.id]))
            ends = (
                claim.end
                for claim in (self._live(peer_booking.booking), self._live(peer_booking.hold))
                if claim
            )
            self._peer_table.put_peer_booking(
                peer_booking, max(ends, default=self._commit_loop.now) + _KEPT_MS
            )
        return self._standing(peer_booking)

    def _open(self, ref: str) -> PeerBooking | None:
        token = self._rights.token
        self._peer_table.prune_peer_bookings(self._commit_loop.now)
        full = token and self._peer_table.count_peer_bookings(token) >= limits.PEER_BOOKINGS
        return None if full else PeerBooking(token, ref, 0, Verb.DROP)

    def _live(self, claim_id: int | None) -> Claim | None:
        claim = self._commit_loop.view.claims.get(claim_id or 0)
        return claim if claim and claim.state in LIVE_CLAIM else None

    def _place(self, claim: Claim, refused: bool = False) -> Place:
        """Says where and when a claim is. A lease whose renewal was `refused` ends when it expires."""
        view, end = self._commit_loop.view, claim.end
        if claim.kind is Kind.LEASE:
            end = min(view.end_of(claim), claim.expires_at if refused else NEVER)
        return Place(host_of(view.worker_of(claim)), claim.grant, claim.start, end)

    def _standing(self, peer_booking: PeerBooking) -> Standing:
        booking = self._live(peer_booking.booking)
        last = booking or (
            self._commit_loop.store.queries.claim(peer_booking.booking) if peer_booking.booking else None
        )
        return Standing(
            peer_booking.ref,
            peer_booking.change,
            peer_booking.verb,
            self._place(booking, bool(peer_booking.refusal)) if booking else None,
            peer_booking.held if peer_booking.verb <= Verb.CONFIRM and self._intact(peer_booking) else None,
            last.state if last and not booking else None,
            peer_booking.refusal or (last.note if last and peer_booking.verb is not Verb.HOLD else None),
        )

    def _hold(self, peer_booking: PeerBooking, wanted: BookingRequest | None, like: Claim | None) -> None:
        try:
            if wanted and wanted.lease:
                self._lease(peer_booking, wanted)
            else:
                self._reserve(peer_booking, self._validated_claim(wanted, like))
        except StoreError:
            raise
        except DibsError as refusal:
            peer_booking.refusal = refusal.message[:1000]
            if self._rights.token:
                log.info(
                    "refused a booking of the peer %s: %s",
                    self._rights.token,
                    printable(peer_booking.refusal),
                )

    def _lease(self, peer_booking: PeerBooking, wanted: BookingRequest) -> None:
        """Grants a lease as the first change, and renews it as each later one."""
        commit_loop, ttl_ms = self._commit_loop, max(0, wanted.end - wanted.start) + HOLD_MS
        if (peer_booking.change, peer_booking.verb) == (1, Verb.HOLD):
            lease = leases.wanted_lease(commit_loop, self._rights, written(wanted.shape), HOLD_MS)
            lease.fill = wanted.fill
            leases.take(commit_loop, lease)
            peer_booking.booking, peer_booking.held = lease.id, self._place(lease)
            self._audit("take", lease)
        elif (held := self._live(peer_booking.booking)) and held.kind is Kind.LEASE:
            leases.renew(commit_loop, held, ttl_ms)

    def _validated_claim(self, wanted: BookingRequest | None, like: Claim | None) -> Claim:
        commit_loop, rights = self._commit_loop, self._rights
        if wanted is None or not wanted.start < wanted.end <= commit_loop.now + limits.DURATION_MS:
            raise InvalidError("the booking has no length, or is more than 100 years away")
        if wanted.end <= commit_loop.now:
            raise InvalidError("its time has passed here")
        if rights.expires_at and wanted.end > rights.expires_at:
            raise InvalidError("it would outlast the token of this peer")
        shape = wanted.shape
        if rights.token:
            shape = rights.lendable_shape(commit_loop, written(shape), shape.needs_worker)
        return replace(
            like or Claim(0, Kind.BOOKING, rights.user, shape, ClaimState.TENTATIVE, commit_loop.now),
            id=commit_loop.store.next_id(),
            shape=shape,
            start=max(wanted.start, commit_loop.now - _LATE_MS),
            end=wanted.end,
            priority=rights.priority,
            lent=bool(rights.token),
            expires_at=commit_loop.now + HOLD_MS if rights.token else NEVER,
        )

    def _reserve(self, peer_booking: PeerBooking, wanted: Claim) -> None:
        booking = self._live(peer_booking.booking)
        if peer_booking.change > 1 and not booking:
            raise BusyError("the booking has ended")
        if booking and booking.kind is Kind.LEASE:
            raise InvalidError("a lease can be renewed, but not moved")
        if booking and booking.shape.needs_worker != wanted.shape.needs_worker:
            raise InvalidError("a booking can neither gain a worker nor give its worker up")
        if booking and self._reserve_in_place(peer_booking, booking, wanted):
            return
        found = self._find(wanted)
        self._commit_loop.apply(Book([found]))
        peer_booking.hold, peer_booking.held = found.id, self._place(found)

    def _reserve_in_place(self, peer_booking: PeerBooking, booking: Claim, wanted: Claim) -> bool:
        """Tries to hold a change to a booking in place, and returns False if that is not possible.

        If the new period overlaps or touches the old one, the booking keeps its worker, and only the extra
        time is held.
        """
        is_open = booking.holds_capacity
        start = booking.start if is_open else wanted.start
        if (
            start > booking.end
            or wanted.end < booking.start
            or (start < booking.start and wanted.end > booking.end)
        ):
            return False
        gap = (start, booking.start) if start < booking.start else (booking.end, wanted.end)
        if gap[0] < gap[1]:
            more = replace(wanted, worker=booking.worker, grant=booking.grant, start=gap[0], end=gap[1])
            try:
                self._commit_loop.apply(Book([self._find(more)]))
            except BusyError:
                if is_open:
                    raise
                return False
            peer_booking.hold = more.id
        peer_booking.held = replace(self._place(booking), start=start, end=wanted.end)
        return True

    def _find(self, wanted: Claim) -> Claim:
        now = self._commit_loop.now
        wanted = lent_pools.within_terms(self._commit_loop, self._rights, wanted, wanted.start, wanted.end)
        answer = self._commit_loop.view.planner(now).find(replace(wanted, start=max(now, wanted.start)))
        if answer.booking is None or answer.booking.start > max(now, wanted.start):
            raise BusyError(answer.cause or "the capacity is taken")
        return replace(answer.booking, start=wanted.start, end=wanted.end)

    def _intact(self, peer_booking: PeerBooking) -> bool:
        """Returns True if all the capacity that was promised for the change is still claimed."""
        if (held := peer_booking.held) is None or held.end <= self._commit_loop.now:
            return False
        covered_until = max(held.start, self._commit_loop.now)
        for claim in sorted(
            filter(None, map(self._live, (peer_booking.booking, peer_booking.hold))), key=lambda c: c.start
        ):
            if (claim.worker, claim.grant) == (held.worker, held.grant) and claim.start <= covered_until:
                covered_until = max(covered_until, claim.end)
        return covered_until >= held.end

    def _confirm(self, peer_booking: PeerBooking) -> None:
        hold = self._live(peer_booking.hold)
        if not self._intact(peer_booking):
            self._drop(peer_booking)
        elif hold and peer_booking.change == 1:
            self._promote(peer_booking, hold)
        elif hold:
            self._commit_loop.apply(Book([replace(hold, expires_at=NEVER)]))

    def _promote(self, peer_booking: PeerBooking, hold: Claim) -> None:
        old = [peer_booking.booking] if peer_booking.booking else []
        self._commit_loop.apply(Book([replace(hold, state=ClaimState.CONFIRMED, expires_at=0)], replaced=old))
        peer_booking.booking, peer_booking.hold = hold.id, None
        self._audit("move" if old else "add", hold)

    def _audit(self, verb: str, claim: Claim) -> None:
        """Records a peer's change. The coordinator records the changes that this site's own users make."""
        if self._rights.token:
            more = f"for the peer with the token {self._rights.token}"
            audit_claims(self._commit_loop, claim.user, verb, [claim], more)

    def _settle(self, peer_booking: PeerBooking) -> None:
        booking, hold, held = (
            self._live(peer_booking.booking),
            self._live(peer_booking.hold),
            peer_booking.held,
        )
        assert held
        in_place = booking and (booking.worker, booking.grant) == (held.worker, held.grant)
        if not self._intact(peer_booking):
            lost = [claim.id for claim in (booking, hold) if claim]
            self._commit_loop.apply(EndClaims(lost, "the capacity that it was moving to was lost"))
        elif booking and (not booking.holds_capacity or (in_place and held.start <= booking.end)):
            verb = "move" if held.start != booking.start else "extend" if held.end > booking.end else "resize"
            moved = replace(booking, worker=held.worker, grant=held.grant, start=held.start, end=held.end)
            self._commit_loop.apply(Book([moved], replaced=[hold.id] if hold else []))
            self._audit(verb, moved)
        elif hold:
            self._promote(peer_booking, hold)
        peer_booking.hold = peer_booking.held = None

    def _drop(self, peer_booking: PeerBooking) -> None:
        if self._live(peer_booking.hold):
            self._commit_loop.apply(EndClaims([peer_booking.hold or 0]))
        peer_booking.hold = peer_booking.held = peer_booking.refusal = None
