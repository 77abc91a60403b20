"""Waits for the outcome of a user's pause or resume."""

import asyncio
from contextlib import suppress

from dibs.core.events import Target
from dibs.core.view import Run
from dibs.model.errors import InvalidError
from dibs.model.jobs.pauses import PausePhase
from dibs.model.text.escaping import plural
from dibs.server.api.ids import resolve_all, task_id
from dibs.server.api.schemas import Changed
from dibs.server.process.state import RequestContext
from dibs.server.stats.views import runs_of_job

_OUTCOME_S, _POLL_S = 20, 0.02
_MOST_AWAITED = 100
"""The response has the outcome for no more than this many tasks."""
_MOST_NOTES = 10


async def with_outcome(context: RequestContext, ids: list[str], changed: Changed, pausing: bool) -> Changed:
    """Waits for the workers to pause or resume the tasks, and adds a note on each that they have not."""
    commit_loop = context.commit_loop
    targets = resolve_all(commit_loop.store, ids[:_MOST_AWAITED])
    tasks = [
        Target(run.task_range.job, run.task_range.first)
        for run in [run for target in targets for run in runs_of_job(commit_loop.view, target)][
            :_MOST_AWAITED
        ]
    ]

    def runs() -> list[Run]:
        return [run for task in tasks for run in runs_of_job(commit_loop.view, task)]

    with suppress(TimeoutError):
        async with asyncio.timeout(_OUTCOME_S):
            while any(map(_is_under_way, runs())) and not commit_loop.watchers.closing:
                await asyncio.sleep(_POLL_S)
    notes = []
    for run in runs():
        name, history = (
            task_id(commit_loop.store, run.task_range.job, run.task_range.first),
            run.attempt.pauses,
        )
        if pausing and history and history.failure:
            notes.append(f"job {name} cannot be paused, and runs on: {history.failure}")
            if len(tasks) == 1:
                raise InvalidError(notes[0])
        elif run.pause and run.pause.phase is not PausePhase.PAUSED:
            notes.append(f"job {name} is still {run.pause.phase}")
        elif run.pause and not (pausing or run.pause.held_by):
            notes.append(f"job {name} cannot resume at once; `dibs why {name}` says when it will")
    for target in targets if pausing else ():
        if target.position is None and (job := commit_loop.view.jobs.get(target.job)) and job.queued:
            queued = plural(job.queued, "queued task")
            notes.append(
                f"job {job.id} has {queued} too, which `dibs hold {job.id}` would keep from starting"
            )
    changed.notes += notes[:_MOST_NOTES]
    return changed


def _is_under_way(run: Run) -> bool:
    return run.pause is not None and run.pause.phase is not PausePhase.PAUSED
