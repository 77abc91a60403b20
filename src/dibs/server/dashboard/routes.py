"""The routes for the timeline, the overview and the stream of changes."""

import asyncio
from typing import Annotated

from litestar import get
from litestar.params import Parameter
from litestar.response import Stream

from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.states import Kind
from dibs.model.text.parse_time import parse_moment
from dibs.model.text.timestamps import rfc3339, zone_named
from dibs.model.text.units import DAY, HOUR
from dibs.server.api import streams
from dibs.server.dashboard import queue
from dibs.server.dashboard.schemas import Overview, TimelinePage
from dibs.server.dashboard.timeline import Tracks
from dibs.server.fleet.gpu_holders import gpu_holders
from dibs.server.process.state import RequestContext
from dibs.server.stats import views as stats_views
from dibs.system import clock

_LONGEST_MS = 366 * DAY


def _parse_time(field: str, text: str | None, default: int) -> int:
    with error_context(field):
        moment = default if text is None else parse_moment(text, clock.now(), zone_named("UTC"))
        if abs(moment - clock.now()) > limits.DURATION_MS:
            raise InvalidError("it is more than 100 years away")
        return moment


@get("/timeline")
async def timeline(
    context: RequestContext,
    start: str | None = None,
    end: str | None = None,
    steps: Annotated[int, Parameter(ge=1, le=500)] = 200,
    search: Annotated[str, Parameter(max_length=256)] = "",
    limit: Annotated[int, Parameter(ge=1, le=100)] = 20,
    cursor: Annotated[int, Parameter(ge=0, le=2**31)] = 0,
    stats: bool = False,
) -> TimelinePage:
    """Get the timeline of a page of workers.

    The timeline shows who holds which resources, by default for eight hours starting two hours ago. Runs
    shorter than one of the `steps` are merged. `search` matches names, labels and GPU models.
    """
    first = _parse_time("start", start, clock.now() - 2 * HOUR)
    last = _parse_time("end", end, first + 8 * HOUR)
    if not 0 < last - first <= _LONGEST_MS:
        raise InvalidError("the end must be after the start, by no more than a year")
    tracks = Tracks(context.commit_loop, first, last, max(1, (last - first) // steps))
    names, page = tracks.names(search), []
    for name in names[cursor : cursor + limit]:
        await asyncio.sleep(0)  # Let waiting commits run first.
        if context.leader and (track := tracks.track(name)):
            page.append(track)
            held = (
                gpu_holders(context.commit_loop.view, context.leader.recorder, name) if track.devices else {}
            )
            for device in track.devices:
                device.holders = held.get(device.id, [])
            if stats and (worker := context.commit_loop.view.workers.get(name)):
                runs = stats_views.runs_on(context.commit_loop.view, [worker], (Kind.LEASE, Kind.BOOKING))
                track.stats = stats_views.describe(context.commit_loop, context.leader.recorder, runs)
    next_cursor = str(cursor + limit) if cursor + limit < len(names) else None
    return TimelinePage(rfc3339(clock.now()), rfc3339(first), rfc3339(last), page, len(names), next_cursor)


@get("/overview")
async def overview(context: RequestContext, heads: Annotated[int, Parameter(ge=1, le=50)] = 6) -> Overview:
    """Get the site's total and free capacity, and the jobs that are next in the queue.

    `heads` is how many of those jobs to list.
    """
    return queue.overview(context.commit_loop, context.caller.user, heads)


@get("/changes", media_type=streams.LINES)
async def changes(context: RequestContext) -> Stream:
    """Stream notifications of changes.

    A line `{now}` is sent at once, and another after anything changes. Lines are at least a second apart.
    """
    return streams.respond(streams.changes(context.commit_loop))


HANDLERS = (timeline, overview, changes)
