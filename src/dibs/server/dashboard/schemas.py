"""The response bodies of the routes for the timeline and the overview."""

from typing import Literal

from msgspec import Struct, field

from dibs.server.api.schemas import Amounts
from dibs.server.fleet.schemas import DeviceView
from dibs.server.stats.schemas import StatsView

BarKind = Literal["run", "lease", "booking", "downtime", "earmark", "closing"]


class Bar(Struct, kw_only=True):
    """Capacity that is taken on one worker for a period.

    A bar of the kind `closing` is the time after a borrowed worker's allocation ends.
    """

    kind: BarKind
    id: str | None = None
    """Null if the bar merges runs of several jobs. `name` is then null too, as is `user` if users differ."""
    name: str | None = None
    user: str | None = None
    state: str | None = None
    """A claim's state. For runs, `running`, `succeeded`, `failed` or `stopped`, or `ended` if they differ.

    A run is cut at its pauses. A part before a pause is `ran`, the present pause is `paused`, and the
    part that is planned after it is `resumes`. A prepare step that holds needs of its own is `preparing`.
    """
    start: str | None
    """Null for an earmark that is waiting for jobs that have no time limit."""
    end: str | None
    """The end, or the latest possible end of something that has not ended. Null if it has no limit."""
    granted: Amounts
    """The resources held. For merged runs, the resources of one of them."""
    devices: list[str]
    count: int | None = 1
    """The number of runs in the bar. Null if they were too many to count, and the bar is from a sample."""
    inside: str | None = None
    """The id of the lease or booking whose capacity the run uses."""
    may_outlast: bool = False
    """True for a run that only uses a booking's spare capacity, and may go on after that booking's end."""
    own_end: str | None = None
    """The latest end of a run that may outlast its booking. Null if it has no limit."""
    recurs: bool = False
    """True for one occurrence of a recurring booking."""


class Track(Struct):
    name: str
    state: str
    """The worker's state, or `peer` for a worker at another site, where only this site's bookings show.

    The track `(site)` has the state `site`, and shows who holds the resources that all workers share.
    """
    total: Amounts
    free: Amounts
    devices: list[DeviceView]
    bars: list[Bar]
    partial: bool
    """True if some claims were left out. Request a shorter period to see them all."""
    stats: list[StatsView] = field(default_factory=list)
    """What the worker's attempts, leases and bookings are using, if the request has `stats=true`."""


class TimelinePage(Struct):
    now: str
    start: str
    end: str
    workers: list[Track]
    matching: int
    """The number of matching workers on all pages."""
    next: str | None


class Head(Struct):
    """A queued job, or a waiting lease."""

    id: str
    kind: Literal["job", "lease"]
    name: str | None
    user: str
    tasks: int
    """How many of the job's tasks are queued."""
    needs: Amounts
    why: str
    estimated_start: str | None
    """The estimated start. Null if it is unknown, or would take too long to work out."""


class Overview(Struct):
    site: str
    now: str
    workers: dict[str, int]
    """The number of workers in each state."""
    total: Amounts
    free: Amounts
    """The free capacity of the workers that accept new work."""
    running: int
    queued: int
    heads: list[Head]
    """The first entries of the queue, and then the caller's first entry if it is not among them.

    The first job of each lane comes before the second of any.
    """
