"""Chooses the pausable attempts to pause for a short job or shell that could not otherwise start soon.

A task is short if its time limit is within `pause_for`. An attempt lends it CPUs and GPUs only if the task's
whole limit fits in what is left of the attempt's allowance, a quarter of its own limit. For example, a job
with a limit of 8 hours may be paused for two tasks with a limit of an hour, or for many more if they end
early.

A loan takes nothing that is set aside for others, but it makes the lender end later. It may not push that end
into a booking or another attempt's way back, nor past the earmark of a job that the lender has overtaken. An
earmark can therefore slip only by the allowances of the attempts that were running when its job began to
wait.

Once the lenders have paused, the task starts as planned, even if the pause has changed whose turn it is.
If the plan has been lost or no longer fits, a new one prefers the attempts that are paused already.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice

from msgspec import Struct

from dibs.core.claims.timeline import beside_paused, unbooked
from dibs.core.events import EventContext
from dibs.core.jobs.pauses import Pauses
from dibs.core.placement.earmarks import Earmarks, usable_capacity
from dibs.core.placement.preemption import within_ram
from dibs.core.queue.guarantees import Guarantees
from dibs.core.queue.queue import Lane, Queue
from dibs.core.queue.quotas import Quotas
from dibs.core.queue.shares import SHORT_GRACE_MS
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import Capacity, give, take, tightest, with_freed, within
from dibs.core.workers.fleet import FEW, Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.jobs.pauses import PauseCause, is_given_back
from dibs.model.policy import Policy
from dibs.model.records import SchedulingSpec
from dibs.model.resources import CPU, GPU, Amounts
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import MINUTE

SOON_MS = MINUTE
"""Nothing is paused for a task that is certain to start within this time."""
_MOST_LANES = 32
_MOST_WORKERS = 16
"""The best loan is chosen among those on at most this many workers."""


def is_short(spec: SchedulingSpec, policy: Policy) -> bool:
    """Whether pausable attempts yield to a task. A long grace period counts as part of its limit."""
    within_limit = spec.lease or (spec.limit_ms or NEVER) <= policy.pause_for_ms
    return (
        bool(policy.pause_for_ms) and within_limit and spec.claim_ms <= policy.pause_for_ms + SHORT_GRACE_MS
    )


class Loan(Struct):
    """A place for a short task, once its lenders are paused."""

    worker: WorkerState
    lenders: list[ActiveAttempt]
    grant: Amounts
    capacity: Capacity

    @property
    def to_pause(self) -> list[ActiveAttempt]:
        return [run for run in self.lenders if not run.is_paused]


class ShortJobs:
    """Finds the short lanes, and the loans that would start their first tasks."""

    def __init__(
        self,
        context: EventContext,
        policy: Policy,
        queue: Queue,
        fleet: Fleet,
        pauses: Pauses,
        quotas: Quotas,
        guarantees: Guarantees,
        earmarks: Earmarks,
    ) -> None:
        self._context = context
        self._policy = policy
        self._queue = queue
        self._fleet = fleet
        self._pauses = pauses
        self._quotas = quotas
        self._guarantees = guarantees
        self._earmarks = earmarks
        self._planned: dict[Lane, list[Loan]] = {}
        """The loans whose lenders have been asked to pause."""
        self._searched: dict[Lane, tuple[int, int]] = {}
        """When the whole of a large fleet was last searched for each lane, and how many tasks it had then."""

    def lanes(self) -> Iterator[Lane]:
        """Yields the short lanes in the order for backfill, unless capacity is being freed for them."""
        policy, everything = self._policy, self._queue.shapes.everything()
        longest_ms = policy.pause_for_ms + SHORT_GRACE_MS
        served = {run.pause.for_id for run in self._pauses.pausing if run.pause}
        served.update(one.job for held in self._earmarks.values() for one in held if one.preempting)
        lanes = self._quotas.for_backfill(
            lambda group: everything if group.spec.claim_ms <= longest_ms else None,
            lambda table: table.claim_ms <= longest_ms,
        )
        self._planned = {lane: loans for lane, loans in self._planned.items() if _is_awaited(lane, loans)}
        for lane in chain(list(self._planned), islice(lanes, _MOST_LANES)):
            if is_short(lane.spec, policy) and not lane.beyond_quota and lane.head.job not in served:
                yield lane

    def loans(
        self, lane: Lane, changed: Collection[WorkerState], suits: Callable[[WorkerState], bool] | None
    ) -> list[Loan]:
        """Returns a loan for each node of the lane's first task, or none if a pause would not help."""
        spec, fleet = lane.spec, self._fleet
        planned = self._planned.pop(lane, [])
        if planned and all(
            self._still_fits(lane, loan) and (not suits or suits(loan.worker)) for loan in planned
        ):
            return planned
        workers: Iterable[WorkerState] = self._to_search(lane, changed)
        if spec.nodes > 1:
            workers = dict.fromkeys(chain(fleet.with_capacity(spec.shape), workers))
        found = (self._loan(lane, worker) for worker in filter(suits, workers) if worker.usable)
        loans = sorted(islice(filter(None, found), spec.nodes + _MOST_WORKERS), key=_cost)[: spec.nodes]
        if len(loans) < spec.nodes or not any(loan.lenders for loan in loans):
            return []
        if any(loan.to_pause for loan in loans):
            if self._starts_soon(lane, loans, suits):
                return []
            self._planned[lane] = loans
        return loans

    def _still_fits(self, lane: Lane, loan: Loan) -> bool:
        worker, length_ms, now = loan.worker, lane.spec.claim_ms, self._context.now
        if not (
            worker.usable
            and all(_is_lent(run) and length_ms <= run.allowance_ms(now) for run in loan.lenders)
        ):
            return False
        free = beside_paused(worker, unbooked(worker, length_ms, now), length_ms, now, loan.lenders)
        loan.capacity = within(loan.capacity, tightest((free, self._caps(lane, worker))))
        loan.grant = worker.fit(lane.spec.shape, loan.capacity) or ()
        return bool(loan.grant)

    def _caps(self, lane: Lane, worker: WorkerState) -> Capacity:
        """Returns what quotas, pools and guarantees let the lane's first task take on a worker."""
        _, lasting = self._quotas.node_caps(lane)
        return tightest((lasting or {}, self._guarantees.caps(lane, worker)))

    def _to_search(self, lane: Lane, changed: Collection[WorkerState]) -> list[WorkerState]:
        """Lists the workers with pausable attempts. Most decisions in a large fleet see only changed ones."""
        fleet, now = self._fleet, self._context.now
        if len(fleet.workers) > FEW and lane.spec.nodes == 1:
            searched_at, tasks = self._searched.get(lane, (0, 0))
            if now < searched_at + MINUTE and tasks <= lane.tasks:
                return [worker for worker in changed if worker in fleet.pausable]
            self._searched = {other: last for other, last in self._searched.items() if other.heap}
            self._searched[lane] = now, lane.tasks
        return list(fleet.pausable)

    def _loan(self, lane: Lane, worker: WorkerState) -> Loan | None:
        spec, now = lane.spec, self._context.now
        # What is paused for one task may have CPUs to spare for the next.
        if any(run.worker is worker for run in self._pauses.pausing):
            return None
        lenders = [run for run in worker.runs.values() if self._may_lend(run, lane)]
        if worker.free[CPU] + sum(dict(run.attempt.grant)[CPU] for run in lenders) < lane.cpu:
            return None
        free = unbooked(worker, spec.claim_ms, now)
        before = beside_paused(worker, free, spec.claim_ms, now)
        usable = usable_capacity(before, self._earmarks.get(worker), spec, now, borrow=False)
        earmarked = tuple((n, max(0, before[n]) - max(0, usable[n])) for n in before if is_given_back(n))
        kept = {name: amount for name, amount in usable.items() if not is_given_back(name)}
        caps = tightest((self._caps(lane, worker), kept))

        def loan_from(some: list[ActiveAttempt], stretch: bool = False) -> Loan | None:
            capacity = dict(free)
            for run in some:
                give(capacity, run.grant)
                take(capacity, run.kept)
            take(capacity := dict(beside_paused(worker, capacity, spec.claim_ms, now, some)), earmarked)
            grant = worker.fit(spec.shape, capacity := within(capacity, caps), stretch)
            return Loan(worker, some, grant, capacity) if grant else None

        lenders = within_ram(sorted(lenders, key=lambda run: self._harm(run, lane)), free, spec)
        if not loan_from(lenders):
            return None
        for run in reversed(lenders):
            if loan_from(rest := [other for other in lenders if other is not run]):
                lenders = rest
        return loan_from(lenders, stretch=True)

    def _harm(self, run: ActiveAttempt, lane: Lane) -> tuple[object, ...]:
        """Orders lenders: those that are paused, those least likely to delay an earmark, then the smallest.

        Of the attempts that an earmark waits for, the one that must end first has the most time to spare.
        """
        now = self._context.now
        others = [one for one in self._earmarks.get(run.worker, ()) if one.lane is not lane]
        later = now + lane.spec.claim_ms + run.remaining_ms(now)
        delays = any(run.ends_at <= one.start < later for one in others)
        awaited = any(run in one.waits_for for one in others)
        return not run.is_paused, delays, run.ends_at * awaited, _size(run), -run.allowance_ms(now)

    def _may_lend(self, run: ActiveAttempt, lane: Lane) -> bool:
        spec, now, length_ms = run.task_range.spec, self._context.now, lane.spec.claim_ms
        if not spec.pausable or length_ms > run.allowance_ms(now):
            return False
        if not run.is_paused:
            if not run.can_pause or run.just_paused_in_vain(now):
                return False
        elif not _is_lent(run):
            return False
        if run.deadline <= now + length_ms + 2 * run.pause_ms:
            return False
        worker, end = run.worker, run.own_end(spec)
        later = now + length_ms + run.remaining_ms(now)
        places = self._fleet.places(worker, run.grant)
        promised = [one.start for place in places for one in place.calendar.during(end, later)]
        promised += [other.resumes_by or 0 for other in worker.paused if other is not run]
        for earmark in self._earmarks.get(worker, ()):
            if earmark.lane is lane:
                continue
            if run.yields_to(earmark.lane) and not earmark.allows_backfill(lane.spec, now, borrow=False):
                return False
            if earmark.predates(run):
                promised.append(earmark.start)
        return end == NEVER or not any(end <= moment < later for moment in promised)

    def _starts_soon(
        self, lane: Lane, loans: list[Loan], suits: Callable[[WorkerState], bool] | None
    ) -> bool:
        spec, soon = lane.spec, self._context.now + SOON_MS
        workers: Iterable[WorkerState] = self._fleet.workers.values()
        if len(self._fleet.workers) > FEW:
            own = (w for w, held in self._earmarks.items() if any(one.lane is lane for one in held))
            workers = {*own, *(loan.worker for loan in loans)}
        ready = 0
        for worker in filter(suits, workers):
            ending = (run.grant for run in worker.runs.values() if run.ends_at <= soon)
            free = with_freed(unbooked(worker, SOON_MS + spec.claim_ms, self._context.now), ending)
            others = [earmark for earmark in self._earmarks.get(worker, ()) if earmark.lane is not lane]
            free = usable_capacity(
                beside_paused(worker, free, spec.claim_ms, soon), others, spec, soon, False
            )
            ready += worker.usable and worker.fit(spec.shape, free, stretch=False) is not None
        return ready >= spec.nodes


def _is_lent(run: ActiveAttempt) -> bool:
    """Whether an attempt is paused for short jobs, and waits to resume."""
    return run.resumes_by is not None and run.pause is not None and run.pause.cause is PauseCause.SHORT_JOB


def _is_awaited(lane: Lane, loans: list[Loan]) -> bool:
    return bool(lane.heap) and any(run.is_pausing or run.is_paused for loan in loans for run in loan.lenders)


def _size(run: ActiveAttempt) -> tuple[int, int]:
    grant = dict(run.attempt.grant)
    return grant.get(GPU, 0), grant[CPU]


def _cost(loan: Loan) -> tuple[int, ...]:
    sizes = [_size(run) for run in loan.to_pause]
    return sum(gpu for gpu, _ in sizes), sum(cpu for _, cpu in sizes), len(loan.lenders)
