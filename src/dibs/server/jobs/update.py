"""Checks the body of a request to update a job, and turns it into an event for the scheduler."""

from dibs.core.events import Target, UpdateJob
from dibs.model.errors import InvalidError
from dibs.model.resources import Needs
from dibs.server.api.ids import claim
from dibs.server.api.principal import Principal
from dibs.server.api.schemas import Update
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.jobs import validate


def update_event(commit_loop: CommitLoop, caller: Principal, target: Target, data: Update) -> UpdateJob:
    store, event = commit_loop.store, UpdateJob(target, admin=caller.admin)
    shape = store.queries.task_range(target.job, target.position or 0).spec.shape
    if (needs := validate.needs_to_replace(data, shape, commit_loop.settings)) != Needs():
        event.needs, event.wait_for_worker = needs, data.wait_for_worker
    if data.at is not None:
        event.start_at = validate.parse_start(data.at, data.timezone)
    if data.priority is not None:
        event.priority = validate.parse_priority(data.priority)
    if (time := str(data.time).strip()).startswith("+"):
        event.extra_ms = validate.parse_limit(time[1:])
    elif data.time is not None:
        event.limit_ms = validate.parse_limit(time)
        validate.check_warning(store.programs.get(target.job).program.warning, event.limit_ms)
    if data.booking is not None:
        into = claim(store, data.booking, lease=False)
        if into.site:
            raise InvalidError(
                f"booking {into.id} is at {into.site}, where this job's folder and environment do not go",
                f"submit it again with --booking {into.id}",
            )
        event.claim = into.id
    if event == UpdateJob(target, admin=caller.admin):
        raise InvalidError("nothing to change", "give needs, a priority, a time, a start time or a booking")
    return event
