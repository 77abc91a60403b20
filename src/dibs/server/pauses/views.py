"""Finds and describes the pauses of a job's tasks."""

from functools import cached_property

from dibs.core.events import Target
from dibs.core.view import Run, SchedulerView
from dibs.model.jobs.pauses import PausePhase
from dibs.model.records import Attempt
from dibs.model.text.timestamps import NEVER, rfc3339
from dibs.server.api.schemas import PauseView


class PausedRuns:
    """Finds the attempts that are paused, or on their way there or back, for one request."""

    def __init__(self, view: SchedulerView) -> None:
        self._view = view

    def of(self, target: Target) -> list[Run]:
        if not (job := self._view.jobs.get(target.job)) or not job.running:
            return []
        # An array may have more task ranges than the site has attempts.
        if target.position is None and job.size > 1:
            return self._by_job.get(target.job, [])
        return [run for run in map(self._view.run_of, self._view.task_ranges(target)) if run and run.pause]

    @cached_property
    def _by_job(self) -> dict[int, list[Run]]:
        found: dict[int, list[Run]] = {}
        paused = (run for worker in self._view.workers.values() for run in worker.attempts() if run.pause)
        for run in sorted(paused, key=lambda run: run.task_range.first):
            found.setdefault(run.task_range.job, []).append(run)
        return found


def pause_view(run: Run) -> PauseView:
    pause, back = run.pause, run.resumes_by
    assert pause
    return PauseView(
        *(pause.phase, pause.cause, pause.held_by),
        made_way_for=str(pause.for_id) if pause.for_id else None,
        since=rfc3339(pause.asked_at),
        resumes_by=rfc3339(back) if back and back < NEVER and pause.phase is PausePhase.PAUSED else None,
        gpu_mem=0 if pause.phase is PausePhase.PAUSING else pause.gpu_bytes,
    )


def paused_s(attempt: Attempt, now: int) -> float:
    """Returns for how long in all an attempt's time limit has stood still."""
    if not (history := attempt.pauses):
        return 0
    return (history.stopped_ms + (max(0, now - history.current.asked_at) if history.current else 0)) / 1000
