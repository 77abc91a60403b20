"""Streaming responses, such as the progress of jobs. Each line is one JSON object, or blank.

A complete stream ends with the line `{"end":true}`. If a stream ends without that line, the client should
send its request again.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Sequence

from litestar.response import Stream
from msgspec import json

from dibs.core.events import Target
from dibs.model.errors import BusyError, DibsError, StoreError, UnreachableError, to_json
from dibs.model.states import ENDED
from dibs.model.text.timestamps import rfc3339
from dibs.server.api.principal import Principal
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.pacing import paced
from dibs.server.jobs.views import JobViews
from dibs.system import clock, process_limits

log = logging.getLogger(__name__)

LINES = "application/x-ndjson"
END = b'{"end":true}\n'
_SPARE_FILES = 24
_PROGRESS_PAUSE_MS = 50
"""The pause between progress lines for arrays. It is skipped once all the jobs have ended."""
_CHANGES_PAUSE_S, _CHANGES_PER_S = 1.0, 4
"""Each line makes a web page reload its data, so all streams of changes share one maximum rate."""
_change_streams: set[asyncio.Event] = set()


def check_spare_files() -> None:
    """Refuses a new stream if the server is close to its limit of open files.

    A stream holds its descriptor for a long time, and the database and short requests need the last few.
    """
    os.close(lowest_free := os.dup(2))
    if lowest_free + _SPARE_FILES > (max_files := process_limits.get("nofile")[0]):
        log.warning("refused a waiting client: the server may have only %d open files", max_files)
        raise BusyError(
            f"the server has too many waiting clients for its limit of {max_files:,} open files",
            "try again later, or start the server under a higher ulimit -Hn",
        )


def respond(lines: AsyncIterator[bytes]) -> Stream:
    check_spare_files()
    return Stream(_reporting_errors(lines), media_type=LINES, status_code=200)


async def _reporting_errors(lines: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    try:
        async for line in lines:
            yield line
    except (UnreachableError, StoreError):
        return  # The client sends the request again, and finds the next leader.
    except DibsError as error:
        yield json.encode({"error": to_json(error)}) + b"\n"


async def progress(
    commit_loop: CommitLoop, caller: Principal, targets: Sequence[Target]
) -> AsyncIterator[bytes]:
    """Yields a line whenever the progress of a target changes, until all the targets have ended."""
    pending: dict[int, set[Target]] = {}
    async for target in paced(targets):
        pending.setdefault(target.job, set()).add(target)
    last_sent: dict[Target, bytes] = {}
    with commit_loop.watchers.watch(pending) as watch:
        changed = list(pending)
        while not commit_loop.watchers.closing:
            views, lines, arrays = JobViews(commit_loop, caller), [], False
            async for target in paced([target for job in changed for target in pending.get(job, ())]):
                view = views.progress(target)
                if (line := json.encode(view) + b"\n") != last_sent.get(target):
                    lines.append(line)
                    last_sent[target] = line
                arrays |= sum(view.tasks.values()) > 1
                if view.state in ENDED:
                    pending[target.job].remove(target)
                    if not pending[target.job]:
                        del pending[target.job]
            yield b"".join(lines) + (b"" if pending else END)
            if not pending:
                return
            quiet_until = clock.steady() + (_PROGRESS_PAUSE_MS if arrays else 0)
            changed_jobs = await watch.changes()
            while (left_ms := quiet_until - clock.steady()) > 0 and any(
                job in commit_loop.view.jobs for job in pending
            ):
                changed_jobs |= await watch.changes(left_ms / 1000)
            changed = sorted(changed_jobs)


async def changes(commit_loop: CommitLoop) -> AsyncIterator[bytes]:
    """Yields a line after commits, at a limited rate, so that web pages know when to reload."""
    changed = asyncio.Event()
    changed.set()
    unsubscribe = commit_loop.subscribe(lambda _: changed.set())
    _change_streams.add(changed)
    try:
        while not (commit_loop.watchers.closing or commit_loop.closed):
            pause_s = _CHANGES_PAUSE_S / 4
            if changed.is_set():
                changed.clear()
                pause_s = max(_CHANGES_PAUSE_S, len(_change_streams) / _CHANGES_PER_S)
                yield json.encode({"now": rfc3339(clock.now())}) + b"\n"
            await asyncio.sleep(pause_s)
    finally:
        _change_streams.remove(changed)
        unsubscribe()
