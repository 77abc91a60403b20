"""Releases or fails the tasks that wait for other jobs.

A task range has one bit in `unmet` for each dependency of its job, and can be queued once every bit is clear.
A dependency that can never be met fails the task, which can fail its own dependents in turn.
"""

from collections.abc import Mapping

from dibs.core.events import EventContext, UpstreamOutcome
from dibs.core.jobs.tasks import Tasks
from dibs.model.records import JobRecord, Outcome, TaskRange
from dibs.model.states import After, Reason, State


class Dependencies:
    """Tracks which jobs wait for which, and passes on the outcomes of those that end."""

    def __init__(self, context: EventContext, tasks: Tasks) -> None:
        self._context = context
        self._tasks = tasks
        self._waiters: dict[int, dict[tuple[int, int], After]] = {}
        """Maps each upstream job to its dependents: (job, index of the dependency) and the kind of each."""

    def watch(self, job: JobRecord) -> None:
        for bit, (kind, upstream) in enumerate(job.after):
            if upstream in self._tasks.jobs:
                self._waiters.setdefault(upstream, {})[job.id, bit] = kind

    def catch_up(self, job: JobRecord, endings: Mapping[int, UpstreamOutcome]) -> None:
        """Applies to a new or retried job the outcomes of the upstream tasks that had already ended."""
        for bit, (kind, upstream) in enumerate(job.after):
            ending = endings.get(upstream, UpstreamOutcome())
            if kind is After.EACH:
                for first, end, succeeded in ending.task_ranges:
                    self._resolve(self._tasks.between(job, first, end), bit, upstream, succeeded)
            if ending.succeeded is not None:
                self._resolve(list(job.task_ranges), bit, upstream, ending.succeeded or kind is After.ANY)
        if job.task_ranges:
            self.watch(job)

    def propagate(self) -> None:
        """Passes every new outcome to its dependents. Chains can be very long, so this does not recurse."""
        tasks = self._tasks
        while tasks.ended:
            upstream, task_range, last = tasks.ended.popleft()
            for (job_id, bit), kind in self._waiters.get(upstream.id, {}).items():
                if (job := tasks.jobs.get(job_id)) is None:
                    continue
                if kind is After.EACH:
                    task_ranges = tasks.between(job, task_range.first, task_range.end)
                    self._resolve(task_ranges, bit, upstream.id, task_range.state is State.SUCCEEDED)
                elif last:
                    met = kind is After.ANY or upstream.succeeded == upstream.size
                    self._resolve(list(job.task_ranges), bit, upstream.id, met)
            if last:
                self._waiters.pop(upstream.id, None)

    def _resolve(self, task_ranges: list[TaskRange], bit: int, upstream: int, met: bool) -> None:
        for task_range in task_ranges:
            if not task_range.unmet >> bit & 1:
                continue
            if met:
                task_range.unmet ^= 1 << bit
                self._tasks.settle(task_range)
            else:
                outcome = Outcome(
                    self._context.now, Reason.DEPENDENCY, detail=f"job {upstream} did not succeed"
                )
                self._tasks.finish(task_range, State.FAILED, outcome)
