"""Sums up what a job's ended attempts used, for `dibs show`."""

import asyncio

from dibs.core.events import Target
from dibs.model.errors import UnreachableError
from dibs.model.states import ENDED
from dibs.server.api.schemas import JobView
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.stats.schemas import UsedView
from dibs.server.stats.suggestions import Asked, suggest
from dibs.store.tables.use_histories import UseTotals

_TASKS_AT_A_TIME = 5000
_ARRAYS_REMEMBERED = 1000


class UsedViews:
    """Builds a job's `UsedView`. An array is added up once it has ended, and the totals are remembered."""

    def __init__(self, commit_loop: CommitLoop) -> None:
        self._commit_loop = commit_loop
        self._arrays: dict[tuple[str, str | None], UseTotals] = {}

    async def of(self, target: Target, job: JobView) -> UsedView | None:
        """Returns None for an array that has not ended, and for a job with no ended attempt of its own."""
        tasks = sum(job.tasks.values())
        if job.same_as or not any(attempt.ended_at for attempt in job.attempts):
            return None
        if tasks == 1:
            used, first = UseTotals(), target.position or 0
            self._commit_loop.store.histories.add_up(used, target.job, first, first + 1)
        elif job.state in ENDED:
            used = await self._of_array(target.job, job, tasks)
        else:
            return None
        mean_cpu = used.cpu_ms / used.cpu_measured_ms if used.cpu_measured_ms else None
        # The highest mean of one attempt counts a short attempt as a second long, and so may be the lower.
        peaks = [cpu for cpu in (used.peak_cpu, used.mean_cpu, mean_cpu) if cpu is not None]
        return UsedView(
            attempts=used.attempts,
            cpu=None if mean_cpu is None else round(mean_cpu, 3),
            peak_cpu=round(max(peaks), 3) if peaks else None,
            peak_mem=used.mem_bytes,
            longest_s=used.longest_ms / 1000,
            gpus_used=used.gpus_used,
            gpu_utilisation=round(used.gpu_utilisation / used.gpu_samples, 3) if used.gpu_samples else None,
            peak_gpu_mem=used.gpu_mem_bytes,
            suggested=suggest(self._asked(target, job), used),
        )

    async def _of_array(self, job_id: int, job: JobView, tasks: int) -> UseTotals:
        key = job.id, job.ended_at  # A retry gives the job a new end.
        if not (used := self._arrays.get(key)):
            used = UseTotals()
            for first in range(0, tasks, _TASKS_AT_A_TIME):
                if first:
                    await asyncio.sleep(0)  # Let waiting commits run first.
                if self._commit_loop.closed:
                    raise UnreachableError("the server is stopping")
                self._commit_loop.store.histories.add_up(used, job_id, first, first + _TASKS_AT_A_TIME)
            if len(self._arrays) >= _ARRAYS_REMEMBERED:
                del self._arrays[next(iter(self._arrays))]
            self._arrays[key] = used
        return used

    def _asked(self, target: Target, job: JobView) -> Asked:
        last, needs = job.attempts[-1], dict(job.needs)
        for name in job.needs_up_to.keys() & last.granted.keys():  # A range is judged by what it was granted.
            needs[name] = last.granted[name]
        worker = self._commit_loop.view.workers.get(last.worker)
        sizes = (gpu.mem_bytes for gpu in worker.machine.devices if gpu.id in last.devices) if worker else ()
        # A task that went on to succeed, as after a retry with more memory, has no failure.
        failures = {job.reason, *(group.reason for group in job.failures)}
        is_shell = self._commit_loop.store.programs.get(target.job).program.terminal is not None
        return Asked(needs, job.time_s, next(iter(sizes), None), failures, job.service or is_shell)
