"""The routes that list and follow the audit log."""

import asyncio
import re
from collections.abc import AsyncIterator
from datetime import UTC
from typing import Annotated, Literal

from litestar import get
from litestar.params import Parameter
from litestar.response import Stream
from msgspec import Struct, json

from dibs.model import limits
from dibs.model.access.audit import AuditEntry, AuditFilter
from dibs.model.errors import InvalidError, NotAllowedError, error_context
from dibs.model.text.escaping import quote_short
from dibs.model.text.parse_time import parse_past_moment
from dibs.model.text.timestamps import rfc3339
from dibs.server.api import auth, streams
from dibs.server.engine.watchers import AUDIT_LOG
from dibs.server.process.state import RequestContext
from dibs.system import clock

Text = Annotated[str | None, Parameter(max_length=limits.NAME_CHARS)]
Actions = Annotated[list[str] | None, Parameter(query="action", max_items=limits.LABELS)]
EventCursor = Annotated[int | None, Parameter(ge=0, le=2**62)]

_PAGE = 500
_IDS_SEARCHED = 50_000
"""One search scans no more ids than this, so that a long log does not delay commits."""
_FOLLOW_PAUSE_S = 0.05


class EventView(Struct):
    cursor: str
    """The entry's number. Pass it as `cursor` to continue after this entry."""
    at: str
    by: str | None
    """The user who made the change. Null if dibs made it by itself."""
    action: str
    subject: str
    owner: str | None
    """The user whose job, lease, booking, quota or token was changed."""
    detail: str
    reason: str | None


class EventPage(Struct):
    events: list[EventView]
    next: str | None
    """The `cursor` for the next page."""
    latest: str
    """The cursor of the newest entry in the log, whether or not that entry matches."""
    expired: bool
    """True if some entries after the request's cursor have been deleted because of their age."""


def _view(number: int, entry: AuditEntry) -> EventView:
    return EventView(
        str(number),
        rfc3339(entry.at),
        entry.actor,
        entry.action,
        entry.subject,
        entry.owner,
        entry.detail,
        entry.reason,
    )


def _moment(name: str, text: str | None) -> int | None:
    with error_context(name):
        return None if text is None else parse_past_moment(text, clock.now(), UTC)


def _filter(
    context: RequestContext,
    user: str | None,
    by: str | None,
    subject: str | None,
    actions: list[str] | None,
    since: str | None,
    until: str | None = None,
) -> AuditFilter:
    if user is not None and not context.may_see(user):
        raise NotAllowedError(f"only an admin may see {user}'s events", "leave out --user")
    for action in actions or ():
        if not re.fullmatch(r"[a-z]{1,32}(\.[a-z]{1,32})?", action):
            raise InvalidError(f"{quote_short(action)} is not an action", "write job, cancel or job.cancel")
    user = user if context.caller.admin else context.caller.user
    return AuditFilter(
        user, by, subject, tuple(actions or ()), _moment("since", since), _moment("until", until)
    )


def _check_cursor(cursor: int, kept: range) -> None:
    if cursor >= kept.stop:
        raise InvalidError(
            f"the cursor {cursor} is past the newest event, which is {kept.stop - 1}",
            "it may be from another site, or from before a backup was restored",
        )


def _page(
    context: RequestContext, wanted: AuditFilter, cursor: int | None, newest: bool, most: int
) -> EventPage:
    table = context.commit_loop.store.audit
    kept = table.ids()
    _check_cursor(cursor or 0, kept)
    if newest:
        rest = range(kept.start, kept.stop if cursor is None else cursor)[::-1]
    else:
        rest = range(max(kept.start, (cursor or 0) + 1), kept.stop)
    searched = rest[:_IDS_SEARCHED]
    found = table.search(wanted, searched[::-1] if newest else searched, newest, most)
    reached = found[-1][0] if len(found) == most else searched[-1] if searched else None
    return EventPage(
        [_view(*one) for one in found],
        str(reached) if rest and reached != rest[-1] else None,
        str(kept.stop - 1),
        not newest and cursor is not None and cursor + 1 < kept.start,
    )


@get("/events")
async def list_events(
    context: RequestContext,
    user: Text = None,
    by: Text = None,
    subject: Text = None,
    actions: Actions = None,
    since: Text = None,
    until: Text = None,
    cursor: EventCursor = None,
    order: Literal["oldest", "newest"] = "oldest",
    limit: Annotated[int, Parameter(ge=1, le=_PAGE)] = _PAGE,
) -> EventPage:
    """List who changed what.

    A member sees what they did, and what was done to their jobs, leases, bookings, quota and tokens. An admin
    sees everything, or with `user` what that user sees. A page may be short or empty and still have a `next`
    cursor.
    """
    wanted = _filter(context, user, by, subject, actions, since, until)
    return _page(context, wanted, cursor, order == "newest", limit)


@get("/events/follow", media_type=streams.LINES)
async def follow_events(
    context: RequestContext,
    user: Text = None,
    by: Text = None,
    subject: Text = None,
    actions: Actions = None,
    since: Text = None,
    cursor: EventCursor = None,
) -> Stream:
    """Stream who changes what, without end.

    Each line is an event, as `/v1/events` lists it. The stream begins after `cursor`, or else with the next
    change.
    """
    wanted, commit_loop = _filter(context, user, by, subject, actions, since), context.commit_loop
    kept = commit_loop.store.audit.ids()
    _check_cursor(cursor or 0, kept)

    async def lines(after: int) -> AsyncIterator[bytes]:
        with commit_loop.watchers.watch([AUDIT_LOG]) as watch:
            while not commit_loop.watchers.closing:
                page = _page(context, wanted, after, False, _PAGE)
                after = int(page.next or page.latest)
                yield b"".join(json.encode(event) + b"\n" for event in page.events)
                if not page.next:
                    await watch.changes()
                await asyncio.sleep(0 if page.next else _FOLLOW_PAUSE_S)

    return streams.respond(lines(kept.stop - 1 if cursor is None else cursor))


routers = [auth.routes("events", auth.USERS_AND_ADMINS, [list_events, follow_events])]
