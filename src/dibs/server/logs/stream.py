"""Streams a job's output to a client, as lines of JSON."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence

from msgspec import Struct, json

from dibs.core.events import Target
from dibs.model.errors import InvalidError, NotFoundError
from dibs.model.records import Attempt, TaskKey, TaskRange
from dibs.model.states import ENDED, State
from dibs.model.text.units import format_size
from dibs.server.api.ids import task_id
from dibs.server.api.schemas import Chunk
from dibs.server.api.streams import END
from dibs.server.logs.replication import OutOfReachError
from dibs.server.process.state import LeaderServices
from dibs.store.tables.jobs import JobEntry
from dibs.system import clock

_WRITING = (State.PREPARING, State.RUNNING)
_MIN_POLL_S, _MAX_POLL_S, _TERMINAL_POLL_S = 0.005, 0.25, 0.08
"""Keepers write output to files, so a follower must poll: often just after output, and then less often."""


class Cursor(Struct):
    """A position in a job's output. An attempt of 0 means that the attempt has not been chosen yet."""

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


def _cut_mark(cut_bytes: int) -> bytes:
    """Returns the line that stands in for the part of a log that was cut, if any was."""
    if not cut_bytes:
        return b""
    return f"\n[dibs: {format_size(cut_bytes)} of output cut here, because of max_log_size]\n".encode()


class LogStream:
    """A job's output, task after task. It has one attempt of each, and with `follow` all later ones too."""

    def __init__(
        self,
        leader: LeaderServices,
        target: Target,
        streams: Sequence[str],
        attempt: int | None,
        follow: bool,
        tail: int | None = None,
    ) -> None:
        self._commit_loop = leader.commit_loop
        self._replicator = leader.replicator
        self._job = target.job
        self._streams = streams
        self._attempt = attempt
        self._follow = follow
        self._tail = tail
        self._noted_expiry = False
        self._reading: tuple[object, ...] = ()
        self._user, size = (entry := self._entry()).user, entry.job.size
        self._positions = (
            range(size) if target.position is None else range(target.position, target.position + 1)
        )
        single = len(self._positions) == 1
        if (
            attempt
            and single
            and not follow
            and attempt > (attempts_made := self._task_status(self._positions[0])[0])
        ):
            raise NotFoundError(f"there is no attempt {attempt}: there have been {attempts_made}")

    def _entry(self) -> JobEntry:
        if (entry := self._commit_loop.store.queries.job(self._job)) is None:
            raise NotFoundError(f"job {self._job} has been pruned")
        return entry

    def _task_status(self, position: int) -> tuple[int, TaskRange]:
        """Returns the number of attempts that a task can show, and the task range that contains it."""
        self._entry()
        task_range, view = (
            self._commit_loop.store.queries.task_range(self._job, position),
            self._commit_loop.view,
        )
        if task_range.source and task_range.outcome:
            return sum(
                last.number for last in self._commit_loop.store.queries.shared_attempts(task_range, 1)
            ), task_range
        job, position = task_range.source or (self._job, position)
        attempts_made = (
            self._commit_loop.store.queries.task_range(job, position).attempts
            if task_range.source
            else task_range.attempts
        )
        return attempts_made - any(
            map(view.is_prefetched, view.task_ranges(Target(job, position)))
        ), task_range

    async def lines(self, cursor: Cursor | None) -> AsyncIterator[bytes]:
        cursor, pause_s = cursor or Cursor(self._positions.start), _MIN_POLL_S
        terminal = self._commit_loop.store.programs.get(self._job).program.terminal
        reported_stall = None
        with self._commit_loop.watchers.watch([self._job]) as watch:
            while cursor.position in self._positions:
                if self._commit_loop.watchers.closing:
                    return
                # Read the state first. If the attempt had ended by then, its log files are complete.
                attempts_made, task_range = self._task_status(cursor.position)
                state, end = task_range.state, task_range.end
                cursor.attempt = cursor.attempt or self._attempt or max(1, attempts_made)
                async for line in self._read(cursor, attempts_made, task_range.source):
                    pause_s = _MAX_POLL_S if self._tail else _MIN_POLL_S
                    yield line
                    await asyncio.sleep(0)
                if (stall := self._commit_loop.view.output_stall(Target(self._job, cursor.position))) not in (
                    None,
                    reported_stall,
                ):
                    task, reported_stall = task_id(self._commit_loop.store, self._job, cursor.position), stall
                    yield (
                        json.encode(Chunk(task, cursor.attempt, self._streams[0], b"", str(cursor), stall))
                        + b"\n"
                    )
                if self._follow and cursor.attempt < attempts_made:
                    cursor = Cursor(cursor.position, cursor.attempt + 1)
                elif state in ENDED or not self._follow:
                    cursor = Cursor(cursor.position + 1 if attempts_made else end)
                    await asyncio.sleep(0)
                elif (
                    await watch.changes(
                        pause_s if attempts_made and (task_range.source or state in _WRITING) else None
                    )
                    and terminal
                ):
                    pause_s = _MIN_POLL_S
                else:
                    pause_s = min(2 * pause_s, _TERMINAL_POLL_S if terminal else _MAX_POLL_S)
        if not self._commit_loop.watchers.closing:
            yield END

    def _has_expired(self, attempt: Attempt) -> bool:
        """Whether `keep_logs` has deleted the attempt's logs. A silent attempt has lost nothing."""
        outcome = attempt.outcome
        if outcome is None or outcome.stdout_bytes == outcome.stderr_bytes == 0:
            return False
        return outcome.ended_at <= self._commit_loop.store.pruning.logs_expired_by()

    async def _read(self, cursor: Cursor, attempts_made: int, source: TaskKey | None) -> AsyncIterator[bytes]:
        store = self._commit_loop.store
        attempt = store.queries.attempt((*(source or (self._job, cursor.position)), cursor.attempt))
        if attempt:
            # The logs start again if an attempt was recalled while preparing, or if another task has taken
            # over the run that it shared.
            last, self._reading = self._reading, (cursor.position, cursor.attempt, source, attempt.staged_at)
            if last[:2] == self._reading[:2] and last != self._reading:
                cursor.stdout = cursor.stderr = 0
        task, upstream = task_id(store, self._job, cursor.position), source and store.queries.job(source[0])
        user = upstream.user if upstream else self._user
        if attempt and self._has_expired(attempt):
            hint = "the site's keep_logs setting deletes logs some time after an attempt has ended"
            if len(self._positions) == 1 and not self._follow:
                raise NotFoundError(f"the logs of job {task} have expired", hint)
            if not self._noted_expiry:
                self._noted_expiry, others = (
                    True,
                    ", as may those of later tasks" * (len(self._positions) > 1),
                )
                note = f"its logs have expired{others}; {hint}"
                yield (
                    json.encode(Chunk(task, cursor.attempt, self._streams[0], b"", str(cursor), note)) + b"\n"
                )
            return
        while attempt and cursor.attempt <= attempts_made and not self._commit_loop.watchers.closing:
            try:
                for stream in self._streams:
                    if self._tail:
                        size = await self._replicator.size(attempt, user, stream)
                        setattr(cursor, stream, max(getattr(cursor, stream), size - self._tail))
                    offset = getattr(cursor, stream)
                    async for start, data in self._replicator.read(attempt, user, stream, offset):
                        mark, offset = _cut_mark(start - offset), start + len(data)
                        setattr(cursor, stream, offset)
                        data = mark + data
                        yield json.encode(Chunk(task, cursor.attempt, stream, data, str(cursor))) + b"\n"
                return
            except OutOfReachError:
                # A worker that is not lost yet may just be looking for a new leader.
                sessions = self._commit_loop.gateway.sessions
                if not (
                    sessions.knows(attempt.worker) and (self._follow or sessions.settling(clock.steady()))
                ):
                    raise
                await asyncio.sleep(_MAX_POLL_S)
