"""What the API takes and gives, besides specs. Times are RFC 3339 in UTC, sizes bytes, and CPU cores."""

from typing import Annotated

from msgspec import Meta, Struct, field

from dibs.model.jobs.notifications import DeliveryState
from dibs.model.jobs.spec import TerminalSize
from dibs.model.resources import Needs
from dibs.model.states import Reason, State
from dibs.model.text.units import Quantity

Amounts = dict[str, float]


class Ids(Struct, forbid_unknown_fields=True):
    ids: list[str]


class Retry(Needs, kw_only=True):
    ids: list[str]
    reason: str | None = None
    time: Quantity | None = None


class Update(Struct, forbid_unknown_fields=True):
    priority: Quantity | None = None
    time: Quantity | None = None
    """A new limit, or `+30m` for more."""
    booking: str | None = None


class Typed(Struct, forbid_unknown_fields=True):
    data: Annotated[bytes, Meta(max_length=65536)] = b""
    size: tuple[TerminalSize, TerminalSize] | None = None
    """Rows and columns."""


class Prune(Struct, forbid_unknown_fields=True):
    older_than: Quantity = "0s"


class Stop(Struct, forbid_unknown_fields=True):
    cancel_jobs: bool = False


class QuotaChange(Needs, kw_only=True):
    """What is left out stays as it is. An amount of `none` lifts that bound."""

    weight: Quantity | None = None
    max_priority: Quantity | None = None


class Count(Struct):
    count: int


class AttemptView(Struct):
    task: str
    number: int
    worker: str
    started_at: str | None
    ended_at: str | None
    reason: Reason | None
    exit_code: int | None
    detail: str | None
    granted: Amounts
    devices: list[str]
    peak_mem: int | None
    cpu_time_s: float | None
    folder: str | None
    """The private folder that its worker has kept, because it failed."""


class FailureGroup(Struct):
    reason: Reason
    exit_code: int | None
    count: int
    indices: list[int]
    """The first hundred."""
    detail: str | None
    """Of the first."""


class WebhookView(Struct):
    """The call for the job's last ending. Its URL is never given back."""

    host: str
    state: DeliveryState
    tries: int
    detail: str | None
    next_try_at: str | None


class JobView(Struct, kw_only=True):
    """A job, or one task of an array. It never holds the environment, and only for its owner the command."""

    id: str
    name: str
    user: str
    state: State
    reason: Reason | None
    detail: str | None
    exit_code: int | None
    why: str | None
    """In a few words, why it is not running."""
    worker: str | None
    cached: bool
    """It succeeded by the run of an identical job."""
    same_as: str | None
    kind: str | None
    prepare: str | None
    image: str | None
    inputs: list[str]
    outputs: list[str]
    private_folder: bool
    submitted_at: str
    started_at: str | None
    ended_at: str | None
    tasks: dict[str, int]
    array: bool
    index: int | None
    item: str | None
    command: list[str]
    cwd: str
    needs: Amounts
    needs_up_to: Amounts
    require: list[str]
    prefer: list[str]
    nodes: int
    each_worker: bool
    keepalive_s: float | None
    device: str | None
    priority: int
    time_s: float | None
    preemptible: bool
    service: bool
    lease: str | None
    booking: str | None
    yield_at: str | None
    """When it must be gone, because a booking needs its room or the claim that it runs in ends."""
    cron: str | None
    timezone: str | None
    after: list[str]
    after_any: list[str]
    after_each: list[str]
    attempts: list[AttemptView]
    """The last hundred. A listing has the last one alone."""
    failures: list[FailureGroup]
    """Not filled in a listing."""
    webhook: WebhookView | None
    """Null in a listing, and for other users."""
    trace_id: str | None


class JobPage(Struct):
    jobs: list[JobView]
    next: str | None
    """The `cursor` for the next page."""


class Submitted(Struct):
    jobs: dict[str, JobView]
    notes: list[str] = field(default_factory=list)


class Preview(Struct):
    name: str
    tasks: int
    commands: list[list[str]]
    """Of the first ten tasks."""
    notes: list[str]


class Progress(Struct):
    id: str
    name: str
    state: State
    tasks: dict[str, int]
    why: str | None


class Chunk(Struct):
    """A piece of output. Give its `cursor` back to go on after it."""

    task: str
    attempt: int
    stream: str
    data: bytes
    cursor: str
    note: str | None = None
    """Why no more comes for now. Such a piece has no data."""


class WhyView(Struct):
    id: str
    state: State
    reasons: list[str]
    blocked_by: list[str]
    estimated_start: str | None
    hints: list[str]


class ServerView(Struct):
    pid: int
    url: str
    role: str
    """`leader` or `standby`. A standby knows nothing of the work, and its counts are null."""
    nats: str | None
    store: str
    servers: list[str]
    name: str
    version: str
    home: str
    policy: str
    started_at: str
    workers: int | None
    running: int | None
    queued: int | None
    """Tasks that are waiting or queued."""
    site_resources: Amounts
    site_resources_free: Amounts


class QuotaView(Struct):
    user: str
    limits: Amounts
    used: Amounts
    weight: float
    max_priority: int


class UsageView(Struct):
    user: str
    weight: float
    fair_share: float
    """The user's weight as a part of all users'."""
    usage: float
    """The user's part of all recent use, which halves in weight each week."""
    holding: Amounts
    running: int
    queued: int
    cpu_hours: float
    gpu_hours: float


class PastTask(Struct):
    id: str
    user: str
    queued_at: str
    run_s: float
    needs: Amounts
    needs_up_to: Amounts
    priority: int
    time_s: float | None
    grace_s: float
    preemptible: bool


class HistoryPage(Struct):
    tasks: list[PastTask]
    next: str | None
