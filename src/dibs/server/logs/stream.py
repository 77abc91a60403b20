"""Streams the output of jobs to a client, as lines of JSON."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing

from msgspec import json
from msgspec.structs import replace

from dibs.core.events import Target
from dibs.model.errors import DibsError, NotFoundError
from dibs.model.records import TaskKey
from dibs.server.api.ids import task_id
from dibs.server.api.streams import END
from dibs.server.logs.ordered_log import Cursor
from dibs.server.logs.task_output import Reading, TaskOutput, job_entry, task_status
from dibs.server.process.state import LeaderServices

_MIN_POLL_S, _MAX_POLL_S, _TERMINAL_POLL_S = 0.005, 0.25, 0.08
"""Keepers write output to files, so a follower must poll: often just after output, and then less often."""
_PAUSE_PER_TASK_S, _LONGEST_PAUSE_S = 0.002, 3.0
"""A follower of many tasks polls less often, so that it leaves the server time to schedule."""
_BATCH_BYTES = 64 * 1024


class LogStream:
    """The output of some tasks, either one after the other or side by side.

    `after` and `before` have cursors by task id. They say where a task's output is to begin and to end.
    """

    def __init__(
        self,
        leader: LeaderServices,
        targets: Sequence[Target],
        reading: Reading,
        after: Mapping[str, Cursor],
        before: Mapping[str, Cursor],
    ) -> None:
        self._leader, self._commit_loop = leader, leader.commit_loop
        self._reading, self._after, self._before = reading, after, before
        self._unfinished: list[tuple[int, int, int]] = []
        """The tasks that may have more output: a job, a first position and an end."""
        given = dict.fromkeys(targets)
        for target in given:
            if target.position is None:
                self._unfinished.append((target.job, 0, job_entry(self._commit_loop, target.job).job.size))
            elif Target(target.job) not in given:
                self._unfinished.append((target.job, target.position, target.position + 1))
        self._tasks: dict[TaskKey, TaskOutput] = {}
        self._is_first_round = True
        job, first, end = self._unfinished[0]
        reading.single = len(self._unfinished) == end - first == 1
        if reading.attempt and reading.single and not reading.follow:
            attempts_made, _ = task_status(self._commit_loop, job, first)
            if reading.attempt > attempts_made:
                raise NotFoundError(f"there is no attempt {reading.attempt}: there have been {attempts_made}")

    def skip_to(self, cursor: Cursor) -> None:
        """Continues the output of one job from a cursor, and leaves out the tasks before it."""
        ((job, first, end),), self._unfinished = self._unfinished, []
        if first <= cursor.position < end:
            self._unfinished = [(job, cursor.position, end)]
            self._after = {task_id(self._commit_loop.store, job, cursor.position): cursor}

    async def lines(self) -> AsyncIterator[bytes]:
        watchers, programs = self._commit_loop.watchers, self._commit_loop.store.programs
        jobs, pause_s = {job for job, _, _ in self._unfinished}, _MIN_POLL_S
        terminal = len(jobs) == 1 and programs.get(min(jobs)).program.terminal
        with watchers.watch(jobs) as watch:
            while not watchers.closing:
                async with aclosing(self._round()) as batches:
                    async for batch in batches:
                        pause_s = _MAX_POLL_S if self._reading.most_behind else _MIN_POLL_S
                        yield batch
                        await asyncio.sleep(0)
                        if watchers.closing:
                            return
                if not self._unfinished:
                    yield END
                    return
                self._is_first_round = False
                await asyncio.sleep(min(_LONGEST_PAUSE_S, _PAUSE_PER_TASK_S * (len(self._tasks) - 1)))
                writing = any(task.writing for task in self._tasks.values())
                if await watch.changes(pause_s if writing else None) and terminal:
                    pause_s = _MIN_POLL_S
                else:
                    pause_s = min(2 * pause_s, _TERMINAL_POLL_S if terminal else _MAX_POLL_S)

    async def _round(self) -> AsyncGenerator[bytes]:
        """Yields what the tasks have now. Taken in turn, they stop at the first that may have more."""
        spans, self._unfinished = self._unfinished, []
        for job, position, end in spans:
            while position < end and (self._reading.side_by_side or not self._unfinished):
                task = self._tasks.pop((job, position), None) or self._open(job, position)
                async with aclosing(_batches(task)) as batches:
                    async for batch in batches:
                        yield batch
                if not task.done:
                    self._tasks[job, position] = task
                    self._unfinished.append((job, position, min(end, task.next_position)))
                position = task.next_position
                await asyncio.sleep(0)
            if position < end:
                self._unfinished.append((job, position, end))

    def _open(self, job: int, position: int) -> TaskOutput:
        reading, name = self._reading, task_id(self._commit_loop.store, job, position)
        after, before = self._after.get(name), self._before.get(name)
        # A task that starts beside others that are being followed is shown whole.
        is_new = reading.side_by_side and not self._is_first_round
        cursor = after or Cursor(attempt=before.attempt if before else reading.attempt or int(is_new))
        wants_tail = not (after or is_new) and (reading.tail_lines, reading.tail_bytes) != (None, None)
        return TaskOutput(self._leader, reading, job, replace(cursor, position=position), wants_tail, before)


async def _batches(task: TaskOutput) -> AsyncGenerator[bytes]:
    """Yields a task's lines of JSON, with short ones joined so that they are sent together."""
    batch = bytearray()
    try:
        async with aclosing(task.read()) as chunks:
            async for chunk in chunks:
                batch += json.encode(chunk) + b"\n"
                if len(batch) >= _BATCH_BYTES:
                    yield bytes(batch)
                    batch.clear()
    except DibsError:
        if batch:
            yield bytes(batch)
        raise
    if batch:
        yield bytes(batch)
