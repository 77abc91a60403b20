"""What sites keep of their dealings: peers, the bookings that they coordinate, and those that they lend."""

from msgspec import Struct

from dibs.model.protocol.peer_messages import BookingRequest, Place, Verb


class Peer(Struct, frozen=True):
    name: str
    token: str


class SiteBooking(Struct, omit_defaults=True):
    """One booking of a joint."""

    ref: str
    site: str | None
    """None for the coordinator's own."""
    order: str
    """Sites are asked to hold in this order, the same for all, so that of two who race one wins."""
    wish: BookingRequest
    name: str | None = None
    claim: int | None = None
    held: Place | None = None
    answered: bool = False
    """Its site has taken the step that is wanted of it."""
    over: bool = False
    """It is to be cancelled."""


class MultiSiteBooking(Struct, omit_defaults=True):
    """A booking across sites, as its coordinator has it."""

    id: str
    user: str
    parts: list[SiteBooking]
    since: int
    """When the step that it is at began."""
    priority: int = 0
    workflow: bool = False
    change: int = 1
    verb: Verb = Verb.HOLD
    failure: str | None = None
    """Why the last change was given up."""
    silence: bool = False
    """That was for want of an answer."""

    @property
    def live(self) -> list[SiteBooking]:
        return [part for part in self.parts if not part.over]

    @property
    def decided(self) -> bool:
        """The last change has been made at every site, or given up."""
        return self.verb >= Verb.SETTLE

    @property
    def at_rest(self) -> bool:
        return self.decided and all(part.answered for part in self.parts)

    @property
    def silent(self) -> str:
        """The peers that are being waited for."""
        return ", ".join(dict.fromkeys(part.site for part in self.parts if part.site and not part.answered))

    @property
    def closed(self) -> bool:
        return self.at_rest and not self.live


class PeerBooking(Struct, omit_defaults=True):
    """A part of a joint, as the site that has its room keeps it."""

    token: str
    """The coordinator's, or empty for this site's own part."""
    ref: str
    change: int
    verb: Verb
    booking: int | None = None
    hold: int | None = None
    """The tentative claim. In a move it has only the room that the booking lacks."""
    held: Place | None = None
    refusal: str | None = None
