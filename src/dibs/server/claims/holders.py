"""Describes the jobs and claims that are in the way of a booking."""

from collections.abc import Iterator

from dibs.core.events import Target
from dibs.core.view import SlotSearch
from dibs.model.text.timestamps import NEVER, rfc3339
from dibs.server.claims.schemas import Holder
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.stats.views import runs_of_job


def holders(commit_loop: CommitLoop, search: SlotSearch) -> Iterator[Holder]:
    view, ids = commit_loop.view, list(filter(None, search.in_the_way))
    titles = commit_loop.store.history.titles({one for one in ids if one not in view.claims})
    for one in ids:
        claim = view.claims.get(one)
        user, name = (claim.user, claim.name) if claim else titles[one]
        start, end = NEVER, NEVER
        if one in search.earmarked:
            start = min((earmark.start for earmark in view.earmarks() if earmark.job == one), default=NEVER)
        elif claim:
            start, end = claim.start, view.end_of(claim)
        elif runs := runs_of_job(view, Target(one)):
            start, end = min(run.attempt.started_at or 0 for run in runs), max(run.ends_at for run in runs)
        kind = "earmark" if one in search.earmarked else claim.kind.value if claim else "job"
        yield Holder(
            str(one), kind, name, user, *(rfc3339(at) if at < NEVER else None for at in (start, end))
        )
