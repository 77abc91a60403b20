"""Plans one booking, a recurring one, downtime or a workflow, and takes all of it or none."""

import re
from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import islice, pairwise

from msgspec.structs import replace

from dibs.core.events import Book, EndClaims
from dibs.core.planner import Answer
from dibs.core.room import exceeded
from dibs.model import clock, limits
from dibs.model.errors import BusyError, DibsError, InvalidError, NotAllowedError, at
from dibs.model.moments import parse_moment
from dibs.model.records import Claim
from dibs.model.resources import CPU, GPU, Needs, Shape
from dibs.model.states import LIVE_CLAIM, ClaimState, Kind
from dibs.model.text import brief
from dibs.model.times import next_firing, rfc3339, zone_named
from dibs.model.units import DAY, SECOND, WHOLE, Quantity, parse_duration
from dibs.server import intake, submitting
from dibs.server.claim_bodies import Availability, BookingSpec, Extension, Slot, When
from dibs.server.intake import Draft
from dibs.server.site import Caller, Site

_JUST_NOW_MS = 5 * SECOND
"""A start this far in the past is taken for now."""
_REPEAT_MS = 365 * DAY
_MOST_AT_ONCE = 1024


class Plan:
    """Use it within one step of the commit loop, so that checking and taking are one."""

    def __init__(self, site: Site, caller: Caller, when: When) -> None:
        self._site = site
        self._caller = caller
        self._when = when
        self._now = max(site.now, clock.now())
        self._planner = site.core.planner(self._now)
        self._drafts: dict[str, Draft] = {}
        self._refusal: tuple[Claim, Answer] | None = None
        self.bookings: list[Claim] = []
        self.displaced: list[int] = []
        if when.asap and when.preempt:
            raise InvalidError("asap and preempt cannot be used together")

    def _moment(self, field: str, text: str, after: int | None = None) -> int:
        """A bare time of day is the next one after `after`. All else counts from now."""
        bare = after is not None and re.match(r"\s*[0-9]{1,2}:", text)
        with at(field):
            moment = parse_moment(
                text, after - 1 if after and bare else self._now, zone_named(self._when.timezone)
            )
            if moment < self._now - _JUST_NOW_MS:
                raise InvalidError(f"{brief(text)} is in the past")
            if moment > self._now + limits.DURATION_MS:
                raise InvalidError(f"{brief(text)} is more than 100 years away")
        return max(moment, self._now)

    def _start(self) -> int:
        return self._now if self._when.at is None else self._moment("at", self._when.at)

    def new(self, spec: BookingSpec, drafts: dict[str, Draft] | None = None) -> "Plan":
        """The drafts are those of its workflow, where they have been made already."""
        self._drafts = drafts or {}
        site, caller = self._site, self._caller
        intake.check_label(spec.name)
        wish = Claim(
            0,
            Kind.BOOKING,
            caller.user,
            intake.shape(spec.needs, caller.user, site.settings),
            ClaimState.CONFIRMED,
            self._now,
        )
        wish.priority, wish.name, wish.start = intake.parse_priority(spec.priority), spec.name, self._start()
        site.core.admission.check_priority(caller.user, wish.priority, caller.admin)
        if spec.downtime is not None:
            if not caller.admin:
                raise NotAllowedError("only an admin may book downtime")
            if spec.needs != Needs():
                raise InvalidError("downtime takes a whole worker, so it has no needs")
            wish.kind, wish.shape = Kind.DOWNTIME, Shape(((CPU, 1),), worker=spec.downtime)
        with self._planner.pencil() as pencil:
            if spec.workflow:
                self._workflow(spec, wish, pencil)
                return self
            site.core.admission.check_needs(site.core.claims.terms(wish))
            length_ms = self._length(spec, wish.start)
            for start in self._firings(spec, wish.start, length_ms) if spec.cron else [wish.start]:
                if not self._add(replace(wish, start=start, end=start + length_ms), spec.asap, pencil):
                    break
        return self

    def _length(self, spec: BookingSpec, start: int) -> int:
        if (spec.length is None) == (spec.until is None):
            raise InvalidError("say how long it is, with either --for or --until")
        if spec.repeat_until is not None and spec.cron is None:
            raise InvalidError("repeat_until goes with cron")
        if spec.until is None:
            return _length("for", spec.length or 0)
        if spec.asap or spec.cron:
            raise InvalidError("with asap or cron the start is not known, so use --for")
        if (end := self._moment("until", spec.until, start)) <= start:
            raise InvalidError("it has no length" if end == start else "it would end before it starts")
        return end - start

    def _firings(self, spec: BookingSpec, start: int, length_ms: int) -> list[int]:
        if spec.asap:
            raise InvalidError("asap and cron cannot be used together")
        last = (
            start + _REPEAT_MS
            if spec.repeat_until is None
            else self._moment("repeat_until", spec.repeat_until)
        )

        def firings(moment: int) -> Iterator[int]:
            while (moment := next_firing(spec.cron or "", spec.timezone, moment)) <= last:
                yield moment

        starts = list(islice(firings(start - 1), limits.OCCURRENCES + 1))
        if not starts:
            raise InvalidError(f"{brief(spec.cron)} names no time before {rfc3339(last)}")
        if len(starts) > limits.OCCURRENCES:
            raise InvalidError(
                f"it would recur more than {limits.OCCURRENCES:,} times", "end it with --repeat-until"
            )
        if any(later - earlier < length_ms for earlier, later in pairwise(starts)):
            raise InvalidError("each booking would still be open when the next starts")
        return starts

    def _workflow(self, spec: BookingSpec, wish: Claim, pencil: Callable[[Claim], None]) -> None:
        """Each step gets the earliest slot after those it depends on. Only the first is tied to the start."""
        assert spec.workflow
        if spec.needs != Needs() or spec.preempt or any((spec.length, spec.until, spec.cron, spec.downtime)):
            raise InvalidError(
                "a workflow's steps say what they need and for how long", "give only --at or --asap"
            )
        self._drafts = self._drafts or submitting.drafts(self._site, self._caller, spec.workflow)
        self._site.core.admission.check_submit(
            submitting.Submission(self._site, self._caller, self._drafts).event
        )
        ends: dict[str, int] = {}
        for step, draft in self._drafts.items():
            terms = draft.terms
            if terms.limit_ms is None or terms.service or terms.cron or terms.claim or draft.spec.key:
                raise InvalidError(
                    f"step {brief(step)} needs a time limit, and no service, cron, key or claim"
                )
            if terms.nodes > 1 or terms.each_worker:
                raise InvalidError(f"step {brief(step)} spans several workers, and a booking is on one")
            if outside := [name for _, name in draft.after if name not in ends]:
                raise InvalidError(f"step {brief(step)} waits for job {outside[0]}, whose end is not known")
            shape, at_once = self._side_by_side(draft)
            length_ms = terms.claim_ms * -(-draft.size // at_once)
            if length_ms > limits.DURATION_MS:
                raise InvalidError(f"step {brief(step)} could take more than 100 years")
            start = max([wish.start, *(ends[name] for _, name in draft.after)])
            slot = replace(wish, name=step, step=True, shape=shape, start=start, end=start + length_ms)
            if not self._add(slot, spec.asap or bool(ends), pencil):
                return
            ends[step] = self.bookings[-1].end

    def _side_by_side(self, draft: Draft) -> tuple[Shape, int]:
        """Room for as many of an array's tasks at once as one worker and the quota can hold."""
        shape, core = draft.terms.shape, self._site.core
        if shape.most or shape.varies or shape.gpu % WHOLE or shape.device:
            return shape, 1
        most = dict(core.shares.quota(draft.terms.user).most)
        for count in range(min(draft.size, draft.terms.max_running or draft.size, _MOST_AT_ONCE), 1, -1):
            several = replace(
                shape, amounts=tuple((n, a * count) for n, a in shape.amounts), gpu=shape.gpu * count
            )
            if not exceeded(most, several.least) and core.fleet.least_grant(several):
                return several, count
        return shape, 1

    def move(self, booking: Claim) -> "Plan":
        if self._live(booking).state is ClaimState.ACTIVE:
            raise InvalidError(
                f"{booking.kind} {booking.id} has opened, so it cannot move", "extend or cancel it"
            )
        if self._when.at is None and not self._when.asap:
            raise InvalidError("say where it is to go, with --at or --asap")
        if booking.step:
            raise InvalidError(
                f"booking {booking.id} is tied to the other steps of its workflow",
                f"cancel {booking.series or booking.id} and book the workflow again",
            )
        start, granted = self._start(), dict(booking.grant)
        shape = booking.shape
        if shape.most:  # Its jobs may count on what a range was granted.
            amounts = tuple((name, granted[name]) for name, _ in shape.amounts)
            shape = replace(shape, amounts=amounts, gpu=shape.gpu and granted[GPU], most=())
        wish = replace(
            booking, shape=shape, worker=None, grant=(), start=start, end=start + booking.end - booking.start
        )
        self._find(wish, self._when.asap)
        return self

    def extend(self, booking: Claim, extension: Extension) -> "Plan":
        wish = replace(self._live(booking), end=booking.end + _length("by", extension.by))
        if wish.end > self._now + limits.DURATION_MS:
            raise InvalidError("it would end more than 100 years away")
        self._find(wish, asap=False)
        return self

    def _live(self, booking: Claim) -> Claim:
        if booking.state not in LIVE_CLAIM:
            raise InvalidError(f"{booking.kind} {booking.id} is over: its state is {booking.state}")
        return booking

    def _add(self, wish: Claim, asap: bool, pencil: Callable[[Claim], None]) -> bool:
        wish.id = self._site.store.next_id() + len(self.bookings)
        if found := self._find(wish, asap):
            pencil(self.bookings[-1])
        return found

    def _find(self, wish: Claim, asap: bool) -> bool:
        for name, _ in wish.shape.amounts:
            if name in self._site.core.fleet.pools_left:
                raise InvalidError(
                    f"{name} belongs to the whole site, and a booking holds room on one worker"
                )
        answer = self._planner.find(wish, asap, self._when.preempt, self._caller.admin)
        if answer.booking is None:
            self._refusal = wish, answer
            return False
        self.bookings.append(answer.booking)
        self.displaced += [holder for holder in answer.displaced if holder not in self.displaced]
        return True

    def availability(self) -> Availability:
        named = self._site.core.claims.named
        if self._refusal:
            wish, answer = self._refusal
            cause = answer.cause or f"the room is held by {named(answer.in_the_way)}"
            if self._when.asap and not answer.cause:
                cause += ", with no end"
            step = f"step {wish.name}: " if self._drafts else ""
            return Availability(
                available=None if answer.unknown else False,
                blocked_by=list(map(str, answer.in_the_way)),
                warnings=[f"{step}at {self._local(wish.start)}, {cause}"],
            )
        return Availability(
            available=True,
            start=rfc3339(min(booking.start for booking in self.bookings)),
            end=rfc3339(max(booking.end for booking in self.bookings)),
            workers=list(dict.fromkeys(booking.worker or "" for booking in self.bookings)),
            displaces=list(map(str, self.displaced)),
            warnings=[self._displacement()] if self.displaced else [],
            slots=[Slot(b.name, rfc3339(b.start), rfc3339(b.end), b.worker or "") for b in self.bookings],
        )

    def _local(self, moment: int) -> str:
        return f"{datetime.fromtimestamp(moment // 1000, zone_named(self._when.timezone)):%Y-%m-%d %H:%M %Z}"

    def _displacement(self) -> str:
        claims = self._site.core.claims
        ends = [claims.end_of(claims.live[holder]) for holder in self.displaced if holder in claims.live]
        lost = (
            f"; a claim loses all its time from the clash on, here up to {self._local(max(ends))}"
            if ends
            else ""
        )
        return f"it displaces {claims.named(self.displaced)}{lost}"

    def take(self) -> tuple[Availability, dict[str, int]]:
        """What was found, and the ids of a workflow's jobs."""
        found, site = self.availability(), self._site
        if not found.available:
            raise BusyError(
                f"unavailable: {found.warnings[0]}", "--asap finds the earliest slot that is free"
            )
        for booking in self.bookings if len(self.bookings) > 1 else ():
            booking.series = self.bookings[0].id
        site.now = self._now
        site.apply(Book(self.bookings, self.displaced))
        if not self._drafts:
            return found, {}
        for draft, booking in zip(self._drafts.values(), self.bookings, strict=True):
            draft.terms = replace(draft.terms, claim=booking.id)
        try:
            return found, submitting.Submission(site, self._caller, self._drafts).commit()
        except DibsError:
            site.apply(EndClaims([booking.id for booking in self.bookings]))
            raise


def _length(field: str, value: Quantity) -> int:
    with at(field):
        if str(value).lstrip().startswith("-"):
            raise InvalidError("it would end before it starts")
        if length_ms := parse_duration(value):
            return length_ms
        raise InvalidError("it has no length")
