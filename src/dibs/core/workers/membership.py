"""Handles workers that join, drain, are lost or are removed, and what follows for their tasks and claims.

The attempts of a lost worker end as lost, its leases end, and its bookings move if they can. Removing a
worker has the same effects, but uses none of its tasks' `lost_retries`. A job with `--each-worker` gets one
task for each worker that could run it, and such a service gains a task whenever a worker joins.
"""

from msgspec.structs import replace

from dibs.core.claims.bookings import Bookings
from dibs.core.claims.lifecycle import Claims
from dibs.core.claims.moves import BookingMoves
from dibs.core.events import EventContext, Joined
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.tasks import Tasks
from dibs.core.queue.shares import Shares
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.reports import Reports
from dibs.core.workers.worker import WorkerState
from dibs.model.providers import Allocation
from dibs.model.records import JobRecord, Outcome, SchedulingSpec, TaskRange
from dibs.model.states import Reason, State
from dibs.model.text.escaping import plural


class Membership:
    """Applies the events that change which workers the site has."""

    def __init__(
        self,
        context: EventContext,
        tasks: Tasks,
        fleet: Fleet,
        runs: Attempts,
        shares: Shares,
        claims: Claims,
        bookings: Bookings,
        reports: Reports,
    ) -> None:
        self._context = context
        self._tasks = tasks
        self._fleet = fleet
        self._runs = runs
        self._shares = shares
        self._claims = claims
        self._bookings = bookings
        self._reports = reports
        self._spread: dict[int, None] = {}
        """The jobs that have a task for each worker. Some may have ended."""
        self._lost: dict[WorkerState, None] = {}
        self.moves = BookingMoves(context, bookings, self._forget)

    def load(self) -> None:
        self._lost = {worker: None for worker in self._fleet.workers.values() if worker.lost}
        self.moves.await_reconnections(self._lost)

    def inherit(self, old: "Membership") -> None:
        for job in old._spread_jobs():
            self.watch(job)

    def watch(self, job: JobRecord) -> None:
        if (task_ranges := job.task_ranges) and task_ranges[0].spec.each_worker:
            self._spread[job.id] = None
            self._fleet.per_worker_services = {one.id: one for one in self._spread_jobs() if _is_service(one)}

    def spread(self, job: JobRecord) -> None:
        """Ties the one task of a new `--each-worker` job to a worker, and adds one for each other."""
        task_range = job.task_ranges[0]
        spec, candidates = (
            task_range.spec,
            [worker for worker in self._fleet.eligible_workers(task_range.spec.shape) if not worker.lost],
        )
        for worker in candidates[:1]:
            self._tasks.amend(task_range, _tied(spec, worker.name))
        for worker in candidates[1:]:
            self._tasks.extend(job, task_range, _tied(spec, worker.name))

    def _spread_jobs(self) -> list[JobRecord]:
        self._spread = {job: None for job in self._spread if job in self._tasks.jobs}
        return [self._tasks.jobs[job] for job in self._spread]

    def join(self, event: Joined) -> None:
        known = self._fleet.workers.get(event.machine.name)
        before, was_lost = known and _capabilities(known), known is not None and known.lost
        newly_eligible = [
            job for job in self._spread_jobs() if was_lost or not (known and _suits(job, known))
        ]
        self._reports.joined(event.machine, event.report)
        worker = self._fleet.workers[event.machine.name]
        if known and _capabilities(known) != before:
            known.set_allocation(None)
            self._bookings.refit(known)
            known.set_allocation(self._fleet.allocations.get(known.name))
        if was_lost:
            self._lost.pop(worker, None)
            self.moves.stop(worker)
            self._bookings.notify_worker_back(worker)
        if worker.allocation and worker.allocation.returning:
            self.drain(worker, True)
        self.moves.start(self._lost)
        for job in newly_eligible:
            if job.task_ranges and _suits(job, worker):
                self._add_task_for(job, worker)

    def _add_task_for(self, job: JobRecord, worker: WorkerState) -> None:
        """Gives a job a task on a worker that has joined.

        A service always gains one. Any other job does only if it has had no worker yet.
        """
        tied = {task_range.spec.shape.worker: task_range for task_range in job.task_ranges}
        wanted = [task_range for task_range in job.task_ranges if not self._cancelling(task_range)]
        if worker.name in tied or not wanted:
            return
        if None in tied:
            self._tasks.amend(tied[None], _tied(tied[None].spec, worker.name))
        elif wanted[-1].spec.service:
            self._tasks.settle(self._tasks.extend(job, wanted[-1], _tied(wanted[-1].spec, worker.name)))

    def _cancelling(self, task_range: TaskRange) -> bool:
        run = self._runs.by_range.get(task_range)
        return run is not None and run.attempt.stop is Reason.CANCELLED

    def leave(self, worker: WorkerState, stopping: bool) -> None:
        self._reports.left(worker, stopping)
        self.moves.await_reconnections(one for one in self._lost if one.machine.removed)

    def lose(self, worker: WorkerState) -> None:
        if worker.machine.removed:
            return
        if worker.attempts() or not worker.machine.drained:
            self._context.audit(
                "worker.lose", worker.name, None, f"it had {plural(len(worker.attempts()), 'running task')}"
            )
        self._empty(worker, f"its worker, {worker.name}, was lost", charged=True)
        worker.machine = self._context.changes.machines[worker.name] = replace(worker.machine, lost=True)
        self._lost[worker] = None
        self.moves.start([worker])

    def remove(self, worker: WorkerState) -> None:
        if worker.machine.removed:
            return
        self._empty(worker, f"its worker, {worker.name}, was removed", charged=False)
        if allocation := worker.allocation:
            self.allocate(worker.name, replace(allocation, returning=True))
            worker.set_allocation(None)
        for job, task_range in self._tied_to(worker):
            if len(job.task_ranges) == 1:  # The service waits for the next worker.
                self._tasks.amend(task_range, _tied(task_range.spec, None))
            else:
                self._tasks.finish(task_range, State.CANCELLED, Outcome(self._context.now))
        self.moves.stop(worker)
        if not worker.calendar:
            self._forget(worker)
            return
        worker.machine = replace(worker.machine, lost=True, removed=True)
        self._context.changes.machines[worker.name], self._lost[worker] = worker.machine, None
        self.moves.start([worker])

    def _forget(self, worker: WorkerState) -> None:
        self._lost.pop(worker, None)
        self.moves.stop(worker)
        self._fleet.remove(worker)
        self._shares.site_resized()
        self._context.changes.machines[worker.name] = None

    def _empty(self, worker: WorkerState, detail: str, charged: bool) -> None:
        worker.online, worker.lost, worker.unknown_attempts = False, True, set()
        self._reports.start_failures.clear(worker)
        self._fleet.review(worker)
        for run in [*worker.attempts(), *worker.window.values()]:
            self._reports.lose(run, detail, charged)
        for run in list(worker.staged.values()):
            self._runs.withdraw(run)
        self._claims.evacuate(worker)
        for _, task_range in self._tied_to(worker):
            if not task_range.spec.recurs:
                self._tasks.finish(
                    task_range, State.FAILED, Outcome(self._context.now, Reason.LOST, detail=detail)
                )

    def _tied_to(self, worker: WorkerState) -> list[tuple[JobRecord, TaskRange]]:
        pairs = ((job, task_range) for job in self._spread_jobs() for task_range in job.task_ranges)
        return [(job, task_range) for job, task_range in pairs if task_range.spec.shape.worker == worker.name]

    def allocate(self, name: str, allocation: Allocation | None) -> None:
        self._context.changes.allocations[name] = allocation
        if allocation is None:
            self._fleet.allocations.pop(name, None)
            return
        self._fleet.allocations[name] = allocation
        if worker := self._fleet.workers.get(name):
            worker.set_allocation(allocation)
            self.drain(worker, worker.machine.drained or allocation.returning)

    def drain(
        self, worker: WorkerState, drained: bool, by: str | None = None, reason: str | None = None
    ) -> None:
        if drained and worker.machine.drained and reason is None:
            by, reason = worker.machine.drained_by, worker.machine.drain_reason
        worker.machine = self._context.changes.machines[worker.name] = replace(
            worker.machine, drained=drained, drained_by=by, drain_reason=reason
        )
        self._fleet.review(worker)


def _tied(spec: SchedulingSpec, worker: str | None) -> SchedulingSpec:
    return replace(spec, shape=replace(spec.shape, worker=worker))


def _is_service(job: JobRecord) -> bool:
    return any(task_range.spec.service for task_range in job.task_ranges)


def _capabilities(worker: WorkerState) -> tuple[object, ...]:
    return worker.total, worker.labels, worker.machine.kinds


def _suits(job: JobRecord, worker: WorkerState) -> bool:
    return worker.could_hold(replace(job.task_ranges[-1].spec.shape, worker=None)) is not None
