"""Releases or fails the tasks that wait for other jobs, or for single tasks of those.

A task range has one bit in `unmet` for each dependency of its job, and can be queued once every bit is clear.
A dependency that can never be met fails the task, which can fail its own dependents in turn.

One event passes the end of a job on to a limited number of task ranges, and each `Tick` goes on from there.
Nothing of that is stored: a new scheduler is given the outcomes of the ended jobs that are still waited for.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice, repeat

from dibs.core.events import EventContext
from dibs.core.jobs.tasks import Tasks
from dibs.model import limits
from dibs.model.records import JobRecord, Outcome, TaskRange, UpstreamOutcome
from dibs.model.states import After, Reason, State
from dibs.model.text.timestamps import NEVER

MOST_AT_ONCE = 1000

_Steps = Iterator[None]
"""Work that yields once for each task range that it has visited."""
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
        self._unfinished: deque[_Steps] = deque()

    def watch(self, job: JobRecord) -> None:
        for bit, (kind, upstream, position) in enumerate(job.after):
            if upstream not in self._tasks.jobs:
                continue
            if position is None:
                self._waiters.setdefault(upstream, {})[job.id, bit] = kind
            else:
                self._task_waiters.setdefault(upstream, {}).setdefault(position, {})[job.id, bit] = kind

    def catch_up(self, job: JobRecord, endings: Mapping[int, UpstreamOutcome], first: int, end: int) -> None:
        """Gives the new or retried tasks [first, end) the outcomes of upstream tasks that have ended."""
        _take(self._catch_up(job, endings, first, end), NEVER)
        if job.task_ranges:
            self.watch(job)

    def _catch_up(
        self, job: JobRecord, endings: Mapping[int, UpstreamOutcome], first: int, end: int
    ) -> _Steps:
        for bit, (kind, upstream, position) in enumerate(job.after):
            ending = endings.get(upstream, UpstreamOutcome())
            if kind is After.EACH:
                for start, stop, succeeded in ending.task_ranges:
                    yield from self._resolve(job, bit, succeeded, start, stop)
            result = ending.succeeded if position is None else ending.tasks.get(position)
            if result is not None:
                yield from self._resolve(job, bit, result, first, end)

    def load(self, jobs: list[JobRecord], endings: Mapping[int, UpstreamOutcome]) -> None:
        """Watches stored jobs. `endings` has the outcomes that were still being passed on."""
        for job in jobs:
            if job.after:
                self.watch(job)
        if endings:
            self._unfinished.append(self._catch_up_all(jobs, endings))

    def _catch_up_all(self, jobs: list[JobRecord], endings: Mapping[int, UpstreamOutcome]) -> _Steps:
        for job in [job for job in jobs if any(one.upstream in endings for one in job.after)]:
            yield from self._catch_up(job, endings, 0, NEVER)

    @property
    def is_passing_on(self) -> bool:
        """Whether some dependents have yet to learn of a job's end, and so a `Tick` is due."""
        return bool(self._unfinished)

    def propagate(self) -> None:
        """Passes new outcomes to their dependents. Chains can be very long, so this does not recurse."""
        tasks, left = self._tasks, MOST_AT_ONCE
        while tasks.ended:
            upstream, task_range, last = tasks.ended.popleft()
            if upstream.id not in self._waiters and upstream.id not in self._task_waiters:
                continue
            steps = self._pass_on(upstream, task_range, last)
            if upstream.id in tasks.jobs:  # A new scheduler would not look for the outcomes of a live job.
                _take(steps, NEVER)
            elif self._unfinished or not (left := left - _take(steps, left)):
                self._unfinished.append(steps)

    def continue_passing_on(self, to_the_end: bool = False) -> None:
        """Takes up the work that `propagate` has left."""
        left = NEVER if to_the_end else MOST_AT_ONCE
        while self._unfinished and (left := left - _take(self._unfinished[0], left)):
            self._unfinished.popleft()

    def _pass_on(self, upstream: JobRecord, ended: TaskRange, last: bool) -> _Steps:
        tasks = self._tasks
        if upstream.id in self._task_waiters:
            yield from self._pass_on_tasks(ended)
        for (job_id, bit), kind in self._waiters.get(upstream.id, {}).items():
            if (job := tasks.jobs.get(job_id)) is None:
                continue
            if kind is After.EACH:
                yield from self._resolve(job, bit, ended.state is State.SUCCEEDED, ended.first, ended.end)
            elif last:
                yield from self._resolve(job, bit, upstream.succeeded == upstream.size)
        if last:
            self._waiters.pop(upstream.id, None)
            self._task_waiters.pop(upstream.id, None)

    def _pass_on_tasks(self, ended: TaskRange) -> _Steps:
        waiters, positions = self._task_waiters[ended.job], range(ended.first, ended.end)
        for position in positions if len(positions) < len(waiters) else sorted(waiters):
            for job_id, bit in waiters.pop(position, ()) if position in positions else ():
                if job := self._tasks.jobs.get(job_id):
                    yield from self._resolve(job, bit, ended.state is State.SUCCEEDED)

    def _resolve(self, job: JobRecord, bit: int, succeeded: bool, first: int = 0, end: int = NEVER) -> _Steps:
        """Gives the tasks [first, end) the outcome of one dependency. The ranks of a job get it together."""
        while self._tasks.jobs.get(job.id) is job:
            if not (task_ranges := self._tasks.between(job, first, end, limits.NODES)):
                return
            first = task_ranges[-1].end
            self._release_or_fail(job, task_ranges, bit, succeeded)
            yield from repeat(None, len(task_ranges))

    def _release_or_fail(
        self, job: JobRecord, task_ranges: list[TaskRange], bit: int, succeeded: bool
    ) -> None:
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


def _take(steps: _Steps, most: int) -> int:
    """Takes up to so many steps, and counts them."""
    return sum(1 for _ in islice(steps, most))
