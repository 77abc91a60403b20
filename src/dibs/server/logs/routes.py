"""The routes that stream the output of jobs, and that page through it and search it."""

from typing import Annotated, Literal

from litestar import get, post
from litestar.params import Parameter
from litestar.response import Stream
from msgspec import Meta, Struct, field

from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.server.api import auth, streams
from dibs.server.jobs.access import resolve_own, resolve_own_in_turns
from dibs.server.logs.ordered_log import Cursor
from dibs.server.logs.stream import LogStream
from dibs.server.logs.task_output import Reading
from dibs.server.logs.viewer import pages
from dibs.server.logs.viewer.schemas import LogPage, Matches
from dibs.server.logs.viewer.search import find
from dibs.server.process.state import RequestContext
from dibs.system.home import STREAMS

StreamName = Literal["stdout", "stderr", "both"]
_AttemptNumber = Annotated[int | None, Parameter(ge=1, le=2**62)]


class OutputQuery(Struct, forbid_unknown_fields=True):
    ids: list[str]
    stream: StreamName = "both"
    attempt: Annotated[int, Meta(ge=1, le=2**62)] | None = None
    follow: bool = False
    timestamps: bool = False
    tail_lines: Annotated[int, Meta(ge=0, le=10**15)] | None = None
    """Begin each task this many lines before its end."""
    tail_bytes: Annotated[int, Meta(ge=1, le=10**15)] | None = None
    """Begin each task at most this many bytes before its end."""
    after: dict[str, str] = field(default_factory=dict)
    """Cursors by task id. Such a task continues from its cursor, and has no tail taken."""
    before: dict[str, str] = field(default_factory=dict)
    """Cursors by task id, at which those tasks end."""
    hints: bool = False


def _streams(name: StreamName) -> tuple[str, ...]:
    return STREAMS if name == "both" else (name,)


@get("/jobs/{id:str}/logs", media_type=streams.LINES)
async def logs(
    context: RequestContext,
    id: str,
    stream: StreamName = "stdout",
    attempt: _AttemptNumber = None,
    follow: bool = False,
    cursor: str | None = None,
    tail: Annotated[int | None, Parameter(ge=1, le=2**62)] = None,
    hints: bool = False,
) -> Stream:
    """Stream the output of a job or task, one task after the other.

    Each line is `{task, attempt, stream, data, cursor, note}`, with `data` in base64. The last line is
    `{"end": true}`. With `tail`, the stream skips ahead whenever it is more than that many bytes behind.
    With `hints`, one line may have a `hint` that points to the other stream.
    """
    reading = Reading(streams=_streams(stream), attempt=attempt, follow=follow, most_behind=tail, hints=hints)
    output = LogStream(context.leader, resolve_own(context, [id]), reading, {}, {})
    if cursor:
        output.skip_to(Cursor.parse(cursor))
    return streams.respond(output.lines())


@post("/jobs/output", status_code=200, media_type=streams.LINES)
async def output(context: RequestContext, data: OutputQuery) -> Stream:
    """Stream the output of several jobs or tasks, or the last lines of each.

    The lines are those of `/jobs/{id}/logs`, but a cursor belongs to its own task, and with `follow` the
    tasks come side by side. A tail begins with a line that has no data. To scroll back, ask for another tail
    with that line's cursor in `before`.
    """
    if data.before and data.follow:
        raise InvalidError("before and follow cannot be used together")
    reading = Reading(
        streams=_streams(data.stream),
        attempt=data.attempt,
        follow=data.follow,
        side_by_side=data.follow,
        timestamps=data.timestamps,
        tail_lines=data.tail_lines,
        tail_bytes=data.tail_bytes,
        hints=data.hints,
        notes_order=True,
    )
    after, before = ({task: Cursor.parse(one[task]) for task in one} for one in (data.after, data.before))
    targets = await resolve_own_in_turns(context, data.ids)
    return streams.respond(LogStream(context.leader, targets, reading, after, before).lines())


@get("/jobs/{id:str}/logs/page")
async def page(
    context: RequestContext,
    id: str,
    stream: StreamName = "both",
    attempt: _AttemptNumber = None,
    after: str | None = None,
    before: str | None = None,
    at: Annotated[float | None, Parameter(ge=0, le=1)] = None,
    raw: bool = False,
) -> LogPage:
    """Get a page of one attempt's output, as a terminal would have shown it.

    The page is the last one by default. It may instead begin at the cursor `after`, end at the cursor
    `before`, or begin at the share `at` of the log, from 0 to 1.
    """
    if sum(one is not None for one in (after, before, at)) > 1:
        raise InvalidError("give only one of after, before and at")
    first, last = (None if one is None else Cursor.parse(one) for one in (after, before))
    log = await pages.open_log(context.leader, resolve_own(context, [id])[0], attempt, _streams(stream))
    if at is not None:
        first = await log.log.seek(at)
    return await (log.page_after(first, raw) if first else log.page_before(last, raw))


@get("/jobs/{id:str}/logs/search")
async def search(
    context: RequestContext,
    id: str,
    text: Annotated[str, Parameter(min_length=1, max_length=limits.NAME_CHARS)],
    stream: StreamName = "both",
    attempt: _AttemptNumber = None,
    after: str | None = None,
) -> Matches:
    """Find the lines of one attempt's output that have a text, whatever its case and colours.

    One request searches for about a second, or until it has 100 lines. Pass its `next` as `after` to go on.
    """
    first = Cursor() if after is None else Cursor.parse(after)
    log = await pages.open_log(context.leader, resolve_own(context, [id])[0], attempt, _streams(stream))
    return await find(log, first, text)


routers = [auth.routes("jobs", auth.USERS_AND_ADMINS, [logs, output, page, search])]
