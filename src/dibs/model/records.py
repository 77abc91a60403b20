"""The facts that the core decides on and the store keeps.

Tasks are known by their position in their job, from 0. The index that users see is the server's affair.
"""

from collections.abc import Sequence

from msgspec import Struct, field

from dibs.model.providers import Allocation
from dibs.model.resources import Amounts, Device, Shape
from dibs.model.states import After, ClaimState, Kind, Reason, State
from dibs.model.text.timestamps import NEVER

TaskKey = tuple[int, int]
"""Job id and position."""
AttemptKey = tuple[int, int, int]
"""Job id, position and attempt number."""
_STATES = tuple(State)


class SchedulingSpec(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """Everything about a task that scheduling may know. Equal terms are held and stored once."""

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
    """The lease or booking that it runs inside."""
    least_gap_ms: int = 0
    """Having no limit, it may start in a gap before a booking, if the gap is longer than this."""
    lease: bool = False
    """These are the terms of a lease that waits among the tasks."""
    nodes: int = 1
    """Above 1, the job's tasks are ranks: they start together on as many workers, and end as one."""
    each_worker: bool = False
    """The job has a task for each worker that could run it, tied to that worker."""
    keepalive_ms: int | None = None
    """The job is cancelled if its client is silent for this long."""
    prepares: bool = False
    """Each task prepares on a worker, and only then competes for that worker's room."""
    inputs: tuple[tuple[int, int], ...] = ()
    """A mark and a size for its largest inputs. The mark of another job's outputs is minus its id."""
    cache: bool = False

    @property
    def recurs(self) -> bool:
        return self.service or self.cron is not None

    @property
    def claim_ms(self) -> int:
        """The longest that a run can hold its room."""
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
    """The private folder, if its worker has kept it."""


class TaskRange(Struct, eq=False, gc=False):
    """Neighbouring tasks of one job, [first, end), that are alike in every way.

    An array begins as one span. A task is split off its front when it starts, so `first` is the array's
    cursor and (job, end) names a span for good.
    """

    job: int
    first: int
    end: int
    spec: SchedulingSpec
    state: State = State.WAITING
    queued_at: int = 0
    wake_at: int | None = None
    """While waiting, when it may be queued. While queued, when its queue timeout runs out."""
    held: bool = False
    unmet: int = 0
    """One bit for each of the job's dependencies that these tasks still wait for."""
    attempts: int = 0
    failures: int = 0
    losses: int = 0
    outcome: Outcome | None = None
    verdict: Outcome | None = None
    """How its attempt ended, while it waits for the other ranks of its job."""
    identity: str | None = None
    """Of a task that may be reused, once its inputs are known."""
    source: TaskKey | None = None
    """The identical task whose attempts stand for this one's."""
    in_lane: bool = False
    """Not stored: see `dibs.core.queue.queue`."""

    def __lt__(self, other: "TaskRange") -> bool:
        return self.job < other.job if self.job != other.job else self.end < other.end

    @property
    def size(self) -> int:
        return self.end - self.first


class JobRecord(Struct, eq=False, gc=False):
    """A job's dependencies, its count of tasks in each state, and the spans that have not ended."""

    id: int
    kept: TaskRange | list[TaskRange]
    """Read it as `spans`. A lone span needs no list, which would be a fifth of a queued job's memory."""
    after: tuple[tuple[After, int], ...] = ()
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
    """One try at a task. It has no start while it sits in a worker's window."""

    job: int
    position: int
    number: int
    worker: str
    grant: Amounts
    started_at: int | None = None
    lender: int | None = None
    """The job whose earmarked room it was let into, only because that job can preempt it."""
    claim: int | None = None
    """The lease or booking whose room it has."""
    yields: bool = False
    """It is stopped when a booking needs its room."""
    stop: Reason | None = None
    stop_at: int | None = None
    staged_at: int | None = None
    """When it was sent to prepare."""
    heir: TaskKey | None = None
    """The identical task that has taken it over, its own having been cancelled."""
    outcome: Outcome | None = None

    @property
    def key(self) -> AttemptKey:
        return (self.job, self.position, self.number)


class Claim(Struct, eq=False, omit_defaults=True):
    """A lease, booking or downtime: amounts on one worker over [start, end)."""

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
    """The first of the bookings that were made together."""
    step: bool = False
    """It was booked for one step of a workflow, and is released when that has ended."""
    ttl_ms: int = 0
    expires_at: int = 0
    fill: bool = False
    yields: bool = False
    holds_capacity: bool = field(default=False, name="holds_room")
    """From when it opens until, after its end, the last process inside it has gone."""
    ended_at: int | None = None
    note: str | None = None
    lent: bool = False
    """It is a peer's, which alone can change its time."""
    joint: str | None = None
    """The booking across sites that it is a part of."""
    site: str | None = None
    """The peer that has its room. Its `worker` is then an annex, which has these `devices` and its labels."""
    devices: tuple[Device, ...] = ()

    @property
    def counts(self) -> bool:
        """Towards its user's quota and share of this site."""
        return self.kind is not Kind.DOWNTIME and self.site is None


def proxy_name(site: str, worker: str, claim: int) -> str:
    """An annex stands in for the room of one booking at a peer. No real worker's name has a slash."""
    return f"{site}/{worker}#{claim}"


def is_proxy(worker: str) -> bool:
    return "/" in worker


def display_name(worker: str) -> str:
    """A worker's name as users see it."""
    return worker.partition("#")[0]


class WorkerInfo(Struct, frozen=True):
    """What a worker has."""

    name: str
    total: Amounts
    devices: tuple[Device, ...] = ()
    incarnation: str = ""
    """Changes when the worker may have forgotten attempts that it began, as after a reboot."""
    labels: dict[str, str] = field(default_factory=dict)
    users: tuple[str, ...] | None = None
    """The only people whose jobs it can run. None if it takes anyone's."""
    attached: tuple[str, ...] = ()
    """Those whose jobs run under their own accounts, by their own leave."""
    address: str = ""
    """Where other workers reach it."""
    workspaces: dict[str, str] = field(default_factory=dict)
    """The folder that holds leases' workspaces, by user. That of everyone else is under the empty name."""
    swap_bytes: int = 0
    prepare_slots: int = 4
    kinds: tuple[str, ...] | None = None
    """The only kinds of job that it accepts."""
    drained: bool = False
    """Like `lost`, set by the site and not by the worker."""
    lost: bool = False


class Quota(Struct, frozen=True, omit_defaults=True):
    most: Amounts = ()
    weight: float = 1.0
    max_priority: int = 0


class UserUsage(Struct, eq=False, gc=False):
    """One user's quota and use."""

    user: str
    quota: Quota = Quota()
    usage_ms: float = 0.0
    """The user's dominant share of the site, summed over time and decayed, as of `usage_at`."""
    usage_at: int = 0
    used_fractions: tuple[float, ...] = ()
    """How much of its time limit each of the user's last two runs took."""
    cpu_s: float = 0.0
    gpu_s: float = 0.0


class Snapshot(Struct):
    """All that has not ended: what a restart reads."""

    jobs: list[JobRecord] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    machines: list[WorkerInfo] = field(default_factory=list)
    accounts: list[UserUsage] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)


class Changes(Struct):
    """The records that an event touched. An attempt or a machine of None is forgotten."""

    jobs: dict[int, JobRecord] = field(default_factory=dict)
    task_ranges: dict[tuple[int, int], TaskRange] = field(default_factory=dict)
    attempts: dict[AttemptKey, Attempt | None] = field(default_factory=dict)
    machines: dict[str, WorkerInfo | None] = field(default_factory=dict)
    accounts: dict[str, UserUsage] = field(default_factory=dict)
    claims: dict[int, Claim] = field(default_factory=dict)
    allocations: dict[str, Allocation | None] = field(default_factory=dict)
    notices: list[tuple[str, str]] = field(default_factory=list)
    """Users, and what each is to be told."""

    def absorb(self, later: "Changes") -> None:
        self.jobs.update(later.jobs)
        self.task_ranges.update(later.task_ranges)
        self.attempts.update(later.attempts)
        self.machines.update(later.machines)
        self.accounts.update(later.accounts)
        self.claims.update(later.claims)
        self.allocations.update(later.allocations)
        self.notices += later.notices
