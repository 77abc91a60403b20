"""Responses that go on: jobs' progress, and their output. Each is one JSON object to a line.

A stream that is whole ends with the line `{"end":true}`. Without that, the client should ask again.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress

from litestar.response import Stream
from msgspec import Struct, json

from dibs.core.events import Target
from dibs.model.errors import DibsError, InvalidError, NotFoundError, to_json
from dibs.model.home import Home
from dibs.model.states import ENDED, State
from dibs.server.bodies import Chunk
from dibs.server.job_views import JobViews
from dibs.server.site import Site
from dibs.server.targets import task_id

LINES = "application/x-ndjson"
STREAMS = ("stdout", "stderr")
END = b'{"end":true}\n'
_PROGRESS_PAUSE_S = 0.05
_CHUNK_BYTES = 256 * 1024
_FIRST_LOOK_S, _LAST_LOOK_S = 0.01, 0.25
"""Jobs write straight to their files, so a follower has to look: often after output, then less so."""


def respond(lines: AsyncIterator[bytes]) -> Stream:
    return Stream(_reporting_errors(lines), media_type=LINES, status_code=200)


async def _reporting_errors(lines: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    try:
        async for line in lines:
            yield line
    except DibsError as error:
        yield json.encode({"error": to_json(error)}) + b"\n"


async def progress(site: Site, targets: Sequence[Target]) -> AsyncIterator[bytes]:
    pending: dict[int, set[Target]] = {}
    for target in targets:
        pending.setdefault(target.job, set()).add(target)
    said: dict[Target, bytes] = {}
    with site.watchers.watch(pending) as watch:
        changed = list(pending)
        while not site.watchers.closing:
            views, lines, arrays = JobViews(site), [], False
            for target in [target for job in changed for target in pending.get(job, ())]:
                view = views.progress(target)
                if (line := json.encode(view) + b"\n") != said.get(target):
                    lines.append(line)
                    said[target] = line
                arrays |= sum(view.tasks.values()) > 1
                if view.state in ENDED:
                    pending[target.job].remove(target)
                    if not pending[target.job]:
                        del pending[target.job]
            yield b"".join(lines) + (b"" if pending else END)
            if not pending:
                return
            if arrays:
                await asyncio.sleep(_PROGRESS_PAUSE_S)
            changed = sorted(await watch.changes())


class Cursor(Struct):
    """A place in a job's output. An attempt of 0 is one yet to be chosen."""

    position: int = 0
    attempt: int = 0
    stdout: int = 0
    stderr: int = 0

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        if not re.fullmatch(r"[0-9]{1,15}(-[0-9]{1,15}){3}", text):
            raise InvalidError("that is not a cursor of this stream")
        return cls(*map(int, text.split("-")))

    def __str__(self) -> str:
        return f"{self.position}-{self.attempt}-{self.stdout}-{self.stderr}"


class Output:
    """A job's output, task after task. It gives one attempt of each, and if following, all later ones."""

    def __init__(
        self,
        site: Site,
        home: Home,
        target: Target,
        streams: Sequence[str],
        attempt: int | None,
        follow: bool,
    ) -> None:
        self._site = site
        self._home = home
        self._job = target.job
        self._streams = streams
        self._attempt = attempt
        self._follow = follow
        size = len(site.store.programs.get(target.job).indices)
        self._positions = (
            range(size) if target.position is None else range(target.position, target.position + 1)
        )
        if (
            attempt
            and len(self._positions) == 1
            and not follow
            and attempt > (made := self._look(self._positions[0])[0])
        ):
            raise NotFoundError(f"there is no attempt {attempt}: there have been {made}")

    def _look(self, position: int) -> tuple[int, State, int]:
        """How many attempts a task has begun, its state, and where the span that holds it ends."""
        if self._site.store.queries.job(self._job) is None:
            raise NotFoundError(f"job {self._job} has been pruned")
        span = self._site.store.queries.span(self._job, position)
        core = self._site.core
        windowed = span.state is State.QUEUED and any(
            live in core.runs.by_span for live in core.tasks.find(Target(self._job, position))
        )
        return span.attempts - windowed, span.state, span.end

    async def lines(self, cursor: Cursor | None) -> AsyncIterator[bytes]:
        cursor = cursor or Cursor(self._positions.start)
        pause_s = _FIRST_LOOK_S
        with self._site.watchers.watch([self._job]) as watch:
            while cursor.position in self._positions:
                if self._site.watchers.closing:
                    return
                # The state is read first: if the attempt had ended by then, its files are whole.
                made, state, end = self._look(cursor.position)
                cursor.attempt = cursor.attempt or self._attempt or max(1, made)
                for line in self._read(cursor) if cursor.attempt <= made else ():
                    pause_s = _FIRST_LOOK_S
                    yield line
                    await asyncio.sleep(0)
                if self._follow and cursor.attempt < made:
                    cursor = Cursor(cursor.position, cursor.attempt + 1)
                elif state in ENDED or not self._follow:
                    cursor = Cursor(cursor.position + 1 if made else end)
                    await asyncio.sleep(0)
                else:
                    await watch.changes(pause_s if state is State.RUNNING else None)
                    pause_s = min(2 * pause_s, _LAST_LOOK_S)
        yield END

    def _read(self, cursor: Cursor) -> Iterator[bytes]:
        """What each file holds now. Stopping there keeps a flood on one stream from hiding the other."""
        task = task_id(self._site.store, self._job, cursor.position)
        for stream in self._streams:
            path = self._home.log((self._job, cursor.position, cursor.attempt), stream)
            with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
                size, offset = file.seek(0, 2), file.seek(getattr(cursor, stream))
                while offset < size and (data := file.read(_CHUNK_BYTES)):
                    offset += len(data)
                    setattr(cursor, stream, offset)
                    yield json.encode(Chunk(task, cursor.attempt, stream, data, str(cursor))) + b"\n"
