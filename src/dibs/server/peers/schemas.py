"""The request and response bodies of the routes that manage peers."""

from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta, Struct, field

from dibs.model import limits
from dibs.model.text.units import Quantity

T = TypeVar("T")


class PeerTerms(Struct, forbid_unknown_fields=True):
    """The terms on which this site lends to a peer. They are those of a token with the role `peer`."""

    user: str | None = None
    ttl: Quantity | None = None
    require: list[str] = field(default_factory=list)
    priority: Quantity | None = None
    resource: dict[str, Quantity] = field(default_factory=dict)


class Invitation(Struct, forbid_unknown_fields=True):
    name: str
    """The name that the invited site will have here."""
    lend: PeerTerms = field(default_factory=PeerTerms)


class NewPeer(Struct, forbid_unknown_fields=True):
    name: str
    token: str
    lend: PeerTerms | None = None
    """If given, this site lends to the peer in return. The token must then be an invitation."""


class InvitationAnswer(Struct):
    token: Annotated[str, Meta(max_length=limits.INVITATION_CHARS)]


class Departure(Struct):
    """The body of a request to leave, which has no fields."""


class PeerView(Struct, kw_only=True):
    name: str
    address: str
    state: Literal["reachable", "unreachable", "refused"]
    reachable: bool
    status: str | None
    last_heard_at: str | None
    clock_offset_s: float
    version: str | None
    """The version of the cached copy of the peer's calendar.

    Like `age_s` and `workers`, it is null if there is no copy.
    """
    age_s: float | None
    workers: int | None
    watchers: int
    borrows_as: str | None
    """The user as whom the peer borrows here, if it has a valid token by way of an invitation."""
    introduced: bool | None
    """Whether the peer is willing to be introduced. It is null unless `introduce` names the peer."""
    notes: list[str] = field(default_factory=list)
    """Advice for the admin who has just added the peer."""


class RemovedPeer(Struct):
    count: int
    """How many bookings and leases have ended, in both directions."""
    notes: list[str]


class IntroducedSite(Struct):
    name: str
    """The name that the site gives itself."""
    contact: str
    fingerprint: str
    """The SHA-256 of the site's certificate, in hexadecimal."""
    introduced_by: list[str]
    peer: str | None
    """The site's name here, if it is a peer already."""


class Gathered(Struct, Generic[T]):
    items: list[T]
    partial: bool
    failed: dict[str, str]
    """The error for each site whose items are missing."""
