"""Defines the events that the scheduler accepts, and the effects that it returns."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct, field

from dibs.model.access.audit import AuditEntry
from dibs.model.policy import SelectorQuestion
from dibs.model.protocol.worker_messages import Discard, Limit, Notice, Recall, Report, SetPaused, StopAttempt
from dibs.model.providers import Allocation
from dibs.model.records import (
    Attempt,
    AttemptKey,
    Changes,
    Claim,
    Group,
    JobRecord,
    Outcome,
    Quota,
    SchedulingSpec,
    TaskKey,
    TaskRange,
    UpstreamOutcome,
    WorkerInfo,
)
from dibs.model.resources import Needs
from dibs.model.text.timestamps import NEVER


class Target(Struct, frozen=True, array_like=True):
    """A whole job, one of its tasks, or a window of its tasks."""

    job: int
    position: int | None = None
    end: int | None = None
    """Makes the target the window [position, end), which is one piece of a change to the whole job."""

    @property
    def window(self) -> tuple[int, int]:
        return (0, NEVER) if self.position is None else (self.position, self.end or self.position + 1)


class Submit(Struct):
    """Submits new jobs, which are accepted all or none. Each is listed after the jobs that it depends on."""

    jobs: list[JobRecord]
    endings: Mapping[int, UpstreamOutcome] = field(default_factory=dict)
    admin: bool = False
    wait_for_worker: frozenset[int] = frozenset()
    places: Mapping[int, str] = field(default_factory=dict)
    """What to call each job in a refusal."""
    preset: frozenset[int] = frozenset()
    """The jobs whose priority comes from their kind. Any user may have such a priority."""
    accepted: bool = False
    """Whether the jobs are a piece of a submission that has been checked."""


class Revive(Struct):
    """Runs ended tasks again, with the scheduling specs that their ranges carry."""

    job: JobRecord
    task_ranges: list[TaskRange]
    """The ranges, in the order of their positions."""
    endings: Mapping[int, UpstreamOutcome] = field(default_factory=dict)
    held: Collection[TaskRange] = ()
    """The ranges that come back held. The others lose any hold that they had."""


class Cancel(Struct):
    targets: Sequence[Target]
    cause: str | None = None
    """Why the jobs are cancelled, if no user asked for these very jobs to be."""
    force: bool = False
    """Whether running tasks are killed at once, with no grace period."""


class Hold(Struct):
    targets: Sequence[Target]
    held: bool = True
    unchanged: Collection[TaskRange] = ()
    """The ranges among the targets that are left as they are."""


class Requeue(Struct):
    targets: Sequence[Target]
    admin: bool = False
    continues: bool = False
    """Whether the tasks or their owner ask. The tasks then go behind those that wait."""
    accepted: bool = False
    """Whether the request has been checked. The tasks that would now be refused are then left alone."""


class PauseJob(Struct):
    """Pauses the running tasks among the targets, until a `ResumeJob`."""

    targets: Sequence[Target]
    by: str
    binding: bool = False
    """Whether an admin is pausing another user's job. The owner may then not resume it."""
    accepted: bool = False
    """Whether the request has been checked. The tasks that would now be refused are then left alone."""


class ResumeJob(Struct):
    """Releases the tasks that a `PauseJob` paused. Each resumes once its CPUs and GPUs are free."""

    targets: Sequence[Target]
    admin: bool = False
    accepted: bool = False


class UpdateJob(Struct):
    """The pieces of a large update store this event, so it may gain fields with defaults and nothing else."""

    target: Target
    priority: int | None = None
    limit_ms: int | None = None
    extra_ms: int | None = None
    admin: bool = False
    claim: int | None = None
    binding: bool = False
    """Whether an admin is changing another user's job. The owner may then not raise the new values."""
    needs: Needs | None = None
    """The needs to replace. Like `start_at`, they apply only to the tasks that are not running."""
    start_at: int | None = None
    wait_for_worker: bool = False


class TakeLease(Struct):
    lease: Claim
    wait: bool = False
    admin: bool = False


class Renew(Struct):
    lease: int
    ttl_ms: int | None = None


class Book(Struct):
    """Enters the bookings that a `Planner` found. A booking with a known id replaces the one that had it."""

    bookings: list[Claim]
    displaced: Sequence[int] = ()
    """The jobs and claims that must make way."""
    replaced: Sequence[int] = ()
    """The claims whose capacity passes to these bookings, with no moment in which it is free."""
    note: str | None = None
    """A notice for the owner of the bookings."""


class EndClaims(Struct):
    """Releases leases, or cancels bookings."""

    claims: Sequence[int]
    note: str | None = None
    """Why the claims end, if their owner did not ask. Bookings are then displaced, and leases expire."""


class SetQuota(Struct):
    """Replaces a user's quota, or with no user the default quota."""

    user: str | None
    quota: Quota
    admin: bool = False


class SetGroup(Struct):
    """Adds or replaces a group. With None the group is removed."""

    name: str
    group: Group | None
    admin: bool = False


class Joined(Struct):
    """A worker opened a session. The report lists everything that the worker holds."""

    machine: WorkerInfo
    report: Report


class Reported(Struct):
    worker: str
    report: Report


class Left(Struct):
    """A worker's session ended. The worker's attempts may well still be running."""

    worker: str
    stopping: bool = False
    """Whether the worker announced that it is stopping, and so has dropped what it had prepared."""


class Lost(Struct):
    """A worker has been silent past the timeout, or has lost its permission to connect."""

    worker: str


class Drain(Struct):
    worker: str
    drained: bool = True
    by: str | None = None
    reason: str | None = None


class Remove(Struct):
    worker: str


class Allocated(Struct):
    """An allocation is new or has changed. None means that it has ended and its worker has been removed."""

    name: str
    allocation: Allocation | None


class ProviderFailed(Struct):
    """A provider refused a request or did not answer, so it is not asked again until a pause has passed."""

    provider: str
    cause: str


class ProviderRecovered(Struct):
    """Ends the pause of each provider that failed with this cause."""

    cause: str


class Detach(Struct):
    """A job no longer needs keepalives. Nor does its `lease` need renewals, and that ends with its jobs."""

    job: int
    lease: int | None = None


class KeepAlive(Struct):
    targets: Sequence[Target]


class Found(Struct):
    """A task's identity, and an earlier success with the same identity, if there is one."""

    job: int
    position: int
    identity: str
    earlier: tuple[TaskKey, Outcome] | None = None
    trouble: str | None = None
    """Why the task's inputs cannot be determined. The task then fails."""


class Identified(Struct):
    tasks: Sequence[Found]


class Selected(Struct):
    """A selector's answers. Without `scores`, it has started or failed, and its old answers are void."""

    selector: str
    takes_state: bool = False
    scores: Mapping[SelectorQuestion, Mapping[str, float | None]] | None = None
    """A score for each worker that was asked about, or None for a worker that the selector refuses."""
    membership_version: int = 0
    """This and `starts` are those of the `SelectorRound`, so that what happened meanwhile is asked about."""
    starts: int = 0
    trouble: str | None = None


class GpusIdle(Struct):
    """Lists every attempt and claim whose GPUs are all known to be idle at this moment."""

    holders: Sequence[tuple[str, AttemptKey, int]]
    """The worker, the key, and for how long the GPUs have been idle. A claim's key is (id, 0, 0)."""


class Tick(Struct):
    """Time has passed, and nothing else has happened."""

    stalled_ms: int = 0
    """For how much of that time the server could receive no renewal or keepalive."""
    outage: bool = False
    """Whether the stall was so long that clients may have given up. They then get time to come back."""
    frozen_ms: int = 0
    """For how much of that time the server could start nothing. Queue timeouts do not count this."""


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
    | PauseJob
    | ResumeJob
    | UpdateJob
    | SetQuota
    | SetGroup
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
    | Detach
    | Identified
    | Selected
    | GpusIdle
    | Tick
)


class Dispatch(Struct):
    """An order to a worker to start, prefetch or prepare an attempt."""

    attempt: Attempt
    spec: SchedulingSpec
    window_ms: int | None = None
    yield_at: int | None = None
    in_lease: bool = False
    prepare_only: bool = False
    runs_step: bool = False
    """With `prepare_only`, whether the order is for a prepare step that holds the attempt's grant."""
    ranks: Sequence[WorkerInfo] = ()
    """The workers of a job that runs on several."""


Order = Dispatch | StopAttempt | SetPaused | Limit | Notice | Recall | Discard


class Effects(Struct):
    """The result of an event. Store the changes, and only then send each order to its worker."""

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

    def audit(self, action: str, subject: int | str, owner: str | None, detail: str | None) -> None:
        """Records what the scheduler did by itself. This replaces an entry just before on that subject."""
        entries = self.changes.audit
        if entries and entries[-1].subject == str(subject):
            entries.pop()
        entries.append(AuditEntry(self.now, None, action, str(subject), owner, detail or ""))
