"""What sites say to each other. The *coordinator* asks, over the *owner's* NATS, and the owner replies.

Anything may be dropped, repeated, delayed or reordered, so every request can be made twice, and says what
should be true. Times are on the wall clock. Neither end trusts the other, so numbers have bounds.

A booking across sites is changed in steps. Making it is its first change.

    HOLD      the owner checks its timeline, and grants a tentative claim that expires
    CONFIRM   the coordinator has recorded its decision, so the claim expires no more
    SETTLE    every site has confirmed, so a booking that is being moved gives up its old room
    DROP      some site has not, so it gives up the new
    CANCEL    the booking is over, whatever was being done to it
"""

from enum import IntEnum
from typing import Annotated

from msgspec import Meta, Raw, Struct, field

from dibs.model import limits
from dibs.model.protocol.worker_messages import Files, Message
from dibs.model.records import AttemptKey
from dibs.model.resources import Needs, Shape
from dibs.model.states import ClaimState, Reason
from dibs.model.text.timestamps import NEVER

PROTOCOL = 1
ANY_SITE = "any"

Number = Annotated[int, Meta(ge=0, le=limits.AMOUNT)]
Moment = Annotated[int, Meta(ge=0, le=NEVER)]
Name = Annotated[str, Meta(pattern=r"^\w[\w.@:$-]{0,63}\Z")]
Resource = Annotated[str, Meta(pattern=r"^\w[\w.@:/$-]{0,127}\Z")]
Text = Annotated[str, Meta(max_length=2000)]
Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
Grant = Annotated[tuple[tuple[Resource, Number], ...], Meta(max_length=4096)]
Version = tuple[Number, Number]
"""The owner's epoch, and a count of the changes in it."""


class Gpu(Struct, frozen=True, array_like=True):
    id: Resource
    mem_bytes: Number | None


class PeerWorker(Struct, frozen=True, omit_defaults=True):
    """What a peer knows of a worker."""

    name: Name
    gpus: tuple[Gpu, ...] = ()
    labels: dict[Text, Text] = field(default_factory=dict)


class Busy(Struct, frozen=True, array_like=True):
    start: Moment
    end: Moment
    grant: Grant
    ref: Name | None = None
    """Set if it is the coordinator's own."""
    grace_ms: Number | None = None
    """Set if it would make way for a booking, given this long."""


class Page(Struct, frozen=True, omit_defaults=True):
    """One worker's part of a calendar."""

    host: PeerWorker
    total: Grant
    swap_bytes: Number = 0
    known: bool = True
    """Unless it is offline or drained."""
    busy: list[Busy] = field(default_factory=list)


class WatchCalendar(Message, tag="Watch"):
    """Asks for the calendar, or what has changed since a version. With `stay`, changes follow for a while."""

    since: Version | None = None
    stay: bool = False


class UnwatchCalendar(Message, tag="Unwatch"):
    pass


class PeerCalendar(Message, tag="Calendar"):
    version: Version
    since: Version | None
    """The version that these pages are to be laid over. Without it they are all there are."""
    pages: dict[Name, Page | None]
    quota: Grant = ()
    default_mem_bytes: Number | None = None
    charged: list[Busy] = field(default_factory=list)
    """What counts against the quota, besides the coordinator's own bookings."""
    until: Moment = NEVER
    """When the token ends."""


class Ping(Message, tag="Ping"):
    pass


class Pong(Message, tag="Pong"):
    site: Text


class Verb(IntEnum):
    HOLD = 1
    CONFIRM = 2
    SETTLE = 3
    DROP = 4
    CANCEL = 5


class BookingRequest(Struct, frozen=True):
    shape: Shape
    start: Moment
    end: Moment


class Step(Struct, frozen=True, omit_defaults=True):
    ref: Name
    """The coordinator's name for one booking at one site."""
    change: Number
    verb: Verb
    wish: BookingRequest | None = None


class Place(Struct, frozen=True):
    host: PeerWorker
    grant: Grant
    start: Moment
    end: Moment


class Standing(Struct, frozen=True, omit_defaults=True):
    """The last step that the owner has taken, and how things are now."""

    ref: Name
    change: Number
    verb: Verb
    booked: Place | None = None
    held: Place | None = None
    """The room for the change that is under way, unless it was refused or has been lost."""
    fate: ClaimState | None = None
    """The state in which the booking ended."""
    note: Text | None = None


class Steps(Message, tag="Steps"):
    steps: Annotated[list[Step], Meta(max_length=limits.PARTS)]


class Standings(Message, tag="Standings"):
    standings: list[Standing]


class ListOffers(Message, tag="ListOffers"):
    needs: Needs


class SeenOffer(Struct):
    worker: Name
    free: Grant
    grant: Grant
    until: Annotated[int, Meta(ge=0, le=2**47)]


class PeerOffers(Message, tag="Offers"):
    offers: list[SeenOffer]


class ListLeases(Message, tag="ListLeases"):
    pass


class SeenLease(Struct):
    id: Number
    worker: Name
    grant: Grant
    start: Annotated[int, Meta(ge=0, le=2**47)]
    expires_at: Annotated[int, Meta(ge=0, le=2**47)]
    end: Annotated[int, Meta(ge=0, le=2**47)]


class PeerLeases(Message, tag="Leases"):
    leases: list[SeenLease]


class RemoteAttempt(Struct, omit_defaults=True):
    """One of the coordinator's attempts, to be run as a job of the owner's. Its files are one snapshot."""

    argv: list[str]
    env: dict[str, str]
    variables: dict[str, str]
    """The coordinator's ids and item, which win over the owner's."""
    needs: Needs
    files: Files
    umask: int
    grace_ms: Number
    stdin: str | None = None
    warning: tuple[str, Number] | None = None


class RunAttempt(Message, tag="Run"):
    """Asks how an attempt is going. With an errand it is begun, unless it has been, or has been stopped."""

    ref: Name
    key: tuple[Number, Number, Number]
    errand: RemoteAttempt | None = None
    limit_ms: Number | None = None
    stop: bool = False


class RemoteOutcome(Struct, omit_defaults=True):
    reason: Reason | None = None
    exit_code: Annotated[int, Meta(ge=-256, le=256)] | None = None
    detail: Text | None = None
    peak_mem_bytes: Number | None = None
    cpu_ms: Number | None = None
    stdout_bytes: Number | None = None
    stderr_bytes: Number | None = None
    outputs: Digest | None = None


class AttemptProgress(Message, tag="Progress"):
    begun: bool
    ending: RemoteOutcome | None = None


class ReadOutput(Message, tag="ReadOutput"):
    ref: Name
    key: tuple[Number, Number, Number]
    stderr: bool
    offset: Number


class OutputChunk(Message, tag="Output"):
    data: bytes
    size: Number


class Refusal(Message, tag="Refusal"):
    """This and the two envelopes must keep their form in every protocol, so that a mismatch can be told."""

    code: Text
    message: Text
    hint: Text | None = None


Asked = WatchCalendar | UnwatchCalendar | Ping | Steps | ListOffers | ListLeases | RunAttempt | ReadOutput
Told = PeerCalendar | Pong | Standings | PeerOffers | PeerLeases | AttemptProgress | OutputChunk | Refusal


class PeerRequest(Struct):
    protocol: int
    id: Number
    asked: Raw


class PeerReply(Struct):
    id: Number
    """That of the request, or 0 for a change that is sent unasked."""
    now: Moment
    told: Told


def key_text(key: AttemptKey) -> str:
    return ".".join(map(str, key))
