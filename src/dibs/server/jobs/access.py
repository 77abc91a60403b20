"""Decides who may change a job, read its output and type into it."""

from dibs.core.events import Target
from dibs.model.errors import NotAllowedError
from dibs.server.api.ids import resolve_all
from dibs.server.process.state import RequestContext


def resolve_own(context: RequestContext, ids: list[str]) -> list[Target]:
    """Resolves ids, and refuses any job that the caller may not change or read the output of."""
    store = context.commit_loop.store
    targets = resolve_all(store, ids)
    for job in () if context.caller.admin else dict.fromkeys(target.job for target in targets):
        if entry := store.queries.job(job):
            context.check_own(f"job {job}", entry.user)
            if store.programs.get(job).program.admin and entry.user == "root":
                raise NotAllowedError(f"job {job} may run as root, so only an admin has access to it")
    return targets
