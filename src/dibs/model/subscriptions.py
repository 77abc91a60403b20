"""Defines what is stored for a user of `dibs notify`, and the rules that keep their messages few and small.

Notifications are never sent one by one. They collect in a *digest* for each channel, and the digest becomes
one message when it is due. A digest lists only the first few notifications of each kind and counts the rest,
so a user's row has a limited size however many jobs end while a mail server is down.
"""

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import Any

from msgspec import Struct, field

from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.monitoring.notifications import Delivery, DeliveryState
from dibs.model.text.escaping import quote_short
from dibs.model.text.units import HOUR, MINUTE, SECOND

_LISTED_OF_EACH_KIND = 10
_COLLECT_MS = 2 * SECOND
_GAPS_MS = (5 * SECOND, 30 * SECOND, MINUTE, 5 * MINUTE, 15 * MINUTE)
"""The least time until the next message, after the first, second, ... message within an hour."""
_URGENT_GAP_MS = MINUTE
# This is narrower than the standard: no name, comment, list or route can be hidden in an address.
_ADDRESS = r"[\w+'=-]+(?:\.[\w+'=-]+)*@[a-z0-9-]+(?:\.[a-z0-9-]+)*"


class Topic(StrEnum):
    """The values of `dibs notify set --on`."""

    ENDED = "ended"
    FAILED = "failed"
    BOOKING = "booking"


class JobEvent(StrEnum):
    """The values of a job's `--notify`, which take the place of its user's topics."""

    STARTED = "started"
    ENDED = "ended"
    FAILED = "failed"
    NONE = "none"


class Medium(StrEnum):
    """The channels by which a user can be notified."""

    EMAIL = "email"
    WEBHOOK = "webhook"


class NotificationKind(StrEnum):
    """The kinds of notification, in the order in which a message lists them."""

    GPU_IDLE = "gpu.idle"
    BOOKING_DISPLACED = "booking.displaced"
    BOOKING_CHANGED = "booking.changed"
    BOOKING_OPENING = "booking.opening"
    JOB_FAILED = "job.failed"
    CRON_FAILED = "cron.failed"
    JOB_CANCELLED = "job.cancelled"
    JOB_SUCCEEDED = "job.succeeded"
    JOB_STARTED = "job.started"

    @property
    def urgent(self) -> bool:
        return self.startswith("booking.") or self is NotificationKind.GPU_IDLE


class Notification(Struct, frozen=True, omit_defaults=True):
    """One thing that happened to a job, a booking or a lease. A webhook receives these fields as they are."""

    event: NotificationKind
    text: str
    job: dict[str, Any] | None = None
    booking: dict[str, Any] | None = None
    lease: dict[str, Any] | None = None


class Digest(Struct):
    """The notifications that go into one message."""

    id: str
    """A random id, by which a receiver can recognise a message that is sent twice."""
    began_at: int
    listed: list[Notification] = field(default_factory=list)
    counts: dict[NotificationKind, int] = field(default_factory=dict)

    def lists_more(self, kind: NotificationKind) -> bool:
        return self.counts.get(kind, 0) < _LISTED_OF_EACH_KIND


class UserDestination(Struct):
    """A user's address or webhook, with the messages that have yet to reach it."""

    address: str | None = None
    """The address or URL. It is None after `dibs notify off`, which leaves `sent_at` in force."""
    collecting: Digest | None = None
    sending: Digest | None = None
    """The message that is being tried. It takes no more notifications, so that every try is the same."""
    delivery: Delivery | None = None
    """The progress of `sending`, or else the outcome of the last message."""
    sent_at: list[int] = field(default_factory=list)
    """When the latest messages were first tried, oldest first."""

    @property
    def due_at(self) -> int | None:
        """When to make the next try, or None if there is nothing to send."""
        if self.sending and self.delivery:
            return self.delivery.due_at
        if not self.collecting:
            return None
        collected_at = self.collecting.began_at + _COLLECT_MS
        if not self.sent_at:
            return collected_at
        gap_ms = _GAPS_MS[len(self.sent_at) - 1]
        if any(kind.urgent for kind in self.collecting.counts):
            gap_ms = min(gap_ms, _URGENT_GAP_MS)
        # The last message is later than this digest's beginning only if the clock was set back.
        return max(collected_at, min(self.sent_at[-1], self.collecting.began_at) + gap_ms)

    def in_use(self, now: int) -> bool:
        """Whether a message is unsent, or was sent within the last hour."""
        return self.due_at is not None or any(now - HOUR < at <= now for at in self.sent_at)

    def begin_sending(self, now: int) -> None:
        """Turns the collected notifications into the message to send, unless one is being tried already."""
        if self.collecting and not self.sending:
            self.sending, self.collecting = self.collecting, None
            self.delivery = Delivery(DeliveryState.PENDING, due_at=now)
            self.sent_at = [*(at for at in self.sent_at if now - HOUR < at <= now), now][-len(_GAPS_MS) :]

    def retry_soon(self, now: int, urgent: bool = False) -> None:
        """Shortens the pause of a message that has failed, since later messages wait behind that one."""
        if self.sending and (last := self.delivery) and last.due_at is not None:
            due_at = min(last.due_at, now + _URGENT_GAP_MS * urgent)
            self.delivery = Delivery(last.state, last.tries, last.detail, due_at)


class Subscriber(Struct):
    """One user's choices, and what has been or has yet to be sent to them."""

    destinations: dict[Medium, UserDestination] = field(default_factory=dict)
    topics: tuple[Topic, ...] = tuple(Topic)
    before_ms: int = 15 * MINUTE
    timezone: str = "UTC"
    since: int = 0
    """When the user turned notifications on."""
    reminded: dict[int, tuple[int, str]] = field(default_factory=dict)
    """The start and worker of each live booking, as they were when its reminder was queued."""
    failing: dict[int, int] = field(default_factory=dict)
    """The cron jobs whose failure has been reported, each with the position of the task that failed."""
    for_jobs: dict[str, UserDestination] = field(default_factory=dict)
    """The addresses that jobs have named with `--notify-email`, each under itself."""
    started: set[int] = field(default_factory=set)
    """The live jobs whose start has been reported."""

    @property
    def active(self) -> dict[Medium, UserDestination]:
        return {medium: one for medium, one in self.destinations.items() if one.address}

    @property
    def channels(self) -> dict[str, UserDestination]:
        """Every destination that messages go to, under its medium or, if a job named it, its address."""
        return {**{medium.value: one for medium, one in self.active.items()}, **self.for_jobs}

    def destinations_of_job(self, address: str | None, now: int) -> list[UserDestination]:
        """Returns where a job's notifications go. A job's own address takes the place of the user's.

        The gaps between messages hold for each address, so only a few addresses may be in use at a time.
        """
        own = self.active
        if address is None or (Medium.EMAIL in own and own[Medium.EMAIL].address == address):
            return list(own.values())
        own.pop(Medium.EMAIL, None)
        self.for_jobs = {
            name: one for name, one in self.for_jobs.items() if name == address or one.in_use(now)
        }
        if address not in self.for_jobs and len(self.for_jobs) >= limits.JOB_ADDRESSES:
            return list(self.active.values())
        return [self.for_jobs.setdefault(address, UserDestination(address)), *own.values()]

    def wants(self, kind: NotificationKind, asked: Sequence[str] = ()) -> bool:
        """`asked` is the `--notify` of the job that the notification is about."""
        if kind is NotificationKind.JOB_STARTED:
            return JobEvent.STARTED in asked
        if kind is NotificationKind.GPU_IDLE:
            return True  # Work may be ended after this warning, so no topic leaves it out.
        if kind.urgent:
            return Topic.BOOKING in self.topics
        topics = asked or self.topics
        return Topic.ENDED in topics or (Topic.FAILED in topics and kind.endswith(".failed"))


def medium_of(channel: str) -> Medium:
    """Returns the medium of one of `Subscriber.channels`."""
    return Medium.WEBHOOK if channel == Medium.WEBHOOK else Medium.EMAIL


def parse_job_events(text: str) -> tuple[str, ...]:
    words = {word.strip().lower() for word in text.split(",")}
    for word in sorted(words.difference(JobEvent)):
        raise InvalidError(f"{quote_short(word)} is not started, ended, failed or none")
    if JobEvent.NONE in words and len(words) > 1:
        raise InvalidError("none cannot go with an event")
    return tuple(event.value for event in JobEvent if event in words)


def check_address(address: str) -> None:
    if len(address) > limits.EMAIL_CHARS or not re.fullmatch(_ADDRESS, address, re.ASCII | re.IGNORECASE):
        raise InvalidError(
            f"{quote_short(address)} is not an email address",
            f"write one address, such as ada@example.org, in up to {limits.EMAIL_CHARS} characters of ASCII",
        )
