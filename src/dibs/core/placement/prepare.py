"""Decides where and when tasks prepare.

A task that prepares uses one of a worker's prepare slots, and none of its capacity. The task then joins the
ordinary queue, tied to that worker, so earmarks, bookings and fair share need not know about preparing. From
the start of preparing until it runs, a task is *staged* on its worker.

A prepare step that has needs of its own waits in the ordinary queue too, once the task's inputs have arrived.
A task holds nothing while it waits for either its step or its command, so neither can block the other. While
such a step runs, it has a grant in place of a prepare slot, and only preemption takes that grant away.

A worker may stage the tasks for which it has capacity now, and for each user as many more as it has prepare
slots.
"""

from collections.abc import Iterable
from itertools import islice

from dibs.core.claims.lifecycle import Claims
from dibs.core.claims.timeline import needed_ms, unbooked
from dibs.core.events import EventContext
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.tasks import Tasks
from dibs.core.placement.earmarks import Earmarks, earmark_rank, plan, usable_capacity
from dibs.core.placement.selector_scores import Selection
from dibs.core.queue.queue import Lane
from dibs.core.queue.ranking import Ranking
from dibs.core.queue.shares import Shares
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import Capacity, exceeded, give, take, within
from dibs.core.workers.fleet import FEW, Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.jobs import prepare_needs
from dibs.model.policy import Policy, Strategy
from dibs.model.protocol.worker_messages import Discard
from dibs.model.records import SchedulingSpec, TaskRange
from dibs.model.resources import CPU
from dibs.model.states import ENDED, ClaimState, Reason, State

_LOAD_WEIGHT = 0.5
"""Weighs a worker's load against the part of a task's inputs that it has.

Having all the inputs outweighs any load, and having a quarter of them is worth half a worker's load.
"""
_MOST_TRIED = 64
"""At most this many lanes are tried in vain against a worker that has changed."""


class PreparePlacement:
    """Stages unprepared tasks on workers, and recalls those that should not stay there."""

    def __init__(
        self,
        context: EventContext,
        policy: Policy,
        tasks: Tasks,
        fleet: Fleet,
        runs: Attempts,
        shares: Shares,
        claims: Claims,
        earmarks: Earmarks,
        selection: Selection,
    ) -> None:
        self._context = context
        self._policy = policy
        self._tasks = tasks
        self._fleet = fleet
        self._runs = runs
        self._shares = shares
        self._claims = claims
        self._earmarks = earmarks
        self._selection = selection
        self._queue = tasks.unprepared
        self.ranking = Ranking(context, self._queue, shares, policy)
        self._staging_workers: dict[WorkerState, None] = {}
        """The workers that may have staged tasks."""
        self._moved: set[TaskRange] = set()
        """The tasks that were recalled once for an idle worker. More recalls could go on for ever."""

    def load(self) -> None:
        self._staging_workers = {worker: None for worker in self._fleet.workers.values() if worker.staged}

    def drop_stale(self) -> None:
        """Discards what was prepared for tasks that have since ended, been held or been sent elsewhere."""
        for task_range in list(self._context.changes.task_ranges.values()) if self._runs.ready else ():
            if run := self._runs.ready.get(task_range):
                claim = self._claims.live.get(task_range.spec.claim or 0)
                elsewhere = (
                    claim and self._fleet.confines(task_range.spec) and claim.worker != run.worker.name
                )
                if task_range.state is not State.QUEUED or elsewhere:
                    self._recall(run)

    def discard(self, task_range: TaskRange) -> None:
        """Discards what a task has prepared, or stops it if it is still preparing."""
        if task_range in self._runs.ready:
            self._recall(self._runs.ready[task_range])
        elif task_range.state is State.PREPARING:
            self._recall(self._runs.by_range[task_range])

    def _recall(self, run: ActiveAttempt) -> None:
        if run.task_range in self._runs.ready or not (run.worker.online or run.runs_step):
            self._context.order(run.worker.name, Discard(run.key))
            self._runs.withdraw(run)
        elif run.attempt.stop is None:
            self._runs.stop(run, Reason.PREEMPTED)

    def decide(self) -> None:
        fleet = self._fleet
        if self._queue.lanes or self._staging_workers:
            prepare_dirty = list(fleet.prepare_dirty)
            self._fill(prepare_dirty)
            if self._rebalance(prepare_dirty):
                self._fill(prepare_dirty)
        fleet.prepare_dirty.clear()

    def _fill(self, prepare_dirty: list[WorkerState]) -> None:
        while self._queue.lanes and self._stage_one(prepare_dirty):
            pass

    def _stage_one(self, prepare_dirty: list[WorkerState]) -> bool:
        untried_lanes = self._queue.untried_lanes
        unseen = len(untried_lanes)
        for tried, lane in enumerate(self.ranking.heads()):
            is_fresh = lane in untried_lanes
            if not (is_fresh or (prepare_dirty and tried < _MOST_TRIED)):
                if not unseen:
                    break
                continue
            unseen -= is_fresh
            if self.blocking_limit(lane):
                untried_lanes[lane] = None  # The event that lifts the limit may happen on any worker.
            elif worker := self._choose(
                lane, self._fleet.eligible_workers(lane.spec.shape) if is_fresh else prepare_dirty
            ):
                self._stage_on(lane, worker)
                return True
            else:
                untried_lanes.pop(lane, None)
        return False

    def _staged(self) -> Iterable[ActiveAttempt]:
        self._staging_workers = {worker: None for worker in self._staging_workers if worker.staged}
        return (run for worker in self._staging_workers for run in worker.staged.values())

    def blocking_limit(self, lane: Lane) -> str | None:
        """Names the limit that keeps the lane from preparing another task, or returns None.

        Staged tasks count against `max_running`, quotas and pools. Otherwise tasks that cannot start could
        fill every prepare slot.
        """
        spec, job = lane.spec, self._tasks.jobs[lane.head.job]
        if (
            spec.max_running
            and job.running + sum(r.task_range.job == job.id for r in self._staged()) >= spec.max_running
        ):
            return "max-running"
        if spec.claim is not None:
            claim = self._claims.live.get(spec.claim)
            if not claim or claim.state is not ClaimState.ACTIVE:
                return "claim"
            if self._fleet.confines(spec):
                return None
        site = self._fleet.pools
        quota = dict(site.undrawn(spec, tuple(self._shares.quota_left(spec, self._context.now).items())))
        pools = {
            name: site.open.get(spec.claim or 0, site).free.get(name, 0) for name, _ in site.needed_by(spec)
        }
        for cause, left in (("quota", quota), ("pool", pools)):
            own = [r for r in self._staged() if r.task_range.spec.user == spec.user] if left else []
            held: Capacity = {}
            for shape in (spec.shape, *(run.task_range.spec.command_shape for run in own)):
                give(held, shape.least)
            # One task may always prepare, so that it can take its place in the queue for what it lacks.
            if own and exceeded(left, tuple(held.items())):
                return cause
        return None

    def _fit_staged(
        self, worker: WorkerState, last: SchedulingSpec | None = None
    ) -> tuple[list[ActiveAttempt], bool]:
        """Returns the staged tasks that the worker has no capacity for now, and whether `last` would fit."""
        free_by_claim: dict[int | None, Capacity] = {}
        entries: list[tuple[SchedulingSpec, ActiveAttempt | None]] = [
            (r.task_range.spec, r) for r in worker.staged.values() if not r.attempt.stop
        ]
        ahead, fits = [], False
        for spec, run in sorted(
            entries + ([(last, None)] if last else []), key=lambda entry: -entry[0].priority
        ):
            claim = spec.claim if self._fleet.confines(spec) else None
            inner = self._claims.open.get(claim or 0, worker)
            capacity = allowed = free_by_claim.setdefault(claim, dict(inner.free))
            if claim is None:
                allowed = within(capacity, self._unclaimed(worker, spec))
            step_fits = not _step_is_ahead(spec, run) or inner.fit(prepare_needs.step_shape(spec), allowed)
            if step_fits and (grant := inner.fit(spec.command_shape, allowed, stretch=False)):
                take(capacity, grant)
                fits |= run is None
            elif run:
                ahead.append(run)
        return ahead, fits

    def _unclaimed(self, worker: WorkerState, spec: SchedulingSpec) -> Capacity:
        now, held = self._context.now, self._earmarks.get(worker, ())
        earmarks = [one for one in held if one.goes_before(spec.priority) and one.lane.spec != spec]
        return usable_capacity(unbooked(worker, needed_ms(spec), now), earmarks, spec, now)

    def _open_to(self, spec: SchedulingSpec, worker: WorkerState) -> bool:
        if self._fleet.confines(spec):
            claim = self._claims.live.get(spec.claim or 0)
            return bool(claim and claim.worker == worker.name and not worker.fault)
        accepted = self._selection.score(spec, worker) is not None
        shape = prepare_needs.covering(spec)
        return worker.usable and accepted and worker.fit(shape, worker.total, stretch=False) is not None

    def _choose(self, lane: Lane, workers: Iterable[WorkerState]) -> WorkerState | None:
        spec, now, later = lane.spec, [], []
        if self._selection.must_ask_again(spec):
            return None
        for worker in (worker for worker in workers if self._open_to(spec, worker)):
            preparing = _in_slots(worker)
            priorities = [run.task_range.spec.priority for run in preparing]
            full = len(preparing) >= worker.machine.prepare_slots
            if full and (min(priorities) >= spec.priority or any(run.attempt.stop for run in preparing)):
                continue
            ahead, fits = self._fit_staged(worker, spec)
            own = [
                run
                for run in ahead
                if run.task_range.spec.user == spec.user and run.task_range.spec.priority >= spec.priority
            ]
            if fits:
                now.append(worker)
            elif (
                len(own) < worker.machine.prepare_slots
                and max(priorities, default=spec.priority) <= spec.priority
            ):
                later.append(worker)
        if len(now) > 1 and self._fleet.packs_gpus:
            return self._best_packed(lane, now)
        if now or not later or self._fleet.confines(spec):
            return min(now or later, key=lambda worker: self._rank(lane, worker), default=None)
        later.sort(key=lambda worker: self._rank(lane, worker))
        plans = filter(None, (plan(lane, worker, self._context.now) for worker in later))
        soonest = min(
            islice(plans, FEW), key=lambda one: (len(one.worker.staged), earmark_rank(one)[0]), default=None
        )
        return soonest.worker if soonest else None

    def _best_packed(self, lane: Lane, workers: list[WorkerState]) -> WorkerState:
        """Chooses by packing among the workers that preferences, the selector and inputs leave equal."""
        ranks = {worker: self._rank(lane, worker) for worker in workers}
        best = min(workers, key=ranks.__getitem__)
        held = _held_bytes(lane, best)
        equals = [w for w in workers if ranks[w][:2] == ranks[best][:2] and _held_bytes(lane, w) >= held]
        self._fleet.index.revise_packing()
        return self._fleet.best_first(lane.spec.shape, equals)[0]

    def _rank(self, lane: Lane, worker: WorkerState) -> tuple[float, ...]:
        shape, inputs, held = lane.spec.shape, lane.spec.inputs, _held_bytes(lane, worker)
        staged = sum(dict(run.grant)[CPU] for run in worker.staged.values()) / worker.total[CPU]
        load = (worker.load + staged) * (-1 if self._policy.strategy is Strategy.PACK else 1)
        by_load = self._policy.strategy in (Strategy.AUTO, Strategy.SPREAD, Strategy.PACK)
        merit = held / max(1, sum(size for _, size in inputs)) - (
            _LOAD_WEIGHT * load if held or by_load else 0
        )
        score = self._selection.score(lane.spec, worker) or 0
        return -worker.preference_score(shape), -score, -merit, self._fleet.score(worker), worker.slot

    def _stage_on(self, lane: Lane, worker: WorkerState) -> None:
        """Stages the lane's first task, and recalls lower priorities that have its slot or its capacity."""
        spec = lane.spec
        preparing = _in_slots(worker)
        self._selection.note_start(spec)
        self._runs.stage(lane, worker)
        self._staging_workers[worker] = None
        lesser = [run for run in self._fit_staged(worker)[0] if run.task_range.spec.priority < spec.priority]
        if len(preparing) >= worker.machine.prepare_slots:
            lesser.append(min(reversed(preparing), key=lambda run: run.task_range.spec.priority))
        for run in dict.fromkeys(lesser):
            if not run.runs_step:
                self._recall(run)

    def _rebalance(self, prepare_dirty: list[WorkerState]) -> bool:
        """Recalls tasks that wait on one worker while another could start them. Returns whether it did."""
        idle = [worker for worker in prepare_dirty if worker.usable and worker.free[CPU] > 0]
        stranded = [worker for worker in prepare_dirty if worker.staged and not worker.usable]
        self._moved = {task_range for task_range in self._moved if task_range.state not in ENDED}
        if stranded:
            idle = [
                worker for worker in self._fleet.workers.values() if worker.usable and worker.free[CPU] > 0
            ]
        served: set[WorkerState] = set()
        for worker in dict.fromkeys(run.worker.host for run in self._staged()) if idle else ():
            waiting = self._fit_staged(worker)[0] if worker.usable else list(worker.staged.values())
            for run in waiting:
                spec = prepare_needs.unstaged(run.task_range.spec)
                if (
                    run.attempt.stop
                    or self._fleet.confines(spec)
                    or (worker.usable and (run.runs_step or run.task_range in self._moved))
                ):
                    continue
                others = (other for other in idle if other is not worker and other not in served)
                if target := next((other for other in others if self._would_start(spec, other)), None):
                    served.add(target)
                    self._moved.add(run.task_range)
                    self._recall(run)
        return bool(served)

    def _would_start(self, spec: SchedulingSpec, worker: WorkerState) -> bool:
        free_slot = len(worker.staged) < worker.machine.prepare_slots
        return free_slot and self._open_to(spec, worker) and self._fit_staged(worker, spec)[1]


def _in_slots(worker: WorkerState) -> list[ActiveAttempt]:
    """Lists the attempts that use the worker's prepare slots."""
    staged = worker.staged.values()
    return [run for run in staged if run.task_range.state is State.PREPARING and not run.runs_step]


def _step_is_ahead(spec: SchedulingSpec, run: ActiveAttempt | None) -> bool:
    """Whether the task has yet to get the needs of its prepare step."""
    if run is None or spec.prepare_shape is None:
        return spec.prepare_shape is not None
    return bool(spec.deferred) or (run.task_range.state is State.PREPARING and not run.runs_step)


def _held_bytes(lane: Lane, worker: WorkerState) -> int:
    """Returns how much of the first task's inputs the worker probably has."""
    cached, position = worker.cached_inputs, lane.head.first
    return sum(size for mark, size in lane.spec.inputs if (mark, 0) in cached or (mark, position) in cached)
