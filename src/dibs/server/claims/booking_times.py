"""Parses and checks the times of a booking: its start, its length and its recurrence."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from itertools import pairwise

from msgspec.structs import replace

from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.records import Claim
from dibs.model.states import LIVE_CLAIM, ClaimState
from dibs.model.text import cron
from dibs.model.text.escaping import quote_short
from dibs.model.text.parse_time import parse_end, parse_moment
from dibs.model.text.timestamps import next_firing, rfc3339, zone_named
from dibs.model.text.units import DAY, SECOND, Quantity, parse_duration
from dibs.server.claims.schemas import BookingChange, BookingSpec, When
from dibs.server.engine.pacing import paced
from dibs.system import clock

_JUST_NOW_MS = 5 * SECOND
"""A start that is at most this far in the past counts as now."""
_REPEAT_MS = 365 * DAY
_next_firing = lru_cache(4 * limits.OCCURRENCES)(next_firing)


def _firings(spec: BookingSpec, start: int, last: int) -> Iterator[int]:
    """Yields the starts of a series, up to one more than are allowed."""
    moment = start - 1
    for _ in range(limits.OCCURRENCES + 1):
        if (moment := _next_firing(spec.cron or "", spec.timezone, moment)) > last:
            return
        yield moment


class Times:
    """Turns the time fields of one booking request into timestamps, in the request's time zone."""

    def __init__(self, when: When, now: int) -> None:
        self._when = when
        self._now = now
        self.notes: list[str] = []
        """What may surprise the user in the cron expression."""
        if when.asap and when.preempt:
            raise InvalidError("--asap and --preempt cannot be used together")

    def _parse_time(self, field: str, text: str, start: int | None = None, whole_day: bool = False) -> int:
        """Parses the start of a booking or, given that `start`, an end."""
        with error_context("timezone"):
            zone = zone_named(self._when.timezone)
        with error_context(field):
            if start is None:
                moment = parse_moment(text, self._now, zone)
            else:
                moment = parse_end(text, self._now, zone, start, whole_day=whole_day)
            if moment < self._now - _JUST_NOW_MS:
                raise InvalidError(f"{quote_short(text)} is in the past")
            if moment > self._now + limits.DURATION_MS:
                raise InvalidError(f"{quote_short(text)} is more than 100 years away")
        return max(moment, self._now)

    def start(self) -> int:
        return self._now if self._when.at is None else self._parse_time("at", self._when.at)

    def length(self, spec: BookingSpec, start: int) -> int:
        if (spec.length is None) == (spec.until is None):
            raise InvalidError("give the booking's length, with either --for or --until")
        if spec.repeat_until is not None and spec.cron is None:
            raise InvalidError("--repeat-until needs --cron")
        if spec.until is None:
            return _length("for", spec.length or 0)
        if spec.asap or spec.cron:
            raise InvalidError("with --asap or --cron the start is not known, so use --for")
        if (end := self._parse_time("until", spec.until, start)) <= start:
            raise InvalidError("it has no length" if end == start else "it would end before it starts")
        return end - start

    def firings(self, spec: BookingSpec, start: int, length_ms: int) -> list[int]:
        if spec.asap:
            raise InvalidError("--asap and --cron cannot be used together")
        with error_context("cron"):
            self.notes = cron.check(spec.cron or "")
        last = self.last_start(spec, start)
        starts = list(_firings(spec, start, last))
        if not starts:
            raise InvalidError(f"{quote_short(spec.cron)} names no time before {rfc3339(last)}")
        if len(starts) > limits.OCCURRENCES:
            raise InvalidError(
                f"it would recur more than {limits.OCCURRENCES:,} times", "end it with --repeat-until"
            )
        if any(later - earlier < length_ms for earlier, later in pairwise(starts)):
            raise InvalidError("each booking would still be open when the next starts")
        return starts

    def last_start(self, spec: BookingSpec, start: int) -> int:
        if spec.repeat_until is None:
            return start + _REPEAT_MS
        return self._parse_time("repeat_until", spec.repeat_until, start, whole_day=True)

    def moved(self, booking: Claim) -> int:
        """Checks that a booking can be moved, and returns the requested start."""
        _check_changeable(booking)
        if booking.state is ClaimState.ACTIVE:
            raise InvalidError(
                f"{booking.kind} {booking.id} has opened, so it cannot move",
                "change its end with dibs book resize, or cancel it",
            )
        if self._when.at is None and not self._when.asap:
            raise InvalidError("give the new start, with --at or --asap")
        if booking.step:
            raise InvalidError(
                f"booking {booking.id} is tied to the other steps of its workflow",
                f"cancel {booking.series or booking.id} and book the workflow again",
            )
        return self.start()

    def edges(self, booking: Claim, change: BookingChange) -> tuple[int, int]:
        """Checks that a booking's edges can be changed, and returns its new start and end."""
        _check_changeable(booking)
        if (
            sum(one is not None for one in (change.until, change.length, change.extend_by, change.shorten_by))
            > 1
        ):
            raise InvalidError("give the new end only once, as with either --until or --for")
        start, end = booking.start, booking.end
        # A calendar may send both edges, although only one was dragged and the other lies in the past.
        if change.at not in (None, rfc3339(start)):
            self.moved(booking)
            start = self.start()
        if change.until not in (None, rfc3339(end)):
            end = self._parse_time("until", change.until or "", max(start, self._now))
        elif change.length is not None:
            end = start + _length("for", change.length)
        elif change.extend_by is not None:
            end += _length("by", change.extend_by)
        elif change.shorten_by is not None:
            end -= _length("by", change.shorten_by)
        return start, end

    def shifted(self, booking: Claim, start_ms: int, end_ms: int) -> Claim:
        """Returns the booking with each edge later by that much, if it then has time left."""
        start, end = booking.start + start_ms, booking.end + end_ms
        if end <= max(start, self._now):
            cause = "would end before it starts" if end <= start else "would be over already"
            raise InvalidError(
                f"{booking.kind} {booking.id} {cause}", f"dibs book cancel {booking.id} ends it"
            )
        if end > self._now + limits.DURATION_MS:
            raise InvalidError("it would end more than 100 years away")
        if start_ms and (booking.holds_capacity or start < self._now):
            raise InvalidError(f"{booking.kind} {booking.id} of the series would start in the past")
        return replace(booking, start=start, end=end)

    def local(self, moment: int) -> str:
        return f"{datetime.fromtimestamp(moment // 1000, zone_named(self._when.timezone)):%Y-%m-%d %H:%M %Z}"


def _check_changeable(booking: Claim) -> None:
    if booking.lent:
        raise InvalidError(
            f"booking {booking.id} is a peer's, and may be tied to other sites", "it can be cancelled"
        )
    if booking.state not in LIVE_CLAIM:
        raise InvalidError(f"{booking.kind} {booking.id} is over: its state is {booking.state}")


def _length(field: str, value: Quantity) -> int:
    with error_context(field):
        if str(value).lstrip().startswith("-"):
            raise InvalidError("it would end before it starts")
        if length_ms := parse_duration(value):
            return length_ms
        raise InvalidError("it has no length")


async def remember_firings(spec: BookingSpec) -> None:
    """Works out a series' starts in turns, so that `Times.firings` is quick when it cannot be paused."""
    if spec.cron:
        with suppress(InvalidError):  # The plan reports it, after whatever it checks first.
            cron.check(spec.cron)
            start = (times := Times(spec, clock.now())).start()
            async for _ in paced(_firings(spec, start, times.last_start(spec, start))):
                pass
