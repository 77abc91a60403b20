"""Workers that come and go, and what that means for their tasks and claims."""

from msgspec.structs import replace

from dibs.core.claims.bookings import Bookings
from dibs.core.claims.lifecycle import Claims
from dibs.core.events import EventContext, Joined
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.tasks import Tasks
from dibs.core.queue.fair_share import Shares
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.reports import Reports
from dibs.core.workers.worker import WorkerState
from dibs.model.providers import Allocation
from dibs.model.records import JobRecord, Outcome, SchedulingSpec, TaskRange
from dibs.model.states import Reason, State


class Membership:
    def __init__(
        self,
        turn: EventContext,
        tasks: Tasks,
        fleet: Fleet,
        runs: Attempts,
        shares: Shares,
        claims: Claims,
        bookings: Bookings,
        reports: Reports,
    ) -> None:
        self._turn = turn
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

    def load(self) -> None:
        self._lost = {worker: None for worker in self._fleet.workers.values() if worker.lost}

    def watch(self, job: JobRecord) -> None:
        if job.spans and job.spans[0].terms.each_worker:
            self._spread[job.id] = None
            self._fleet.followers = {one.id: one for one in self._spread_jobs() if _lasts(one)}

    def spread(self, job: JobRecord) -> None:
        """Ties a new job's one task to a worker, and adds another for each other worker that could run it."""
        span = job.spans[0]
        terms, hosts = span.terms, [host for host in self._fleet.hosts(span.terms.shape) if not host.lost]
        for worker in hosts[:1]:
            self._tasks.amend(span, _tied(terms, worker.name))
        for worker in hosts[1:]:
            self._tasks.extend(job, span, _tied(terms, worker.name))

    def _spread_jobs(self) -> list[JobRecord]:
        self._spread = {job: None for job in self._spread if job in self._tasks.jobs}
        return [self._tasks.jobs[job] for job in self._spread]

    def join(self, event: Joined) -> None:
        known = self._fleet.workers.get(event.machine.name)
        before, was_lost = known and _fitness(known), known is not None and known.lost
        strangers = [job for job in self._spread_jobs() if was_lost or not (known and _suits(job, known))]
        self._reports.joined(event.machine, event.report)
        worker = self._fleet.workers[event.machine.name]
        if known and _fitness(known) != before:
            known.lend(None)
            self._bookings.refit(known)
            known.lend(self._fleet.allocations.get(known.name))
        if was_lost:
            self._lost.pop(worker, None)
            self._bookings.reassure(worker)
        if worker.allocation and worker.allocation.returning:
            self.drain(worker, True)
        for lost in self._lost:
            self._bookings.rescue(lost)
        for job in strangers:
            if job.spans and _suits(job, worker):
                self._follow(job, worker)

    def _follow(self, job: JobRecord, worker: WorkerState) -> None:
        """A service gains a task for a worker that joins. Another job only if it has had no worker yet."""
        tied = {span.terms.shape.worker: span for span in job.spans}
        wanted = [span for span in job.spans if not self._cancelling(span)]
        if worker.name in tied or not wanted:
            return
        if None in tied:
            self._tasks.amend(tied[None], _tied(tied[None].terms, worker.name))
        elif wanted[-1].terms.service:
            self._tasks.settle(self._tasks.extend(job, wanted[-1], _tied(wanted[-1].terms, worker.name)))

    def _cancelling(self, span: TaskRange) -> bool:
        run = self._runs.by_span.get(span)
        return run is not None and run.attempt.stop is Reason.CANCELLED

    def lose(self, worker: WorkerState) -> None:
        self._empty(worker, f"its worker, {worker.name}, was lost", charged=True)
        worker.machine = self._turn.changes.machines[worker.name] = replace(worker.machine, lost=True)
        self._lost[worker] = None
        self._bookings.rescue(worker)

    def remove(self, worker: WorkerState) -> None:
        self._empty(worker, f"its worker, {worker.name}, was removed", charged=False)
        if allocation := worker.allocation:
            self.allocate(worker.name, replace(allocation, returning=True))
            worker.lend(None)
        self._bookings.clear(worker)
        for job, span in self._tied_to(worker):
            if len(job.spans) == 1:  # The service waits for the next worker.
                self._tasks.amend(span, _tied(span.terms, None))
            else:
                self._tasks.finish(span, State.CANCELLED, Outcome(self._turn.now))
        self._lost.pop(worker, None)
        self._fleet.remove(worker)
        self._shares.site_resized()
        self._turn.changes.machines[worker.name] = None

    def _empty(self, worker: WorkerState, detail: str, charged: bool) -> None:
        worker.online, worker.lost, worker.strays = False, True, set()
        self._fleet.review(worker)
        for run in [*worker.attempts(), *worker.window.values()]:
            self._reports.lose(run, detail, charged)
        for run in list(worker.staged.values()):
            self._runs.withdraw(run)
        self._claims.evacuate(worker)
        for _, span in self._tied_to(worker):
            if not span.terms.recurs:
                self._tasks.finish(span, State.FAILED, Outcome(self._turn.now, Reason.LOST, detail=detail))

    def _tied_to(self, worker: WorkerState) -> list[tuple[JobRecord, TaskRange]]:
        pairs = ((job, span) for job in self._spread_jobs() for span in job.spans)
        return [(job, span) for job, span in pairs if span.terms.shape.worker == worker.name]

    def allocate(self, name: str, allocation: Allocation | None) -> None:
        self._turn.changes.allocations[name] = allocation
        if allocation is None:
            self._fleet.allocations.pop(name, None)
            return
        self._fleet.allocations[name] = allocation
        if worker := self._fleet.workers.get(name):
            worker.lend(allocation)
            self.drain(worker, worker.machine.drained or allocation.returning)

    def drain(self, worker: WorkerState, drained: bool) -> None:
        worker.machine = self._turn.changes.machines[worker.name] = replace(worker.machine, drained=drained)
        self._fleet.review(worker)


def _tied(terms: SchedulingSpec, worker: str | None) -> SchedulingSpec:
    return replace(terms, shape=replace(terms.shape, worker=worker))


def _lasts(job: JobRecord) -> bool:
    return any(span.terms.service for span in job.spans)


def _fitness(worker: WorkerState) -> tuple[object, ...]:
    return worker.total, worker.labels, worker.machine.kinds


def _suits(job: JobRecord, worker: WorkerState) -> bool:
    return worker.fit(replace(job.spans[-1].terms.shape, worker=None), worker.total) is not None
