"""Coordinates multi-site bookings, so that a booking is made at all of its sites or at none.

Like the commit loop, the coordinator does no I/O, so a simulation can drive it. Its lasting state is all in
the database. Each check of a booking works out from scratch which step every site should have taken, and
sends that step to the sites that have not. So a crash or a lost message needs no special handling.

A lease at a peer is a multi-site booking with one part. Whenever the lease's expiry has changed here, the
coordinator passes that on as a new change.
"""

from collections.abc import Callable, Iterable

from msgspec import json
from msgspec.structs import replace

from dibs.core.events import Book, EndClaims, TakeLease
from dibs.model import limits
from dibs.model.errors import DibsError, StoreError
from dibs.model.multi_site import MultiSiteBooking, SiteBooking
from dibs.model.protocol.peer_messages import BookingRequest, Place, Standing, Step, Steps, Verb
from dibs.model.records import Claim, proxy_name
from dibs.model.resources import CPU, Device
from dibs.model.states import LIVE_CLAIM, ClaimState, Kind
from dibs.model.text.escaping import printable
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import DAY, MINUTE, SECOND
from dibs.server.engine.commit_loop import Commit, CommitLoop, Timers
from dibs.server.engine.watchers import TIMELINE
from dibs.server.peers.inbound.bookings import PeerBookings, Rights

SILENCE_MS = 2 * SECOND
"""How long a site has to grant its tentative claim."""
_RESEND_MS, _POLL_MS = 400, 5 * SECOND
"""How often a step is resent at first, and how often later or to poll the state of a settled booking."""
_CONFIRM_MS = MINUTE
"""How long the other sites keep their capacity while one site has not confirmed."""
_HOLDS_AT_A_TIME = 100
_FINISHED = (ClaimState.ENDED, ClaimState.RELEASED)

Outbox = dict[str, list[Step]]


class Coordinator:
    """Takes each multi-site booking through its steps: hold at every site, confirm, and settle."""

    def __init__(self, commit_loop: CommitLoop, timers: Timers, send: Callable[[str, Steps], None]) -> None:
        self._commit_loop = commit_loop
        self._peer_table = commit_loop.store.peers
        self._timers = timers
        self._send = send
        self._began_at = commit_loop.now
        self._on_held: dict[str, Callable[[MultiSiteBooking], None]] = {}
        """A callback for each change that this leader began.

        A change that an earlier leader left undecided has none, and is given up.
        """
        self._claims: set[int] = set()
        self._due_at = NEVER
        self._cancel_check: Callable[[], None] = lambda: None
        commit_loop.subscribe(self._on_commit)
        self._schedule_check(0)

    def begin(
        self, booking: MultiSiteBooking, on_held: Callable[[MultiSiteBooking], None] = lambda booking: None
    ) -> None:
        """Starts a booking by asking its sites to hold capacity. Call it inside a step.

        `on_held` runs in the step that records the decision, once every site holds. It may refuse by raising
        a DibsError.
        """
        self._on_held[booking.id] = on_held
        self._enter(booking, Verb.HOLD)
        self._peer_table.put_multi_site_booking(booking, self._commit_loop.now)
        self._schedule_check(0)

    def begin_lease(
        self, booking: MultiSiteBooking, lease: Claim, on_granted: Callable[[MultiSiteBooking], None]
    ) -> None:
        """Asks a peer for a lease, and opens `lease` here if the peer grants it. Call it inside a step."""

        def open_lease(booking: MultiSiteBooking) -> None:
            (part,) = booking.parts
            assert part.held
            part.claim, start = self._commit_loop.store.next_id(), part.wish.start
            granted = replace(lease, id=part.claim, joint=booking.id, site=part.site)
            granted.start, granted.end = start, start + _length_ms(part.held)
            self._commit_loop.apply(TakeLease(_placed(granted, part, part.held)))
            on_granted(booking)

        self.begin(booking, open_lease)

    def change(
        self,
        booking: MultiSiteBooking,
        requested: dict[str, BookingRequest],
        on_held: Callable[[MultiSiteBooking], None] = lambda booking: None,
    ) -> None:
        """Moves or extends a settled booking at all of its sites, or at none. Call it inside a step."""
        booking.change, booking.failure, booking.silence = booking.change + 1, None, False
        for part in booking.live:
            part.wish, part.held = requested[part.ref], None
        self.begin(booking, on_held)

    def abandon(self, multi_site_id: str, note: str) -> None:
        """Ends a booking or lease, whichever step it has reached. Call it inside a step."""
        if booking := self._peer_table.multi_site_booking(multi_site_id):
            self._withdraw(booking, booking.live, note)
            self._peer_table.put_multi_site_booking(booking, self._commit_loop.now)
            self._schedule_check(0)

    def abandon_peer(self, site: str, note: str) -> None:
        """Ends all the site bookings at a peer, and notifies the peer only once. Call it inside a step."""
        outbox: Outbox = {}
        for booking in self._peer_table.live_multi_site_bookings():
            if parts := [part for part in booking.parts if part.site == site]:
                self._withdraw(booking, [part for part in parts if not part.over], note)
                self._queue_steps(booking, outbox, parts)
                for part in parts:
                    part.answered = True
                self._peer_table.put_multi_site_booking(booking, self._commit_loop.now)
        self._send_outbox(outbox)
        self._schedule_check(0)

    def on_standings(self, site: str, standings: list[Standing]) -> None:
        """Queues a step that applies a peer's report on the state of its site bookings."""
        by_booking: dict[str, dict[str, Standing]] = {}
        for standing in standings:
            by_booking.setdefault(standing.ref.partition(".")[0], {})[standing.ref] = standing

        def step() -> Outbox:
            outbox: Outbox = {}
            for booking in filter(None, map(self._peer_table.multi_site_booking, by_booking)):
                before = json.encode(booking)
                for part in booking.parts:
                    if part.site == site and (standing := by_booking[booking.id].get(part.ref)):
                        self._apply_standing(booking, part, standing)
                if json.encode(booking) != before:
                    self._advance(booking, before, outbox)
            return outbox

        self._commit_loop.post(step, self._send_outbox)

    def _on_commit(self, commit: Commit) -> None:
        if not self._claims.isdisjoint(commit.touched):
            self._schedule_check(0)

    def _schedule_check(self, delay_ms: int) -> None:
        if self._timers.steady() + delay_ms < self._due_at:
            self._cancel_check()
            self._due_at = self._timers.steady() + delay_ms
            self._cancel_check = self._timers.later(delay_ms, self._check_all)

    def _check_all(self) -> None:
        def step() -> Outbox:
            outbox: Outbox = {}
            self._claims = set()
            for booking in self._peer_table.live_multi_site_bookings():
                self._advance(booking, json.encode(booking), outbox)
                self._queue_steps(booking, outbox, booking.live if booking.at_rest else ())
            return outbox

        self._due_at = NEVER
        self._commit_loop.post(step, self._send_outbox)

    def _send_outbox(self, outbox: Outbox | DibsError) -> None:
        if isinstance(outbox, DibsError):
            if not self._commit_loop.closed:
                self._schedule_check(_RESEND_MS)
            return
        for site, steps in outbox.items():
            for first in range(0, len(steps), limits.PARTS):
                self._send(site, Steps(steps[first : first + limits.PARTS]))
        self._commit_loop.watchers.notify([TIMELINE])

    def _advance(self, booking: MultiSiteBooking, before: bytes, outbox: Outbox) -> None:
        """Takes the steps that are due. `before` is the booking as it is stored."""
        now = self._commit_loop.now
        self._follow_claims(booking)
        if booking.verb is Verb.HOLD:
            self._hold(booking)
        if booking.verb is Verb.CONFIRM:
            self._confirm(booking)
        if booking.is_lease:
            self._pass_on_renewal(booking)
        for part in booking.parts:
            if not part.answered and (part.over or booking.decided) and part.site is None:
                self._take_local_step(booking, part)
            elif (
                part.over and max(part.wish.end, part.held.end if part.held else 0, booking.since) + DAY < now
            ):
                part.answered = True
        if json.encode(booking) != before:
            self._peer_table.put_multi_site_booking(booking, now)
        if booking.decided:
            self._on_held.pop(booking.id, None)
        self._claims.update(part.claim for part in booking.live if part.claim)
        waiting = [part for part in booking.parts if not part.answered]
        if booking.verb is Verb.HOLD:
            first = min((part.order for part in waiting), default="")
            waiting = [part for part in waiting if part.order == first][:_HOLDS_AT_A_TIME]
        self._queue_steps(booking, outbox, waiting)
        if not booking.closed:
            self._schedule_check(_RESEND_MS if waiting and now < booking.since + MINUTE else _POLL_MS)

    def _pass_on_renewal(self, booking: MultiSiteBooking) -> None:
        for part in booking.live:
            if (lease := self._claim(part)) and lease.expires_at != part.wish.end:
                part.wish = replace(part.wish, start=self._commit_loop.now, end=lease.expires_at)
                booking.change += 1
                self._enter(booking, Verb.SETTLE)

    def _queue_steps(self, booking: MultiSiteBooking, outbox: Outbox, parts: Iterable[SiteBooking]) -> None:
        for part in parts:
            if part.site:
                outbox.setdefault(part.site, []).append(_step(booking, part))

    def _enter(self, booking: MultiSiteBooking, verb: Verb) -> None:
        booking.verb, booking.since = verb, self._commit_loop.now
        for part in booking.live:
            part.answered = False

    def _claim(self, part: SiteBooking) -> Claim | None:
        claims = self._commit_loop.view.claims
        return claims.get(part.claim or 0) or self._commit_loop.store.queries.claim(part.claim or 0)

    def _follow_claims(self, booking: MultiSiteBooking) -> None:
        """Reacts to claims that have ended or opened here, which decides what the other sites must do."""
        for part in booking.live:
            claim = self._claim(part) if part.claim else None
            if part.over or not part.claim:
                continue
            if claim is None or claim.state not in LIVE_CLAIM:
                self._give_up(booking, f"booking {part.claim} ended")
                if claim and claim.state in _FINISHED:
                    # A booking that ran to its end needs no message to its site, unless that site may still
                    # hold capacity for a move.
                    part.over, part.answered = True, part.answered and claim.state is ClaimState.ENDED
                elif not part.over:
                    self._withdraw(booking, [part], f"booking {part.claim}, which went with it, ended")
            elif claim.holds_capacity and part.wish.start != claim.start and not booking.decided:
                self._give_up(booking, "it opened before it could be moved")

    def _hold(self, booking: MultiSiteBooking) -> None:
        if booking.id not in self._on_held:
            self._give_up(booking, "the server restarted", silence=True)
        waiting = sorted((part for part in booking.live if not part.answered), key=lambda part: part.order)
        for taken, part in enumerate(waiting):
            if booking.verb is not Verb.HOLD:
                return
            if part.site:
                silent_ms = abs(self._commit_loop.now - booking.since)  # The clock may have been set back.
                if silent_ms > SILENCE_MS:
                    self._give_up(booking, f"{part.site} does not answer", silence=True)
                return
            if taken == _HOLDS_AT_A_TIME:
                self._schedule_check(0)
                return
            self._take_local_step(booking, part)
        if booking.verb is Verb.HOLD:
            self._decide(booking)

    def _take_local_step(self, booking: MultiSiteBooking, part: SiteBooking) -> None:
        like = Claim(
            0, Kind.BOOKING, booking.user, part.wish.shape, ClaimState.TENTATIVE, self._commit_loop.now
        )
        like.group = booking.group
        if booking.change == 1:
            like.name, like.step, like.joint = part.name, booking.workflow, booking.id
        bookings = PeerBookings(self._commit_loop, Rights("", booking.user, booking.priority))
        next_id, standing = self._commit_loop.store.next_id(), bookings.take(_step(booking, part), like)
        if part.claim is None and standing.held:
            part.claim = next_id
        self._apply_standing(booking, part, standing)

    def _apply_standing(self, booking: MultiSiteBooking, part: SiteBooking, standing: Standing) -> None:
        step, where = _step(booking, part), part.site or "this site"
        note = printable(standing.note) if standing.note else None
        if part.over:
            part.answered |= standing.verb is Verb.CANCEL
        elif standing.verb is Verb.CANCEL or standing.change > booking.change:
            self._withdraw(booking, [part], f"{where} no longer has it")
        elif (standing.change, standing.verb) != (step.change, step.verb):
            pass
        elif booking.decided:
            part.answered = True
            if part.site:
                self._follow_peer(booking, part, standing, note)
        elif not _fits(standing.held, part.wish):
            lost = note or "the capacity is taken" if booking.verb is Verb.HOLD else "its capacity was lost"
            self._give_up(booking, f"at {where}, {lost}")
        elif not part.answered:
            part.held, part.answered = standing.held, True
            booking.since = self._commit_loop.now

    def _follow_peer(
        self, booking: MultiSiteBooking, part: SiteBooking, standing: Standing, note: str | None
    ) -> None:
        claim, place = self._claim(part), standing.booked
        if claim is None or claim.state not in LIVE_CLAIM or standing.fate is ClaimState.ENDED:
            return
        peer_note = note and f"at {part.site}, {note}"
        if place and booking.is_lease:  # Only a lease's length counts, so the sites' clocks may differ.
            place = replace(place, start=claim.start, end=claim.start + _length_ms(place))
        if place is None or place.end <= claim.start or not _is_valid(place, part.wish):
            lapsed = booking.is_lease and standing.fate is ClaimState.EXPIRED
            fate = f"it has expired at {part.site}" if lapsed else f"{part.site} has withdrawn it"
            self._withdraw(booking, [part], peer_note or fate)
        elif booking.is_lease and place.end > claim.end:
            longer = replace(claim, end=place.end)
            self._commit_loop.apply(Book([longer], note=peer_note or f"{part.site} has given it more time"))
        elif place.end < claim.end or (peer_note and peer_note != claim.note):
            end = min(place.end, claim.end)
            moved = claim if claim.holds_capacity else _placed(claim, part, place)
            self._commit_loop.apply(
                Book([replace(moved, end=end)], note=peer_note or f"{part.site} has cut it short")
            )

    def _decide(self, booking: MultiSiteBooking) -> None:
        if booking.change == 1 and not booking.is_lease:
            self._add_claims(booking)
        try:
            self._on_held[booking.id](booking)
        except StoreError:
            raise
        except DibsError as refusal:
            self._give_up(booking, refusal.message)
        else:
            self._enter(booking, Verb.SETTLE if booking.is_lease else Verb.CONFIRM)

    def _add_claims(self, booking: MultiSiteBooking) -> None:
        commit_loop, claims = self._commit_loop, list[Claim]()
        ids = iter(range(commit_loop.store.next_id(), NEVER))
        for part in booking.parts:
            assert part.held
            if part.site:
                part.claim, wanted = next(ids), part.wish
                claim = Claim(
                    part.claim,
                    Kind.BOOKING,
                    booking.user,
                    wanted.shape,
                    ClaimState.TENTATIVE,
                    commit_loop.now,
                )
                claim.name, claim.step, claim.joint, claim.site = (
                    part.name,
                    booking.workflow,
                    booking.id,
                    part.site,
                )
                claim.start, claim.end, claim.expires_at = wanted.start, wanted.end, NEVER
                claims.append(_placed(claim, part, part.held))
            else:
                claims.append(commit_loop.view.claims[part.claim or 0])
        series = claims[0].id if len(claims) > 1 else None
        held_for = (tuple(claims[step].id for step in part.held_for) for part in booking.parts)
        commit_loop.apply(
            Book(
                [
                    replace(claim, series=series, held_for=ids)
                    for claim, ids in zip(claims, held_for, strict=True)
                ]
            )
        )

    def _confirm(self, booking: MultiSiteBooking) -> None:
        if not (silent := [part.site for part in booking.live if part.site and not part.answered]):
            self._complete(booking)
        elif (
            min(abs(self._commit_loop.now - since) for since in (booking.since, self._began_at)) > _CONFIRM_MS
        ):
            self._give_up(booking, f"{silent[0]} does not answer", silence=True)

    def _complete(self, booking: MultiSiteBooking) -> None:
        """Completes a change that every peer has confirmed. This site goes last, so nothing starts early."""
        own = [part for part in booking.live if part.site is None]
        bookings = PeerBookings(self._commit_loop, Rights("", booking.user))
        if not all(bookings.take(Step(part.ref, booking.change, Verb.HOLD)).held for part in own):
            self._give_up(booking, "at this site, its capacity was lost")
            return
        for part in own:
            self._take_local_step(booking, part)
        claims = []
        for part in booking.live:
            if part.site and part.held and (claim := self._claim(part)):
                if not claim.holds_capacity:
                    claim = replace(_placed(claim, part, part.held), state=ClaimState.CONFIRMED)
                    claim.start, claim.expires_at = part.wish.start, 0
                claims.append(replace(claim, end=part.wish.end))
        self._commit_loop.apply(Book(claims))
        self._enter(booking, Verb.SETTLE)
        for part in booking.live if booking.change == 1 else ():
            part.answered = True

    def _give_up(self, booking: MultiSiteBooking, failure: str, silence: bool = False) -> None:
        """Undoes the change that is in progress, if there is one."""
        if booking.decided:
            return
        booking.failure, booking.silence = failure, silence
        awaited = booking.verb is Verb.CONFIRM
        self._enter(booking, Verb.DROP)
        for part in booking.live:
            if booking.change == 1:
                part.over = True
            elif claim := self._claim(part):
                part.wish = replace(part.wish, start=claim.start, end=claim.end)
        if booking.change == 1:
            claims = [part.claim for part in booking.parts if part.claim]
            self._commit_loop.apply(
                EndClaims(claims, f"it could not be confirmed: {failure}" if awaited else None)
            )

    def _withdraw(self, booking: MultiSiteBooking, lost: list[SiteBooking], note: str) -> None:
        """Ends the lost site bookings, and the unopened ones, which are useless without them."""
        if not lost:
            return
        self._give_up(booking, note)
        unopened = [
            part for part in booking.live if not ((claim := self._claim(part)) and claim.holds_capacity)
        ]
        for part in (parts := [*lost, *unopened]):
            part.over, part.answered = True, False
        booking.since = self._commit_loop.now
        self._commit_loop.apply(EndClaims([part.claim for part in parts if part.claim], note))


def _step(booking: MultiSiteBooking, part: SiteBooking) -> Step:
    if part.over:
        return Step(part.ref, booking.change, Verb.CANCEL)
    wish = part.wish if booking.verb is Verb.HOLD or booking.is_lease else None
    return Step(part.ref, booking.change, booking.verb, wish)


def _fits(place: Place | None, wanted: BookingRequest) -> bool:
    return place is not None and (wanted.lease or place.end == wanted.end) and _is_valid(place, wanted)


def _length_ms(place: Place) -> int:
    return min(place.end - place.start, limits.DURATION_MS)


def _is_valid(place: Place, wanted: BookingRequest) -> bool:
    needed = CPU if wanted.shape.needs_worker else wanted.shape.amounts[0][0]
    return place.start < place.end and dict(place.grant).get(needed, 0) > 0


def _placed(claim: Claim, part: SiteBooking, place: Place) -> Claim:
    """Returns the claim, placed on the proxy worker that stands for a place at a peer."""
    granted = dict(place.grant)
    devices = (Device(gpu.id, gpu.mem_bytes) for gpu in place.host.gpus)
    return replace(
        claim,
        worker=proxy_name(part.site or "", place.worker, claim.id),
        grant=place.grant,
        worker_labels=place.host.labels,
        devices=tuple(device for device in devices if device.resource in granted),
    )
