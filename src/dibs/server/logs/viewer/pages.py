"""Reads one attempt's log a page at a time. The server keeps nothing between two pages."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing

from msgspec.structs import replace

from dibs.core.events import Target
from dibs.model.errors import InvalidError, NotFoundError
from dibs.server.api.ids import task_id
from dibs.server.engine.pacing import Pacer
from dibs.server.logs.ordered_log import Cursor, OrderedLog
from dibs.server.logs.task_output import KEEP_LOGS, has_expired, job_entry, task_status
from dibs.server.logs.viewer.schemas import LogPage, Pieces, RowChange
from dibs.server.process.state import LeaderServices

PAGE_LINES, PAGE_BYTES = 1000, 256 * 1024
_LEAD_LINES, _LEAD_BYTES = 200, 8192
_one_at_a_time = asyncio.Lock()
"""However many people read logs, only one page takes memory and turns of the event loop for emulation."""


class PagedLog:
    """One attempt's log as it was when it was opened."""

    def __init__(self, log: OrderedLog, growing: bool, origin: str) -> None:
        self.log, self._growing, self._origin = log, growing, origin
        self.size = sum(log.sizes.values())

    async def page_after(self, start: Cursor, raw: bool) -> LogPage:
        end = replace(start)
        return await self._page(start, end, await _read(self.log, end, PAGE_LINES, PAGE_BYTES), raw)

    async def page_before(self, end: Cursor | None, raw: bool) -> LogPage:
        """Returns the page that ends at a cursor, or else the last page."""
        return await self._page(*await self._before(end, PAGE_LINES, PAGE_BYTES), raw)

    async def lead(self, end: Cursor) -> tuple[Pieces, bool]:
        """Returns a little of the output before a cursor, and whether that is all of it."""
        start, _, pieces = await self._before(end, _LEAD_LINES, _LEAD_BYTES)
        return pieces, not start.bytes_before

    async def _before(self, end: Cursor | None, lines: int, most_bytes: int) -> tuple[Cursor, Cursor, Pieces]:
        part, start = self.log.until(end) if end else self.log, Cursor()
        await part.rewind(start, lines, most_bytes)
        pieces = await _read(part, reached := replace(start), lines + 1, most_bytes + 1)
        return start, reached, pieces

    async def _page(self, start: Cursor, end: Cursor, pieces: Pieces, raw: bool) -> LogPage:
        from dibs.server.logs.viewer import terminal  # Importing pyte would slow every start of the server.

        rows, advance = list[RowChange](), 0
        if pieces:
            lead, from_start = await self.lead(start)
            async with _one_at_a_time:
                emulated = None if raw else await terminal.emulate(lead, pieces, from_start)
                raw = emulated is None
                rows, advance = emulated or await terminal.show_raw(lead, pieces)
        return LogPage(
            start=str(start),
            end=str(end),
            offset=start.bytes_before,
            length=end.bytes_before - start.bytes_before,
            size=self.size,
            rows=rows,
            advance=advance,
            raw=raw,
            growing=self._growing,
            unordered=self.log.lacks_records,
            origin=self._origin,
        )


async def _read(log: OrderedLog, cursor: Cursor, lines: int, most_bytes: int) -> Pieces:
    """Reads up to so many lines or bytes, and moves the cursor past them."""
    pieces, pacer, offset = Pieces(), Pacer(), cursor.bytes_before
    async with aclosing(log.read(cursor)) as found:
        async for stream, data, _ in found:
            if cursor.bytes_before - offset == len(data):  # The mark of a cut is not split or counted.
                kept = data[:most_bytes]
                if kept.count(b"\n") >= lines:
                    kept = kept[: len(kept) - len(kept.split(b"\n", lines)[-1])]
                cursor.move(stream, cursor.offset(stream) - len(data) + len(kept))
                data, lines, most_bytes = kept, lines - kept.count(b"\n"), most_bytes - len(kept)
            pieces.append((stream, data))
            offset = cursor.bytes_before
            if lines <= 0 or most_bytes <= 0:
                break
            await pacer.pause_if_due()
    return pieces


async def open_log(
    leader: LeaderServices, target: Target, number: int | None, streams: Sequence[str]
) -> PagedLog:
    """Opens the log of one of a task's attempts, which is the latest by default."""
    commit_loop, position = leader.commit_loop, target.position or 0
    entry, name = job_entry(commit_loop, target.job), task_id(commit_loop.store, target.job, target.position)
    if target.position is None and entry.job.size > 1:
        first = task_id(commit_loop.store, target.job, 0)
        raise InvalidError(
            f"job {name} has many tasks, and each has its own log", f"name one, such as {first}"
        )
    attempts_made, task_range = task_status(commit_loop, target.job, position)
    key = (*(task_range.source or (target.job, position)), number or attempts_made)
    if key[2] > attempts_made or not (attempt := commit_loop.store.queries.attempt(key)):
        raise NotFoundError(f"job {name} has no attempt {number}" if number else f"job {name} has not run")
    if has_expired(commit_loop, attempt):
        raise NotFoundError(f"the logs of job {name} have expired", KEEP_LOGS)
    log = OrderedLog(leader.replicator, attempt, job_entry(commit_loop, attempt.job).user, streams)
    await log.measure(Cursor(), ordered=True, timed=False)
    return PagedLog(log, attempt.outcome is None, "-".join(map(str, (*key, attempt.staged_at or 0))))
