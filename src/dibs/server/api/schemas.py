"""The bodies of the API's requests and responses, other than job specs.

Times are RFC 3339 in UTC, sizes are in bytes, and CPU is in cores.
"""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType, field

from dibs.model.jobs.marks import MarkKind
from dibs.model.jobs.pauses import PauseCause, PausePhase
from dibs.model.jobs.spec import TerminalSize
from dibs.model.monitoring.notifications import DeliveryState
from dibs.model.resources import Needs
from dibs.model.states import Reason, State
from dibs.model.text.units import Quantity
from dibs.server.stats.schemas import StatsView, UsedView

Amounts = dict[str, float]


class Ids(Struct, forbid_unknown_fields=True):
    ids: list[str]


class Changing(Ids):
    states: list[State] = field(default_factory=list)
    """If any are given, only the tasks that are in one of these states are changed."""


class Holding(Changing):
    reason: str | None = None
    """The reason, which is shown to the jobs' owners."""


class Cancelling(Holding):
    force: bool = False
    """Kill running tasks at once, with no grace period."""


class Retry(Needs, kw_only=True):
    ids: list[str]
    states: list[State] = field(default_factory=list)
    reason: str | None = None
    time: Quantity | None = None


class Update(Needs, kw_only=True):
    priority: Quantity | None = None
    time: Quantity | None = None
    """A new time limit, or an extension such as `+30m`."""
    booking: str | None = None
    at: str | None = None
    timezone: str | None = None
    wait_for_worker: bool = False


class Typed(Struct, forbid_unknown_fields=True):
    data: Annotated[bytes, Meta(max_length=65536)] = b""
    size: tuple[TerminalSize, TerminalSize] | None = None
    """The terminal's size, in rows and columns."""


class Stop(Struct, forbid_unknown_fields=True):
    cancel_jobs: bool = False


class Count(Struct):
    count: int


class Changed(Count, omit_defaults=True):
    notes: list[str] = field(default_factory=list)
    """What was left unchanged, and why."""


class MarkView(Struct):
    """Who cancelled or held a job's tasks, or which admin set their time limit or priority."""

    kind: MarkKind
    by: str
    at: str
    reason: str | None
    binding: bool
    """True if an admin did this to another user's job. The owner cannot undo such a hold or limit."""
    tasks: int
    text: str
    """All of this in words, such as `held by ada: the disk is full`."""


class PauseView(Struct):
    """A pause that is under way. The task's state stays `running`."""

    phase: PausePhase
    cause: PauseCause
    by: str | None
    """The user whose `dibs pause` keeps the task paused."""
    made_way_for: str | None
    """The id of the job, lease or booking for which the scheduler paused the task."""
    since: str
    resumes_by: str | None
    """The planned end of the pause, if that is known."""
    gpu_mem: int
    """The RAM that holds the memory of the task's GPUs."""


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
    """The attempt's private folder, if its worker has kept it because the attempt failed."""
    paused_s: float
    """For how long in all the attempt has been paused."""
    pause_failure: str | None
    """Why a pause failed. The attempt is then not paused again."""


class FailureGroup(Struct):
    reason: Reason
    exit_code: int | None
    count: int
    indices: list[int]
    """The indices of the first hundred tasks in the group."""
    detail: str | None
    """The detail of the first task's failure."""


class WebhookView(Struct):
    """The delivery of the webhook for the job's last ending. Only the host of its URL is shown."""

    host: str
    state: DeliveryState
    tries: int
    detail: str | None
    next_try_at: str | None


class JobView(Struct, kw_only=True):
    """A job, or one task of an array.

    The environment is never included. The command is shown only to the job's owner and to admins.
    """

    id: str
    name: str
    user: str
    state: State
    reason: Reason | None
    detail: str | None
    exit_code: int | None
    why: str | None
    """A few words on why the job is not running."""
    worker: str | None
    cached: bool
    """True if the job succeeded by reusing the result of an identical job."""
    same_as: str | None
    kind: str | None
    prepare: str | None
    prepare_needs: dict[str, float]
    """The least that the prepare step holds while it runs. It is empty if the step holds nothing."""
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
    serial: int | None
    """The SLURM_JOB_ID of a task of a batch script's array, which may be used as the task's id."""
    item: str | None
    values: dict[str, str]
    """A task's value for each name of its grid, or each column of its sheet."""
    grid: dict[str, list[str]]
    """The values of an array's `--grid`. Empty for a task."""
    command: list[str]
    cwd: str
    needs: Amounts
    needs_up_to: Amounts
    require: list[str]
    prefer: list[str]
    nodes: int
    each_worker: bool
    keepalive_s: float | None
    tty: bool
    log_file: str | None
    device: str | None
    priority: int
    group: str | None
    time_s: float | None
    preemptible: bool
    requeue_on: list[str]
    requeues: int
    """How often the task has continued, by `requeue_on` or at its own or its owner's request."""
    mem_up_to: int | None
    service: bool
    lease: str | None
    booking: str | None
    yield_at: str | None
    """The time by which the job must stop, because a booking needs its capacity or its own claim ends."""
    at: str | None
    """The time of `--at`, before which the job is not queued."""
    deadline: str | None
    notify: list[str]
    """The events of `--notify`."""
    cron: str | None
    timezone: str | None
    after: list[str]
    after_any: list[str]
    after_each: list[str]
    after_failure: list[str]
    attempts: list[AttemptView]
    """The last hundred attempts, or in a listing only the last one."""
    failures: list[FailureGroup]
    """The failed tasks, grouped by reason and exit code. Empty in a listing."""
    webhook: WebhookView | None
    """The state of the job's webhook. Null in a listing, and for other users."""
    trace_id: str | None
    marks: list[MarkView]
    """Who cancelled, held or limited the job, oldest first. Empty for other users."""
    pausable: bool
    charge: float | None
    """The fraction of what a pausable job holds that counts in fair share. Null once the job has ended."""
    paused: int
    """How many of the running tasks are paused, or are on their way there or back."""
    pause: PauseView | None
    """The pause of the first of those."""
    notes: list[str] = field(default_factory=list)
    """What the caller should know, such as a placeholder left unfilled. Only a change gives any."""
    stats: list[StatsView] = field(default_factory=list)
    """What the first hundred running attempts are using. Empty in a listing."""
    build: str | None = None
    """The build of which the job is an action."""
    used: UsedView | None = None
    """What the ended attempts used. Null in a listing, and for an array that has not ended."""


class BuildView(Struct):
    """A build that has actions which have not ended."""

    id: str
    user: str
    actions: int
    running: int


class JobPage(Struct):
    jobs: list[JobView]
    next: str | None
    """The `cursor` for the next page."""
    builds: list[BuildView] = field(default_factory=list)
    """On the first page of a listing that leaves actions out, the builds whose actions have not ended."""


class SimilarJob(Struct, gc=False):
    """A new job whose other fields are those of the job of the step `like`."""

    like: str
    id: str
    name: str
    command: list[str]


class Submitted(Struct):
    jobs: dict[str, JobView]
    notes: list[str] = field(default_factory=list)
    similar: dict[str, SimilarJob] | UnsetType = UNSET
    """The steps that a `compact` answer leaves out of `jobs`."""


class Preview(Struct):
    name: str
    tasks: int
    commands: list[list[str]]
    """The commands of the first ten tasks."""
    notes: list[str]
    needs: Amounts
    """What each task would need. This and the fields below include the site's defaults."""
    needs_up_to: Amounts
    time_s: float | None
    group: str | None
    at: str | None
    deadline: str | None


class Progress(Struct):
    id: str
    name: str
    state: State
    tasks: dict[str, int]
    why: str | None


class Chunk(Struct):
    """A piece of a task's output. Pass its `cursor` in the next request to continue after it."""

    task: str
    attempt: int
    stream: str
    data: bytes
    cursor: str
    note: str | None = None
    """The reason that output is paused, or has expired. A piece with a note has no data."""
    hint: str | None = None
    """Advice on where else to look, if hints were asked for."""
    time: str | None = None
    """When the piece was written, by its worker's clock, if timestamps were asked for and it is known."""
    last: bool = False
    """Whether the attempt's output ends here. This is set only when tasks are followed side by side."""


class WhyView(Struct):
    id: str
    state: State
    reasons: list[str]
    blocked_by: list[str]
    estimated_start: str | None
    hints: list[str]
    paused: bool = False
    """Whether this is about a paused task. `estimated_start` is then the end of its pause."""


class ServerView(Struct):
    pid: int
    url: str
    role: str
    """`leader` or `standby`. A standby knows nothing about jobs and workers, so its counts are null."""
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


class UsageView(Struct):
    user: str
    weight: float
    fair_share: float
    """The user's weight, as a fraction of the sum of all users' weights."""
    usage: float
    """The user's fraction of all recent usage. Past usage counts half as much with each week."""
    holding: Amounts
    running: int
    queued: int
    cpu_hours: float
    gpu_hours: float
    idle_gpu_hours: float
    """The part of `gpu_hours` in which the GPUs are known to have had no work."""


class PastTask(Struct):
    id: str
    user: str
    queued_at: str
    run_s: float
    """For how long the last attempt ran, without its pauses."""
    needs: Amounts
    needs_up_to: Amounts
    priority: int
    time_s: float | None
    grace_s: float
    preemptible: bool
    pausable: bool


class HistoryPage(Struct):
    tasks: list[PastTask]
    next: str | None
