"""Checks a request before anything changes, and refuses it with the cause and a way out.

A job is refused if its priority is above its user's maximum, if no worker, site pool or quota could ever hold
it, or if the queue is full. A job that merely has to wait is accepted. A rule that refuses a job belongs
here, and a rule that only delays one belongs in `queue/` or `placement/`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from dibs.core.autoscale.providers import Providers
from dibs.core.claims.lifecycle import Claims
from dibs.core.claims.timeline import Timeline, needed_ms, unbooked
from dibs.core.events import EventContext, Submit
from dibs.core.explain.unschedulable import unknown_label, why_unschedulable, without_waiting
from dibs.core.jobs.tasks import Tasks
from dibs.core.jobs.user_limits import UserLimits
from dibs.core.placement.earmarks import Earmarks, usable_capacity
from dibs.core.queue.fair_share import Share, least_left
from dibs.core.queue.guarantees import Guarantees
from dibs.core.queue.shares import Shares
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import exceeded, take, times, within
from dibs.core.workers.fleet import Fleet
from dibs.model.errors import BusyError, InvalidError, NotAllowedError, error_context
from dibs.model.jobs import prepare_needs
from dibs.model.policy import Policy, QueueLimits
from dibs.model.records import Claim, JobRecord, SchedulingSpec, TaskRange, display_name
from dibs.model.resources import DEVICE, MEM, PEAK, Amounts, describe
from dibs.model.states import LIVE_CLAIM, Kind, Reason
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import format_amount, format_duration


class Admission:
    """Raises an error for each submission, lease or update that the scheduler must not accept."""

    def __init__(
        self,
        context: EventContext,
        policy: Policy,
        limits: QueueLimits,
        tasks: Tasks,
        fleet: Fleet,
        shares: Shares,
        earmarks: Earmarks,
        claims: Claims,
        providers: Providers,
        user_limits: UserLimits,
        guarantees: Guarantees,
    ) -> None:
        self._context = context
        self._policy = policy
        self._limits = limits
        self._tasks = tasks
        self._fleet = fleet
        self._shares = shares
        self._earmarks = earmarks
        self._claims = claims
        self._providers = providers
        self._user_limits = user_limits
        self._guarantees = guarantees

    def check_submit(self, submit: Submit) -> None:
        for _ in self.check_each_spec(submit):
            pass
        self.check_queue_space(submit)

    def check_each_spec(self, submit: Submit) -> Iterator[None]:
        """Makes the checks that concern one job alone. It yields wherever its caller may pause."""
        first_alike: dict[tuple[SchedulingSpec, bool, bool], int] = {}
        for one in (job.task_ranges[0] for job in submit.jobs):
            first_alike.setdefault(
                (one.spec, one.job in submit.preset, one.job in submit.wait_for_worker), one.job
            )
        for (spec, preset, wait_for_worker), job in first_alike.items():
            with error_context(submit.places.get(job, "")):
                self.check_priority(spec.user, spec.group, spec.priority, submit.admin or preset)
                self.check_times(spec)
                _check_continuing(spec)
                if spec.pausable and spec.nodes > 1:
                    raise InvalidError(
                        "--pausable and --nodes cannot be used together",
                        "a job on several workers can be --preemptible instead",
                    )
                self._check_deadline(spec)
                self.check_needs(spec, wait_for_worker)
            yield

    def check_queue_space(self, submit: Submit) -> None:
        task_ranges = [job.task_ranges[0] for job in submit.jobs]
        if task_ranges and self._overflow(task_ranges):
            self.check_queue_limits(task_ranges, starting=self._starting(submit.jobs[0]))

    def check_priority(self, user: str, group: str | None, priority: int, admin: bool) -> None:
        if not admin and priority > (most := self._shares.max_priority(user, group)):
            raise NotAllowedError(
                f"{user} may not go above priority {most}", "an admin can allow it with dibs quota set"
            )

    def check_times(self, spec: SchedulingSpec) -> None:
        """Refuses a time limit or grace period above the user's limits. At a peer, its own apply."""
        if not ((claim := self._claims.live.get(spec.claim or 0)) and claim.site):
            self._user_limits.check_job(spec)

    def _check_deadline(self, spec: SchedulingSpec) -> None:
        if spec.end_by is None or spec.last_start >= (earliest := max(self._context.now, spec.start_at or 0)):
            return
        if spec.end_by <= earliest:
            raise InvalidError("--deadline: it comes before the job could start")
        raise InvalidError(
            f"--deadline: it comes {format_duration(spec.end_by - earliest)} after the job's earliest start, "
            f"and the time limit is {format_duration(spec.limit_ms or 0)}",
            "give a later deadline, or a shorter --time",
        )

    def check_time_limit(self, spec: SchedulingSpec) -> None:
        self._user_limits.check_time(spec)

    def check_needs(
        self, spec: SchedulingSpec, wait_for_worker: bool = False, may_borrow: bool = True
    ) -> None:
        """Refuses a spec that no worker, site pool or quota could ever hold."""
        if spec.prepare_shape:
            spec = prepare_needs.unstaged(spec)
            self.check_needs(alone := replace(spec, prepare_shape=None), wait_for_worker, may_borrow)
            with error_context("counting its prepare step"):
                both = replace(alone, shape=prepare_needs.covering(spec))
                self.check_needs(both, wait_for_worker, may_borrow)
            return
        if spec.claim is not None and self._check_inside(spec, spec.claim).shape.needs_worker:
            return
        # A user whom no worker serves yet may still attach to one, so their job is accepted and waits.
        shape = replace(spec.shape, user=None)
        if not wait_for_worker:
            if not (may_borrow and self._providers.can_supply(spec)):
                found = why_unschedulable(replace(spec, shape=shape), self._fleet)
                if (
                    found := self._providers.why_unschedulable(spec, found, self._context.now)
                    if may_borrow
                    else found
                ):
                    if may_borrow:
                        raise InvalidError(f"no worker can run this job: {found[0]}", found[1])
                    raise InvalidError(
                        f"no worker can hold this booking: {found[0]}", without_waiting(found[1])
                    )
            if found := unknown_label(self._providers.unknown(shape.require + shape.prefer), self._fleet):
                raise InvalidError(*found)
        least = times(self._fleet.least_grant(shape) or shape.least, spec.nodes)
        least = self._fleet.pools.undrawn(spec, least) if spec.claim else least
        for name in exceeded(self._fleet.pools.total, least):
            has = format_amount(name, self._fleet.pools.total[name])
            raise InvalidError(f"it needs {describe(name, dict(least)[name])}, and the site has {has}")
        for share in () if spec.preemptible else self._shares.limiting(spec.user, spec.group):
            for name in exceeded(share.most, least):
                hint = ", or use --preemptible to run beyond the quota while nobody else needs the capacity"
                quota = describe(MEM if name == PEAK else name, share.most[name])
                raise InvalidError(
                    f"it needs {describe(name, dict(least)[name])}, and {share.name}'s quota is {quota}",
                    "ask for less" + hint * (may_borrow and not spec.lease),
                )
        if may_borrow and not (wait_for_worker or self._providers):
            self._check_guarantees(spec, least)

    def _check_guarantees(self, spec: SchedulingSpec, least: Amounts) -> None:
        self._guarantees.refresh()
        if not self._guarantees.concern(spec):
            return
        own = self._shares.group_of(spec.user, spec.group)
        others = {name: one for name, one in self._guarantees.promised.items() if name != own}
        for name, needed in least:
            promised = sum(one.get(name, 0) for one in others.values())
            left = max(
                self._fleet.total.get(name, 0) - promised,
                self._guarantees.promised.get(own or "", {}).get(name, 0),
            )
            if promised and needed > left:
                names = ", ".join(f"group {group}" for group, one in others.items() if name in one)
                most = format_duration(self._policy.reclaim_within_ms)
                raise InvalidError(
                    f"it needs {describe(name, needed)}, and the site has only {describe(name, left)} beside "
                    f"what is guaranteed to {names}",
                    "ask for less" if spec.lease else f"ask for less, or use --preemptible or --time {most}",
                )

    def _check_inside(self, spec: SchedulingSpec, claim_id: int) -> Claim:
        """Checks a task against the claim that it was submitted to, and returns that claim."""
        claim = self._claims.live.get(claim_id)
        if claim is None or claim.state not in LIVE_CLAIM or claim.kind is Kind.DOWNTIME:
            raise InvalidError(f"{claim_id} is not a lease or booking that can still run jobs")
        if (spec.nodes > 1 or spec.each_worker) and claim.shape.needs_worker:
            raise InvalidError(
                f"a {claim.kind} is on one worker, so it cannot hold a job with --nodes or --each-worker"
            )
        if claim.site and not claim.shape.needs_worker:
            raise InvalidError(
                f"booking {claim_id} holds resources of {claim.site}, but no worker there to run a job",
                "book them together with --cpu",
            )
        if claim.user != spec.user:
            raise NotAllowedError(f"{claim.kind} {claim_id} belongs to {claim.user}")
        if claim.kind is Kind.BOOKING and (spec.start_at or 0) >= claim.end:
            raise InvalidError(f"booking {claim_id} ends before the time of --at")
        if claim.worker:
            inner = self._claims.worker_of(claim).part(claim.grant)
            shape = replace(spec.shape, amounts=times(spec.shape.amounts, spec.nodes))
            if inner.could_hold(shape) is None:
                has = " and ".join(
                    describe(*pair) for pair in claim.grant if not pair[0].startswith((DEVICE, PEAK))
                )
                raise InvalidError(
                    f"it does not fit in {claim.kind} {claim_id}, which has {has} "
                    f"on {display_name(claim.worker)}",
                    f"a job may ask only for what its {claim.kind} asked for, memory included"
                    if claim.shape.needs_worker
                    else "a job takes all its site resources from its booking",
                )
        return claim

    def check_queue_limits(self, task_ranges: list[TaskRange], starting: int = 0) -> None:
        if cause := self._overflow(task_ranges, starting):
            raise BusyError(f"the queue is full: {cause}", "submit again once some have started")

    def check_new_needs(self, spec: SchedulingSpec, wait_for_worker: bool) -> None:
        _check_continuing(spec)
        self.check_needs(spec, wait_for_worker)

    def check_growth(self, changes: Iterable[tuple[SchedulingSpec, SchedulingSpec, int]]) -> None:
        """Refuses new needs that would overfill the queue. Each change is two specs and a count of tasks."""
        more: Counter[str] = Counter()
        for before, after, tasks in changes:
            more.update(dict(times(after.shape.least, tasks)))
            more.subtract(dict(times(before.shape.least, tasks)))
        if cause := self._excess(more):
            raise BusyError(f"the queue is full: {cause}", "try again once some have started")

    def with_memory(self, spec: SchedulingSpec) -> SchedulingSpec:
        """Gives memory to a spec that asks for none, if a memory quota applies."""
        inside = self._claims.live.get(spec.claim or 0)
        if inside and inside.site:
            return spec
        return replace(spec, shape=self._user_limits.with_memory(spec.shape, spec.user, spec.group, inside))

    def _overflow(self, task_ranges: list[TaskRange], starting: int = 0) -> str | None:
        """Describes the queue limit that these tasks would exceed, or returns None.

        `starting` tasks of the first range would start at once, so they do not count.
        """
        sizes = [task_range.size for task_range in task_ranges]
        sizes[0] -= starting
        if any(sizes) and self._tasks.backlog + sum(sizes) > self._limits.tasks:
            return f"{self._tasks.backlog:,} tasks wait, and max_queued is {self._limits.tasks:,}"
        more: Counter[str] = Counter()
        for task_range, size in zip(task_ranges, sizes, strict=True) if self._limits.amounts else ():
            more.update(dict(times(task_range.spec.shape.least, size)))
        return self._excess(more)

    def _excess(self, more: Counter[str]) -> str | None:
        for name, most in self._limits.amounts:
            waiting = self._tasks.backlog_amounts.get(name, 0)
            if more[name] > 0 and waiting + more[name] > most:
                return f"tasks wait for {describe(name, waiting)}, and the limit is {describe(name, most)}"
        return None

    def _starting(self, job: JobRecord) -> int:
        """Counts the tasks of a new job that would start at once."""
        task_range, earmarks = job.task_ranges[0], self._earmarks
        spec = task_range.spec
        if (spec.start_at or 0) > self._context.now:
            return 0
        if spec.claim is not None:
            inner = self._claims.open.get(spec.claim)
            return int(
                bool(inner and not (job.after or task_range.held) and inner.fit(spec.shape, inner.free))
            )
        if (
            job.after
            or task_range.held
            or spec.cron
            or spec.prepares
            or (earmarks and not self._policy.backfill)
        ):
            return 0
        caps = self._shares.quota_left(spec, self._context.now)
        most, count = min(task_range.size, spec.max_running or task_range.size), 0
        for worker in self._fleet.with_capacity(spec.shape):
            ahead = [e for e in earmarks.get(worker, ()) if e.goes_before(spec.priority)]
            capacity = dict(
                usable_capacity(
                    unbooked(worker, needed_ms(spec), self._context.now), ahead, spec, self._context.now
                )
            )
            while count < most and (grant := worker.fit(spec.shape, within(capacity, caps))):
                take(capacity, grant)
                take(caps, tuple(pair for pair in grant if pair[0] in caps))
                count += 1
        return count if spec.nodes in (1, count) else 0

    def _booked_from(self, run: ActiveAttempt) -> int:
        """Returns the time from which a booking needs the attempt's capacity, or NEVER."""
        if run.worker.parent_claim:
            return run.deadline
        needed_at = [run.pool_deadline if run.drawn_from else NEVER]
        for place in (
            () if run.task_range.spec.preemptible or run.pause else self._fleet.places(run.worker, run.grant)
        ):
            if place.calendar:
                timeline = Timeline(place, lambda other: 0 if other is run else other.ends_at)
                needed_at.append(timeline.holds_until(run.grant, self._context.now))
        return min(needed_at)

    def may_inherit(self, run: ActiveAttempt, spec: SchedulingSpec) -> bool:
        """Whether quotas and guarantees let an identical task with this spec take over a running attempt."""
        shares, old, now = self._shares, run.task_range.spec, self._context.now
        claims = (self._claims.live.get(one.claim or 0) for one in (old, spec))
        if old.claim != spec.claim and any(one and not one.shape.needs_worker for one in claims):
            return False  # The attempt would take its site resources from the wrong place.
        if not shares.governed or shares.of(old.user, old.group) == shares.of(spec.user, spec.group):
            return True
        if run.worker.parent_claim:
            return False  # The attempts that outlive a booking are all judged by its owner's quota.
        leaves_group = run.attempt.group != shares.group_of(spec.user, spec.group)
        if leaves_group and run.attempt.group in self._guarantees.promised and self._guarantees.is_firm(spec):
            return False
        return spec.preemptible or not any(
            exceeded(shares.left_for(share, now, max(1, run.own_end(spec) - now)), run.grant)
            for share in shares.limiting(spec.user, spec.group)
            if run not in share.runs
        )

    def _check_longer_quota(self, longer: dict[ActiveAttempt, SchedulingSpec], job: int) -> None:
        counted: dict[Share, list[ActiveAttempt]] = defaultdict(list)
        for run, spec in longer.items():
            for share in () if spec.preemptible else self._shares.limiting(spec.user, spec.group):
                counted[share].append(run)
        for share, runs in counted.items():
            extended = [(0, run.own_end(longer[run]), run.grant) for run in runs]
            start, end = min(run.ends_at for run in runs), max(end for _, end, _ in extended)
            left = least_left(share.most, share.periods(start, end, {*runs}) + extended)
            for name in (name for run in runs for name, _ in run.grant if left.get(name, 0) < 0):
                cause = "" if share.quota_left()[name] < 0 else "with a booking, "
                quota = describe(MEM if name == PEAK else name, share.most[name])
                raise BusyError(
                    f"job {job} cannot have more time: {cause}it would exceed {share.name}'s quota of {quota}"
                )

    def _check_longer_guarantee(self, longer: dict[ActiveAttempt, SchedulingSpec], job: int) -> None:
        if not (groups := self._guarantees.in_the_way_of(longer)):
            return
        cause = f"it uses capacity that is guaranteed to {groups}"
        if any(self._guarantees.is_firm(run.task_range.spec) for run in longer):
            raise BusyError(f"job {job} cannot have that much time: {cause}")
        most = format_duration(self._policy.reclaim_within_ms)
        raise BusyError(
            f"job {job} can have at most {most}, which is the site's reclaim_within: {cause}",
            f"use --time {most}",
        )

    def check_more_time(self, runs: Iterable[tuple[ActiveAttempt, SchedulingSpec]]) -> None:
        """Refuses a longer time limit that would break a promise to someone else.

        An attempt may not run into a booking, nor delay a task that it overtook or that has a higher
        priority, nor keep what a quota or a guarantee will need.
        """
        longer = {
            run: spec
            for run, spec in runs
            if run.attempt.started_at is not None and run.own_end(spec) > run.ends_at
        }
        # The tasks of an array are checked together, since each may fit alone where all of them do not.
        if counted := {run: spec for run, spec in longer.items() if not run.worker.parent_claim}:
            job = next(reversed(counted)).task_range.job
            self._check_longer_quota(counted, job)
            self._check_longer_guarantee(counted, job)
        for run, spec in longer.items():
            # Each pause has moved the start from which the limit counts.
            end, started_at = run.own_end(spec), self._context.now - run.ran_ms(self._context.now)
            if (booked_at := self._booked_from(run)) < end:
                most = format_duration(booked_at - started_at - spec.grace_ms)
                limit = "its worker's allocation" if booked_at == run.worker.ends_at else "a booking"
                raise BusyError(
                    f"job {run.task_range.job} can have at most {most}: {limit} limits it",
                    f"use --time {most}",
                )
            for other in run.worker.paused:
                if run.ends_at <= (back := other.resumes_by or 0) < end and exceeded(other.spare, run.grant):
                    most = format_duration(back - started_at - spec.grace_ms)
                    raise BusyError(
                        f"job {run.task_range.job} can have at most {most}: "
                        f"job {other.task_range.job} is paused, and needs its capacity to resume",
                        f"use --time {most}",
                    )
            for earmark in self._earmarks.get(run.worker, ()):
                head = earmark.lane.head
                ahead = (-head.spec.priority, head.queued_at, head.job)
                if (
                    ahead >= (-spec.priority, run.task_range.queued_at, run.task_range.job)
                    or earmark.start == NEVER
                ):
                    continue
                if run.ends_at <= earmark.start < end and exceeded(earmark.spare, run.grant):
                    most = format_duration(earmark.start - started_at - spec.grace_ms)
                    raise BusyError(
                        f"job {run.task_range.job} can have at most {most}: "
                        f"its capacity is earmarked for job {head.job}",
                        f"use --time {most}",
                    )


def _check_continuing(spec: SchedulingSpec) -> None:
    """Refuses a `--requeue-on` or `--mem-up-to` that could never take effect."""
    if spec.requeue_on and spec.service:
        raise InvalidError("--requeue-on and --service cannot be used together", "a service always restarts")
    if Reason.TIMEOUT in spec.requeue_on and spec.limit_ms is None:
        raise InvalidError("--requeue-on timeout: the job has no time limit", "give one with --time")
    if spec.mem_up_to_bytes:
        amounts = dict(spec.shape.amounts)
        if MEM not in amounts or MEM in dict(spec.shape.most):
            raise InvalidError(
                "--mem-up-to needs one size to start from", "give it with --mem, as in --mem 4GiB"
            )
        if spec.mem_up_to_bytes < (first := amounts.get(PEAK, amounts[MEM])):
            raise InvalidError(
                f"--mem-up-to is less than the {describe(MEM, first)} that the job starts with"
            )
