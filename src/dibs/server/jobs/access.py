"""Decides who may change a job, read its output and enter it, and records who has entered."""

from collections.abc import Iterable
from functools import lru_cache

from dibs.core.events import Target
from dibs.model.errors import NotAllowedError
from dibs.model.records import Attempt
from dibs.server.api import job_tokens
from dibs.server.api.ids import resolve_all, resolve_in_turns, task_id
from dibs.server.engine.pacing import paced
from dibs.server.process.state import RequestContext
from dibs.system import clock

_SAME_VISIT_MS = 600_000


def resolve_own(context: RequestContext, ids: list[str]) -> list[Target]:
    """Resolves ids, and refuses any job that the caller may not change or read the output of."""
    targets = resolve_all(context.commit_loop.store, ids)
    for job in _jobs_to_check(context, targets):
        _check_access(context, job)
    return targets


async def resolve_own_in_turns(context: RequestContext, ids: list[str]) -> list[Target]:
    """Does what `resolve_own` does, and lets other requests be served meanwhile."""
    targets = await resolve_in_turns(context.commit_loop.store, ids)
    async for job in paced(_jobs_to_check(context, targets)):
        _check_access(context, job)
    return targets


def _jobs_to_check(context: RequestContext, targets: list[Target]) -> Iterable[int]:
    return () if context.caller.admin else dict.fromkeys(target.job for target in targets)


def _check_access(context: RequestContext, job: int) -> None:
    store = context.commit_loop.store
    if entry := store.queries.job(job):
        context.check_own(f"job {job}", entry.user)
        if not context.caller.reaches(job):
            raise job_tokens.own_job_only(context)
        if entry.user == "root" and not context.caller.root_job and store.programs.get(job).program.admin:
            raise NotAllowedError(f"job {job} may run as root, so only an admin has access to it")


@lru_cache(1024)
def _last_recorded(user: str, job: int, detail: str) -> list[int]:
    """Returns a list that holds when this entry was last recorded, if it has been."""
    return []


async def record_entry(context: RequestContext, attempt: Attempt, purpose: str, repeats: bool) -> None:
    """Records an entry into another user's job. What `repeats`, as keys do, is recorded once for a visit."""
    commit_loop = context.commit_loop
    entry = commit_loop.store.queries.job(attempt.job)
    if entry is None or entry.user == context.caller.user:
        return
    task = task_id(commit_loop.store, attempt.job, attempt.position)
    detail = f"task {task}, {purpose}" if "." in task else purpose
    last = _last_recorded(context.caller.user, attempt.job, detail) if repeats else []
    if not last or clock.steady() - last[0] > _SAME_VISIT_MS:
        await commit_loop.transact(lambda: context.audit("job.enter", attempt.job, detail, entry.user))
        last[:] = [clock.steady()]
