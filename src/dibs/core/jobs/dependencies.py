"""Releases or fails the tasks that wait for other jobs, or for single tasks of those.

A task range has one bit in `unmet` for each dependency of its job, and can be queued once every bit is clear.
A dependency that can never be met fails the task, which can fail its own dependents in turn.
"""

from collections.abc import Mapping

from dibs.core.events import EventContext, UpstreamOutcome
from dibs.core.jobs.tasks import Tasks
from dibs.model.records import JobRecord, Outcome, TaskRange
from dibs.model.states import After, Reason, State

_Waiters = dict[tuple[int, int], After]
"""Some dependents: (job, index of the dependency) and the kind of each."""


class Dependencies:
    """Tracks which jobs wait for which, and passes on the outcomes of those that end."""

    def __init__(self, context: EventContext, tasks: Tasks) -> None:
        self._context = context
        self._tasks = tasks
        self._waiters: dict[int, _Waiters] = {}
        """The dependents of each upstream job."""
        self._task_waiters: dict[int, dict[int, _Waiters]] = {}
        """The dependents of single tasks, by the upstream job and the task's position."""

    def watch(self, job: JobRecord) -> None:
        for bit, (kind, upstream, position) in enumerate(job.after):
            if upstream not in self._tasks.jobs:
                continue
            if position is None:
                self._waiters.setdefault(upstream, {})[job.id, bit] = kind
            else:
                self._task_waiters.setdefault(upstream, {}).setdefault(position, {})[job.id, bit] = kind

    def catch_up(self, job: JobRecord, endings: Mapping[int, UpstreamOutcome]) -> None:
        """Applies to a new or retried job the outcomes of the upstream tasks that had already ended."""
        for bit, (kind, upstream, position) in enumerate(job.after):
            ending = endings.get(upstream, UpstreamOutcome())
            if kind is After.EACH:
                for first, end, succeeded in ending.task_ranges:
                    self._resolve(job, self._tasks.between(job, first, end), bit, succeeded)
            result = ending.succeeded if position is None else ending.tasks.get(position)
            if result is not None:
                self._resolve(job, list(job.task_ranges), bit, result)
        if job.task_ranges:
            self.watch(job)

    def propagate(self) -> None:
        """Passes every new outcome to its dependents. Chains can be very long, so this does not recurse."""
        tasks = self._tasks
        while tasks.ended:
            upstream, task_range, last = tasks.ended.popleft()
            if upstream.id in self._task_waiters:
                self._propagate_tasks(task_range)
            for (job_id, bit), kind in self._waiters.get(upstream.id, {}).items():
                if (job := tasks.jobs.get(job_id)) is None:
                    continue
                if kind is After.EACH:
                    task_ranges = tasks.between(job, task_range.first, task_range.end)
                    self._resolve(job, task_ranges, bit, task_range.state is State.SUCCEEDED)
                elif last:
                    self._resolve(job, list(job.task_ranges), bit, upstream.succeeded == upstream.size)
            if last:
                self._waiters.pop(upstream.id, None)
                self._task_waiters.pop(upstream.id, None)

    def _propagate_tasks(self, ended: TaskRange) -> None:
        waiters, positions = self._task_waiters[ended.job], range(ended.first, ended.end)
        for position in positions if len(positions) < len(waiters) else sorted(waiters):
            for job_id, bit in waiters.pop(position, ()) if position in positions else ():
                if job := self._tasks.jobs.get(job_id):
                    self._resolve(job, list(job.task_ranges), bit, ended.state is State.SUCCEEDED)

    def _resolve(self, job: JobRecord, task_ranges: list[TaskRange], bit: int, succeeded: bool) -> None:
        kind, upstream, position = job.after[bit]
        for task_range in task_ranges:
            if not task_range.unmet >> bit & 1:
                continue
            if kind.is_met(succeeded):
                task_range.unmet ^= 1 << bit
                self._tasks.settle(task_range)
            else:
                subject = f"job {upstream}" if position is None else f"a task of job {upstream}"
                detail = f"{subject} did not {'fail' if succeeded else 'succeed'}"
                outcome = Outcome(self._context.now, Reason.DEPENDENCY, detail=detail)
                self._tasks.finish(task_range, State.FAILED, outcome)
