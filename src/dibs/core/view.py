"""The interface for reading the scheduler. The server knows the core only by this, `Scheduler` and events.

Nothing here changes what the scheduler will decide: to change it, apply an event. An answer holds only
until the next event, so ask again after an `await`.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from dibs.core.autoscale import allocations, sizing
from dibs.core.autoscale.allocations import AllocationReview, updated_allocation
from dibs.core.claims.offers import Offer
from dibs.core.claims.planner import Planner, SlotSearch
from dibs.core.claims.resizing import jobs_left_out
from dibs.core.events import PauseJob, Requeue, ResumeJob, Submit, Target
from dibs.core.explain.answer import Why
from dibs.core.explain.explain import explain
from dibs.core.placement.selector_scores import SelectorRound
from dibs.core.readonly import QueueHead, Run, UserShare, Worker, WorkerEarmark
from dibs.core.scheduler import Scheduler
from dibs.core.workers.capacity import exceeded
from dibs.model.policy import Policy, QueueLimits, SelectorQuestion
from dibs.model.providers import Allocation, Listed, Portion, Provider
from dibs.model.records import Claim, Group, JobRecord, Quota, SchedulingSpec, Snapshot, TaskRange
from dibs.model.resources import Amounts, Shape
from dibs.model.states import State

__all__ = [
    "AllocationReview",
    "Offer",
    "Planner",
    "QueueHead",
    "Run",
    "SchedulerView",
    "SelectorRound",
    "SlotSearch",
    "UserShare",
    "Why",
    "Worker",
    "WorkerEarmark",
    "updated_allocation",
]


class SchedulerView:
    """Answers the server's questions about workers, jobs, the queue, claims, users and providers."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._core = scheduler

    @classmethod
    def of_peer(
        cls,
        now: int,
        snapshot: Snapshot,
        charged: Iterable[Claim],
        online: Collection[str],
        pools: Amounts = (),
    ) -> "SchedulerView":
        """Builds a view of another site from its calendar, so that bookings are planned as it would plan.

        `charged` is what counts against this site's quota there, on workers that it cannot see.
        """
        core = Scheduler(now, Policy(pools=pools), QueueLimits(), snapshot)
        for claim in charged:
            core.shares.add_booking(claim)
        for name, worker in core.fleet.workers.items():
            worker.online = name in online
        return cls(core)

    # Workers

    @property
    def workers(self) -> Mapping[str, Worker]:
        return self._core.fleet.workers

    def worker(self, name: str) -> Worker:
        """Gives a worker by a name that a user typed, or raises NotFoundError with the nearest name."""
        return self._core.worker(name)

    @property
    def proxies(self) -> Mapping[str, Worker]:
        """The proxy workers, each of which stands for one booking or lease at another site."""
        return self._core.claims.proxies

    @property
    def total(self) -> Mapping[str, int]:
        """The sum of each resource over all workers, online or not."""
        return self._core.fleet.total

    @property
    def pools(self) -> Worker:
        """The resources that belong to the whole site, with all that holds or has booked a part of them."""
        return self._core.fleet.pools

    @property
    def pools_free(self) -> Mapping[str, int]:
        return self.pools.free

    def could_hold(self, shape: Shape) -> bool:
        """Whether any known worker, online or not, could hold the shape if it were empty."""
        return bool(self._core.fleet.least_grant(shape))

    def could_run(self, name: str, spec: SchedulingSpec) -> bool:
        """Whether that worker is online, and such a task would fit it if it were empty."""
        worker = self._core.fleet.workers.get(name)
        return worker is not None and worker.online and worker.could_hold(spec.shape) is not None

    def selector_queue(self, selector: str) -> dict[SelectorQuestion, int]:
        """Gives the questions of the queued tasks that a selector decides for, each with one of its jobs."""
        return self._core.selection.queued(selector)

    def selector_round(self, selector: str, changed: Collection[str]) -> SelectorRound | None:
        """Says what to ask a selector, given the workers whose state has changed, or None for nothing."""
        return self._core.selection.next_round(selector, changed)

    def selector_trouble(self, selector: str) -> str | None:
        return self._core.selection.answers[selector].trouble

    # Jobs

    @property
    def jobs(self) -> Mapping[int, JobRecord]:
        """The jobs that have not ended."""
        return self._core.tasks.jobs

    def task_ranges(self, target: Target) -> Sequence[TaskRange]:
        """Gives the task ranges that the target touches and that have not ended."""
        return self._core.tasks.find(target)

    def run_of(self, task_range: TaskRange) -> Run | None:
        """Gives the task's attempt, if a worker is running, preparing or prefetching it."""
        return self._core.runs.by_range.get(task_range)

    def is_prefetched(self, task_range: TaskRange) -> bool:
        """Whether the task has been sent to a worker's prefetch window, and has not started."""
        run = self._core.runs.by_range.get(task_range)
        return run is not None and run.key in run.worker.window

    @property
    def is_passing_on(self) -> bool:
        """Whether the end of a job or claim has yet to reach some of the tasks that waited for it."""
        return self._core.is_passing_on

    @property
    def is_moving_bookings(self) -> bool:
        """Whether bookings have yet to move off a worker that has gone. Each `Tick` moves some."""
        return self._core.is_moving_bookings

    def recalling(self, jobs: Iterable[int]) -> bool:
        """Whether a worker has yet to give back a prefetched task of these jobs."""
        return self._core.prefetch.recalling(jobs)

    def must_yield_at(self, task_range: TaskRange) -> int | None:
        """Gives the time at which a lease or booking will stop the task, if that is before its own limit."""
        run = self._core.runs.by_range.get(task_range)
        return run.deadline if run and run.deadline < run.own_end(task_range.spec) else None

    def pausable_charge(self, task: Target | None) -> float:
        """Gives the part of a pausable task's grant that counts in fair share, or else the site's rate."""
        runs = filter(None, map(self._core.runs.by_range.get, self.task_ranges(task) if task else ()))
        unable = any(run.task_range.state is State.RUNNING and not run.supports_pause for run in runs)
        return 1.0 if unable else self._core.policy.pausable_charge

    def output_stall(self, target: Target) -> str | None:
        """Says why a running task of the target is paused, if its worker cannot store its output."""
        fleet = self._core.fleet
        for name, stalls in fleet.stalled.items():
            for key, cause in stalls if name in fleet.workers else ():
                run = fleet.workers[name].attempt(key)
                if (
                    run
                    and run.task_range.job == target.job
                    and target.position in (None, run.task_range.first)
                ):
                    return f"it waits, because {name} cannot store its output: {cause}"
        return None

    @property
    def idle_holders(self) -> dict[int, str]:
        """The jobs and leases that have been warned of their idle GPUs, each with a sentence for `why`."""
        return {one.job: one.explained(self._core.context.now) for one in self._core.idle_gpus.warned}

    @property
    def awaiting_cache_key(self) -> Collection[TaskRange]:
        """The tasks with `--cache` that wait only for an `Identified` event."""
        return self._core.tasks.unidentified.keys()

    # The queue

    @property
    def backlog(self) -> int:
        """The number of tasks that are waiting or queued."""
        return self._core.tasks.backlog

    def queue_heads(self, to_prepare: bool = False) -> Iterator[QueueHead]:
        """Yields the lanes that wait to run, or those that wait to prepare, in their order."""
        return (self._core.prepare_placement.ranking if to_prepare else self._core.ranking).heads()

    def is_head(self, task_range: TaskRange) -> bool:
        """Whether a task range that is in a lane is the first there."""
        return self._core.tasks.queue_of(task_range.spec).lanes[task_range.spec].head is task_range

    def oldest_queued_at(self) -> int | None:
        lanes = (*self._core.queue.lanes.values(), *self._core.tasks.unprepared.lanes.values())
        return min((lane.head.queued_at for lane in lanes if lane.heap), default=None)

    def queued_by_user(self) -> Counter[str]:
        """Counts each user's queued tasks, with those that `--max-running` keeps out of their lanes."""
        tasks, queued = self._core.tasks, Counter[str]()
        for queue in (self._core.queue, tasks.unprepared, *tasks.claim_queues.values()):
            for lane in queue.lanes.values():
                queued[lane.spec.user] += lane.tasks
        for task_range in tasks.parked():
            queued[task_range.spec.user] += task_range.size
        return queued

    def earmarks(self, worker: str | None = None) -> Sequence[WorkerEarmark]:
        """Lists the earmarks on one worker, or on all."""
        earmarks = self._core.earmarks
        if worker is None:
            return [earmark for held in earmarks.values() for earmark in held]
        return earmarks.get(self._core.fleet.workers[worker], ())

    def why(
        self, task_range: TaskRange, now: int, offset: int = 0, briefly: bool = False, admin: bool = False
    ) -> Why:
        """Says why the task at an offset in the range has not started. `briefly` skips the costly parts."""
        return explain(self._core, task_range, now, offset, briefly, admin)

    # Leases, bookings and downtime

    @property
    def claims(self) -> Mapping[int, Claim]:
        """The claims that have not ended, or that still hold capacity."""
        return self._core.claims.live

    def confines(self, claim: int) -> bool:
        """Whether the jobs of a claim run in its capacity. Those of a pool booking may use any worker."""
        return self.claims[claim].shape.needs_worker if claim in self.claims else bool(claim)

    def tentative_bookings(self) -> list[Claim]:
        return [self.claims[claim] for claim in self._core.claims.tentative]

    def end_of(self, claim: Claim) -> int:
        """Gives the time at which the claim must end, which a booking can bring forward for a lease."""
        return self._core.claims.end_of(claim)

    def worker_of(self, claim: Claim) -> Worker:
        return self._core.claims.worker_of(claim)

    def jobs_meant_for(self, claim: int) -> Iterator[int]:
        """Yields the live jobs that were submitted to the claim. The ids are read at once, by the call."""
        return (job for job, _ in groupby(sorted(self._core.tasks.by_claim.jobs(claim))))

    def jobs_left_out(self, resized: Claim) -> list[int]:
        """Lists the jobs in a booking that would not fit in it, if it had this worker and grant."""
        claims = self._core.claims
        smaller = claims.worker_of(resized).part(resized.grant)
        return jobs_left_out(smaller, claims.open.get(resized.id), resized.id, self._core.tasks.by_claim)

    def jobs_delayed_past(self, booking: Claim) -> list[int]:
        """Lists the jobs in a booking that `--at` delays until this end of it, or longer."""
        if booking.id not in self.claims:
            return []
        index = self._core.tasks.by_claim
        return sorted(index.jobs(booking.id, lambda spec: (spec.start_at or 0) >= booking.end))

    def name_holders(self, ids: list[int]) -> str:
        """Names jobs and claims for a message, as in `job 3 and booking 5`."""
        return self._core.claims.named(ids)

    def offers(self, lease: Claim, now: int) -> list[Offer]:
        """Lists where the lease could be granted now, best first."""
        return self._core.leases.offers(lease, now)

    def lease_excess(self, lease: Claim, until: int) -> str | None:
        """Says which limit, lowered since an open lease was taken, it would exceed by lasting until then."""
        return self._core.leases.excess(lease, until)

    def planner(self, now: int) -> Planner:
        """Makes a planner, which finds slots for the bookings of one request."""
        return self._core.planner(now)

    # Users

    @property
    def users(self) -> Collection[str]:
        """The users who have a quota or have been ranked."""
        return self._core.shares.keys()

    def effective_group(self, user: str, chosen: str | None) -> str | None:
        """Gives the group that work counts against now, which may differ from the one chosen for it."""
        return self._core.shares.group_of(user, chosen)

    def share(self, user: str) -> UserShare:
        return self._core.shares[user]

    def quota(self, user: str | None) -> Quota:
        """Gives what has been set for this user alone, or with None the default quota."""
        return self._core.shares.default if user is None else self._core.shares.quota(user)

    def within_quota(self, user: str, shape: Shape) -> bool:
        """Whether the user's quota would allow the shape if they held nothing else."""
        return not any(exceeded(share.most, shape.least) for share in self._core.shares.limiting(user, None))

    def max_priority(self, user: str) -> int:
        return self._core.shares.max_priority(user, None)

    def time_limit(self, name: str, user: str) -> int:
        """Gives one of the `TIME_LIMITS` as it applies to the user, or NEVER."""
        return self._core.shares.time_limit(name, user, None)[0]

    @property
    def groups(self) -> Mapping[str, Group]:
        return self._core.shares.groups

    def group_share(self, name: str) -> UserShare:
        return self._core.shares.group_shares[name]

    def groups_of(self, user: str) -> Sequence[str]:
        return self._core.shares.memberships.get(user, ())

    def fair_shares(self, users: Iterable[str]) -> dict[str, float]:
        """Gives the fraction of the site that each of these users is due, if nobody else wants any."""
        members = [
            (user, group) for user in users for group in list[str | None](self.groups_of(user)) or [None]
        ]
        due = dict.fromkeys((user for user, _ in members), 0.0)
        for (user, _), fraction in self._core.shares.divide(members).items():
            due[user] += fraction
        return due

    def choose_group(self, user: str, chosen: str | None) -> str | None:
        """Gives the group that a new request counts against, or raises an error if the choice is wrong."""
        return self._core.user_limits.choose_group(user, chosen)

    def within_limits(
        self, spec: SchedulingSpec, time_given: bool, grace_given: bool
    ) -> tuple[SchedulingSpec, list[str]]:
        """Fits what a job did not ask for to its user's limits. Gives the spec, and notes for the user."""
        inside = self.claims.get(spec.claim or 0)
        if inside and inside.site:
            return spec, []
        return self._core.user_limits.complete(spec, time_given, grace_given, inside)

    # Checks, each of which raises the error that the matching event would

    def check_each_spec(self, event: Submit) -> Iterator[None]:
        return self._core.admission.check_each_spec(event)

    def check_queue_space(self, event: Submit) -> None:
        self._core.admission.check_queue_space(event)

    def check_requeue(self, event: Requeue) -> None:
        self._core.commands.check_requeue(event)

    def check_pause(self, event: PauseJob) -> Sequence[Run]:
        return self._core.pause_requests.check_pause(event)

    def check_resume(self, event: ResumeJob) -> Sequence[Run]:
        return self._core.pause_requests.check_resume(event)

    def check_needs(self, spec: SchedulingSpec) -> None:
        self._core.admission.check_needs(spec)

    def check_times(self, spec: SchedulingSpec) -> None:
        self._core.admission.check_times(spec)

    def check_booking_needs(self, booking: Claim) -> None:
        self._core.admission.check_needs(self._core.claims.spec(booking), may_borrow=False)

    def check_priority(self, user: str, group: str | None, priority: int, admin: bool) -> None:
        self._core.admission.check_priority(user, group, priority, admin)

    def check_queue_limits(self, task_ranges: list[TaskRange]) -> None:
        self._core.admission.check_queue_limits(task_ranges)

    # Borrowed workers

    @property
    def providers(self) -> Mapping[str, Provider]:
        return self._core.providers

    def largest_worker(self, provider: str) -> Worker:
        """Gives the largest worker that the provider could start."""
        return self._core.providers.largest[provider]

    @property
    def allocations(self) -> Mapping[str, Allocation]:
        """The allocations that have not ended, by the name of the worker that each has or is to have."""
        return self._core.fleet.allocations

    def unknown_allocations(self, listing: Sequence[Listed]) -> list[Listed]:
        """Picks from a provider's listing the allocations that the site does not know, and must cancel."""
        return allocations.unknown_allocations(self._core, listing)

    def is_busy(self, worker: str) -> bool:
        """Whether a borrowed worker has work that giving it back would interrupt."""
        return allocations.busy(self._core.fleet.workers[worker])

    def plan_allocations(
        self, review: AllocationReview, now: int
    ) -> tuple[list[Allocation], list[tuple[Provider, Portion]]]:
        """Gives the allocations whose records should change, and the new ones that the queue calls for."""
        plan = sizing.size(self._core, now)
        return list(review.changes(self._core, plan, now)), plan.wanted
