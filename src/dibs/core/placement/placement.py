"""Decides which queued tasks start now, and on which workers.

A decision has two steps:

1. Walk the best lanes in the order of `Ranking`. Each lane's first task starts if it fits. Otherwise it
   preempts other attempts if it may, or gets an earmark.
2. Backfill: start any other task that fits without delaying an earmark.

Where attempts are pausable, a short task that neither step has started may then have some of them paused. In
every step, a task must leave the paused attempts their ways back.

Every start changes the ranking, so a start is followed by a new walk. The exception is a start in step 2 that
touches no earmark. A worker with no earmark goes to the best lanes that fit, which are ranked anew for each
start, and one walk then serves for all of those starts. A large fleet may also keep its earmarks from one
decision to the next, for up to a second.

After a decision, nothing that is queued could start beside the earmarks. The next decision therefore looks
only at the few best lanes, at the workers in `Fleet.placement_dirty` and at the lanes in
`Queue.untried_lanes`. A new rule that can unblock a task must add the worker or the lane to one of those two.
"""

from collections.abc import Iterable
from itertools import islice
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from dibs.core.claims.lifecycle import Claims
from dibs.core.claims.timeline import beside_paused, needed_ms, needed_on, unbooked
from dibs.core.events import Dispatch, EventContext
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.tasks import Tasks
from dibs.core.placement import preemption
from dibs.core.placement.earmark_planner import EarmarkPlanner
from dibs.core.placement.earmarks import Earmark, Earmarks, usable_capacity
from dibs.core.placement.pool_victims import freed_at
from dibs.core.placement.selector_scores import Selection
from dibs.core.placement.short_jobs import ShortJobs
from dibs.core.placement.way_back import WaysBack, ways_back_last
from dibs.core.queue.group_table import GroupTable
from dibs.core.queue.guarantees import Guarantees
from dibs.core.queue.queue import Lane, LaneGroup, Queue
from dibs.core.queue.quotas import Quotas
from dibs.core.queue.ranking import Ranking
from dibs.core.queue.shape_index import ShapeSet
from dibs.core.queue.usage_table import Mask
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import Capacity, within
from dibs.core.workers.fleet import FEW, Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.jobs.pauses import PauseCause
from dibs.model.policy import Policy
from dibs.model.resources import CPU, Amounts
from dibs.model.states import Reason
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import SECOND

MOST_NEARBY = 64
"""Up to this many changed workers, a loop over them is quicker than a search of the fleet."""
_MOST_PASSED_OVER = 64
"""The walk ends after this many blocked lanes got no earmark because earlier lanes had all their workers."""
_KEPT_MS = SECOND
"""For how long a large fleet may keep its earmarks without a walk, although the ranking changes."""
_SPARED_MS = 10 * SECOND
"""For how long an attempt is spared that the very decision which started it would have preempted."""
_tasks_of = attrgetter("heap")


class _Spot(Struct):
    """A worker on which a task could start now, with the grant that it would get."""

    worker: WorkerState
    grant: Amounts
    capacity: Capacity
    lender: int | None
    yields: bool


class Placement:
    """Starts queued tasks, grants waiting leases, and maintains the earmarks."""

    def __init__(
        self,
        context: EventContext,
        policy: Policy,
        queue: Queue,
        tasks: Tasks,
        fleet: Fleet,
        runs: Attempts,
        ranking: Ranking,
        quotas: Quotas,
        guarantees: Guarantees,
        claims: Claims,
        selection: Selection,
        earmarks: Earmarks,
        ways_back: WaysBack,
    ) -> None:
        self._context = context
        self._policy = policy
        self._queue = queue
        self._tasks = tasks
        self._fleet = fleet
        self._runs = runs
        self._ranking = ranking
        self._quotas = quotas
        self._guarantees = guarantees
        self._claims = claims
        self._selection = selection
        self._earmarks = earmarks
        """The scheduler's one table of earmarks. Other parts read it, and only this class changes it."""
        self._ways_back = ways_back
        self._short_jobs = ShortJobs(context, policy, queue, fleet, runs.pauses, quotas, guarantees, earmarks)
        self._planner = EarmarkPlanner(
            context, queue, fleet, ranking, quotas, guarantees, selection, earmarks
        )
        self._by_lane: dict[Lane, Earmark] = {}
        """One of the earmarks of each lane that has any."""
        self._renewed_at = 0
        self.walk_due = NEVER
        """When a walk must be made, since it might give out earmarked capacity or preempt what it spared."""

    def decide(self) -> None:
        if self._tasks.has_overdue_timers:
            self._renew_earmarks()
            return
        walk = not self._may_keep_earmarks()
        changed = list(self._fleet.placement_dirty) if self._fleet.pausable else []
        while self._queue.lanes:
            self._prepare_to_start()
            if not (
                (walk and self._serve_best_heads())
                or (self._policy.backfill and self._fill_gaps())
                or (self._fleet.pausable and self._serve_short_lanes(changed))
            ):
                break
            walk = True
        else:
            self._earmarks.clear()
            self._fleet.pools.earmarked = {}
            self._ranking.pinned, self._by_lane, self.walk_due = {}, {}, NEVER
            self._review()
        self._fleet.placement_dirty.clear()

    def _renew_earmarks(self) -> None:
        """Starts nothing, and leaves the changed workers and the untried lanes to a later decision."""
        self._prepare_to_start()
        while self._serve_best_heads(may_start=False):
            self._prepare_to_start()

    def drop_stale_earmarks(self) -> None:
        """Decides again if a lane with an earmark has emptied, since no earmark may outlive its lane."""
        if not all(map(_tasks_of, self._by_lane)):
            self.decide()

    def _review(self) -> None:
        if self._quotas.may_hold_back:
            self._guarantees.review()
            self._quotas.review()

    def _prepare_to_start(self) -> None:
        self._review()
        self._fleet.index.revise_packing()
        if self._runs.pauses.workers:
            self._ways_back.review()

    def _put_off_walk(self) -> bool:
        """Returns whether backfill may serve in place of a walk, and notes by when the walk must follow.

        Where nothing can be preempted or held back, a walk can do only one thing that backfill cannot: give
        free capacity on an earmarked worker to a lane that has overtaken the earmark's.
        """
        if self._quotas.may_hold_back or self._fleet.preemptible:
            return False
        for worker in self._earmarks:
            if worker.free[CPU] > 0:
                break
        else:
            return True
        due = self._renewed_at + _KEPT_MS
        if due <= self._context.now or len(self._fleet.workers) <= FEW:
            return False
        for lane in self._queue.untried_lanes:
            if any(worker.fit(lane.spec.shape, worker.free) for worker in self._earmarks):
                return False
        self.walk_due = due
        return True

    def _may_keep_earmarks(self) -> bool:
        """Whether a decision may begin without a walk.

        The earmarks must be recent and complete, and at most one worker or lane may be new to the decision. A
        small fleet always walks, since an earmark may move to the worker that has changed.
        """
        fleet, earmarks, untried = self._fleet, self._by_lane, self._queue.untried_lanes
        return (
            self._context.now < self._renewed_at + _KEPT_MS
            and len(earmarks) >= self._policy.earmarks
            and len(fleet.placement_dirty) + len(untried) <= 1
            and len(fleet.workers) > FEW
            and self._policy.backfill
            and all(lane.heap and earmark.current for lane, earmark in earmarks.items())
            and not any(new.spec.priority > lane.spec.priority for new in untried for lane in earmarks)
            and self._put_off_walk()
        )

    def _serve_best_heads(self, may_start: bool = True) -> bool:
        """Walks the best lanes until one starts, or else renews the earmarks. Returns True to walk again."""
        fleet, earmarks, had, limited = self._fleet, Earmarks(), self._by_lane, self._quotas.may_hold_back
        # The walk must reach each lane that preempted something, or the victims could take the capacity
        # again.
        owed = {lane for lane, earmark in had.items() if earmark.preempting and lane.heap}
        nearby = self._nearby()
        most_cpu = NEVER if nearby is None else max([0] + [worker.free[CPU] for worker in nearby])
        lowest = min(fleet.preemptible_priorities) if fleet.preemptible_priorities else None
        if lowest is not None and self._quotas.enabled:
            lowest = min(lowest, 0)  # An attempt beyond its quota yields as if its priority were at most 0.
        left, passed_over, self.walk_due = self._policy.earmarks, 0, NEVER
        for lane in self._quotas.heads():
            may_preempt = lane in owed or (
                may_start and lowest is not None and (lowest <= lane.spec.priority or lane.guaranteed)
            )
            may_earmark = left > 0 and len(earmarks) < fleet.usable
            if not (may_earmark or may_preempt or owed) or passed_over > _MOST_PASSED_OVER:
                break
            owed.discard(lane)
            if lane.unschedulable_at_version == fleet.capacity_version or not (may_earmark or may_preempt):
                continue
            if limited and (self._quotas.exceeded_by(lane) or self._guarantees.hold_back(lane)):
                # A lane for which a pool is being freed has its worker freed meanwhile, and not afterwards.
                may_preempt = lane in fleet.pools.reclaimed_for and not self._guarantees.hold_back(lane)
                if not (
                    may_preempt or (may_earmark and self._planner.awaits_gap_in_pools(lane, lane in had))
                ):
                    continue
            elif may_start and (
                self._try_start_nearby(lane, nearby, most_cpu, earmarks)
                or (lane in had and had[lane].preempting and self._start_after_preemption(lane, earmarks))
            ):
                return True
            made = self._preempt(lane, earmarks) if may_preempt else []
            if not made and may_earmark:
                made = self._planner.earmark(lane, had.get(lane), earmarks)
                if lane in fleet.pools.reclaimed_for:
                    made = [replace(earmark, preempting=True, version=-1) for earmark in made]
            for earmark in made:
                earmarks.setdefault(earmark.worker, []).append(earmark)
            if made:
                left -= 1
                if not self._policy.backfill:
                    break
            elif lane.unschedulable_at_version != fleet.capacity_version:
                passed_over += 1
            elif self._quotas.has_reserved_part(lane):
                return True
        self._replace_earmarks(earmarks)
        return False

    def _nearby(self) -> list[WorkerState] | None:
        """Lists the workers on which a lane that was tried before could start, or None if they are many."""
        if len(self._fleet.placement_dirty) > MOST_NEARBY:
            return None
        return [worker for worker in self._fleet.placement_dirty | self._earmarks if worker.free[CPU] > 0]

    def _try_start_nearby(
        self, lane: Lane, nearby: list[WorkerState] | None, most_cpu: int, earmarks: Earmarks
    ) -> bool:
        spec = lane.spec
        # With no worker, the lane may still have to be parked, and the ranks of a job search for themselves.
        anyway = spec.max_running or spec.nodes > 1
        if self._needs_full_search(lane):
            nearby = None
        elif lane.cpu > most_cpu and not anyway:
            return False
        workers = self._fleet.with_capacity(spec.shape, nearby)
        return bool(workers or anyway) and self._try_start(lane, workers, earmarks)

    def _start_after_preemption(self, lane: Lane, earmarks: Earmarks) -> bool:
        """Starts a lane's first task in the capacity that was preempted for it.

        The earmarks ahead of it are taken as they stood at the preemption. Worked out anew, they might have
        moved to another GPU or come to this worker, and the victims would be stopped for nothing, again and
        again. Only another lane that has preempted something here goes first.
        """
        for worker, held in self._earmarks.items():
            for index, earmark in enumerate(held):
                if earmark.lane is lane and earmark.preempting and worker.usable:
                    before = [one.lane for one in held[:index]]
                    taken = any(one.preempting and one.lane not in before for one in earmarks.get(worker, ()))
                    if not taken and self._try_start(lane, (worker,), {worker: held[:index]}):
                        return True
        return False

    def _needs_full_search(self, lane: Lane) -> bool:
        """Whether the lane's first task might fit on a worker that has not changed."""
        return (
            lane in self._queue.untried_lanes
            or self._quotas.may_have_released(lane)
            or not self._policy.backfill
        )

    def _replace_earmarks(self, earmarks: Earmarks) -> None:
        for worker, held in self._earmarks.items():
            if earmarks.get(worker) != held:
                self._fleet.placement_dirty[worker] = None
        self._earmarks.clear()
        self._earmarks.update(earmarks)
        self._renewed_at = self._context.now
        self._by_lane = {earmark.lane: earmark for held in earmarks.values() for earmark in held}
        pinned = {earmark.lane: None for held in earmarks.values() for earmark in held if earmark.pinned}
        pools, moved = self._fleet.pools, False
        if pools.total:
            before, pools.earmarked = (
                pools.earmarked,
                {lane: one.start for lane, one in self._by_lane.items()},
            )
            moved = pools.booked and before != pools.earmarked
        if moved or pinned != self._ranking.pinned:
            self._ranking.pinned = pinned
            self._review()

    def _preempt(self, lane: Lane, earmarks: Earmarks) -> list[Earmark]:
        fleet, now = self._fleet, self._context.now
        suits, pool_freed_at = self._planner.suitability(lane), None
        if lane.spec.nodes > 1:
            candidates = filter(suits, fleet.eligible_workers(lane.spec.shape))
            victims, made = preemption.choose_victims_for_ranks(lane, candidates, earmarks, now)
        else:
            # Workers with earmarks come first. Capacity may already be coming free there, so fewer attempts
            # are stopped.
            workers: Iterable[WorkerState] = self._earmarks | fleet.preemptible
            if lane in fleet.pools.reclaimed_for:
                free = islice(fleet.with_capacity(lane.spec.shape), MOST_NEARBY)
                workers, pool_freed_at = dict.fromkeys((*free, *workers)), freed_at(fleet.pools, now)
            tasks, workers = self._may_start(lane), filter(suits, workers)
            victims, made = preemption.choose_victims(lane, tasks, workers, earmarks, now, pool_freed_at)
        if self._spare([run for run, paused in victims.items() if not paused]):
            return []
        for run, paused in victims.items():
            if paused:
                self._pause(run, preemption.pause_cause(run, lane), lane)
            else:
                self._runs.stop(run, Reason.PREEMPTED, run.notice_ms(lane.guaranteed))
                self._ranking.reopen(run.task_range.spec)
        # Capacity that comes only from cancelled attempts is not kept for this lane, unless the lane's own
        # victims went first. Those would otherwise start again, only to be preempted again.
        leaving, had = [run for earmark in made for run in earmark.waits_for], self._by_lane.get(lane)
        if had and had.preempting and not set(leaving).isdisjoint(self._awaited_by(lane)):
            return made
        if pool_freed_at or any(run.attempt.stop is Reason.PREEMPTED or run.is_pausing for run in leaving):
            return made
        return made if any(run.yields_to(lane) for one in made for run in one.worker.paused) else []

    def _spare(self, victims: list[ActiveAttempt]) -> bool:
        """Returns whether a preemption must wait, because the decision that started a victim wanted it gone.

        A start can itself give a lane the right to preempt it, as by changing who is within a quota. The task
        would then start and be stopped as fast as its worker can report.
        """
        now, orders = self._context.now, self._context.effects.orders if victims else ()
        started = {order.attempt for _, order in orders if isinstance(order, Dispatch)}
        for run in victims:
            if run.attempt in started:
                run.spared_until = now + _SPARED_MS
        if spared := (until := max((run.spared_until for run in victims), default=0)) > now:
            self.walk_due = min(self.walk_due, until)
        return spared

    def _awaited_by(self, lane: Lane) -> list[ActiveAttempt]:
        return [
            run
            for held in self._earmarks.values()
            for one in held
            if one.lane is lane
            for run in one.waits_for
        ]

    def _pause(self, run: ActiveAttempt, cause: PauseCause, lane: Lane) -> None:
        self._runs.pauses.make_way(run, cause, lane.head.job, lane.noun)

    def _serve_short_lanes(self, changed: list[WorkerState]) -> bool:
        """Pauses attempts for a short task, or starts it once they have paused. Returns whether it did."""
        for lane in self._short_jobs.lanes():
            if lane.spec.max_running and self._tasks.capped(lane.head):
                continue
            if self._quotas.may_hold_back and (
                self._quotas.exceeded_by(lane) or self._guarantees.hold_back(lane)
            ):
                continue
            if not (loans := self._short_jobs.loans(lane, changed, self._planner.suitability(lane))):
                continue
            for run in (running := [run for loan in loans for run in loan.to_pause]):
                self._pause(run, PauseCause.SHORT_JOB, lane)
            if not running:
                self._ways_back.put_off([run for loan in loans for run in loan.lenders], lane.spec.claim_ms)
                self._start(lane, [_Spot(one.worker, one.grant, one.capacity, None, False) for one in loans])
            return True
        return False

    def _may_start(self, lane: Lane) -> int:
        """Counts the lane's tasks that are sure to keep their right to preempt as each of them starts."""
        if lane.spec.max_running or (self._guarantees.restrict(lane) and not lane.guaranteed):
            return 1
        if self._selection.takes_state(lane.spec):
            return 1
        caps = (self._quotas.caps(lane) or {}, self._guarantees.unused(lane))
        if any(caps) and (lane.spec.shape.most or lane.spec.shape.varies):
            return 1
        counts = (one[name] // need for one in caps for name, need in lane.spec.shape.least if name in one)
        return max(1, min((lane.tasks, *counts)))

    def _fill_gaps(self) -> bool:
        """Starts tasks from outside the best lanes. Returns True to walk again."""
        fleet, untried_lanes = self._fleet, self._queue.untried_lanes
        if self._fill_changed_workers():
            return True
        for lane in self._quotas.released() if self._quotas.enabled else ():
            if self._try_start(lane, fleet.with_capacity(lane.spec.shape), self._earmarks):
                return True
        for lane in sorted(untried_lanes, key=self._ranking.approximate_rank) if untried_lanes else ():
            if self._try_start(lane, fleet.with_capacity(lane.spec.shape), self._earmarks):
                return True
            del untried_lanes[lane]
        return False

    def _fill_changed_workers(self) -> bool:
        """Fills the workers that have changed, until the earmarks need renewing. Returns True if they do."""
        dirty, started = self._fleet.placement_dirty, False
        while dirty:
            worker = next(iter(dirty))
            if worker.usable and worker.free[CPU] > 0:
                earmarked = worker in self._earmarks
                if started and earmarked:
                    return True
                if lane := self._start_best_on(worker):
                    if earmarked or lane in self._by_lane or lane.spec.nodes > 1:
                        return True
                    started = True
                    self._prepare_to_start()
                    continue
            del dirty[worker]
        return started and (bool(self._queue.untried_lanes) or not self._put_off_walk())

    def _start_best_on(self, worker: WorkerState) -> Lane | None:
        """Starts the first task of the best lane that the worker admits, and returns that lane."""
        if fitting := self._queue.shapes.fitting(worker.free):
            for lane in self._lanes_for(worker, fitting):
                if fitting.flags[lane.slot] and self._try_start(lane, (worker,), self._earmarks):
                    return lane
        return None

    def _lanes_for(self, worker: WorkerState, fitting: ShapeSet) -> Iterable[Lane]:
        """Returns the lanes that may fit on a worker now, best first."""
        if not (held := self._earmarks.get(worker)):
            return self._quotas.heads(lambda group: fitting, lambda table: table.may_fit(worker.free))
        now, spare = self._context.now, within(worker.free, held[0].spare)
        beside = self._queue.shapes.fitting(spare)

        def shape_filter(group: LaneGroup) -> ShapeSet | None:
            return fitting if held[0].allows_backfill(group.spec, now) else beside

        def row_filter(table: GroupTable) -> Mask:
            gone_in_time = (table.claim_ms <= held[0].gap_ms(now)) | table.preemptible
            rows = gone_in_time & table.may_fit(worker.free)
            return rows | table.may_fit(spare) if beside else rows

        return self._quotas.for_backfill(shape_filter, row_filter)

    def _try_start(self, lane: Lane, workers: Iterable[WorkerState], earmarks: Earmarks) -> bool:
        """Starts the lane's first task on the first worker that admits it.

        Returns whether the queue changed.
        """
        spec = lane.spec
        if spec.max_running and self._tasks.capped(lane.head):
            self._tasks.park(lane)
            return True
        caps, lasting = self._quotas.node_caps(lane) if self._quotas.may_hold_back else (None, None)
        if caps and self._quotas.exceeded_by(lane):
            return False
        if spec.nodes > 1:
            workers = self._fleet.with_capacity(spec.shape)
        if self._selection.enabled:
            workers = self._selection.order(spec, workers)
        if lane.guaranteed and self._runs.pauses.workers:
            workers = ways_back_last(workers)
        spots = self._spots(lane, workers, earmarks, caps, lasting)
        if len(spots) < spec.nodes:
            return False
        self._start(lane, spots)
        return True

    def _start(self, lane: Lane, spots: list[_Spot]) -> None:
        spec = lane.spec
        self._ranking.starting(lane)
        if self._selection.enabled:
            self._selection.note_start(spec)
        ranks = [spot.worker.machine for spot in spots] if spec.nodes > 1 else []
        for spot in spots:
            if spec.lease:
                self._claims.grant_waiting(lane, spot.worker, spot.grant, spot.capacity, spot.yields)
            else:
                self._runs.dispatch(lane, spot.worker, spot.grant, spot.lender, None, spot.yields, ranks)

    def _spots(
        self,
        lane: Lane,
        workers: Iterable[WorkerState],
        earmarks: Earmarks,
        caps: Capacity | None,
        lasting: Capacity | None,
    ) -> list[_Spot]:
        """Lists places where the lane's first task could start now, up to one for each of its nodes.

        Capacity that no booking will need comes first. Gaps that the task may have to leave for a booking
        come after.
        """
        spots: list[_Spot] = []
        booked: list[WorkerState] = []
        pooled = lasting is not caps
        for candidates, most, yields in ((workers, lasting, False), (booked, caps, True)):
            for worker in candidates:
                if spot := self._spot(lane, worker, earmarks.get(worker), most, yields):
                    spots.append(spot)
                    if len(spots) == lane.spec.nodes:
                        return spots
                elif not yields and (worker.calendar or pooled) and needed_ms(lane.spec) < lane.spec.claim_ms:
                    booked.append(worker)
        return spots

    def _spot(
        self, lane: Lane, worker: WorkerState, held: list[Earmark] | None, caps: Capacity | None, yields: bool
    ) -> _Spot | None:
        spec, now = lane.spec, self._context.now
        # A preempting lane that this task put beyond its quota would lose its earmark to another lane. That
        # lane might preempt this task, which would give the earmark back, and so on without end.
        if (
            held
            and spec.preemptible
            and any(one.preempting and self._quotas.pushes_beyond(lane, one.lane) for one in held)
        ):
            return None
        free = unbooked(worker, needed_on(worker, spec, now) if yields else spec.claim_ms, now)
        free = within(free, caps) if caps else free
        if self._guarantees.enabled:
            free = within(free, self._guarantees.caps(lane, worker))
        if worker.paused:
            free = beside_paused(worker, free, spec.claim_ms, now, worker.staying_paused_for(lane))
        if spec.nodes > 1 and held:
            held = [earmark for earmark in held if earmark.lane is not lane]
        for borrow in (False, True) if held and spec.preemptible else (False,):
            capacity = usable_capacity(free, held, spec, now, borrow)
            if grant := worker.fit(spec.shape, capacity):
                return _Spot(worker, grant, capacity, held[0].job if held and borrow else None, yields)
        return None
