"""Updates attempts and workers from the reports that workers send.

A worker that connects reports all that it holds. If an attempt is missing from that report, the attempt never
started, and its task is queued again at no cost. If the worker's incarnation has changed, as after a reboot,
the attempt may have run, so it counts as lost. An attempt that the worker runs and the database does not have
is stopped.
"""

from itertools import islice

from msgspec.structs import replace

from dibs.core.events import EventContext
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.retry_policy import back_off_ms
from dibs.core.jobs.tasks import Tasks
from dibs.core.placement.prefetch import Prefetch
from dibs.core.queue.shares import Shares
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.gpu_health import GpuHealth
from dibs.core.workers.start_failures import StartFailures
from dibs.core.workers.worker import WorkerState
from dibs.model import limits
from dibs.model.jobs import prepare_needs
from dibs.model.protocol.worker_messages import (
    CannotRunHere,
    Discard,
    Limit,
    Report,
    Result,
    Status,
    StopAttempt,
)
from dibs.model.records import Outcome, SchedulingSpec, WorkerInfo
from dibs.model.states import Reason

_MOST_MARKS = 4096
_USUAL_DELAY_MS = 1000
_HAD_STARTED = frozenset((None, Reason.EXIT, Reason.SIGNAL, Reason.TIMEOUT, Reason.MEMORY))


class Reports:
    """Applies workers' reports, and backs off from workers that refuse tasks."""

    def __init__(
        self,
        context: EventContext,
        tasks: Tasks,
        fleet: Fleet,
        runs: Attempts,
        shares: Shares,
        windows: Prefetch,
        gpu_health: GpuHealth,
    ) -> None:
        self._context = context
        self._fleet = fleet
        self._runs = runs
        self._shares = shares
        self._prefetch = windows
        self._tasks = tasks
        self._gpu_health = gpu_health
        self.start_failures = StartFailures(context, fleet, runs)
        self._back_off_until: dict[WorkerState, int] = {}

    def joined(self, machine: WorkerInfo, report: Report) -> None:
        known = self._fleet.workers.get(machine.name)
        remembers = known is not None and known.machine.incarnation == machine.incarnation
        old = known.machine if known else WorkerInfo(machine.name, ())
        machine = replace(
            machine,
            lost=False,
            removed=False,
            drained=old.drained,
            drained_by=old.drained_by,
            drain_reason=old.drain_reason,
            gpu_faults=old.gpu_faults,
        )
        worker = self._fleet.join(machine)
        self._context.changes.machines[machine.name] = machine
        self._shares.site_resized()
        worker.online, worker.lost, worker.status, worker.unknown_attempts = True, False, Status(), set()
        worker.cached_inputs.update(dict.fromkeys((mark, 0) for mark in report.holds))
        self.reported(worker, report)
        staged = {*report.preparing, *report.prepared}
        # The order to run these steps was lost, and the time that they were given has been passing.
        missed = {key for key in report.prepared if (run := worker.staged.get(key)) and run.runs_step}
        staged -= (missed := missed.difference(report.steps_done))
        for key in sorted(missed | (staged - worker.staged.keys())):
            self._context.order(worker.name, Discard(key))
        for key, run in list(worker.staged.items()):
            if key not in staged:
                self._runs.withdraw(run)
            elif run.attempt.stop:
                self._context.order(worker.name, self._runs.stop_order(run))
            elif key in report.preparing:
                self._context.order(worker.name, Limit(key, run.task_range.spec.limit_ms))
        kept = {*(key for key, _ in report.started), *report.lined_up}
        for run in [*worker.attempts(), *worker.window.values()]:
            key = run.key
            if key in kept:
                # Orders may have been lost with the last session. All are safe to repeat.
                order = (
                    self._runs.stop_order(run)
                    if run.attempt.stop
                    else Limit(key, run.task_range.spec.limit_ms)
                )
                self._context.order(worker.name, order)
                self._runs.pauses.repeat_order(run)
            elif remembers:
                self._runs.withdraw(run)
            else:
                self.lose(run, f"{worker.name} restarted and has no record of the attempt")
        self._fleet.review(worker)

    def lose(self, run: ActiveAttempt, detail: str, charged: bool = True) -> None:
        """Ends an attempt as lost. A prefetched one may have started, so it is lost too, but at no cost."""
        if windowed := run.attempt.started_at is None:
            self._runs.begin(run, self._context.now)
        self._runs.end(run, Outcome(self._context.now, Reason.LOST, detail=detail), charged and not windowed)

    def left(self, worker: WorkerState, stopping: bool) -> None:
        worker.online = False
        for run in list(worker.staged.values()) if stopping else ():
            self._runs.withdraw(run)
        self._fleet.review(worker)

    def reported(self, worker: WorkerState, report: Report) -> None:
        """Applies one report. A result for an attempt that the worker does not hold changes nothing."""
        now = self._context.now
        # Only differences on the worker's clock are trusted, so skew between machines does no harm.
        skew_ms = now - report.sent_at
        before = (worker.status, worker.fault)
        if report.status is not None:  # A GPU's fault must be known before the failure that it caused.
            self._gpu_health.update(worker, report.status)
        for key, started_at in report.started:
            if key in worker.window:
                self._runs.begin(worker.window[key], min(now, started_at + skew_ms))
            elif not worker.attempt(key):
                worker.unknown_attempts.add(key)
                self._context.order(worker.name, StopAttempt(key))
        for state in report.pauses:
            if run := worker.attempt(state.key):
                self._runs.pauses.answered(run, state)
        for result in report.results:
            worker.unknown_attempts.discard(result.key)
            if run := worker.window.get(result.key):
                self._runs.begin(run, min(now, result.started_at + skew_ms))
            if run := run or worker.held(result.key):
                true_start, ended_at = self._times(run, result, skew_ms)
                if result.outcome.outputs:
                    _remember(worker, [(-run.task_range.job, run.task_range.first)])
                self._prefetch.observe(run, result.ran_ms or result.outcome.ended_at - result.started_at)
                outcome = replace(result.outcome, ended_at=ended_at)
                self._ended(worker, run, outcome, true_start, result.machine_fault)
        for key in report.prepared:
            if (run := worker.staged.get(key)) and (not run.runs_step or key in report.steps_done):
                _remember(worker, [(mark, 0) for mark, _ in run.task_range.spec.inputs if mark > 0])
                self._runs.prepared(run)
        for key in (*report.returned, *report.refused):
            if run := worker.held(key):
                self._runs.withdraw(run)
        for unfit in report.unfit:
            if run := worker.held(unfit.key):
                self.start_failures.failed(worker, run, unfit.detail, unfit.machine_fault)
                self._unfit(worker, run, unfit)
        if report.refused:
            worker.refusals += 1
            worker.backing_off, self._back_off_until[worker] = True, now + back_off_ms(worker.refusals)
        elif report.results and worker.refusals:
            worker.refusals, worker.backing_off = 0, False
        if report.status is not None:
            worker.status = report.status
            self._fleet.stalled[worker.name] = report.status.stalled
            if not report.status.stalled:
                del self._fleet.stalled[worker.name]
            self._gpu_health.stop_attempts(worker)
        if before != (worker.status, worker.fault):
            self._fleet.review(worker)

    def _ended(
        self,
        worker: WorkerState,
        run: ActiveAttempt,
        outcome: Outcome,
        true_start: int | None,
        machine_fault: bool,
    ) -> None:
        """Ends an attempt, at no cost to its task if the worker or its GPU may be to blame."""
        excused, failures = (
            outcome.reason and self._gpu_health.excuse(worker, run, outcome),
            self.start_failures,
        )
        if not excused and outcome.reason is Reason.SPAWN:
            failures.failed(worker, run, outcome.detail, machine_fault)
            spec = run.task_range.spec
            doubted = (machine_fault or failures.is_suspect(worker)) and run.attempt.stop is None
            if doubted and spec.nodes == 1 and self._could_start_elsewhere(worker, spec):
                self._runs.amend(run, _avoiding(worker, spec))
                excused = outcome
            elif doubted and machine_fault and worker.set_aside:
                excused = outcome
        elif failures.streaks and outcome.reason in _HAD_STARTED:
            failures.started(worker, run)
        self._runs.end(run, excused or outcome, charged=not excused, true_start=true_start)

    def _could_start_elsewhere(self, worker: WorkerState, spec: SchedulingSpec) -> bool:
        """Whether another worker has capacity now. A mistyped command must not wait long to fail again."""
        shape = replace(_avoiding(worker, spec).shape, staged_on=None)
        others = () if self._fleet.confines(spec) else self._fleet.with_capacity(shape)
        return any(other.fit(shape, other.free) for other in others)

    def _times(self, run: ActiveAttempt, result: Result, skew_ms: int) -> tuple[int | None, int]:
        """Returns the attempt's true start, or None if the stored start is right, and its end."""
        now, began, ran_ms = self._context.now, run.attempt.started_at, result.ran_ms
        ended_at = max(began or run.attempt.staged_at or 0, min(now, result.outcome.ended_at + skew_ms))
        if began is None or ran_ms is None or abs(ended_at - began - ran_ms) <= _USUAL_DELAY_MS:
            return None, ended_at
        # An order or a report was delayed, or a clock was set. The run time is known, so the worker's own
        # clock places the attempt, as far as that gives possible times.
        ran_ms = min(max(0, ran_ms), limits.DURATION_MS)
        ended_at = min(now, max(began + ran_ms, result.outcome.ended_at))
        return ended_at - ran_ms, ended_at

    def _unfit(self, worker: WorkerState, run: ActiveAttempt, unfit: CannotRunHere) -> None:
        """Handles a task that cannot run on this worker: it tries the others at no cost, then fails."""
        task_range = run.task_range

        def has_others(spec: SchedulingSpec) -> bool:
            others = (
                other
                for other in self._fleet.eligible_workers(
                    replace(prepare_needs.covering(_avoiding(worker, spec)), staged_on=None)
                )
                if not other.lost
            )
            return not self._fleet.confines(spec) and len(list(islice(others, spec.nodes))) == spec.nodes

        if not has_others(task_range.spec):
            if unfit.machine_fault and worker.set_aside:  # The task waits until the worker is tried again.
                self._runs.withdraw(run)
                return
            if run.key in worker.window:
                self._runs.begin(run, self._context.now)
            reason = Reason.PREPARE if unfit.full else Reason.SPAWN
            self._runs.end(run, Outcome(self._context.now, reason, detail=unfit.detail))
            return
        spec = task_range.spec
        alike = (
            self._tasks.jobs[task_range.job].task_ranges
            if unfit.whole_job or spec.nodes > 1
            else [task_range]
        )
        for other in [other for other in alike if other.spec == spec]:
            if its_run := self._runs.by_range.get(other):
                self._runs.amend(its_run, _avoiding(worker, spec))
            else:
                self._tasks.amend(other, _avoiding(worker, spec))
        self._runs.withdraw(run)

    @property
    def next_due(self) -> int:
        return min((self.start_failures.next_due, *self._back_off_until.values()))

    def end_back_offs(self) -> None:
        self.start_failures.review()
        for worker, until in list(self._back_off_until.items()):
            if until > self._context.now:
                continue
            del self._back_off_until[worker]
            worker.backing_off = False
            if self._fleet.workers.get(worker.name) is worker:
                self._fleet.review(worker)


def _avoiding(worker: WorkerState, spec: SchedulingSpec) -> SchedulingSpec:
    avoid = tuple(sorted({*spec.shape.avoid, worker.name}))
    return replace(spec, shape=replace(spec.shape, avoid=avoid))


def _remember(worker: WorkerState, marks: list[tuple[int, int]]) -> None:
    for mark in marks:
        worker.cached_inputs.pop(mark, None)
        worker.cached_inputs[mark] = None
    while len(worker.cached_inputs) > _MOST_MARKS:
        del worker.cached_inputs[next(iter(worker.cached_inputs))]
