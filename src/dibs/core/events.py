"""What the scheduler can be told, and what it asks for in return."""

from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from dibs.model.protocol.worker_messages import Discard, Limit, Recall, Report, StopAttempt
from dibs.model.providers import Allocation
from dibs.model.records import (
    Attempt,
    Changes,
    Claim,
    JobRecord,
    Outcome,
    Quota,
    SchedulingSpec,
    TaskKey,
    TaskRange,
    WorkerInfo,
)
from dibs.model.resources import Shape


class Target(Struct, frozen=True):
    """A whole job, or one of its tasks."""

    job: int
    position: int | None = None


class UpstreamOutcome(Struct, frozen=True):
    """What is over of a job that others depend on. The core forgets what ends, so it has to be told."""

    succeeded: bool | None = None
    """None while the job as a whole has not ended."""
    task_ranges: Sequence[tuple[int, int, bool]] = ()
    """First, end and success of its ended tasks. Only `after_each` needs these."""


class Submit(Struct):
    """New jobs, taken all or none. Each comes after those it depends on."""

    jobs: list[JobRecord]
    endings: Mapping[int, UpstreamOutcome] = field(default_factory=dict)
    admin: bool = False
    wait_for_worker: frozenset[int] = frozenset()
    places: Mapping[int, str] = field(default_factory=dict)
    """What to call each job in a refusal."""
    preset: frozenset[int] = frozenset()
    """Jobs whose priority is their kind's, which anyone may have."""


class Revive(Struct):
    """Ended tasks that are to run again, with the terms that they shall have."""

    job: JobRecord
    task_ranges: list[TaskRange]
    endings: Mapping[int, UpstreamOutcome] = field(default_factory=dict)


class Cancel(Struct):
    targets: Sequence[Target]
    cause: str | None = None
    """Why, if nobody asked for these very jobs to be cancelled."""


class Hold(Struct):
    targets: Sequence[Target]
    held: bool = True


class Requeue(Struct):
    targets: Sequence[Target]
    admin: bool = False


class UpdateJob(Struct):
    target: Target
    priority: int | None = None
    limit_ms: int | None = None
    extra_ms: int | None = None
    admin: bool = False
    claim: int | None = None


class TakeLease(Struct):
    lease: Claim
    wait: bool = False
    admin: bool = False


class Renew(Struct):
    lease: int
    ttl_ms: int | None = None


class Book(Struct):
    """Makes a plan of the planner's real. A booking with a known id replaces the one that had it."""

    bookings: list[Claim]
    displaced: Sequence[int] = ()
    """The jobs and claims that must make way."""
    replaced: Sequence[int] = ()
    """Claims whose room passes to these, with no moment in which it is free."""
    note: str | None = None
    """What their owner is to be told."""


class EndClaims(Struct):
    """Releases leases, or cancels bookings."""

    claims: Sequence[int]
    note: str | None = None
    """Why, if that is not their owner's doing. They then end as displaced."""


class SetQuota(Struct):
    user: str
    quota: Quota
    admin: bool = False


class Joined(Struct):
    """A worker opened a session. The report has everything that it holds."""

    machine: WorkerInfo
    report: Report


class Reported(Struct):
    worker: str
    report: Report


class Left(Struct):
    """A worker's session ended. Its attempts may well go on."""

    worker: str
    stopping: bool = False
    """It said so, and has given up whatever it had prepared."""


class Lost(Struct):
    """A worker has been silent past the timeout, or may speak no more."""

    worker: str


class Drain(Struct):
    worker: str
    drained: bool = True


class Remove(Struct):
    worker: str


class Allocated(Struct):
    """An allocation is new or has changed. With None it has ended, and its worker has been removed."""

    name: str
    allocation: Allocation | None


class ProviderFailed(Struct):
    """A provider refused a request or did not answer, so it is not asked again until a pause has passed."""

    provider: str
    cause: str


class ProviderRecovered(Struct):
    """Ends the pause of each provider that failed with this cause."""

    cause: str


class KeepAlive(Struct):
    targets: Sequence[Target]


class Found(Struct):
    """A task's identity, and the earlier success that has it too, if there is one."""

    job: int
    position: int
    identity: str
    earlier: tuple[TaskKey, Outcome] | None = None
    trouble: str | None = None
    """Why its inputs cannot be known. It then fails."""


class Identified(Struct):
    tasks: Sequence[Found]


class Selected(Struct):
    """What the site's selector makes of some workers for a shape: a score, or None where it refuses."""

    shape: Shape
    scores: Mapping[str, float | None]
    for_ms: int | None = None
    """The selector has failed, and is to be asked again after this long."""
    membership_version: int | None = None
    """The version that the question had, so that a worker which joined meanwhile is still asked about."""


class Tick(Struct):
    """Only time has passed."""

    stalled_ms: int = 0
    """For how much of it the server could hear no renewal."""
    outage: bool = False
    """That was long enough for clients to have given up, so they are given time to come back."""
    frozen_ms: int = 0
    """For how much of it the server could start nothing, which no queue timeout counts."""


Event = (
    TakeLease
    | Renew
    | Book
    | EndClaims
    | Submit
    | Revive
    | Cancel
    | Hold
    | Requeue
    | UpdateJob
    | SetQuota
    | Joined
    | Reported
    | Left
    | Lost
    | Drain
    | Remove
    | Allocated
    | ProviderFailed
    | ProviderRecovered
    | KeepAlive
    | Identified
    | Selected
    | Tick
)


class Dispatch(Struct):
    attempt: Attempt
    spec: SchedulingSpec
    window_ms: int | None = None
    yield_at: int | None = None
    in_lease: bool = False
    prepare_only: bool = False
    ranks: Sequence[WorkerInfo] = ()
    """The workers of a job that runs on several."""


Order = Dispatch | StopAttempt | Limit | Recall | Discard


class Effects(Struct):
    """Store the changes, and only then send each order to the worker named beside it."""

    changes: Changes = field(default_factory=Changes)
    orders: list[tuple[str, Order]] = field(default_factory=list)


class EventContext:
    """The time and the effects of the event being applied, shared by the parts of the core."""

    def __init__(self, now: int) -> None:
        self.begin(now)

    def begin(self, now: int) -> None:
        self.now = now
        self.effects = Effects()
        self.changes = self.effects.changes

    def order(self, worker: str, order: Order) -> None:
        self.effects.orders.append((worker, order))
