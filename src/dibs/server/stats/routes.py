"""The routes for what work is using now, and has used over time."""

from typing import Annotated

from litestar import get
from litestar.params import Parameter

from dibs.core.events import Target
from dibs.model import limits
from dibs.model.errors import InvalidError, NotFoundError
from dibs.model.jobs.ids import parse_id
from dibs.model.records import Attempt, Claim
from dibs.model.resources import amounts_to_json
from dibs.server.api import auth
from dibs.server.api.ids import resolve, task_id
from dibs.server.process.state import RequestContext
from dibs.server.stats import views
from dibs.server.stats.schemas import StatsHistory, StatsView
from dibs.store.store import Store

_Name = Annotated[str | None, Parameter(max_length=limits.NAME_CHARS)]


@get("/stats")
async def all_stats(context: RequestContext, user: _Name = None, worker: _Name = None) -> list[StatsView]:
    """List what each running attempt and lease is using.

    A figure is null unless it was measured within the last 5 seconds.
    """
    view = context.commit_loop.view
    runs = views.all_runs(view) if worker is None else views.runs_on(view, [view.worker(worker)])
    wanted = (run for run in runs if user in (None, run.task_range.spec.user))
    return views.describe(context.commit_loop, context.leader.recorder, wanted)


@get("/stats/{id:str}")
async def stats_of(context: RequestContext, id: str) -> list[StatsView]:
    """List what the running attempts of a job or a task are using, or a lease or a booking and its jobs."""
    view, store = context.commit_loop.view, context.commit_loop.store
    claim = _claim(store, id)
    runs = views.runs_of_claim(view, claim.id) if claim else views.runs_of_job(view, resolve(store, id))
    return views.describe(context.commit_loop, context.leader.recorder, runs)


@get("/stats/{id:str}/history")
async def stats_history(
    context: RequestContext, id: str, attempt: Annotated[int | None, Parameter(ge=1, le=2**31)] = None
) -> StatsHistory:
    """Get what one attempt of a job or a task has used over time, or a lease or a booking.

    The attempt is the latest by default. An attempt that ended within a few seconds has no points.
    """
    store = context.commit_loop.store
    if claim := _claim(store, id):
        if attempt:
            raise InvalidError(f"{claim.kind} {claim.id} has no attempts")
        key, name, grant = (claim.id, 0, 0), str(claim.id), claim.grant
    else:
        target = resolve(store, id)
        found = _attempt(store, target, attempt)
        key, name, grant = found.key, task_id(store, target.job, target.position), found.grant
    history = context.leader.recorder.history(key)
    return StatsHistory(
        name, key[2] or None, amounts_to_json(grant), views.points(history) if history else []
    )


def _claim(store: Store, text: str) -> Claim | None:
    number, index = parse_id(text)
    return store.queries.claim(number) if index is None else None


def _attempt(store: Store, target: Target, number: int | None) -> Attempt:
    entry, name = store.queries.job(target.job), task_id(store, target.job, target.position)
    if target.position is None and entry and entry.job.size > 1:
        first = task_id(store, target.job, 0)
        raise InvalidError(
            f"job {name} has many tasks, and each has its own history", f"name one, such as {first}"
        )
    position = target.position or 0
    if number:
        found = store.queries.attempt((target.job, position, number))
    else:
        found = next(iter(store.queries.attempts(target.job, position, 1)), None)
    if found is None:
        raise NotFoundError(f"job {name} has no attempt {number}" if number else f"job {name} has not run")
    return found


routers = [auth.routes("stats", auth.USERS_AND_ADMINS, [all_stats, stats_of, stats_history])]
