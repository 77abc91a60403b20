"""Lists the tasks of many jobs at once, for programs that poll them, such as `squeue` and `sacct`.

One row stands for neighbouring tasks that are alike, so the waiting tasks of an array take one row however
many they are. A job on several nodes is one row too.
"""

import asyncio
from bisect import bisect_right
from collections.abc import AsyncIterator, Iterable, Iterator
from datetime import datetime
from functools import cache
from itertools import accumulate
from typing import Annotated

from litestar import post
from msgspec import Meta, Struct, field, json

from dibs.core.events import Target
from dibs.model import limits
from dibs.model.jobs import batch_runtime
from dibs.model.jobs.ids import parse_id
from dibs.model.jobs.marks import MarkKind
from dibs.model.records import Attempt, Outcome, TaskRange, display_name
from dibs.model.resources import amounts_to_json, shape_to_json
from dibs.model.states import ENDED, Reason, State
from dibs.model.text.timestamps import NEVER
from dibs.server.api import auth
from dibs.server.api.ids import upstream_id
from dibs.server.engine.pacing import paced
from dibs.server.jobs import validate
from dibs.server.jobs.views import JobViews, moment
from dibs.server.pauses.views import paused_s
from dibs.server.process.state import RequestContext
from dibs.store.tables.jobs import JobEntry
from dibs.store.tables.programs import Stored
from dibs.system import clock

_IDS_AT_A_TIME = 10_000


class TaskQuery(Struct, forbid_unknown_fields=True):
    ids: Annotated[list[str], Meta(max_length=limits.IDS)] | None = None
    """The jobs and tasks to list, or null for all. An id that does not exist is skipped."""
    user: str | None = None
    own: bool = False
    """List only the caller's jobs."""
    ended_since: Annotated[datetime, Meta(tz=True)] | None = None
    """Also list the tasks that have ended since this time."""


class TaskRow(Struct, kw_only=True):
    """Tasks of one job that are alike. The fields from `command` on are empty for another user's job."""

    job: int
    indices: list[list[int]] | None
    """The start, stop and step of each range of indices, or null if the job is no array."""
    serials: list[int]
    """For a batch script's array, the SLURM_JOB_ID of the first task in each of those ranges."""
    name: str
    user: str
    group: str | None
    state: State
    reason: Reason | None
    """Why the tasks ended, or why a running task is being stopped."""
    exit_code: int | None
    why: str | None
    paused: bool
    """Whether a running task is paused, or is on its way there or back."""
    paused_s: float
    workers: list[str]
    submitted_at: str | None
    at: str | None
    started_at: str | None
    ended_at: str | None
    needs: dict[str, float]
    """What each node was granted, or else what it needs."""
    nodes: int
    time_s: float | None
    priority: int
    max_running: int | None
    booking: str | None
    after: list[list[str]]
    """The kind and the id of each dependency that the tasks wait for."""
    attempts: int
    peak_mem: int | None
    cpu_time_s: float | None
    script: dict[str, str] | None
    """What a batch script asked for, such as its `partition`. Only its owner and admins see its files."""
    command: list[str] = field(default_factory=list)
    """At most the first 4,096 characters."""
    folder: str = ""
    """The folder from which the job was submitted."""
    cwd: str = ""
    cancelled_by: str | None = None


class TaskRowPage(Struct):
    rows: list[TaskRow]
    next: str | None


@post("/jobs/tasks", status_code=200)
async def list_task_rows(context: RequestContext, data: TaskQuery, cursor: str = "0.0") -> TaskRowPage:
    """List the tasks of many jobs, up to 10,000 rows at a time.

    Neighbouring tasks that are alike share a row. Without `ended_since`, only tasks that have not ended are
    listed.
    """
    validate.check_label(data.user)
    first_job, first = parse_id(cursor)
    listing, rows = _TaskListing(context, data), list[TaskRow]()
    size = 0
    async for job, indices in listing.jobs(first_job):
        async for position, row in paced(listing.rows(job, indices, (first or 0) * (job == first_job))):
            if row and (len(rows) == limits.TASK_ROWS or size > limits.TASK_ROWS_BYTES):
                return TaskRowPage(rows, f"{job}.{position}")
            if row:
                rows.append(row)
                size += len(json.encode(row))
    return TaskRowPage(rows, None)


def _ended_at(task_range: TaskRange) -> int | None:
    return task_range.outcome.ended_at if task_range.state in ENDED and task_range.outcome else None


def _beginning(words: list[str]) -> list[str]:
    """Cuts a long command short, since every row of an array repeats it."""
    kept, left = [], limits.PATH_CHARS
    for word in words:
        if left <= 0:
            break
        kept.append(word[:left])
        left -= len(word) + 1
    return kept


class _TaskListing:
    """Builds the rows for one request. The site may change between any two rows."""

    def __init__(self, context: RequestContext, query: TaskQuery) -> None:
        self._commit_loop, self._caller, self._query = context.commit_loop, context.caller, query
        self._store = store = context.commit_loop.store
        self._views = JobViews(context.commit_loop, context.caller)
        self._user = context.caller.user if query.own else query.user
        self._since = round(query.ended_since.timestamp() * 1000) if query.ended_since else None
        self._script = cache(
            lambda environment: batch_runtime.summary(store.programs.environment(environment))
        )

    async def jobs(self, first: int) -> AsyncIterator[tuple[int, set[int | None]]]:
        """Yields the jobs in order, each with the indices that are wanted. The index None means all."""
        if self._query.ids is not None:
            named: dict[int, set[int | None]] = {}
            async for job, index in paced(map(parse_id, self._query.ids)):
                if index is None and job >= batch_runtime.FIRST_SERIAL:
                    job, index = self._with_serial(job) or (job, None)
                named.setdefault(job, set()).add(index)
            async for job in paced(sorted(job for job in named if job >= first)):
                yield job, named[job]
        elif self._since is None:
            async for job in paced(sorted(job for job in self._commit_loop.view.jobs if job >= first)):
                yield job, {None}
        else:
            for low in range(first, self._store.next_id(), _IDS_AT_A_TIME):
                found = self._store.queries.not_ended_by(self._since, low, low + _IDS_AT_A_TIME, self._user)
                async for job in paced(found):
                    yield job, {None}
                await asyncio.sleep(0)

    def _with_serial(self, serial: int) -> tuple[int, int] | None:
        """Returns the job and the index of the task that has this SLURM_JOB_ID."""
        task = self._store.programs.task_with_serial(serial)
        return task and (task[0], self._store.programs.get(task[0]).indices[task[1]])

    def rows(self, job: int, indices: set[int | None], first: int) -> Iterator[tuple[int, TaskRow | None]]:
        """Yields a job's rows from a position on, with None for what is skipped, so that it can be paced."""
        queries = self._store.queries
        if (entry := queries.job(job)) is None or self._user not in (None, entry.user):
            return
        stored = self._store.programs.get(job)
        if stored.program.nodes:
            yield 0, self._of_ranks(entry, stored) if None in indices else None
            return
        spans: Iterable[tuple[TaskRange, int, int] | None]
        if None in indices:
            spans = ((one, max(first, one.first), one.end) for one in self._task_ranges(job, first))
        else:
            positions = map(stored.indices.position, sorted(one for one in indices if one is not None))
            spans = (
                (queries.task_range(job, one), one, one + 1)
                if one is not None and first <= one < entry.job.size
                else None
                for one in positions
            )
        for span in spans:
            if span and self._is_wanted(_ended_at(span[0])):
                yield span[1], self._row(entry, stored, *span)
            else:
                yield first, None
            if entry.job.size > 1 and job not in self._commit_loop.view.jobs and not queries.existing([job]):
                return  # It was pruned during a pause.

    def _is_wanted(self, ended_at: int | None) -> bool:
        return ended_at is None or ended_at >= (NEVER if self._since is None else self._since)

    def _task_ranges(self, job: int, position: int) -> Iterator[TaskRange]:
        if self._since is not None:
            yield from self._store.queries.task_ranges(job, position)
            return
        while live := self._commit_loop.view.jobs.get(job):
            place = bisect_right(live.task_ranges, position, key=lambda one: one.end)
            if place == len(live.task_ranges):
                return
            position = live.task_ranges[place].end
            yield live.task_ranges[place]

    def _of_ranks(self, entry: JobEntry, stored: Stored) -> TaskRow | None:
        """Describes a job on several nodes by its first rank, or by the rank that made it fail."""
        job, queries = entry.job, self._store.queries
        if not self._is_wanted(job.ended_at):
            return None
        rank = queries.first_failure(job.id) if entry.state is State.FAILED else queries.task_range(job.id, 0)
        row = self._row(entry, stored, rank, rank.first, rank.first + 1)
        row.indices, row.ended_at = None, moment(job.ended_at)
        if job.ended_at or job.running:
            row.state = entry.state
            found = (queries.attempts(job.id, position, 1) for position in range(job.size))
            attempts = [one[0] for one in found if one]
            row.workers = [display_name(one.worker) for one in attempts]
            row.started_at = moment(attempts[0].started_at) if attempts else None
            if outcomes := [one.outcome for one in attempts if one.outcome and job.ended_at]:
                row.peak_mem = max(one.peak_mem_bytes or 0 for one in outcomes)
                row.cpu_time_s = sum(one.cpu_ms or 0 for one in outcomes) / 1000
        return row

    def _attempt(self, task_range: TaskRange, position: int) -> Attempt | None:
        """Returns the attempt that is running, or with which the task ended."""
        if task_range.state is not State.RUNNING and task_range.state not in ENDED:
            return None
        queries = self._store.queries
        if task_range.source:
            return next(iter(queries.shared_attempts(task_range, 1)), None)
        return (
            next(iter(queries.attempts(task_range.job, position, 1)), None) if task_range.attempts else None
        )

    def _row(self, entry: JobEntry, stored: Stored, task_range: TaskRange, first: int, end: int) -> TaskRow:
        job, spec, state, program = entry.job.id, task_range.spec, task_range.state, stored.program
        attempt = self._attempt(task_range, first)
        outcome = (task_range.outcome if state in ENDED else None) or Outcome(0)
        used = (attempt.outcome if attempt else None) or Outcome(0)
        waits = state is not State.RUNNING and state not in ENDED
        item = self._store.programs.item(job, first) if end - first == 1 else None
        values = program.values(stored.indices[first], item) if end - first == 1 else None
        script = self._script(stored.environment) if program.launcher else None
        indices, serial = stored.indices.between(first, end), program.serial(first)
        row = TaskRow(
            job=job,
            indices=None if program.array is None else indices,
            serials=list(accumulate((len(range(*one)) for one in indices[:-1]), initial=serial))
            if serial
            else [],
            name=entry.name,
            user=entry.user,
            group=attempt.group if attempt else spec.group,
            state=state,
            reason=attempt.stop if attempt and state is State.RUNNING else outcome.reason,
            exit_code=outcome.exit_code,
            why=self._views.why_briefly(Target(job, first)) if waits else None,
            paused=bool(attempt and attempt.pauses and attempt.pauses.current),
            paused_s=paused_s(attempt, clock.now()) if attempt else 0,
            workers=[display_name(attempt.worker)] if attempt else [],
            submitted_at=moment(entry.submitted_at),
            at=moment(spec.start_at),
            started_at=moment(attempt.started_at) if attempt else None,
            ended_at=moment(outcome.ended_at or None),
            needs=amounts_to_json(attempt.grant) if attempt else shape_to_json(spec.command_shape)[0],
            nodes=spec.nodes,
            time_s=spec.limit_ms and spec.limit_ms / 1000,
            priority=spec.priority,
            max_running=spec.max_running,
            booking=str(spec.claim) if spec.claim else None,
            after=[
                [one.kind, upstream_id(self._store, one)]
                for bit, one in enumerate(self._store.queries.after(job) if task_range.unmet else ())
                if task_range.unmet >> bit & 1
            ],
            attempts=task_range.attempts,
            peak_mem=used.peak_mem_bytes,
            cpu_time_s=used.cpu_ms and used.cpu_ms / 1000,
            script=script,
        )
        if not (self._caller.admin or (self._caller.user == entry.user and self._caller.reaches(job))):
            row.script = script and {key: script[key] for key in script.keys() - batch_runtime.PRIVATE}
            return row
        row.folder = program.folder
        row.command, row.cwd = _beginning(program.argv(values)), program.path(program.cwd, values)
        if State.CANCELLED is state or row.reason is Reason.CANCELLED:
            marks = self._store.marks.overlapping(job, MarkKind.CANCEL, first, first + 1)
            row.cancelled_by = next((mark.by for *_, mark in marks), None)
        return row


routers = [auth.routes("jobs", auth.ALSO_JOBS, [list_task_rows], any_account=True)]
