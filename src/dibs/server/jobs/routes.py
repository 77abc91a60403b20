"""The routes that submit, list, watch and change jobs."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Annotated, Literal

from litestar import get, patch, post
from litestar.params import Parameter
from litestar.response import Stream
from msgspec import UNSET
from msgspec.structs import replace

from dibs.core import events
from dibs.core.events import Target
from dibs.model import limits
from dibs.model.access.roles import Role
from dibs.model.errors import InvalidError
from dibs.model.jobs.ids import Indices, parse_id
from dibs.model.jobs.spec import JobSpec, Workflow
from dibs.model.resources import shape_to_json
from dibs.model.states import State
from dibs.model.text.units import SECOND
from dibs.server.api import auth, job_tokens, streams
from dibs.server.api.ids import resolve, resolve_all, resolve_in_turns
from dibs.server.api.principal import Principal
from dibs.server.api.schemas import (
    BuildView,
    Cancelling,
    Changed,
    Changing,
    HistoryPage,
    Holding,
    Ids,
    JobPage,
    JobView,
    Preview,
    Retry,
    SimilarJob,
    Submitted,
    Update,
    WhyView,
)
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.pacing import paced, split
from dibs.server.files.submitted_trees import read_trees
from dibs.server.jobs import copies, placeholder_notes, selection, validate
from dibs.server.jobs.access import resolve_own, resolve_own_in_turns
from dibs.server.jobs.bulk import large_changes, large_submissions
from dibs.server.jobs.bulk.job_change import JobChange
from dibs.server.jobs.bulk.pieces import PIECE, fit_in_one
from dibs.server.jobs.control import JobControl
from dibs.server.jobs.selection import JobSelection, SelectedJobs
from dibs.server.jobs.submit import Submission, validated_in_turns
from dibs.server.jobs.update import update_event
from dibs.server.jobs.validate import ValidatedJob
from dibs.server.jobs.views import JobViews, moment
from dibs.server.pauses.outcome import with_outcome
from dibs.server.process import disk_reserve
from dibs.server.process.state import RequestContext
from dibs.server.stats import views as stats_views
from dibs.store.tables.jobs import JobFilter
from dibs.system import process_limits

Position = Annotated[int, Parameter(ge=0, le=2**62)]
Limit = Annotated[int, Parameter(ge=1, le=limits.PAGE)]
States = Annotated[list[State] | None, Parameter(query="state")]

_PREVIEW_TASKS = _JOBS_WITH_NOTES = 10
_RECALL_S = _STATS_SHOWN = 100
_REUSE_S = 2.0


def _views(context: RequestContext) -> JobViews:
    return JobViews(context.commit_loop, context.caller)


async def _await_reuse(context: RequestContext, jobs: set[int]) -> None:
    """Waits briefly for the result cache, so that the response can say whether a result was reused."""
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
    """Returns a note if a worker that could run the job cannot give it the process limits it asks for."""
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


async def _submit(context: RequestContext, workflow: Workflow, compact: bool = False) -> Submitted:
    commit_loop = context.commit_loop
    steps = await validated_in_turns(commit_loop, context.caller, workflow)
    disk_reserve.check(context.process)
    digests = await read_trees(commit_loop, context.leader.files, context.caller.user, steps.values())
    try:
        submission = await large_submissions.submit(commit_loop, context.caller, steps)
    finally:
        context.leader.files.unpin(digests)
    ids, notes = submission.ids, list(submission.notes.values())[:10]
    await _await_reuse(
        context, {ids[step] for step, validated in steps.items() if validated.scheduling.cache}
    )
    views = _views(context)
    jobs, similar, unfilled = dict[str, JobView](), dict[str, SimilarJob](), list[str]()
    async for step in paced(workflow.steps):
        job, one = ids[step], steps[step]
        view = (
            views.submitted(step, job, one) if submission.is_new(step) else views.one(Target(job), full=False)
        )
        if isinstance(view, JobView):
            jobs[step] = view
        elif compact and len(jobs) >= _JOBS_WITH_NOTES:
            similar[step] = view
        else:
            jobs[step] = replace(jobs[view.like], id=view.id, name=view.name, command=view.command)
        unfilled += placeholder_notes.unfilled(one.spec, one.program)
    notes += list(dict.fromkeys(unfilled))[:20]
    notes += list(dict.fromkeys(note for validated in steps.values() for note in validated.notes))[:10]
    notes += _denied_limits(context, next(iter(steps.values())))
    notes += [note for job in list(jobs.values())[:_JOBS_WITH_NOTES] for note in views.notes(job)]
    return Submitted(jobs, notes, similar or UNSET)


@post("/jobs")
async def submit(context: RequestContext, data: JobSpec) -> JobView:
    """Submit a job.

    The job is stored on disk before the response is sent.
    """
    submitted = await _submit(context, Workflow({"": data}))
    submitted.jobs[""].notes = submitted.notes
    return submitted.jobs[""]


@post("/workflows")
async def submit_workflow(context: RequestContext, data: Workflow, compact: bool = False) -> Submitted:
    """Submit a workflow.

    Either every step is queued, or none is. With `compact`, a job that differs from an earlier step's only in
    its id, name and command may be listed in `similar` instead of `jobs`.
    """
    return await _submit(context, data, compact)


@post("/workflows/preview", status_code=200)
async def preview(context: RequestContext, data: Workflow) -> list[Preview]:
    """Validate a workflow and preview its commands.

    The response has the commands of each step's first ten tasks. Nothing is stored.
    """
    steps = await validated_in_turns(context.commit_loop, context.caller, data)
    submission = Submission(context.commit_loop, context.caller, steps, numbered=False)
    async for _ in paced(submission.rehearse()):
        pass
    previews = []
    async for step, validated in paced(steps.items()):
        program, indices = validated.program, Indices(validated.program.array or [(0, 1, 1)])
        commands = [
            program.argv(
                program.values(indices[position], validated.items[position] if validated.items else None)
            )
            for position in range(min(validated.size, _PREVIEW_TASKS))
        ]
        notes = placeholder_notes.unfilled(validated.spec, program)
        notes += filter(None, [*validated.notes, submission.notes.get(step)])
        spec = validated.scheduling
        previews.append(
            Preview(
                *(validated.name, validated.size, commands, notes, *shape_to_json(spec.shape)),
                time_s=spec.limit_ms and spec.limit_ms / SECOND,
                group=spec.group,
                at=moment(spec.start_at),
                deadline=moment(spec.end_by),
            )
        )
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
    task_state: State | None = None,
    any_case: bool = False,
    build: Annotated[str | None, Parameter(max_length=256)] = None,
) -> JobPage:
    """List jobs.

    By default only jobs that have not ended are listed. Use `all`, `state` or `task_state` to include ended
    jobs. `task_state` also finds an array that has only some tasks in that state. `search` is an id, or a
    part of a name in any case. With `any_case`, the case of `user` does not matter either. A page may be
    short or empty and still have a `next` cursor. The actions of builds are listed only with `search`, or
    with `build`, which is a build's id or `all`.
    """
    if any_case and len(user or "") > limits.NAME_CHARS:
        raise InvalidError(f"user: it is longer than {limits.NAME_CHARS} characters")
    wanted = JobFilter(
        live=not (ended or states or task_state),
        states=states or (),
        task_state=task_state,
        user=user,
        user_in_any_case=any_case,
        worker=worker,
        search=search,
    )
    selection.limit_to_build(wanted, build, with_actions=bool(search))
    page = await _views(context).jobs(wanted, cursor, order == "newest", limit)
    if wanted.actions is False and not cursor:
        builds = (BuildView(*row) for row in context.commit_loop.store.builds.live())
        page.builds = [one for one in builds if user is None or one.user.lower() == user.lower()]
    return page


@post("/jobs/select", status_code=200)
async def select(context: RequestContext, data: JobSelection) -> SelectedJobs:
    """Find the ids of jobs and tasks by ranges of ids, name, user, state and time of submission.

    Nothing is changed. Pass the ids on to the route that `purpose` names, with the same `states`.
    """
    return await selection.select(context.commit_loop, context.caller, data)


@post("/jobs/describe", status_code=200)
async def describe(context: RequestContext, data: Ids) -> list[JobView]:
    """Get up to 500 jobs or tasks, with the fields that a listing has."""
    if len(data.ids) > limits.PAGE:
        raise InvalidError(f"give 1 to {limits.PAGE} ids")
    views = _views(context)
    return [views.one(target, full=False) for target in resolve_all(context.commit_loop.store, data.ids)]


@get("/jobs/{id:str}")
async def show(context: RequestContext, id: str) -> JobView:
    """Get a job, or one task if the id has the form `JOB.INDEX`."""
    commit_loop, target = context.commit_loop, resolve(context.commit_loop.store, id)
    view = _views(context).one(target)
    runs = stats_views.runs_of_job(commit_loop.view, target)
    view.stats = stats_views.describe(commit_loop, context.leader.recorder, runs, _STATS_SHOWN)
    view.used = await context.leader.used_views.of(target, view)
    return view


@get("/jobs/{id:str}/tasks")
async def list_tasks(
    context: RequestContext,
    id: str,
    states: States = None,
    worker: str | None = None,
    cursor: Position = 0,
    limit: Limit = 500,
) -> JobPage:
    """List a job's tasks."""
    return _views(context).tasks(resolve(context.commit_loop.store, id), cursor, states or (), worker, limit)


@get("/jobs/{id:str}/spec")
async def original(context: RequestContext, id: str) -> copies.Original:
    """Get the spec with which to submit a copy of one of your own jobs or tasks.

    The spec has the variables of `env`. The inherited ones are added when it is submitted with its `copy_of`.
    """
    return copies.original(context.commit_loop, context.caller, id)


@get("/jobs/{id:str}/why")
async def why(context: RequestContext, id: str) -> WhyView:
    """Explain why a job or task has not started."""
    return await _views(context).why(resolve(context.commit_loop.store, id))


@post("/jobs/keepalive", status_code=200)
async def keepalive(context: RequestContext, data: Ids) -> Changed:
    """Report that the client of these jobs is still alive."""
    named = await resolve_own_in_turns(context, data.ids)
    return await _change(
        context,
        lambda: named,
        lambda _, targets: context.commit_loop.apply(events.KeepAlive(targets)),
    )


@post("/jobs/watch", status_code=200, media_type=streams.LINES)
async def watch(context: RequestContext, data: Ids) -> Stream:
    """Stream the progress of jobs.

    A line `{id, name, state, tasks, why}` is sent whenever a job changes. The line `{"end": true}` follows
    when all the jobs have ended.
    """
    targets = await resolve_in_turns(context.commit_loop.store, data.ids)
    return streams.respond(streams.progress(context.commit_loop, context.caller, targets))


async def _change(
    context: RequestContext,
    choose: Callable[[], list[Target]],
    change: Callable[[JobControl, list[Target]], list[str] | None],
) -> Changed:
    """Makes a change to the chosen targets. Returns the number of them that had not ended, and any notes."""
    commit_loop = context.commit_loop

    def step() -> tuple[list[Target], Changed]:
        targets = choose()
        live = sum(bool(commit_loop.view.task_ranges(target)) for target in targets)
        return targets, Changed(live, change(JobControl(commit_loop, context.caller), targets) or [])

    targets, changed = await commit_loop.transact(step)
    await _await_recall(commit_loop, {target.job for target in targets})
    return changed


async def _await_recall(commit_loop: CommitLoop, jobs: Collection[int]) -> None:
    """Waits until workers have given back the jobs' tasks in their prefetch windows, which could start."""
    with commit_loop.watchers.watch(jobs) as watch:
        while commit_loop.view.recalling(jobs) and await watch.changes(_RECALL_S):
            pass


async def _change_many(context: RequestContext, change: JobChange, ids: list[str]) -> Changed:
    """Makes a change to live jobs, in several commits if there are very many."""
    validate.check_reason(change.reason)
    if len(ids) <= PIECE and fit_in_one(context.commit_loop.view, named := resolve_own(context, ids)):
        return await _change(context, lambda: change.narrowed(context.commit_loop, named), change.carry_out)
    targets, changed = await large_changes.make(context, change, ids)
    async for jobs in paced(split(list({target.job for target in targets}), PIECE)):
        await _await_recall(context.commit_loop, jobs)
    return changed


@post("/jobs/cancel", status_code=200)
async def cancel(context: RequestContext, data: Cancelling) -> Changed:
    """Cancel jobs or tasks.

    Running tasks receive SIGTERM, and SIGKILL after their grace period, or at once with `force`.
    """
    change = JobChange("cancel", context.caller, data.states, data.reason, data.force)
    changed = await disk_reserve.with_reserve(
        context.process.home, lambda: _change_many(context, change, data.ids)
    )
    await large_changes.finish_passing_on(context.commit_loop)
    return changed


@post("/jobs/hold", status_code=200)
async def hold(context: RequestContext, data: Holding) -> Changed:
    """Hold jobs or tasks, so that they do not start.

    Tasks that are already running continue. Only an admin can release a hold that an admin has put on
    another user's job.
    """
    return await _change_many(context, JobChange("hold", context.caller, data.states, data.reason), data.ids)


@post("/jobs/unhold", status_code=200)
async def unhold(context: RequestContext, data: Changing) -> Changed:
    """Release held jobs or tasks."""
    return await _change_many(context, JobChange("unhold", context.caller, data.states), data.ids)


@post("/jobs/pause", status_code=200)
async def pause(context: RequestContext, data: Holding) -> Changed:
    """Pause running jobs or tasks, until they are resumed.

    The response waits up to 20 s for the workers. It has a note on each pause that has failed or is not yet
    complete, and is an error if the one task that was named cannot be paused.
    """
    change = JobChange("pause", context.caller, data.states, data.reason)
    return await with_outcome(context, data.ids, await _change_many(context, change, data.ids), True)


@post("/jobs/resume", status_code=200)
async def resume(context: RequestContext, data: Changing) -> Changed:
    """Let paused jobs or tasks go on, once their CPUs and GPUs are free.

    Only an admin can resume another user's job that an admin has paused.
    """
    change = JobChange("resume", context.caller, data.states)
    return await with_outcome(context, data.ids, await _change_many(context, change, data.ids), False)


@post("/jobs/requeue", status_code=200)
async def requeue(context: RequestContext, data: Ids) -> Changed:
    """Stop running tasks and put them back in the queue.

    This does not use up their retries. The tasks keep their places if an admin asks, and go behind those that
    wait if their owner does.
    """
    return await _change_many(context, JobChange("requeue", context.caller), data.ids)


@post("/self/requeue", status_code=200)
async def requeue_self(context: RequestContext) -> Changed:
    """Stop the task that sends this request, and queue it behind those that wait.

    The caller is a running job, with the token that it finds in `DIBS_JOB_TOKEN`.
    """

    def step() -> Changed:
        target, user = job_tokens.running_task(context)
        control = JobControl(context.commit_loop, Principal(user, admin=False))
        return Changed(1, control.requeue([target], "at the job's own request"))

    return await context.commit_loop.transact(step)


@post("/jobs/retry", status_code=200)
async def retry(context: RequestContext, data: Retry) -> Changed:
    """Run failed or cancelled tasks again.

    The count is the number of tasks that will run again.
    """
    return await large_changes.retry(context, data)


@patch("/jobs/{id:str}")
async def update(context: RequestContext, id: str, data: Update) -> JobView:
    """Change the tasks that have not ended.

    The needs and `at` change only for the tasks that are not running.
    """
    event = update_event(context.commit_loop, context.caller, resolve_own(context, [id])[0], data)
    changed = await _change(context, lambda: [event.target], lambda control, _: control.update(event))
    view = _views(context).one(event.target)
    view.notes = changed.notes
    return view


@get("/history")
async def history(context: RequestContext, cursor: str = "0.0") -> HistoryPage:
    """List the ended tasks that ran, with the fields that a simulation needs to replay them."""
    job, position = parse_id(cursor)
    return _views(context).history((job, position or 0))


_READING = (list_jobs, describe, show, list_tasks, why, watch)
_CHANGING = (cancel, hold, unhold, pause, resume, requeue, retry)
routers = [
    auth.routes("jobs", auth.USERS_AND_ADMINS, [select, original, history]),
    auth.routes("jobs", auth.ALSO_JOBS, [*_READING, submit, submit_workflow, preview, update, keepalive]),
    auth.routes("jobs", auth.ALSO_JOBS, _CHANGING, any_account=True),
    auth.routes("jobs", [Role.JOB], [requeue_self]),
]
