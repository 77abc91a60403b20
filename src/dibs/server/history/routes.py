"""The routes for reports on usage, and for pruning."""

from collections import Counter
from datetime import UTC
from typing import Annotated, Literal

from litestar import get, post
from litestar.params import Parameter
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict

from dibs.model import limits
from dibs.model.errors import InvalidError, NotAllowedError, error_context
from dibs.model.text.escaping import plural
from dibs.model.text.parse_time import parse_moment, parse_past_moment
from dibs.model.text.timestamps import rfc3339, zone_named
from dibs.model.text.units import Quantity, parse_duration
from dibs.model.text.usage_csv import usage_csv
from dibs.server.api import auth
from dibs.server.api.ids import resolve_in_turns
from dibs.server.engine.pacing import paced
from dibs.server.history import prune, usage
from dibs.server.process.state import RequestContext
from dibs.system import clock

_Text = Annotated[str | None, Parameter(max_length=limits.NAME_CHARS)]
_IDS_SHOWN = 1000


class UsageRow(Struct):
    name: str | None
    """The user or group. It is null for work that counted against no group."""
    cpu_hours: float
    gpu_hours: float
    idle_gpu_hours: float
    """The part of `gpu_hours` in which the GPUs are known to have had no work."""


class UsageReport(Struct):
    """The hours of each user or group that has any in a period."""

    by: str
    since: str | None
    """The start of the period. A time over 30 days ago has been rounded down to a quarter of an hour."""
    until: str
    rows: list[UsageRow]
    csv: str | UnsetType = UNSET
    """The rows as `dibs usage --csv` prints them, if the request asked for that."""


class Prune(Struct, forbid_unknown_fields=True):
    older_than: Quantity = "0s"
    ids: list[str] | None = None
    """The only jobs to delete. Without this field, the request is for every user's jobs."""
    dry_run: bool = False
    ended_by: Annotated[str, Meta(max_length=limits.NAME_CHARS)] | None = None
    """Pass on the `ended_by` of a dry run, to spare the jobs that have ended since then."""


class PruneResult(Struct, omit_defaults=True):
    """What a prune deleted. The fields after `count` are given only for a dry run, or a request with ids."""

    count: int
    ids: list[str] | UnsetType = UNSET
    """The first 1,000 of the jobs."""
    users: dict[str, int] | UnsetType = UNSET
    """How many of the jobs are each user's."""
    kept: dict[str, str] | UnsetType = UNSET
    """The reason for keeping each job that was named and is not deleted."""
    ended_by: str | UnsetType = UNSET


@get("/usage/report")
async def usage_report(
    context: RequestContext,
    since: _Text = None,
    until: _Text = None,
    by: Literal["user", "group"] = "user",
    timezone: _Text = None,
    csv: bool = False,
) -> UsageReport:
    """Report the CPU and GPU hours of each user or group over a period.

    The period includes `since` and leaves out `until`. Both are read in `timezone`, which is UTC by default.
    Running work counts up to the present.
    """
    commit_loop, zone = context.commit_loop, zone_named(timezone or "UTC")
    now = max(commit_loop.now, clock.now())
    with error_context("--since"):
        start = None if since is None else parse_past_moment(since, now, zone)
    with error_context("--until"):
        end = None if until is None else parse_past_moment(until, now, zone)
    if start is not None and start >= (now + 1 if end is None else end):
        raise InvalidError(
            f"--since ({rfc3339(start)}) is not before {'now' if end is None else '--until'} "
            f"({rfc3339(end or now)})",
            "a date means that day's start, so one whole day is --since 2026-11-01 --until 2026-11-02",
        )
    start = start and usage.rounded_down(start, now)
    end = usage.rounded_down(end, now) if end and end < now else None
    found = usage.hours(commit_loop.view, commit_loop.store.usage, now, start, end, by)
    unwritten = context.leader.recorder.unwritten_idle_charges()
    idle = usage.idle_gpu_hours(commit_loop.store.usage, unwritten, now, start, end, by)
    rows = [
        UsageRow(name or None, cpu, gpu, min(gpu, idle.get(name, 0.0))) for name, (cpu, gpu) in found.items()
    ]
    text = usage_csv(by, map(asdict, rows)) if csv else UNSET
    return UsageReport(by, rfc3339(start) if start else None, rfc3339(end or now), rows, text)


@post("/prune", status_code=200)
async def prune_jobs(context: RequestContext, data: Prune) -> PruneResult:
    """Delete ended jobs and their logs.

    The count is the number of jobs deleted. A job is kept while a job that has not ended depends on it.
    A user may name their own jobs in `ids`, and only an admin may leave `ids` out.
    """
    commit_loop = context.commit_loop
    if data.ids is None and not context.caller.admin:
        raise NotAllowedError(
            "only an admin may prune every user's jobs", "name your own jobs, as in dibs prune 12 13"
        )
    now = max(commit_loop.now, clock.now())
    with error_context("--older-than"):
        ended_by = max(0, now - parse_duration(data.older_than))
    if data.ended_by is not None:
        with error_context("ended_by"):
            ended_by = max(0, min(ended_by, parse_moment(data.ended_by, now, UTC)))
    named = None if data.ids is None else await _own_jobs(context, data.ids)
    plan = await prune.plan(commit_loop.store.pruning, ended_by, named)

    def record(jobs: list[int], first: bool) -> None:
        for job in jobs if named else ():
            context.audit("job.prune", job, owner=plan.owners[job])
        if first and not named:
            context.audit("site.prune", detail=plan.summary())

    if not data.dry_run:
        await prune.carry_out(context.leader, context.process.home, plan, record, thorough=not named)
    if not (data.dry_run or named):
        return PruneResult(len(plan.owners))
    return PruneResult(
        len(plan.owners),
        [str(job) for job in sorted(plan.owners)[:_IDS_SHOWN]],
        dict(Counter(plan.owners.values()).most_common()),
        {str(job): plan.kept[job] for job in named or () if job in plan.kept},
        rfc3339(ended_by),
    )


async def _own_jobs(context: RequestContext, ids: list[str]) -> list[int]:
    store = context.commit_loop.store
    targets = await resolve_in_turns(store, ids)
    async for text, target in paced(zip(ids, targets, strict=True)):
        if not (entry := store.queries.job(target.job)):
            continue  # Another prune has just deleted the job.
        context.check_own(f"job {target.job}", entry.user)
        if target.position is not None:
            raise InvalidError(
                f"{text} is one task, and only a whole job can be pruned",
                f"dibs prune {target.job} deletes the job, with its {plural(entry.job.size, 'task')}",
            )
    return sorted({target.job for target in targets})


routers = [auth.routes("site", auth.USERS_AND_ADMINS, [usage_report, prune_jobs])]
