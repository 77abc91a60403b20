"""The messages that two sites exchange.

The *coordinator*, which wants capacity, sends requests over the NATS of the *owner*, which replies.

Any message may be dropped, repeated, delayed or reordered. Every request therefore states what should be
true, and is safe to repeat. Times are on the wall clock. Neither site trusts the other, so numbers have
limits.

A multi-site booking is changed in steps. Creating the booking counts as its first change.

    HOLD      the owner checks its timeline, and grants a tentative claim that expires
    CONFIRM   the coordinator has recorded its decision, so the claim stops expiring
    SETTLE    every site has confirmed, so a booking that is being moved gives up its old capacity
    DROP      some site has not confirmed, so the booking gives up its new capacity
    CANCEL    the booking is over, whatever was being done to it

A lease is at one site, so it needs no CONFIRM. HOLD grants it for as long as a tentative claim lasts, and
each later change is a renewal, whose only step is SETTLE.
"""

from enum import IntEnum
from typing import Annotated

from msgspec import Meta, Raw, Struct, field

from dibs.model import limits
from dibs.model.jobs.spec import ProcessOptions
from dibs.model.protocol.worker_messages import Files, Message
from dibs.model.records import SITE_POOLS, AttemptKey
from dibs.model.resources import CPU, Needs, Shape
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
"""The version of a calendar: the owner's epoch, and the number of changes within that epoch."""
Rank = tuple[bool, int, bool, Annotated[float, Meta(ge=0)], bool]
"""How well an offer fits a request, as `dibs.core.claims.offers` works it out. The lowest is the best."""


class Gpu(Struct, frozen=True, array_like=True):
    id: Resource
    mem_bytes: Number | None


class PeerWorker(Struct, frozen=True, omit_defaults=True):
    """The facts about a worker that a peer may see."""

    name: Name
    gpus: tuple[Gpu, ...] = ()
    labels: dict[Text, Text] = field(default_factory=dict)


class Busy(Struct, frozen=True, array_like=True):
    """A period in which part of a worker is taken."""

    start: Moment
    end: Moment
    grant: Grant
    ref: Name | None = None
    """The coordinator's name for the booking, if it is one of the coordinator's own."""
    grace_ms: Number | None = None
    """Set if the work would be preempted for a booking. It then needs this grace period."""


class Page(Struct, frozen=True, omit_defaults=True):
    """One worker's part of a calendar."""

    host: PeerWorker
    total: Grant
    swap_bytes: Number = 0
    known: bool = True
    """False if the worker is offline or drained."""
    busy: list[Busy] = field(default_factory=list)


class PeerPools(Struct, frozen=True, omit_defaults=True):
    """The part of a calendar for the site resources that are lent to the coordinator."""

    total: Grant = ()
    lent: Grant = ()
    """The most of each that the coordinator may hold at once."""
    busy: list[Busy] = field(default_factory=list)
    """What holds them, besides what the workers' pages list."""


class WatchCalendar(Message, tag="Watch"):
    """Asks for the calendar, or for its changes since a version. With `stay`, changes follow for a while."""

    since: Version | None = None
    stay: bool = False


class UnwatchCalendar(Message, tag="Unwatch"):
    """Asks the owner to stop sending changes to its calendar."""


class PeerCalendar(Message, tag="Calendar"):
    """The owner's calendar, or the changes to it."""

    version: Version
    since: Version | None
    """The version that these pages update. If it is None, they are the whole calendar."""
    pages: dict[Name, Page | None]
    quota: Grant = ()
    default_mem_bytes: Number | None = None
    charged: list[Busy] = field(default_factory=list)
    """The usage that counts against the quota, besides the coordinator's own bookings."""
    until: Moment = NEVER
    """When the coordinator's token expires."""
    pools: PeerPools | None = None
    """None from a site of version 0.1.0, which can lend no site resources."""


class Ping(Message, tag="Ping"):
    introduce: bool = False
    """Whether the owner is asked for its introductions."""


class Introduction(Struct, frozen=True):
    """A peer of the owner's that is willing to be known. It has no address, so there is nothing to dial."""

    site: Name
    fingerprint: Digest
    contact: Text


class Pong(Message, tag="Pong"):
    site: Text
    contact: Text | None = None
    """How to reach the owner's admin. It is given only if the owner is willing to be introduced."""
    introductions: Annotated[list[Introduction], Meta(max_length=limits.PARTS)] | None = None
    """None if they were not asked for, or if the owner runs version 0.1.0."""
    invited: bool = False
    """Whether the coordinator's token is an invitation, so that the owner would take a token in return."""


class Verb(IntEnum):
    HOLD = 1
    CONFIRM = 2
    SETTLE = 3
    DROP = 4
    CANCEL = 5


class BookingRequest(Struct, frozen=True, omit_defaults=True):
    shape: Shape
    start: Moment
    end: Moment
    lease: bool = False
    """Whether a lease is wanted. Only the period's length then counts: it is the time to live from now."""
    fill: bool = False


class Step(Struct, frozen=True, omit_defaults=True):
    """One step in a change to a site booking. The module's docstring lists the verbs."""

    ref: Name
    """The coordinator's name for one booking at one site."""
    change: Number
    verb: Verb
    wish: BookingRequest | None = None


class Place(Struct, frozen=True):
    """The worker, resources and period of a site booking."""

    host: PeerWorker
    grant: Grant
    start: Moment
    end: Moment

    @property
    def worker(self) -> str:
        """The `worker` of the owner's claim. A booking of only site resources has no CPU and no true host."""
        return self.host.name if CPU in dict(self.grant) else SITE_POOLS


class Standing(Struct, frozen=True, omit_defaults=True):
    """The state of a site booking at its owner, with the last step that the owner has taken."""

    ref: Name
    change: Number
    verb: Verb
    booked: Place | None = None
    held: Place | None = None
    """The capacity held for the change that is under way, unless it was refused or has been lost."""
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
    rank: Rank | None = None


class PeerOffers(Message, tag="Offers"):
    offers: list[SeenOffer]
    can_lease: bool = False
    """False at version 0.1.0, which lists its offers but lets no peer take one."""
    cause: Text | None = None
    """Why there is no offer."""
    never: bool = False
    """Whether the needs are beyond the coordinator's terms, so that waiting would bring no offer."""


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


class RemoteAttempt(ProcessOptions, omit_defaults=True):
    """One of the coordinator's attempts, to be run as a job of the owner's. Its files are one snapshot."""

    argv: list[str]
    env: dict[str, str]
    variables: dict[str, str]
    """The coordinator's ids and item, which override the owner's."""
    needs: Needs
    files: Files
    umask: int
    grace_ms: Number
    stdin: str | None = None
    warning: tuple[str, Number] | None = None


class RunAttempt(Message, tag="Run"):
    """Asks for an attempt's progress.

    With `errand`, starts it too, unless it was started or stopped before.
    """

    ref: Name
    key: tuple[Number, Number, Number]
    errand: RemoteAttempt | None = None
    limit_ms: Number | None = None
    stop: bool = False
    force: bool = False
    """With `stop`, the attempt is killed at once. A site of version 0.1.0 waits out the grace period."""


class RemoteOutcome(Struct, omit_defaults=True):
    reason: Reason | None = None
    exit_code: Annotated[int, Meta(ge=-256, le=256)] | None = None
    detail: Text | None = None
    peak_mem_bytes: Number | None = None
    cpu_ms: Number | None = None
    stdout_bytes: Number | None = None
    stderr_bytes: Number | None = None
    outputs: Digest | None = None
    exact_reason: Text | None = None
    """The reason, if `reason` is only the nearest one that 0.1.0 knows."""


class AttemptProgress(Message, tag="Progress"):
    begun: bool
    ending: RemoteOutcome | None = None


class ReadOutput(Message, tag="ReadOutput"):
    ref: Name
    key: tuple[Number, Number, Number]
    stderr: bool
    offset: Number
    can_skip: bool = False
    """Whether the asker understands `OutputChunk.skipped`. If not, a log that was cut ends at the cut."""
    times: bool = False
    """Whether the file of times is wanted, in place of a stream."""


class OutputChunk(Message, tag="Output"):
    data: bytes
    size: Number
    skipped: Number = 0
    """How many bytes have been cut from the log between the offset that was asked for and `data`."""
    times: bool = False
    """Whether this is from the file of times. A site of 0.1.0 answers that request with stdout."""


class Refusal(Message, tag="Refusal"):
    """Refuses a request.

    This, `PeerRequest` and `PeerReply` must keep their form in every protocol, so that a mismatch of
    protocols can be reported.
    """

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
    """The id of the request, or 0 for a change that is sent unasked."""
    now: Moment
    told: Told


def key_text(key: AttemptKey) -> str:
    return ".".join(map(str, key))
