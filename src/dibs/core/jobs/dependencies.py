"""Releases or fails the tasks that wait for other jobs."""

from collections.abc import Mapping

from dibs.core.events import EventContext, UpstreamOutcome
from dibs.core.jobs.tasks import Tasks
from dibs.model.records import JobRecord, Outcome, TaskRange
from dibs.model.states import After, Reason, State


class Dependencies:
    def __init__(self, turn: EventContext, tasks: Tasks) -> None:
        self._turn = turn
        self._tasks = tasks
        self._waiters: dict[int, dict[tuple[int, int], After]] = {}
        """By the job waited for: who waits, which of its dependencies that is, and the kind."""

    def watch(self, job: JobRecord) -> None:
        for bit, (kind, upstream) in enumerate(job.after):
            if upstream in self._tasks.jobs:
                self._waiters.setdefault(upstream, {})[job.id, bit] = kind

    def catch_up(self, job: JobRecord, endings: Mapping[int, UpstreamOutcome]) -> None:
        """Applies to a new or revived job what had ended before it came."""
        for bit, (kind, upstream) in enumerate(job.after):
            ending = endings.get(upstream, UpstreamOutcome())
            if kind is After.EACH:
                for first, end, succeeded in ending.spans:
                    self._resolve(self._tasks.between(job, first, end), bit, upstream, succeeded)
            if ending.succeeded is not None:
                self._resolve(list(job.spans), bit, upstream, ending.succeeded or kind is After.ANY)
        if job.spans:
            self.watch(job)

    def propagate(self) -> None:
        """Tells the dependents of all that has ended. A loop, because chains can be very long."""
        tasks = self._tasks
        while tasks.ended:
            upstream, span, last = tasks.ended.popleft()
            for (job_id, bit), kind in self._waiters.get(upstream.id, {}).items():
                if (job := tasks.jobs.get(job_id)) is None:
                    continue
                if kind is After.EACH:
                    spans = tasks.between(job, span.first, span.end)
                    self._resolve(spans, bit, upstream.id, span.state is State.SUCCEEDED)
                elif last:
                    met = kind is After.ANY or upstream.succeeded == upstream.size
                    self._resolve(list(job.spans), bit, upstream.id, met)
            if last:
                self._waiters.pop(upstream.id, None)

    def _resolve(self, spans: list[TaskRange], bit: int, upstream: int, met: bool) -> None:
        for span in spans:
            if not span.unmet >> bit & 1:
                continue
            if met:
                span.unmet ^= 1 << bit
                self._tasks.settle(span)
            else:
                outcome = Outcome(self._turn.now, Reason.DEPENDENCY, detail=f"job {upstream} did not succeed")
                self._tasks.finish(span, State.FAILED, outcome)
