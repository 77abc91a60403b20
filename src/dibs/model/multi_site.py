"""What a site stores about other sites: its peers, the bookings it coordinates, and those it holds for
peers.
"""

from msgspec import Struct

from dibs.model.protocol.peer_messages import BookingRequest, Place, Verb


class Peer(Struct, frozen=True, omit_defaults=True):
    name: str
    token: str
    """The peer's token, with which this site borrows there."""
    lent: str | None = None
    """The id of this site's token that the peer holds, if an invitation has connected the two both ways."""
    answer: str | None = None
    """That token in full, if this site answered the invitation. A retry sends the same token again."""


class SiteBooking(Struct, omit_defaults=True):
    """One site's part of a multi-site booking, as the coordinating site stores it."""

    ref: str
    site: str | None
    """The peer's name, or None for the part at the coordinating site."""
    order: str
    """The sort key for asking sites to hold capacity.

    All coordinators ask in the same order, so that when two compete, one of them wins.
    """
    wish: BookingRequest
    name: str | None = None
    claim: int | None = None
    held: Place | None = None
    answered: bool = False
    """Whether the site has completed the current step."""
    over: bool = False
    """Whether this part is to be cancelled."""
    held_for: tuple[int, ...] = ()
    """The positions of the parts that are the steps across which this part holds site resources."""


class MultiSiteBooking(Struct, omit_defaults=True):
    """A booking that spans several sites, or a lease at one peer, as the coordinating site stores it."""

    id: str
    user: str
    parts: list[SiteBooking]
    since: int
    """When the current step began."""
    priority: int = 0
    workflow: bool = False
    change: int = 1
    verb: Verb = Verb.HOLD
    failure: str | None = None
    """Why the last change was given up."""
    silence: bool = False
    """Whether the last change was given up because a site did not answer."""
    group: str | None = None

    @property
    def live(self) -> list[SiteBooking]:
        return [part for part in self.parts if not part.over]

    @property
    def is_lease(self) -> bool:
        return self.parts[0].wish.lease

    @property
    def decided(self) -> bool:
        """Whether the last change has been made at every site, or given up."""
        return self.verb >= Verb.SETTLE

    @property
    def at_rest(self) -> bool:
        return self.decided and all(part.answered for part in self.parts)

    @property
    def silent(self) -> str:
        """The names of the peers that have not answered yet, joined by commas."""
        return ", ".join(dict.fromkeys(part.site for part in self.parts if part.site and not part.answered))

    @property
    def closed(self) -> bool:
        return self.at_rest and not self.live


class PeerBooking(Struct, omit_defaults=True):
    """One site's part of a multi-site booking, as the site that provides the capacity stores it."""

    token: str
    """The id of the coordinating site's token, or empty if this site is the coordinator."""
    ref: str
    change: int
    verb: Verb
    booking: int | None = None
    """The id of the booking, or of the lease."""
    hold: int | None = None
    """The id of the tentative claim. During a move it holds only the capacity that the booking lacks."""
    held: Place | None = None
    refusal: str | None = None
