"""Puts the parts of the core together behind `apply(event, now) -> effects`."""

from collections.abc import Iterable

from msgspec.structs import replace

from dibs.core import events
from dibs.core.autoscale.providers import Providers
from dibs.core.claims.bookings import Bookings
from dibs.core.claims.leases import Leases
from dibs.core.claims.lifecycle import Claims
from dibs.core.claims.planner import Planner
from dibs.core.claims.tasks_inside import ClaimTasks
from dibs.core.events import Effects, Event, EventContext, Target
from dibs.core.jobs.admission import Admission
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.dedup import Deduplication
from dibs.core.jobs.dependencies import Dependencies
from dibs.core.jobs.keepalives import Keepalives
from dibs.core.jobs.tasks import Tasks
from dibs.core.placement.placement import Placement
from dibs.core.placement.prefetch import Prefetch
from dibs.core.placement.prepare import PreparePlacement
from dibs.core.placement.selector_scores import Selection
from dibs.core.queue.fair_share import Shares
from dibs.core.queue.queue import Queue
from dibs.core.queue.quotas import Quotas
from dibs.core.queue.ranking import Ranking
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.membership import Membership
from dibs.core.workers.reports import Reports
from dibs.core.workers.worker import WorkerState
from dibs.model import limits
from dibs.model.errors import InvalidError, NotAllowedError, NotFoundError, nearest
from dibs.model.policy import Policy, QueueLimits
from dibs.model.protocol.worker_messages import Report
from dibs.model.records import JobRecord, Outcome, SchedulingSpec, Snapshot, TaskRange
from dibs.model.states import LIVE_CLAIM, ClaimState, Kind, Reason, State
from dibs.model.text.escaping import quote_short
from dibs.model.text.timestamps import NEVER, next_firing
from dibs.model.text.units import MINUTE, format_duration


class Scheduler:
    def __init__(
        self, now: int, policy: Policy, bound: QueueLimits, snapshot: Snapshot | None = None
    ) -> None:
        self.policy = policy
        self.context = context = EventContext(now)
        self.fleet = fleet = Fleet(policy)
        self.queue = queue = Queue(context)
        self.tasks = tasks = Tasks(context, queue)
        self.shares = shares = Shares(context, fleet)
        self.runs = runs = Attempts(context, tasks, fleet, shares)
        self.ranking = Ranking(context, queue, shares, policy)
        self.quotas = Quotas(queue, shares, self.ranking, fleet)
        self.claims = claims = Claims(context, policy, queue, tasks, fleet, runs, shares)
        self.selection = selection = Selection(policy.selector is not None, fleet, (queue, tasks.unprepared))
        self.placement = Placement(
            context, policy, queue, tasks, fleet, runs, self.ranking, self.quotas, claims, selection
        )
        self.prepare_placement = PreparePlacement(
            context, policy, tasks, fleet, runs, shares, claims, self.placement, selection
        )
        self._deduplication = Deduplication(context, tasks, runs)
        self.providers = Providers(policy, fleet)
        self.admission = Admission(
            context, policy, bound, tasks, fleet, shares, self.placement, claims, self.providers
        )
        self.leases = Leases(context, fleet, shares, claims, self.placement, self.admission)
        self._bookings = bookings = Bookings(context, fleet, claims, self.planner)
        self._claim_tasks = ClaimTasks(context, queue, tasks, runs, self.ranking, claims)
        claims.earmarks = lambda: self.placement.earmarks
        self._dependencies = Dependencies(context, tasks)
        self._prefetch = Prefetch(context, queue, tasks, fleet, runs, shares)
        self._reports = reports = Reports(context, tasks, fleet, runs, shares, self._prefetch)
        self._membership = Membership(context, tasks, fleet, runs, shares, claims, bookings, reports)
        self._keepalives = Keepalives(context)
        if snapshot:
            self._load(snapshot)

    def apply(self, event: Event, now: int) -> Effects:
        """An event that is refused raises a DibsError and changes nothing."""
        self.context.begin(max(now, self.context.now))
        self.selection.lapse(self.context.now)
        self._handle(event)
        self.tasks.run_timers()
        self._reports.end_rests()
        for job, silence_ms in self._keepalives.take_abandoned():
            cause = (
                f"its client was silent for {format_duration(silence_ms)}, as when it is suspended or killed"
            )
            self._cancel(Target(job), cause)
        self.claims.tend()
        self._deduplication.tend()
        self._dependencies.propagate()
        if self.claims.live:
            self.claims.release_finished_steps()
        self.prepare_placement.drop_stale()
        # What ends in time takes its owner's booking before the common room, and what might not, after.
        self._serve_claims(may_yield=False)
        self.placement.decide()
        self._serve_claims(may_yield=True)
        self._prefetch.tend()
        self._drop_stale_earmarks()
        self.prepare_placement.decide()
        self._drop_stale_earmarks()
        return self.context.effects

    def _drop_stale_earmarks(self) -> None:
        """No earmark may outlive its lane."""
        if any(not earmark.lane.heap for held in self.placement.earmarks.values() for earmark in held):
            self.placement.decide()

    def _serve_claims(self, may_yield: bool) -> None:
        if self.claims.open:
            self._claim_tasks.serve()
            self._claim_tasks.fill(may_yield)

    def next_tick(self) -> int | None:
        """When a Tick is next needed, if no other event comes first."""
        due = min(
            self.tasks.next_timer or NEVER,
            self.claims.next_due,
            self._reports.next_due,
            self._keepalives.next_due,
        )
        if len(self.queue.lanes) > 1:  # Time alone can change whose turn it is.
            due = min(due, self.context.now + MINUTE)
        return None if due == NEVER else due

    def inherit_timeouts(self, old: "Scheduler", step_ms: int) -> None:
        """After a reload that only a step of the clock called for, timeouts need not start again in full."""
        for lease in self.claims.live.values():
            if lease.kind is Kind.LEASE and lease.id in old.claims.live:
                lease.expires_at = old.claims.live[lease.id].expires_at + step_ms
        self._keepalives.inherit(old._keepalives, step_ms)

    def could_run(self, name: str, spec: SchedulingSpec) -> bool:
        """Whether that worker is online, and such a task would fit it if it were empty."""
        worker = self.fleet.workers.get(name)
        return worker is not None and worker.online and worker.fit(spec.shape, worker.total) is not None

    def stall_of(self, target: Target) -> str | None:
        """Why a running task of the target has to wait, if its output cannot be stored."""
        for name, stalls in self.fleet.stalled.items():
            for key, cause in stalls if name in self.fleet.workers else ():
                run = self.fleet.workers[name].attempt(key)
                if (
                    run
                    and run.task_range.job == target.job
                    and target.position in (None, run.task_range.first)
                ):
                    return f"it waits, because {name} cannot store its output: {cause}"
        return None

    def planner(self, now: int) -> Planner:
        return Planner(self.fleet, self.claims, self.shares, max(now, self.context.now))

    def recalling(self, jobs: Iterable[int]) -> bool:
        """Whether a worker has yet to give back a task of these jobs."""
        return self._prefetch.recalling(jobs)

    def _handle(self, event: Event) -> None:
        match event:
            case events.Reported():
                self._obey_cancels(event.worker, event.report)
                worker = self.claims.proxies.get(event.worker) or self.worker(event.worker)
                self._reports.reported(worker, event.report)
            case events.Submit():
                self._submit(event)
            case events.Revive():
                self._revive(event)
            case events.Cancel():
                for target in event.targets:
                    self._cancel(target, event.cause)
            case events.Hold():
                for target in event.targets:
                    self._hold(target, event.held)
            case events.Requeue():
                self._requeue(event)
            case events.UpdateJob():
                self._update(event)
            case events.TakeLease():
                self.leases.take(event)
            case events.Renew():
                self.leases.renew(event)
            case events.Book():
                self._bookings.book(event)
            case events.EndClaims():
                self._end_claims(event)
            case events.Tick():
                self.claims.prolong_leases(max(event.stalled_ms, event.frozen_ms), event.outage)
                self._keepalives.prolong(event.stalled_ms, event.outage)
                if event.frozen_ms:
                    self.tasks.prolong_timeouts(event.frozen_ms)
            case events.Identified():
                for found in event.tasks:
                    self._deduplication.identify(found)
            case events.Selected():
                self.selection.hear(event, self.context.now)
            case events.KeepAlive():
                for target in event.targets:
                    self._keepalives.heard(target.job)
            case events.SetQuota():
                _require_admin(event.admin, "set a quota")
                self.shares.set_quota(event.user, event.quota)
            case events.Joined():
                self._obey_cancels(event.machine.name, event.report)
                self._membership.join(event)
            case events.Left():
                self._reports.left(self.worker(event.worker), event.stopping)
            case events.Lost():
                self._membership.lose(self.worker(event.worker))
            case events.Drain():
                self._membership.drain(worker := self.worker(event.worker), event.drained)
                self._prefetch.recall(worker)
            case events.Remove():
                self._membership.remove(self.worker(event.worker))
            case events.Allocated():
                self._membership.allocate(event.name, event.allocation)

    def _load(self, snapshot: Snapshot) -> None:
        self.fleet.allocations.update((one.name, one) for one in snapshot.allocations)
        for machine in snapshot.machines:
            self.fleet.join(machine)
        for account in snapshot.accounts:
            self.shares.load(account)
        for job in snapshot.jobs:
            self.tasks.load(job)
        for claim in snapshot.claims:
            self.claims.load(claim)
        for attempt in snapshot.attempts:
            (task_range,) = self.tasks.find(Target(*(attempt.heir or attempt.key[:2])))
            self.runs.load(attempt, task_range, self.claims.open[attempt.claim] if attempt.claim else None)
        queued, running = State.QUEUED, self.runs.by_range
        for job in snapshot.jobs:
            if job.after:
                self._dependencies.watch(job)
            task_ranges = job.task_ranges
            if task_ranges and ((spec := task_ranges[0].spec).each_worker or spec.keepalive_ms):
                self._membership.watch(job)
                self._keepalives.watch(job)
            for task_range in task_ranges:
                if task_range.state is queued and task_range not in running:
                    self.tasks.queue_of(task_range.spec).add(task_range)
        self._deduplication.load(snapshot.jobs)
        self.prepare_placement.load()
        self._membership.load()
        for worker in self.fleet.workers.values():
            self.runs.deadlines.review(worker)
        # When each lane last moved is not stored. A restart must not wipe out how long it has stalled.
        for lane in sorted(self.queue.lanes.values(), key=lambda lane: lane.age):
            self.queue.moved(lane)
            lane.moved_at = lane.head.queued_at

    def worker(self, name: str) -> WorkerState:
        if name not in self.fleet.workers:
            raise NotFoundError(f"there is no worker {quote_short(name)}", nearest(name, self.fleet.workers))
        return self.fleet.workers[name]

    def _end_claims(self, event: events.EndClaims) -> None:
        for claim in filter(None, map(self.claims.live.get, event.claims)):
            state = ClaimState.RELEASED if claim.kind is Kind.LEASE else ClaimState.CANCELLED
            if event.note and claim.state in LIVE_CLAIM:
                self.claims.tell(claim, event.note)
            self.claims.end(claim, ClaimState.DISPLACED if event.note else state)

    def _obey_cancels(self, name: str, report: Report) -> None:
        for key in report.cancelled:
            if name in self.fleet.workers and (run := self.fleet.workers[name].held(key)):
                self._cancel(
                    Target(run.task_range.job, run.task_range.first), f"{name} was stopped with --cancel-jobs"
                )

    def _submit(self, event: events.Submit) -> None:
        self.admission.check_submit(event)
        for job in event.jobs:
            self.tasks.load(job)
            if job.task_ranges[0].spec.each_worker:
                self._membership.spread(job)
            self._enter(job, list(job.task_ranges), event)

    def _revive(self, event: events.Revive) -> None:
        job = self.tasks.jobs.get(event.job.id, event.job)
        for task_range in event.task_ranges:
            self.tasks.revive(job, task_range)
        self._enter(job, event.task_ranges, event)

    def _enter(
        self, job: JobRecord, task_ranges: list[TaskRange], event: events.Submit | events.Revive
    ) -> None:
        self._membership.watch(job)
        self._keepalives.watch(job)
        for task_range in task_ranges:
            if task_range.spec.cron:
                task_range.wake_at = next_firing(
                    task_range.spec.cron, task_range.spec.timezone, self.context.now
                )
            self.tasks.settle(task_range)
        if job.after:
            self._dependencies.catch_up(job, event.endings)

    def _cancel(self, target: Target, cause: str | None) -> None:
        for task_range in reversed(self.tasks.select(target)):
            if cause:
                self.tasks.cancel_causes.setdefault(task_range, cause)
            if run := self.runs.by_range.get(task_range):
                if not self._deduplication.hand_on(task_range):
                    self.runs.stop(run, Reason.CANCELLED)
            elif task_range.verdict:
                task_range.verdict = Outcome(self.context.now, Reason.CANCELLED)
                self.tasks.touch(task_range)
            else:
                self.tasks.finish(task_range, State.CANCELLED, Outcome(self.context.now))

    def _hold(self, target: Target, held: bool) -> None:
        for task_range in self.tasks.select(target):
            if task_range.held == held:
                continue
            task_range.held = held
            if run := self.runs.by_range.get(task_range):
                self.tasks.touch(task_range)
                self._prefetch.recall(run.worker)
            else:
                self.tasks.settle(task_range)

    def _requeue(self, event: events.Requeue) -> None:
        _require_admin(event.admin, "requeue a job")
        runs = []
        for target in event.targets:
            task_ranges = [
                task_range for task_range in self.tasks.find(target) if task_range.state is State.RUNNING
            ]
            if not task_ranges:
                raise InvalidError(f"job {target.job} is not running", "use retry for a job that has ended")
            runs += [self.runs.by_range[task_range] for task_range in task_ranges]
        for run in runs:
            self.runs.stop(run, Reason.PREEMPTED)

    def _update(self, event: events.UpdateJob) -> None:
        task_ranges = self.tasks.find(event.target)
        if task_ranges and task_ranges[0].spec.nodes > 1:
            task_ranges = self.tasks.select(event.target)
        if not task_ranges:
            raise InvalidError(f"job {event.target.job} has ended", "use retry to run it again")
        amended = {
            spec: _amended(spec, event)
            for spec in dict.fromkeys(task_range.spec for task_range in task_ranges)
        }
        if event.priority is not None:
            self.admission.check_priority(task_ranges[0].spec.user, event.priority, event.admin)
        runs = self.runs.by_range
        if event.claim is not None:
            if any(task_range in runs for task_range in task_ranges):
                raise InvalidError(f"job {event.target.job} has started", "hold and requeue it first")
            for spec in amended.values():
                self.admission.check_needs(spec)
        own = {task_range: amended[task_range.spec] for task_range in task_ranges}
        leaders = self._deduplication.prolonged(own.items())
        self.admission.check_more_time((runs[s], spec) for s, spec in (leaders | own).items() if s in runs)
        own = {task_range: amended[task_range.spec] for task_range in self.tasks.select(event.target)}
        for task_range, spec in (leaders | own).items():
            if run := runs.get(task_range):
                self._prefetch.recall(run.worker)
                self.runs.amend(run, spec)
            else:
                self.tasks.amend(task_range, spec)


def _amended(spec: SchedulingSpec, update: events.UpdateJob) -> SchedulingSpec:
    limit_ms = update.limit_ms or spec.limit_ms
    if update.extra_ms is not None:
        if limit_ms is None:
            raise InvalidError(f"job {update.target.job} has no time limit to add to", "leave out the +")
        limit_ms = min(limit_ms + update.extra_ms, limits.DURATION_MS)
    priority = spec.priority if update.priority is None else update.priority
    return replace(spec, priority=priority, limit_ms=limit_ms, claim=update.claim or spec.claim)


def _require_admin(admin: bool, action: str) -> None:
    if not admin:
        raise NotAllowedError(f"only an admin may {action}")
