"""What the routes for the timeline and the overview give."""

from typing import Literal

from msgspec import Struct

from dibs.server.api.schemas import Amounts
from dibs.server.fleet.schemas import DeviceView

BarKind = Literal["run", "lease", "booking", "downtime", "earmark", "closing"]


class Bar(Struct, kw_only=True):
    """Room that is taken on one worker. `closing` is the time after a borrowed worker's allocation."""

    kind: BarKind
    id: str | None = None
    """Null for runs of several jobs. So are `name`, and `user` unless they have the same."""
    name: str | None = None
    user: str | None = None
    state: str | None = None
    """A claim's, or for runs `running`, `succeeded`, `failed`, `stopped`, or `ended` if they differ."""
    start: str | None
    """Null for an earmark that waits on jobs with no limit."""
    end: str | None
    """For what has not ended, the latest that it can. Null if it has no limit."""
    granted: Amounts
    """Of merged runs, that of one."""
    devices: list[str]
    count: int | None = 1
    """How many runs it stands for. Null if they were too many to count, and it is drawn from a sample."""
    inside: str | None = None
    """The lease or booking whose room it has."""


class Track(Struct):
    name: str
    state: str
    """The worker's, or `peer` for one at another site, of which only this site's bookings are known."""
    total: Amounts
    free: Amounts
    devices: list[DeviceView]
    bars: list[Bar]
    partial: bool
    """Some claims are left out. Ask for less time."""


class TimelinePage(Struct):
    now: str
    start: str
    end: str
    workers: list[Track]
    matching: int
    """The workers on all pages."""
    next: str | None


class Head(Struct):
    """A task or lease at the head of its lane."""

    id: str
    kind: Literal["job", "lease"]
    name: str | None
    user: str
    tasks: int
    needs: Amounts
    why: str
    estimated_start: str | None
    """Given for those with an earmark, and for the caller's first."""


class Overview(Struct):
    site: str
    now: str
    workers: dict[str, int]
    """How many are in each state."""
    total: Amounts
    free: Amounts
    """On the workers that take new work."""
    running: int
    queued: int
    heads: list[Head]
    """The first few, and then the caller's first if it is not among them."""
