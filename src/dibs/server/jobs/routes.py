"""The routes under /v1 that concern jobs."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Literal

from litestar import get, patch, post
from litestar.params import Parameter
from litestar.response import Stream

from dibs.core import events
from dibs.core.events import Target
from dibs.model.errors import InvalidError, NotAllowedError
from dibs.model.jobs.ids import Indices, parse_id
from dibs.model.jobs.spec import JobSpec, Workflow
from dibs.model.protocol.worker_messages import Keys
from dibs.model.states import State
from dibs.server.api import auth, streams
from dibs.server.api.ids import claim, resolve, resolve_all
from dibs.server.api.schemas import (
    Count,
    HistoryPage,
    Ids,
    JobPage,
    JobView,
    Preview,
    Retry,
    Submitted,
    Typed,
    Update,
    WhyView,
)
from dibs.server.files.submitted_trees import read_trees
from dibs.server.jobs import retry as retry_job
from dibs.server.jobs import submit as submit_job
from dibs.server.jobs import validate
from dibs.server.jobs.submit import Submission
from dibs.server.jobs.validate import ValidatedJob
from dibs.server.jobs.views import JobViews
from dibs.server.logs.stream import Cursor, LogStream
from dibs.server.process import disk_reserve
from dibs.server.process.state import RequestContext
from dibs.system import process_limits
from dibs.system.home import STREAMS

Position = Annotated[int, Parameter(ge=0, le=2**62)]
Limit = Annotated[int, Parameter(ge=1, le=500)]
States = Annotated[list[State] | None, Parameter(query="state")]

_PREVIEWED = 10
_RECALL_S = _REUSE_S = 2.0


def _views(context: RequestContext) -> JobViews:
    return JobViews(context.commit_loop, context.caller)


def _own(context: RequestContext, ids: list[str]) -> list[Target]:
    store = context.commit_loop.store
    targets = resolve_all(store, ids)
    for job in () if context.caller.admin else dict.fromkeys(target.job for target in targets):
        if entry := store.queries.job(job):
            context.check_own(f"job {job}", entry.user)
            if store.programs.get(job).program.admin and entry.user == "root":
                raise NotAllowedError(f"job {job} may run as root, so it takes an admin")
    return targets


async def _await_reuse(context: RequestContext, jobs: list[int]) -> None:
    """So that the answer can say whether a result was reused."""
    commit_loop = context.commit_loop
    with commit_loop.watchers.watch(jobs) as watch, suppress(TimeoutError):
        async with asyncio.timeout(_REUSE_S):
            while (
                jobs
                and not commit_loop.watchers.closing
                and any(task_range.job in jobs for task_range in commit_loop.view.awaiting_cache_key)
            ):
                await watch.changes(0.05)


def _denied_limits(context: RequestContext, validated: ValidatedJob) -> list[str]:
    commit_loop, local = context.commit_loop, context.caller.local
    wanted = {
        name: n
        for name, n in process_limits.parse(validated.program.limits)
        if local or name not in process_limits.OF_THE_MACHINE
    }
    for worker, ceilings in commit_loop.gateway.sessions.ceilings.items():
        if (unmet := process_limits.unmet(wanted, ceilings)) and commit_loop.view.could_run(
            worker, validated.scheduling
        ):
            process = "the server" if worker == context.commit_loop.gateway.built_in else "that worker"
            return [
                f"jobs on {worker} run under {unmet}, since {process} was started so and the system does not "
                f"let it undo that; start {process} again from a shell without it"
            ]
    return []


async def _submit(context: RequestContext, workflow: Workflow) -> Submitted:
    commit_loop = context.commit_loop
    validated_jobs = submit_job.validated_jobs(commit_loop, context.caller, workflow)
    disk_reserve.check(context.process)
    digests = await read_trees(
        commit_loop, context.leader.files, context.caller.user, validated_jobs.values()
    )

    def commit() -> tuple[dict[str, int], list[str]]:
        submission = Submission(commit_loop, context.caller, validated_jobs)
        return submission.commit(), list(submission.notes.values())[:10]

    try:
        ids, notes = await commit_loop.transact(commit)
    finally:
        context.leader.files.unpin(digests)
    await _await_reuse(
        context, [ids[step] for step, validated in validated_jobs.items() if validated.scheduling.cache]
    )
    views = _views(context)
    jobs = {step: views.one(Target(ids[step]), full=False) for step in workflow.steps}
    notes += [note for spec in workflow.steps.values() for note in validate.notes(spec)]
    notes += _denied_limits(context, next(iter(validated_jobs.values())))
    return Submitted(jobs, notes + [note for job in list(jobs.values())[:10] for note in views.notes(job)])


@post("/jobs")
async def submit(context: RequestContext, data: JobSpec) -> JobView:
    """Queues a job. It is on the disk when the answer comes."""
    return (await _submit(context, Workflow({"": data}))).jobs[""]


@post("/workflows")
async def submit_workflow(context: RequestContext, data: Workflow) -> Submitted:
    """Queues every step, or none."""
    return await _submit(context, data)


@post("/workflows/preview", status_code=200)
async def preview(context: RequestContext, data: Workflow) -> list[Preview]:
    """Checks a workflow and gives its first commands. Nothing is stored."""
    validated_jobs = submit_job.validated_jobs(context.commit_loop, context.caller, data)
    submission = Submission(context.commit_loop, context.caller, validated_jobs)
    context.commit_loop.view.check_submit(submission.event)
    previews = []
    for step, validated in validated_jobs.items():
        program, indices = validated.program, Indices(validated.program.array or [(0, 1, 1)])
        commands = [
            program.argv(
                program.values(indices[position], validated.items[position] if validated.items else None)
            )
            for position in range(min(validated.size, _PREVIEWED))
        ]
        notes = [*validate.notes(validated.spec), *filter(None, [submission.notes.get(step)])]
        previews.append(Preview(validated.name, validated.size, commands, notes))
    return previews


@get("/jobs")
async def list_jobs(
    context: RequestContext,
    states: States = None,
    ended: Annotated[bool, Parameter(query="all")] = False,
    user: str | None = None,
    worker: str | None = None,
    cursor: Position = 0,
    search: Annotated[str | None, Parameter(max_length=256)] = None,
    order: Literal["oldest", "newest"] = "oldest",
    limit: Limit = 500,
) -> JobPage:
    """The jobs that have not ended, or with `all` or `state` any. `search` is an id or a part of a name.

    A page may be short or empty and still have a `next`.
    """
    live, newest = not (ended or states), order == "newest"
    return _views(context).jobs(cursor, live, states or (), user, worker, search, newest, limit)


@get("/jobs/{id:str}")
async def show(context: RequestContext, id: str) -> JobView:
    """A job, or with `JOB.INDEX` one task."""
    return _views(context).one(resolve(context.commit_loop.store, id))


@get("/jobs/{id:str}/tasks")
async def list_tasks(
    context: RequestContext,
    id: str,
    states: States = None,
    worker: str | None = None,
    cursor: Position = 0,
    limit: Limit = 500,
) -> JobPage:
    """A job's tasks."""
    return _views(context).tasks(resolve(context.commit_loop.store, id), cursor, states or (), worker, limit)


@get("/jobs/{id:str}/why")
async def why(context: RequestContext, id: str) -> WhyView:
    """Why a job or task has not started."""
    return _views(context).why(resolve(context.commit_loop.store, id))


@get("/jobs/{id:str}/logs", media_type=streams.LINES)
async def logs(
    context: RequestContext,
    id: str,
    stream: Literal["stdout", "stderr", "both"] = "stdout",
    attempt: Annotated[int | None, Parameter(ge=1, le=2**62)] = None,
    follow: bool = False,
    cursor: str | None = None,
    tail: Annotated[int | None, Parameter(ge=1, le=2**62)] = None,
) -> Stream:
    """Lines of `{task, attempt, stream, data, cursor, note}` with `data` in base64, then `{"end": true}`.

    With `tail`, it skips ahead whenever it is more than so many bytes behind.
    """
    (target,), wanted = _own(context, [id]), STREAMS if stream == "both" else (stream,)
    output = LogStream(context.leader, target, wanted, attempt, follow, tail)
    return streams.respond(output.lines(Cursor.parse(cursor) if cursor else None))


@post("/jobs/{id:str}/keys", status_code=200)
async def keys(context: RequestContext, id: str, data: Typed) -> Count:
    """Types into the terminal of a job that has one, or resizes it. The count is 0 unless it is running."""
    commit_loop, (target,) = context.commit_loop, _own(context, [id])
    runs = [
        run
        for task_range in commit_loop.view.task_ranges(target)[:1]
        if (run := commit_loop.view.run_of(task_range))
    ]
    for run in (runs := [run for run in runs if run.attempt.worker in commit_loop.gateway.sessions.open]):
        commit_loop.gateway.send(run.attempt.worker, Keys(run.attempt.key, data.data, data.size))
        commit_loop.watchers.notify([target.job])
    return Count(len(runs))


@post("/jobs/keepalive", status_code=200)
async def keepalive(context: RequestContext, data: Ids) -> Count:
    """Says that the client of these jobs is still there."""
    return await _change(context, data.ids, events.KeepAlive)


@post("/jobs/watch", status_code=200, media_type=streams.LINES)
async def watch(context: RequestContext, data: Ids) -> Stream:
    """Lines of `{id, name, state, tasks, why}` as the jobs change, and `{"end": true}` when all end."""
    return streams.respond(
        streams.progress(
            context.commit_loop, context.caller, resolve_all(context.commit_loop.store, data.ids)
        )
    )


async def _change(
    context: RequestContext, ids: list[str], event: Callable[[list[Target]], events.Event]
) -> Count:
    """Applies an event, and gives the number of targets that had not ended."""
    commit_loop = context.commit_loop

    def step() -> tuple[list[Target], int]:
        targets = _own(context, ids)
        live = sum(bool(commit_loop.view.task_ranges(target)) for target in targets)
        commit_loop.apply(event(targets))
        return targets, live

    targets, live = await commit_loop.transact(step)
    # A task in a worker's window could still start. The answer waits until the worker has given it back.
    with commit_loop.watchers.watch(jobs := {target.job for target in targets}) as watch:
        while commit_loop.view.recalling(jobs) and await watch.changes(_RECALL_S):
            pass
    return Count(live)


@post("/jobs/cancel", status_code=200)
async def cancel(context: RequestContext, data: Ids) -> Count:
    """Cancels jobs or tasks. Running ones get TERM, their grace, and KILL."""
    return await disk_reserve.drawing_on(
        context.process.home, lambda: _change(context, data.ids, events.Cancel)
    )


@post("/jobs/hold", status_code=200)
async def hold(context: RequestContext, data: Ids) -> Count:
    """Keeps tasks from starting. Running ones go on."""
    return await _change(context, data.ids, events.Hold)


@post("/jobs/unhold", status_code=200)
async def unhold(context: RequestContext, data: Ids) -> Count:
    """Lets held tasks go."""
    return await _change(context, data.ids, lambda targets: events.Hold(targets, held=False))


@post("/jobs/requeue", status_code=200)
async def requeue(context: RequestContext, data: Ids) -> Count:
    """Stops running tasks and puts them back in the queue, at no cost in retries. For admins."""
    return await _change(context, data.ids, lambda targets: events.Requeue(targets, context.caller.admin))


@post("/jobs/retry", status_code=200)
async def retry(context: RequestContext, data: Retry) -> Count:
    """Runs failed or cancelled tasks again, and counts them."""
    commit_loop = context.commit_loop
    return Count(
        await commit_loop.transact(
            lambda: retry_job.retry(commit_loop, context.caller, _own(context, data.ids), data)
        )
    )


@patch("/jobs/{id:str}")
async def update(context: RequestContext, id: str, data: Update) -> JobView:
    """Changes the priority or the time limit of the tasks that have not ended."""
    if data.priority is None and data.time is None and data.booking is None:
        raise InvalidError("nothing to change", "give a priority, a time or a booking")
    priority = None if data.priority is None else validate.parse_priority(data.priority)
    limit_ms = extra_ms = None
    if (time := str(data.time).strip()).startswith("+"):
        extra_ms = validate.parse_limit(time[1:])
    elif data.time is not None:
        limit_ms = validate.parse_limit(time)
    store, admin = context.commit_loop.store, context.caller.admin
    into = None if data.booking is None else claim(store, data.booking, lease=False)
    if into and into.site:
        raise InvalidError(
            f"booking {into.id} is at {into.site}, where this job's folder and environment do not go",
            f"submit it again with --booking {into.id}",
        )
    booking = into.id if into else None
    if limit_ms:
        validate.check_warning(store.programs.get(resolve(store, id).job).program.warning, limit_ms)
    await _change(
        context,
        [id],
        lambda targets: events.UpdateJob(targets[0], priority, limit_ms, extra_ms, admin, booking),
    )
    return _views(context).one(resolve(context.commit_loop.store, id))


@get("/history")
async def history(context: RequestContext, cursor: str = "0.0") -> HistoryPage:
    """The ended tasks that ran, with what a simulation needs of them."""
    job, position = parse_id(cursor)
    return _views(context).history((job, position or 0))


_LOOKING = (list_jobs, show, list_tasks, why, logs, watch, history)
_CHANGING = (submit, submit_workflow, preview, cancel, hold, unhold, retry, update, keys, keepalive)
routers = [
    auth.routes("jobs", auth.PEOPLE, _LOOKING + _CHANGING),
    auth.routes("jobs", auth.ADMINS, [requeue]),
]
