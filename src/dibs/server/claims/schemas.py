"""The request and response bodies of the routes for leases and bookings."""

from typing import Annotated

from msgspec import Meta, Struct, field

from dibs.model import limits
from dibs.model.jobs.spec import Workflow
from dibs.model.resources import Needs
from dibs.model.states import ClaimState, Kind, Reason
from dibs.model.text.units import Quantity
from dibs.server.api.schemas import Amounts
from dibs.server.stats.schemas import StatsView

Sites = Annotated[list[str], Meta(max_length=limits.PARTS)]


class LeaseSpec(Needs, kw_only=True):
    ttl: Quantity = "2m"
    wait: bool = False
    fill: bool = False
    offer: str | None = None
    priority: Quantity = 0
    group: str | None = None
    name: str | None = None
    label: dict[str, str] = field(default_factory=dict)
    time: Quantity | None = None
    """The time limit of the shell that the lease is for. Pausable jobs yield to a lease with a short one."""


class NewLease(LeaseSpec, kw_only=True):
    site: Sites = field(default_factory=list)
    """The sites whose offers are compared: peers, and this site by its own name. By default, this site."""


class LeaseWait(Struct, forbid_unknown_fields=True):
    spec: NewLease
    queued: str | None = None
    """The id of the lease that waits in this site's queue for the same needs, if there is one."""


class Renewal(Struct, forbid_unknown_fields=True):
    ttl: Quantity | None = None


class OfferView(Struct):
    id: str
    worker: str
    free: Amounts
    granted: Amounts
    until: str
    site: str


class ClaimView(Struct, kw_only=True):
    id: str
    name: str | None
    user: str | None
    """The user who holds the claim. Null for someone else's lease at a peer."""
    site: str
    state: ClaimState
    priority: int
    granted: Amounts
    devices: list[str]
    jobs: list[str]
    """The jobs that were submitted into the claim and have not ended."""
    note: str | None


class LeaseView(ClaimView, kw_only=True):
    worker: str | None
    labels: dict[str, str]
    ttl_s: float
    started_at: str | None
    expires_at: str
    must_end_at: str | None
    ended_at: str | None
    workspace: str | None
    reason: Reason | None = None
    """`idle` if the lease was ended because its GPUs were idle. Its state is then `expired`."""
    stats: StatsView | None = None
    """What an open lease is using. It is given only by the route that gets one lease."""
    warnings: list[str] = field(default_factory=list)
    """The sites that a take has left out, or that have yet to hear of a renewal or a release."""


class PartView(Struct):
    id: str
    site: str
    worker: str


class BookingView(ClaimView, kw_only=True):
    kind: Kind
    start: str
    end: str
    workers: list[str]
    series: str | None
    recurs: bool
    """Whether the series is that of a recurring booking, and not the steps of a workflow."""
    parts: list[PartView]
    """The booking at each site, if this is a multi-site booking."""


class When(Struct, kw_only=True, forbid_unknown_fields=True):
    at: str | None = None
    asap: bool = False
    preempt: bool = False
    timezone: str = "UTC"
    """The time zone for times that have no offset, and for `cron`."""


class BookingSpec(When, kw_only=True):
    needs: Needs = field(default_factory=Needs)
    share: bool = False
    """Give GPUs their share of the worker's CPUs and memory, unless `needs` names those amounts."""
    length: Quantity | None = field(default=None, name="for")
    until: str | None = None
    cron: str | None = None
    repeat_until: str | None = None
    downtime: str | None = None
    """The name of the worker to take out of service."""
    workflow: Workflow | None = None
    site: Sites = field(default_factory=list)
    priority: Quantity = 0
    group: str | None = None
    name: str | None = None


class Extension(Struct, forbid_unknown_fields=True):
    by: Quantity
    preempt: bool = False


class BookingChange(Struct, kw_only=True, forbid_unknown_fields=True):
    """New edges, needs or a new name for a booking. What is not given stays as it is."""

    at: str | None = None
    """The new start. The end stays, unless it is given too."""
    until: str | None = None
    length: Quantity | None = field(default=None, name="for")
    extend_by: Quantity | None = None
    shorten_by: Quantity | None = None
    needs: Needs = field(default_factory=Needs)
    name: str | None = None
    """The new name. An empty one takes the name away."""
    series: bool = False
    """Also change the later bookings of the series. Their edges move as far as this booking's do."""
    preempt: bool = False
    timezone: str = "UTC"


class Cancellation(Struct, forbid_unknown_fields=True):
    only: bool = False
    """Cancel only this booking, and keep the rest of the series that it begins."""
    series: bool = False
    """Also cancel the later bookings of the series, even if this booking is not its first."""


class Slot(Struct):
    name: str | None
    start: str
    end: str
    worker: str
    site: str
    devices: list[str] = field(default_factory=list)
    granted: Amounts = field(default_factory=dict)


class Holder(Struct):
    """A job or a claim that is in the way of a booking."""

    id: str
    kind: str
    """`job`, `lease`, `booking` or `downtime`, or `earmark` for work that waits and goes first."""
    name: str | None
    user: str
    start: str | None
    end: str | None
    """The latest end. Null if there is no limit, and for an earmark."""


class Availability(Struct, kw_only=True):
    available: bool | None
    """Whether the booking could be made. Null if that cannot be known, as when a peer does not answer."""
    start: str | None = None
    end: str | None = None
    workers: list[str] = field(default_factory=list)
    displaces: list[str] = field(default_factory=list)
    blocked_by: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    hint: str | None = None
    """What to try instead, if the booking cannot be made."""
    holders: list[Holder] = field(default_factory=list)
    """Who has what `blocked_by` names, and until when."""


class Booked(Struct):
    bookings: list[BookingView]
    displaces: list[str]
    warnings: list[str]
    jobs: dict[str, str] = field(default_factory=dict)
    """The job id of each step, if a workflow was booked."""
    confirmed: bool = True
    """False while a peer has not yet confirmed the request."""
