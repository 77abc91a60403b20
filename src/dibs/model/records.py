"""The state that the scheduling core works on and the database stores.

A task is identified here by its position in its job, from 0. The server translates between a position and
the array index that users see.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct, field

from dibs.model.access.audit import AuditEntry
from dibs.model.jobs.marks import attributed
from dibs.model.jobs.pauses import PauseHistory
from dibs.model.providers import Allocation
from dibs.model.resources import Amounts, Device, Shape
from dibs.model.states import After, ClaimState, Kind, Reason, State
from dibs.model.text.timestamps import NEVER

TaskKey = tuple[int, int]
"""Job id and position."""
AttemptKey = tuple[int, int, int]
"""Job id, position and attempt number."""
Charge = tuple[str, str | None, Amounts, int, int]
"""A user, a group, a grant, and the times from and until which it was held. Reversed times make a refund."""
_STATES = tuple(State)


class SchedulingSpec(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """Everything about a task that the scheduler may know. Equal specs are held and stored only once."""

    user: str
    shape: Shape
    grace_ms: int
    lost_retries: int
    limit_ms: int | None = None
    priority: int = 0
    preemptible: bool = False
    retries: int = 0
    queue_timeout_ms: int | None = None
    max_running: int | None = None
    service: bool = False
    cron: str | None = None
    timezone: str = "UTC"
    claim: int | None = None
    """The lease or booking that the task runs inside."""
    least_gap_ms: int = 0
    """A task with no time limit may start in a gap before a booking, if the gap is longer than this."""
    lease: bool = False
    """Whether this is the spec of a lease that waits in the queue among the tasks."""
    nodes: int = 1
    """Above 1, the job's tasks are ranks: they start together on that many workers, and end together."""
    each_worker: bool = False
    """Whether the job has one task for each worker that could run it, tied to that worker."""
    keepalive_ms: int | None = None
    """The job is cancelled if its client is silent for this long."""
    prepares: bool = False
    """Whether each task first prepares on a worker, and only then competes for that worker's capacity."""
    inputs: tuple[tuple[int, int], ...] = ()
    """A mark and a size for each of the largest inputs.

    A file's mark comes from `file_trees.mark`. The mark of another job's outputs is minus that job's id.
    """
    cache: bool = False
    group: str | None = None
    """The group that the user chose, or their only group, when the job was submitted."""
    admin_limit_ms: int | None = None
    """The time limit that an admin set for another user's task. The owner may not go above it."""
    admin_priority: int | None = None
    """The priority that an admin set for another user's task. The owner may not go above it."""
    start_at: int | None = None
    """The task joins the queue no earlier than this."""
    executor: str | None = None
    """If set, `max_running` limits the tasks of all the jobs of this executor together."""
    requeue_on: tuple[str, ...] = ()
    """The ends after which the task continues: `timeout`, and exit statuses."""
    requeues: int = 0
    """How often the task has continued, by `requeue_on` or at its own or its owner's request."""
    short_runs: int = 0
    """How many of those attempts in a row ended almost at once."""
    cut_short: bool = False
    """Whether an admin has shortened the time limit of another user's task, which then may not continue."""
    mem_up_to_bytes: int = 0
    """A task that runs out of memory is retried with twice as much, up to this."""
    end_by: int | None = None
    """The time of `--deadline`. The task does not start if its time limit would reach past this."""
    notify: tuple[str, ...] = ()
    """The events of `--notify`. The server acts on this and on `notify_email`, and the scheduler does not."""
    notify_email: str | None = None
    prepare_shape: Shape | None = None
    """The amounts that the prepare step holds while it runs, if it has needs of its own."""
    deferred: Shape | None = None
    """While the task is queued for that step, `shape` is the step's and this is the command's."""
    action: bool = False
    """Whether the job is one of a build's many actions, which the audit log does not list one by one."""
    pausable: bool = False
    """Whether the task makes way by being paused. Such a task is `preemptible` too."""

    @property
    def command_shape(self) -> Shape:
        return self.deferred or self.shape

    @property
    def last_start(self) -> int:
        """The latest time at which an attempt may start."""
        return NEVER if self.end_by is None else self.end_by - (self.limit_ms or 0)

    @property
    def recurs(self) -> bool:
        return self.service or self.cron is not None

    @property
    def claim_ms(self) -> int:
        """The longest time for which an attempt can hold its resources."""
        return NEVER if self.limit_ms is None else self.limit_ms + self.grace_ms


class Outcome(Struct, frozen=True, omit_defaults=True):
    """How an attempt or a task ended. There is no reason after a success."""

    ended_at: int
    reason: Reason | None = None
    exit_code: int | None = None
    detail: str | None = None
    peak_mem_bytes: int | None = None
    cpu_ms: int | None = None
    stdout_bytes: int | None = None
    stderr_bytes: int | None = None
    outputs: str | None = None
    """The digest of the tree of files that were collected."""
    folder: str | None = None
    """The attempt's private folder, if the worker has kept it."""


class TaskRange(Struct, eq=False, gc=False):
    """Neighbouring tasks of one job, [first, end), that are alike in every way.

    An array begins as one task range. A task is split off the front when it starts, so `first` advances
    through the array, while (job, end) identifies the range for its whole life.
    """

    job: int
    first: int
    end: int
    spec: SchedulingSpec
    state: State = State.WAITING
    queued_at: int = 0
    wake_at: int | None = None
    """For waiting tasks, when they may be queued. For queued tasks, when their queue timeout runs out."""
    held: bool = False
    unmet: int = 0
    """One bit for each of the job's dependencies that these tasks still wait for."""
    attempts: int = 0
    failures: int = 0
    losses: int = 0
    outcome: Outcome | None = None
    verdict: Outcome | None = None
    """How the task's attempt ended, kept while the task waits for the other ranks of its job."""
    identity: str | None = None
    """The key under which the task's result may be reused. It is set once the inputs are known."""
    source: TaskKey | None = None
    """The identical task whose attempts count as this task's."""
    in_lane: bool = False
    """Whether the range is in a lane of the queue. This is not stored; see `dibs.core.queue.queue`."""

    def __lt__(self, other: "TaskRange") -> bool:
        return self.job < other.job if self.job != other.job else self.end < other.end

    @property
    def size(self) -> int:
        return self.end - self.first

    @property
    def delayed(self) -> bool:
        """Whether the tasks wait for the time of their `--at`."""
        return self.wake_at is not None and self.wake_at == self.spec.start_at and self.state is State.WAITING


class Dependency(NamedTuple):
    """A job that another waits for, or one task of that job."""

    kind: After
    upstream: int
    position: int | None = None


class UpstreamOutcome(Struct, frozen=True):
    """The ended part of a job that others depend on. The core forgets ended tasks, so events carry this."""

    succeeded: bool | None = None
    """Whether the job succeeded, or None while the job as a whole has not ended."""
    task_ranges: Sequence[tuple[int, int, bool]] = ()
    """The first position, end and success of each ended task range. Only `after_each` needs these."""
    tasks: Mapping[int, bool] = {}
    """By position, whether each ended task that is waited for by itself succeeded."""


class JobRecord(Struct, eq=False, gc=False):
    """A job's dependencies, its count of tasks in each state, and its task ranges that have not ended."""

    id: int
    kept: TaskRange | list[TaskRange]
    """The live task ranges; read them through `task_ranges`.

    A single range is kept without a list, which would be a fifth of a queued job's memory.
    """
    after: tuple[Dependency, ...] = ()
    started_at: int | None = None
    ended_at: int | None = None
    waiting: int = 0
    queued: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    preparing: int = 0

    @property
    def counts(self) -> dict[State, int]:
        return {state: getattr(self, state) for state in _STATES}

    @property
    def size(self) -> int:
        live = self.waiting + self.queued + self.preparing + self.running
        return live + self.succeeded + self.failed + self.cancelled

    @property
    def task_ranges(self) -> Sequence[TaskRange]:
        return self.kept if isinstance(self.kept, list) else (self.kept,)

    def insert(self, index: int, task_range: TaskRange) -> None:
        if not isinstance(self.kept, list):
            self.kept = [self.kept]
        self.kept.insert(index, task_range)

    def remove(self, index: int) -> None:
        if isinstance(self.kept, list):
            del self.kept[index]
        else:
            self.kept = []


class Attempt(Struct, eq=False, gc=False):
    """One try at a task. `started_at` is None while the attempt waits in a worker's prefetch window."""

    job: int
    position: int
    number: int
    worker: str
    grant: Amounts
    started_at: int | None = None
    lender: int | None = None
    """The job whose earmarked capacity this attempt uses, which is allowed because that job can preempt
    it.
    """
    claim: int | None = None
    """The lease or booking whose capacity this attempt uses."""
    yields: bool = False
    """Whether the attempt is stopped when a booking needs its capacity."""
    stop: Reason | None = None
    stop_at: int | None = None
    staged_at: int | None = None
    """When the attempt was sent to a worker to prepare."""
    heir: TaskKey | None = None
    """The identical task that took this attempt over when the attempt's own task was cancelled."""
    outcome: Outcome | None = None
    grace_ms: int | None = None
    """The time from `stop_at` until the attempt is killed, if that is less than its job's grace period."""
    group: str | None = None
    """The group whose quota and share the attempt counts against."""
    pauses: PauseHistory | None = None

    @property
    def key(self) -> AttemptKey:
        return (self.job, self.position, self.number)

    def charged_until(self, now: int) -> int:
        """Returns the time from which the attempt has held its grant without paying. A pause pays up."""
        if self.pauses:
            for pause in filter(None, (self.pauses.current, *self.pauses.past[-1:])):
                if pause.freed_at is not None:
                    return min(now, pause.retaken_at or now)
        return now if self.started_at is None else self.started_at


class Claim(Struct, eq=False, omit_defaults=True):
    """A lease, booking or downtime: amounts on one worker, or of the site's pools, over [start, end)."""

    id: int
    kind: Kind
    user: str
    shape: Shape
    state: ClaimState
    created_at: int
    worker: str | None = None
    grant: Amounts = ()
    start: int = 0
    end: int = 0
    priority: int = 0
    name: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    series: int | None = None
    """The id of the first of the bookings that were made together."""
    step: bool = False
    """Whether this is for one step of a workflow or one detached job, and so is released when that ends."""
    ttl_ms: int = 0
    expires_at: int = 0
    fill: bool = False
    yields: bool = False
    holds_capacity: bool = field(default=False, name="holds_room")
    """True from when the claim opens until it has ended and the last process inside it has gone."""
    ended_at: int | None = None
    note: str | None = None
    lent: bool = False
    """Whether a peer made this claim. Only that peer can change a booking's time."""
    joint: str | None = None
    """The id of the multi-site booking that this claim is a part of."""
    site: str | None = None
    """The peer that provides the capacity.

    `worker` then names a proxy worker, which has this claim's `devices` and `worker_labels`.
    """
    devices: tuple[Device, ...] = ()
    worker_labels: dict[str, str] | None = None
    """A booking that was stored by version 0.1.0 has these in `labels`."""
    group: str | None = None
    """The group whose quota and share the claim counts against."""
    reason: Reason | None = None
    """`idle` for a lease that was ended because its GPUs were idle."""
    held_for: tuple[int, ...] = ()
    """The bookings of the workflow steps for which this one holds site resources. It ends with the last."""
    limit_ms: int | None = None
    """The time limit of the shell that a lease is for. The lease lasts only a little longer."""

    @property
    def counts(self) -> bool:
        """Whether the claim counts towards its user's quota and fair share at this site."""
        return self.kind is not Kind.DOWNTIME and self.site is None

    @property
    def recurs(self) -> bool:
        """Whether the claim is one occurrence of a recurring booking."""
        return self.series is not None and not (self.step or self.joint)

    @property
    def awaits_its_series(self) -> bool:
        """Whether the claim is held until the rest of a large series or workflow at this site is held too."""
        return (
            self.state is ClaimState.TENTATIVE and self.series is not None and not (self.lent or self.joint)
        )


SITE_POOLS = "(site)"
"""Stands in for the worker of a booking that holds only site resources. No real worker has such a name."""


def proxy_name(site: str, worker: str, claim: int) -> str:
    """Names the proxy worker that represents one claim at a peer. No real worker's name has a slash."""
    return f"{site}/{worker}#{claim}"


def is_proxy(worker: str) -> bool:
    return "/" in worker


def display_name(worker: str) -> str:
    """A worker's name as users see it."""
    return worker.partition("#")[0]


class WorkerInfo(Struct, frozen=True):
    """A worker's resources, labels and restrictions."""

    name: str
    total: Amounts
    devices: tuple[Device, ...] = ()
    incarnation: str = ""
    """An id that changes when the worker may have forgotten attempts that it began, as after a reboot."""
    labels: dict[str, str] = field(default_factory=dict)
    users: tuple[str, ...] | None = None
    """The only users whose jobs the worker can run, or None if it takes everyone's."""
    attached: tuple[str, ...] = ()
    """The users who have given permission to run their jobs under their own accounts."""
    address: str = ""
    """The address at which other workers reach this one."""
    workspaces: dict[str, str] = field(default_factory=dict)
    """The folder that holds leases' workspaces, by user. The empty name gives the folder for all others."""
    swap_bytes: int = 0
    prepare_slots: int = 4
    kinds: tuple[str, ...] | None = None
    """The only kinds of job that the worker accepts, or None for all."""
    drained: bool = False
    """Whether the worker is drained. The server sets this and `lost`; the worker does not report them."""
    lost: bool = False
    drained_by: str | None = None
    """The admin who drained the worker. The server sets this and `drain_reason` too."""
    drain_reason: str | None = None
    gpu_faults: dict[str, str] = field(default_factory=dict)
    """By GPU, the fault that the audit log has last recorded. The server sets this."""
    own_accounts: tuple[str, ...] | None = ()
    """The users whose jobs no other user's job can act as, or None for all. A worker of 0.1.0 names none."""
    pauses: bool = False
    """Whether the worker can pause attempts that have no GPUs. A worker of 0.1.0 cannot."""
    pauses_gpus: bool = False
    """Whether it can also move the memory of an attempt's GPUs to RAM and back."""
    removed: bool = False
    """Whether the worker was removed, and stays only until its bookings have moved. The server sets this."""

    @property
    def drain_note(self) -> str:
        """Says who drained the worker and why, as in `drained by ada: a new disk`."""
        return attributed("drained", self.drained_by, self.drain_reason) if self.drained_by else "drained"


class Quota(Struct, frozen=True, omit_defaults=True):
    """What an admin has set for a user, for a group, or as the default. What is not set is inherited."""

    most: Amounts = ()
    """The most of each resource that may be held at once. NEVER lifts the default's limit."""
    weight: float | None = None
    max_priority: int | None = None
    time_limits: tuple[tuple[str, int], ...] = ()
    """Milliseconds, by the name of the setting that each overrides. NEVER lifts the setting."""


class Group(Struct, frozen=True, omit_defaults=True):
    """Users who have a fair share, a quota and a guarantee in common."""

    name: str
    members: tuple[str, ...] = ()
    quota: Quota = Quota()
    guarantee: Amounts = ()
    """The capacity that the group can always get back from others."""


GROUP_ACCOUNT = "@"
"""A group's use is stored like a user's, under its name with this prefix, which no user's name can have."""


class UserUsage(Struct, eq=False, gc=False):
    """One user's quota and use."""

    user: str
    quota: Quota = Quota()
    usage_ms: float = 0.0
    """The user's dominant share of the site, summed over time and decayed, as of `usage_at`."""
    usage_at: int = 0
    used_fractions: tuple[float, ...] = ()
    """The fraction of its time limit that each of the user's last two runs took."""
    cpu_s: float = 0.0
    gpu_s: float = 0.0


class Snapshot(Struct):
    """All the state that has not ended, which a server reads when it starts."""

    jobs: list[JobRecord] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    machines: list[WorkerInfo] = field(default_factory=list)
    accounts: list[UserUsage] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    default_quota: Quota = Quota()
    endings: dict[int, UpstreamOutcome] = field(default_factory=dict)
    """The jobs that have ended, and whose outcomes some of their dependents have yet to learn."""


class Changes(Struct):
    """The records that an event changed. A record that maps to None is deleted."""

    jobs: dict[int, JobRecord] = field(default_factory=dict)
    task_ranges: dict[tuple[int, int], TaskRange] = field(default_factory=dict)
    attempts: dict[AttemptKey, Attempt | None] = field(default_factory=dict)
    machines: dict[str, WorkerInfo | None] = field(default_factory=dict)
    accounts: dict[str, UserUsage] = field(default_factory=dict)
    charges: list[Charge] = field(default_factory=list)
    claims: dict[int, Claim] = field(default_factory=dict)
    allocations: dict[str, Allocation | None] = field(default_factory=dict)
    notices: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of a user and a notice to show to that user."""
    audit: list[AuditEntry] = field(default_factory=list)
    """What the scheduler did by itself to users' jobs and claims, for the audit log."""
    groups: dict[str, Group | None] = field(default_factory=dict)
    default_quota: Quota | None = None
    amended: list[TaskRange] = field(default_factory=list)
    """Task ranges of which only `spec` and `queued_at` need be stored, which is much quicker."""

    def absorb(self, later: "Changes") -> None:
        self.jobs.update(later.jobs)
        self.task_ranges.update(later.task_ranges)
        self.amended += later.amended
        self.attempts.update(later.attempts)
        self.machines.update(later.machines)
        self.accounts.update(later.accounts)
        self.charges += later.charges
        self.claims.update(later.claims)
        self.allocations.update(later.allocations)
        self.notices += later.notices
        self.audit += later.audit
        self.groups.update(later.groups)
        self.default_quota = later.default_quota or self.default_quota
