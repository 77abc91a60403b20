"""Reads one task's output for a client, attempt after attempt, with notes on what is missing from it."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from msgspec import Struct, field

from dibs.core.events import Target
from dibs.model.errors import NotFoundError
from dibs.model.records import Attempt, TaskKey, TaskRange
from dibs.model.states import ENDED, State
from dibs.model.text.timestamps import rfc3339
from dibs.server.api.ids import task_id
from dibs.server.api.schemas import Chunk
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.logs.ordered_log import Cursor, OrderedLog
from dibs.server.logs.replication import OutOfReachError
from dibs.server.process.state import LeaderServices
from dibs.store.tables.jobs import JobEntry
from dibs.system import clock
from dibs.system.home import STREAMS

_WRITING = (State.PREPARING, State.RUNNING)
_TURN_BYTES = 4 * 2**20
"""The most that is read of one task before the tasks beside it have their turn."""
_HINT_PAUSE_MS = 1000
KEEP_LOGS = "the site's keep_logs setting deletes logs some time after an attempt has ended"
_UNRECORDED = (
    "some of its output has no recorded time, and may be out of order; "
    "that happens under max_log_size, and where dibs 0.1.0 ran the job"
)


class Reading(Struct, kw_only=True):
    """What one request asks of all its tasks, and what the request has been told already."""

    streams: Sequence[str]
    attempt: int | None
    follow: bool
    side_by_side: bool = False
    timestamps: bool = False
    tail_lines: int | None = None
    tail_bytes: int | None = None
    most_behind: int | None = None
    """Skip ahead in each stream whenever the reader is more than this many bytes behind."""
    hints: bool = False
    notes_order: bool = False
    """Whether to say so if the order or the time of some output is not known."""
    single: bool = False
    told: set[str] = field(default_factory=set)


def job_entry(commit_loop: CommitLoop, job: int) -> JobEntry:
    if (entry := commit_loop.store.queries.job(job)) is None:
        raise NotFoundError(f"job {job} has been pruned")
    return entry


def task_status(commit_loop: CommitLoop, job: int, position: int) -> tuple[int, TaskRange]:
    """Returns the number of attempts that a task can show, and the task range that contains it."""
    job_entry(commit_loop, job)
    queries, view = commit_loop.store.queries, commit_loop.view
    task_range = queries.task_range(job, position)
    if task_range.source and task_range.outcome:
        return sum(last.number for last in queries.shared_attempts(task_range, 1)), task_range
    job, position = task_range.source or (job, position)
    attempts_made = queries.task_range(job, position).attempts if task_range.source else task_range.attempts
    return attempts_made - any(map(view.is_prefetched, view.task_ranges(Target(job, position)))), task_range


def has_expired(commit_loop: CommitLoop, attempt: Attempt) -> bool:
    """Whether `keep_logs` has deleted the attempt's logs. A silent attempt has lost nothing."""
    outcome = attempt.outcome
    if outcome is None or outcome.stdout_bytes == outcome.stderr_bytes == 0:
        return False
    return outcome.ended_at <= commit_loop.store.pruning.logs_expired_by()


class TaskOutput:
    """A reader's place in one task's output. It has one attempt, and with `follow` all later ones too."""

    def __init__(
        self,
        leader: LeaderServices,
        reading: Reading,
        job: int,
        cursor: Cursor,
        wants_tail: bool,
        before: Cursor | None,
    ) -> None:
        self._commit_loop, self._replicator = leader.commit_loop, leader.replicator
        self._reading, self._job, self._cursor = reading, job, cursor
        self._wants_tail, self._before = wants_tail, before
        self._id = task_id(self._commit_loop.store, job, cursor.position)
        self._origin: tuple[object, ...] | None = None
        self._stall: str | None = None
        self._next_hint_at = 0
        self.done = self.writing = False
        """Whether nothing more will come, and whether more may come without a change to the job."""
        self.next_position = cursor.position + 1
        """The next task that may differ from this one. Tasks that have never run are passed all at once."""

    async def read(self) -> AsyncGenerator[Chunk]:
        """Yields the output that there is now."""
        reading, commit_loop = self._reading, self._commit_loop
        while True:
            # Read the state first. If the attempt had ended by then, its log files are complete.
            cursor = self._cursor
            attempts_made, task_range = task_status(commit_loop, self._job, cursor.position)
            cursor.attempt = cursor.attempt or reading.attempt or max(1, attempts_made)
            self.next_position = cursor.position + 1 if attempts_made else task_range.end
            self.writing = bool(attempts_made and (task_range.source or task_range.state in _WRITING))
            attempt = commit_loop.store.queries.attempt(
                (*(task_range.source or (self._job, cursor.position)), cursor.attempt)
            )
            if attempt and cursor.attempt <= attempts_made:
                try:
                    read_bytes = 0
                    async with aclosing(self._read_attempt(attempt, task_range.source)) as chunks:
                        async for chunk in chunks:
                            yield chunk
                            read_bytes += len(chunk.data)
                            if reading.side_by_side and read_bytes > _TURN_BYTES:
                                self.writing = True
                                return
                except OutOfReachError:
                    # A worker that is not lost yet may just be looking for a new leader.
                    sessions = commit_loop.gateway.sessions
                    if sessions.knows(attempt.worker) and (
                        reading.follow or sessions.settling(clock.steady())
                    ):
                        self.writing = True
                        return
                    raise
            self._wants_tail = False
            stall = commit_loop.view.output_stall(Target(self._job, cursor.position))
            if stall not in (None, self._stall):
                self._stall = stall
                yield self._chunk(note=stall)
            has_next = reading.follow and cursor.attempt < attempts_made
            self.done = not has_next and (task_range.state in ENDED or not reading.follow)
            if reading.side_by_side and (has_next or self.done) and (cursor.stdout or cursor.stderr):
                yield self._chunk(last=True)
            if not has_next:
                return
            self._cursor, self._origin = Cursor(cursor.position, cursor.attempt + 1), None

    def _chunk(self, note: str | None = None, hint: str | None = None, last: bool = False) -> Chunk:
        cursor = self._cursor
        return Chunk(
            self._id, cursor.attempt, self._reading.streams[0], b"", str(cursor), note, hint, None, last
        )

    def _is_new(self, subject: str) -> bool:
        """Whether the request has yet to be told of this subject. It is told only once."""
        new = subject not in self._reading.told
        self._reading.told.add(subject)
        return new

    async def _read_attempt(self, attempt: Attempt, source: TaskKey | None) -> AsyncGenerator[Chunk]:
        reading, cursor = self._reading, self._cursor
        # The logs start again if an attempt was recalled while preparing, or if another task has taken over
        # the run that it shared.
        last, self._origin = self._origin, (source, attempt.staged_at)
        if last not in (None, self._origin):
            cursor.stdout = cursor.stderr = cursor.record = 0
        if has_expired(self._commit_loop, attempt):
            if reading.single and not reading.follow:
                raise NotFoundError(f"the logs of job {self._id} have expired", KEEP_LOGS)
            if self._is_new("expiry"):
                others = "" if reading.single else ", as may those of later tasks"
                yield self._chunk(note=f"its logs have expired{others}; {KEEP_LOGS}")
            return
        user = job_entry(self._commit_loop, attempt.job).user
        log = OrderedLog(self._replicator, attempt, user, reading.streams)
        await log.measure(cursor, not reading.most_behind, reading.timestamps, self._before)
        for stream, size in log.sizes.items() if reading.most_behind else ():
            cursor.move(stream, max(cursor.offset(stream), size - (reading.most_behind or 0)))
        if self._wants_tail:
            await log.rewind(cursor, reading.tail_lines, reading.tail_bytes)
            self._wants_tail = False
            yield self._chunk()
        async with aclosing(log.read(cursor)) as pieces:
            async for stream, data, at in pieces:
                time = rfc3339(at) if at and reading.timestamps else None
                yield Chunk(self._id, cursor.attempt, stream, data, str(cursor), time=time)
        if log.lacks_records and reading.notes_order and self._is_new("order"):
            yield self._chunk(note=_UNRECORDED)
        if reading.hints and "hint" not in reading.told and (hint := await self._hint(attempt, user)):
            reading.told.add("hint")
            yield self._chunk(hint=hint)

    async def _hint(self, attempt: Attempt, user: str) -> str | None:
        """Points to the stream that was not asked for, if it has what the reader is likely to be after."""
        others, outcome = [one for one in STREAMS if one not in self._reading.streams], attempt.outcome
        if not others or (outcome is None and clock.steady() < self._next_hint_at):
            return None
        self._next_hint_at = clock.steady() + _HINT_PAUSE_MS
        if not await self._replicator.size(attempt, user, others[0]):
            return None
        if others == ["stdout"]:
            silent = outcome and not self._cursor.stderr
            return f"job {self._id} wrote only to its standard output; --all prints both" if silent else None
        if self._cursor.stdout and not (outcome and outcome.reason):
            if not self._reading.single:
                return None
            log, end = OrderedLog(self._replicator, attempt, user, STREAMS), Cursor()
            await log.measure(end, ordered=True, timed=False)
            await log.rewind(end, None, 1)
            if end.stderr == log.sizes["stderr"]:
                return None
        return f"job {self._id} has output on its standard error; --stderr prints that, and --all prints both"
