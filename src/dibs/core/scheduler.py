"""Puts the parts of the core together behind `apply(event, now) -> effects`."""

from msgspec.structs import replace

from dibs.core import events
from dibs.core.autoscale.providers import Providers
from dibs.core.claims.bookings import Bookings
from dibs.core.claims.leases import Leases
from dibs.core.claims.lifecycle import Claims
from dibs.core.claims.planner import Planner
from dibs.core.claims.tasks_inside import ClaimTasks
from dibs.core.clock_steps import shift_times
from dibs.core.events import Effects, Event, EventContext, Target
from dibs.core.jobs.admission import Admission
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.commands import JobCommands
from dibs.core.jobs.dedup import Deduplication
from dibs.core.jobs.dependencies import Dependencies
from dibs.core.jobs.idle_gpus import IdleGpus
from dibs.core.jobs.keepalives import Keepalives
from dibs.core.jobs.more_memory import MoreMemory
from dibs.core.jobs.pause_requests import PauseRequests
from dibs.core.jobs.tasks import Tasks
from dibs.core.jobs.updates import JobUpdates
from dibs.core.jobs.user_limits import UserLimits
from dibs.core.placement.earmarks import Earmarks
from dibs.core.placement.idle_victims import IdleVictims
from dibs.core.placement.placement import MOST_NEARBY, Placement
from dibs.core.placement.pool_victims import reclaim_pools
from dibs.core.placement.prefetch import Prefetch
from dibs.core.placement.prepare import PreparePlacement
from dibs.core.placement.selector_scores import Selection
from dibs.core.placement.way_back import WaysBack
from dibs.core.queue.guarantees import Guarantees
from dibs.core.queue.queue import Queue
from dibs.core.queue.quotas import Quotas
from dibs.core.queue.ranking import Ranking
from dibs.core.queue.shares import Shares
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.gpu_health import GpuHealth
from dibs.core.workers.membership import Membership
from dibs.core.workers.reports import Reports
from dibs.core.workers.worker import WorkerState
from dibs.model.errors import NotAllowedError, NotFoundError, nearest
from dibs.model.policy import Policy, QueueLimits
from dibs.model.protocol.worker_messages import Report
from dibs.model.records import Changes, Snapshot
from dibs.model.resources import KIND
from dibs.model.states import LIVE_CLAIM, ClaimState, Kind, State
from dibs.model.text.escaping import quote_short
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import MINUTE, format_duration


class Scheduler:
    """Decides what runs where and when. It does no I/O and has no clock, so it is the same on every replay.

    `apply` is the only way to change it, and `dibs.core.view.SchedulerView` is the way to read it. The
    attributes without an underscore are for the view and the rest of the core.
    """

    def __init__(
        self,
        now: int,
        policy: Policy,
        limits: QueueLimits,
        snapshot: Snapshot | None = None,
        old: "Scheduler | None" = None,
    ) -> None:
        """For a change of settings, pass the `old` scheduler and a snapshot that has no jobs.

        The old one's jobs are then taken over as they are, however many, and it must get no more events.
        """
        # What is known.
        self.policy = policy = _with_lifted_caps(policy, snapshot, old) if snapshot else policy
        self.context: EventContext = old.context if old else EventContext(now)
        (context := self.context).begin(now)
        self.fleet = fleet = Fleet(policy)
        self.queue = queue = Queue(context, fleet.pools.names)
        self.tasks: Tasks = old.tasks if old else Tasks(context, queue)
        tasks = self.tasks
        if old:
            tasks.change_queue(queue)
        self.shares = shares = Shares(context, policy, fleet)
        self.user_limits = user_limits = UserLimits(policy, fleet, shares)
        self.ranking = Ranking(context, queue, shares, policy)
        self.earmarks = earmarks = Earmarks()
        self.guarantees = guarantees = Guarantees(
            context, policy, queue, fleet, shares, self.ranking, earmarks
        )
        self.providers = Providers(policy, fleet)
        self.runs = runs = Attempts(context, tasks, fleet, shares, MoreMemory(fleet, shares, self.providers))
        self.claims = claims = Claims(
            context, policy, queue, tasks, fleet, runs, shares, earmarks, user_limits, guarantees
        )
        self.selection = selection = Selection(policy, fleet, (queue, tasks.unprepared))
        # What decides which task starts next, and where.
        self.quotas = Quotas(context, queue, shares, self.ranking, fleet)
        self.ways_back = WaysBack(context, fleet, runs, shares, guarantees, earmarks)
        self._placement = Placement(
            context,
            policy,
            queue,
            tasks,
            fleet,
            runs,
            self.ranking,
            self.quotas,
            guarantees,
            claims,
            selection,
            earmarks,
            self.ways_back,
        )
        self.prepare_placement = PreparePlacement(
            context, policy, tasks, fleet, runs, shares, claims, earmarks, selection
        )
        self._claim_tasks = ClaimTasks(context, queue, tasks, runs, self.ranking, claims)
        self.prefetch = prefetch = Prefetch(context, queue, tasks, fleet, runs, shares, guarantees, selection)
        # What handles events.
        self.admission = admission = Admission(
            context,
            policy,
            limits,
            tasks,
            fleet,
            shares,
            earmarks,
            claims,
            self.providers,
            user_limits,
            guarantees,
        )
        self.leases = Leases(
            context, fleet, shares, self.quotas, claims, earmarks, admission, user_limits, guarantees
        )
        self._bookings = bookings = Bookings(context, fleet, claims, self.planner)
        gpu_health = GpuHealth(context, policy, fleet, runs)
        self._reports = reports = Reports(context, tasks, fleet, runs, shares, prefetch, gpu_health)
        self._membership = membership = Membership(
            context, tasks, fleet, runs, shares, claims, bookings, reports
        )
        self.dependencies: Dependencies = old.dependencies if old else Dependencies(context, tasks)
        self._deduplication = deduplication = Deduplication(context, tasks, runs, admission)
        self._keepalives: Keepalives = old._keepalives if old else Keepalives(context)
        victims = IdleVictims(
            context, policy, tasks, fleet, self.ranking, self.quotas, guarantees, claims, selection, earmarks
        )
        self.idle_gpus = IdleGpus(context, policy, tasks, fleet, runs, claims, victims)
        self.commands = JobCommands(
            context,
            admission,
            tasks,
            runs,
            self.dependencies,
            deduplication,
            self._keepalives,
            membership,
            prefetch,
            claims,
        )
        self._updates = JobUpdates(
            context, admission, tasks, runs, deduplication, prefetch, self.prepare_placement
        )
        self.pause_requests = PauseRequests(
            context, queue, tasks, fleet, runs, shares, self.ranking, self.quotas, prefetch, earmarks
        )
        if snapshot:
            self._load(snapshot)
        if old:
            deduplication.inherit(old._deduplication)
            membership.inherit(old._membership)
            self.inherit_timeouts(old, 0)

    def apply(self, event: Event, now: int, more_follow: bool = False) -> Effects:
        """Gives the records to store and the orders to send. A refused event raises and changes nothing.

        With `more_follow`, a worker's report may start nothing, so that one decision serves many reports.
        Only reports may follow until a `Tick`, or a report without `more_follow`, has made that decision.
        """
        self.context.begin(max(now, self.context.now))
        self._handle(event)
        self._expire()
        # Prefetch windows must be recalled in the very event that changes a claim.
        if not more_follow or self.context.changes.claims or len(self.fleet.placement_dirty) >= MOST_NEARBY:
            self._schedule()
        if self.tasks.unidentified:
            self.tasks.prune_unidentified()
        return self.context.effects

    def _expire(self) -> None:
        """Does what the time calls for, and passes on the consequences of all that has ended."""
        self.tasks.run_timers()
        self._reports.end_back_offs()
        for job, silence_ms in self._keepalives.take_abandoned():
            cause = (
                f"its client was silent for {format_duration(silence_ms)}, as when it is suspended or killed"
            )
            self.commands.cancel_unasked(Target(job), "job.abandon", cause)
        if self._bookings.pools_unchecked:
            self._bookings.refit_pools()
        self._bookings.avoid_closed_gpus()
        if self.runs.pauses.held:
            self.pause_requests.release_contested()
        # Each of these can end tasks that the next must follow up.
        self.claims.open_and_expire()
        self.tasks.fail_late_tasks()
        self._deduplication.resolve_duplicates()
        self.dependencies.propagate()
        if self.claims.live:
            self.claims.release_finished_steps()
        self.prepare_placement.drop_stale()

    def _schedule(self) -> None:
        """Starts every queued task that can start, and then chooses the tasks that are to prepare."""
        if self.tasks.has_overdue_timers:
            # A queued task may be out of time, or a better one about to join, so only earmarks are renewed.
            self._placement.decide()
            self.prefetch.refill()
            self._placement.drop_stale_earmarks()
            return
        if self.runs.pauses.workers:
            self.ways_back.resume(pausable_too=False)
        # A task that will end in time prefers its owner's booking to the common capacity. A task that might
        # be stopped at the booking's end tries the common capacity first.
        self._serve_claims(may_yield=False)
        self._placement.decide()
        pools = self.fleet.pools
        contested = pools.divisions and (self.fleet.preemptible or pools.reclaimed_for)
        if contested and reclaim_pools(pools, self.runs, self.context.now):
            self._placement.decide()
        if self.runs.pauses.workers:
            self.ways_back.resume(pausable_too=True)
        self._serve_claims(may_yield=True)
        self.prefetch.refill()
        self._placement.drop_stale_earmarks()
        self.prepare_placement.decide()
        self._placement.drop_stale_earmarks()

    def _serve_claims(self, may_yield: bool) -> None:
        if self.claims.open:
            self._claim_tasks.serve()
            self._claim_tasks.fill(may_yield)

    @property
    def decision_due(self) -> int:
        """When a `Tick` must finish a decision that was put off, or NEVER."""
        return self._placement.walk_due

    @property
    def is_passing_on(self) -> bool:
        """Whether the end of a job or claim has yet to reach some tasks, and so a `Tick` is due."""
        return self.dependencies.is_passing_on or bool(self.claims.expired_tasks.unfinished)

    @property
    def is_moving_bookings(self) -> bool:
        """Whether bookings have yet to move off a worker that has gone, and so a `Tick` is due."""
        return self._membership.moves.under_way

    def next_tick(self) -> int | None:
        """Returns when a `Tick` is next needed if no other event comes first, or None."""
        due = min(
            self.tasks.next_timer,
            self.claims.next_due,
            self._reports.next_due,
            self._keepalives.next_due,
            self._membership.moves.next_due,
            self.decision_due,
        )
        if self.is_passing_on or self.tasks.has_overdue_timers:
            due = min(due, self.context.now)
        if self.runs.pauses.held:
            due = min(due, self.pause_requests.next_due)
        # Time alone can change whose turn it is, and what may be paused or resumed.
        if len(self.queue.lanes) + bool(self.fleet.pausable) > 1 or self.runs.pauses.workers:
            due = min(due, self.context.now + MINUTE)
        return None if due == NEVER else due

    @staticmethod
    def after_clock_step(snapshot: Snapshot, step_ms: int, now: int) -> Changes:
        """Gives the records to store when the wall clock has jumped. Load a new scheduler afterwards."""
        return shift_times(snapshot, step_ms, now)

    def inherit_timeouts(self, old: "Scheduler", step_ms: int) -> None:
        """Takes over the timeouts of `old` after a clock jump or a new policy, so they do not restart."""
        for lease in self.claims.live.values():
            if lease.kind is Kind.LEASE and lease.id in old.claims.live:
                lease.expires_at = old.claims.live[lease.id].expires_at + step_ms
                self.claims.watch_lease(lease)
        self._keepalives.inherit(old._keepalives, step_ms)

    def planner(self, now: int) -> Planner:
        return Planner(
            self.fleet,
            self.claims,
            self.shares,
            self.earmarks,
            self.user_limits,
            self.guarantees,
            max(now, self.context.now),
        )

    def _handle(self, event: Event) -> None:
        match event:
            case events.Reported():
                self._obey_cancels(event.worker, event.report)
                worker = self.claims.proxies.get(event.worker) or self.worker(event.worker)
                self._reports.reported(worker, event.report)
            case events.Submit():
                self.commands.submit(event)
            case events.Revive():
                self.commands.revive(event)
            case events.Cancel():
                for target in event.targets:
                    self.commands.cancel(target, event.cause, event.force)
            case events.Hold():
                for target in event.targets:
                    self.commands.hold(target, event.held, event.unchanged)
            case events.Requeue():
                _require_admin(event.admin or event.continues, "requeue a job in its place")
                self.commands.requeue(event)
            case events.PauseJob():
                self.pause_requests.pause(event)
            case events.ResumeJob():
                self.pause_requests.resume(event)
            case events.UpdateJob():
                self._updates.update(event)
            case events.TakeLease():
                self.leases.take(event)
            case events.Renew():
                self.leases.renew(event)
            case events.Book():
                self._bookings.book(event)
            case events.EndClaims():
                self._end_claims(event)
            case events.Tick():
                self.leases.extend_timeouts(max(event.stalled_ms, event.frozen_ms), event.outage)
                self._keepalives.extend_timeouts(event.stalled_ms, event.outage)
                self.claims.expired_tasks.continue_failing()
                self.dependencies.continue_passing_on()
                self._membership.moves.advance()
                if event.frozen_ms:
                    self.tasks.extend_timeouts(event.frozen_ms)
                self.tasks.continue_timers()
            case events.Identified():
                for found in event.tasks:
                    self._deduplication.identify(found)
            case events.Selected():
                self.selection.record(event)
            case events.GpusIdle():
                self.idle_gpus.review(event)
            case events.Detach():
                self.commands.detach(event.job)
                if event.lease:
                    self.leases.leave_to_jobs(event.lease)
            case events.KeepAlive():
                for target in event.targets:
                    self._keepalives.renew(target.job)
            case events.SetQuota():
                _require_admin(event.admin, "set a quota")
                self.shares.set_quota(event.user, event.quota)
                self.claims.apply_limits()
            case events.SetGroup():
                _require_admin(event.admin, "change a group")
                self.shares.set_group(event.name, event.group)
                self.claims.apply_limits()
            case events.Joined():
                self._obey_cancels(event.machine.name, event.report)
                self._membership.join(event)
            case events.Left():
                self._membership.leave(self.worker(event.worker), event.stopping)
            case events.Lost():
                self._membership.lose(self.worker(event.worker))
            case events.Drain():
                worker = self.worker(event.worker)
                self._membership.drain(worker, event.drained, event.by, event.reason)
                self.prefetch.recall(worker)
                self._reports.start_failures.clear(worker)
            case events.Remove():
                self._membership.remove(self.worker(event.worker))
            case events.Allocated():
                self.providers.note_use(event.allocation)
                self._membership.allocate(event.name, event.allocation)
            case events.ProviderFailed():
                self.providers.fail(self.providers[event.provider], event.cause, self.context.now)
            case events.ProviderRecovered():
                self.providers.recover(event.cause)

    def _load(self, snapshot: Snapshot) -> None:
        self.fleet.allocations.update((one.name, one) for one in snapshot.allocations)
        for machine in snapshot.machines:
            self.fleet.join(machine)
        self.shares.load(snapshot)
        for job in snapshot.jobs:
            self.tasks.load(job)
        for claim in snapshot.claims:
            self.claims.load(claim)
        self.claims.expired_tasks.load()
        for attempt in snapshot.attempts:
            (task_range,) = self.tasks.find(Target(*(attempt.heir or attempt.key[:2])))
            self.runs.load(attempt, task_range, self.claims.open[attempt.claim] if attempt.claim else None)
        queued, running = State.QUEUED, self.runs.by_range
        for job in snapshot.jobs:
            task_ranges = job.task_ranges
            if task_ranges and ((spec := task_ranges[0].spec).each_worker or spec.keepalive_ms):
                self._membership.watch(job)
                self._keepalives.watch(job)
            for task_range in task_ranges:
                if task_range.state is queued and task_range not in running:
                    self.tasks.queue_of(task_range.spec).add(task_range)
        self.dependencies.load(snapshot.jobs, snapshot.endings)
        self._deduplication.load(snapshot.jobs)
        self.prepare_placement.load()
        self._membership.load()
        for booking, inner in self.fleet.pools.open.items():
            if self.claims.live[booking].state in LIVE_CLAIM:
                self.tasks.join_ordinary_queue(self.claims.live[booking])
            for run in inner.runs.values():
                self.runs.deadlines.follow_claim(run, self.claims.live[booking].end)
        for worker in (*self.fleet.workers.values(), self.fleet.pools):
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
            lease = claim.kind is Kind.LEASE
            asked = ClaimState.RELEASED if lease else ClaimState.CANCELLED
            unasked = ClaimState.EXPIRED if lease else ClaimState.DISPLACED
            if event.note and claim.state in LIVE_CLAIM:
                self.claims.notify_owner(claim, event.note)
            self.claims.end(claim, unasked if event.note else asked)

    def _obey_cancels(self, name: str, report: Report) -> None:
        for key in report.cancelled:
            if name in self.fleet.workers and (run := self.fleet.workers[name].held(key)):
                target = Target(run.task_range.job, run.task_range.first)
                self.commands.cancel_unasked(target, "job.cancel", f"{name} was stopped with --cancel-jobs")


def _with_lifted_caps(policy: Policy, snapshot: Snapshot, old: Scheduler | None) -> Policy:
    """Gives every worker ample places for the kinds whose `max_per_worker` has left the settings.

    A job that was submitted under such a limit still asks for a place, and would otherwise wait for ever.
    """
    task_ranges = old.runs.by_range if old else (one for job in snapshot.jobs for one in job.task_ranges[:1])
    asked = {name for one in task_ranges for name, _ in one.spec.shape.amounts}
    if old:
        asked.update(name for name, amount in old.tasks.backlog_amounts.items() if amount)
    lifted = sorted(name for name in asked - dict(policy.kind_caps).keys() if name.startswith(KIND))
    return replace(policy, kind_caps=policy.kind_caps + tuple((name, 1_000_000) for name in lifted))


def _require_admin(admin: bool, action: str) -> None:
    if not admin:
        raise NotAllowedError(f"only an admin may {action}")
