"""The queries on jobs, tasks, attempts and claims, whether live or ended."""

import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct, json

from dibs.model.jobs.marks import Positions
from dibs.model.jobs.pauses import PauseHistory
from dibs.model.records import (
    Attempt,
    AttemptKey,
    Claim,
    Dependency,
    JobRecord,
    SchedulingSpec,
    TaskRange,
    UpstreamOutcome,
)
from dibs.model.states import ENDED, After, State
from dibs.model.text.timestamps import NEVER
from dibs.store import rows
from dibs.store.db.database import Database

_LIVE_RANGES = "INDEXED BY live_spans WHERE ended_at IS NULL"
_RANGES_AT_A_TIME = 500


class JobEntry(Struct):
    """A job's row: its counts, without task ranges or dependencies, and the fields that the core lacks."""

    job: JobRecord
    user: str
    name: str
    state: State
    submitted_at: int
    build: str | None = None
    """The build of which the job is an action."""


class JobFilter(Struct, kw_only=True):
    """The conditions that a listed job meets."""

    live: bool = False
    states: Sequence[State] = ()
    task_state: State | None = None
    """The job or at least one of its tasks is in this state."""
    user: str | None = None
    user_in_any_case: bool = False
    worker: str | None = None
    search: str | None = None
    """The job's id, or a part of its name in any case."""
    since: int | None = None
    build: str | None = None
    actions: bool | None = None
    """Whether the job is an action of any build."""


class Queries:
    """The read-only queries on jobs, tasks, attempts and claims."""

    def __init__(self, database: Database, specs: rows.SpecTable) -> None:
        self._execute = database.execute
        self._matching = database.matching
        self._specs = specs

    def job(self, job: int) -> JobEntry | None:
        return next(iter(self._entries("id = ?", [job])), None)

    def jobs(self, wanted: JobFilter, ids: range, most: int, newest: bool = False) -> list[JobEntry]:
        """Returns the first or the newest jobs that meet the conditions, from a range of ids."""
        if "\0" in f"{wanted.search}{wanted.user}{wanted.build}":
            return []
        conditions = ["id >= ? AND id < ?"]
        values: list[object] = [ids.start, ids.stop]
        if wanted.search:
            named, patterns = self._matching("name", wanted.search, False)
            is_id = re.fullmatch("[0-9]{1,18}", wanted.search)
            conditions.append(f"({named} OR id = {int(wanted.search)})" if is_id else named)
            values += patterns
        states, task_state = wanted.states, wanted.task_state
        if wanted.live or (states and ENDED.isdisjoint(states)) or (task_state and task_state not in ENDED):
            conditions.append("ended_at IS NULL")
        if states:
            conditions.append(_one_of(states))
        if task_state:
            conditions.append(f"({State(task_state).value} > 0 OR {_one_of([task_state])})")
        if (user := wanted.user) is not None:
            exact = "owner = ?", [user]
            owned, patterns = self._matching("owner", user, True) if wanted.user_in_any_case else exact
            conditions.append(owned)
            values += patterns
        if wanted.since is not None:
            conditions.append("submitted_at >= ?")
            values.append(wanted.since)
        if wanted.build is not None:
            conditions.append("build = ?")
            values.append(wanted.build)
        if wanted.actions is not None:
            conditions.append("build IS NOT NULL" if wanted.actions else "build IS NULL")
        if wanted.worker is not None:
            conditions.append("EXISTS (SELECT 1 FROM attempts WHERE job = id AND worker = ?)")
            values.append(wanted.worker)
        order = "id DESC" if newest else "id"
        return self._entries(f"{' AND '.join(conditions)} ORDER BY {order} LIMIT ?", [*values, most])

    def not_ended_by(self, time: int, first: int, end: int, user: str | None) -> list[int]:
        """Returns the ids in [first, end) of the jobs that are live, or that have ended since the time."""
        where = "id >= ? AND id < ? AND (ended_at IS NULL OR ended_at >= ?)" + " AND owner = ?" * bool(user)
        values = [first, end, time, *filter(None, [user])]
        return [job for (job,) in self._execute(f"SELECT id FROM jobs WHERE {where} ORDER BY id", values)]

    def _entries(self, where: str, values: list[object]) -> list[JobEntry]:
        found = self._execute(
            f"SELECT owner, name, state, submitted_at, build, {rows.JOB} FROM jobs WHERE {where}", values
        )
        return [JobEntry(rows.to_job(row[5:]), row[0], row[1], State(row[2]), *row[3:5]) for row in found]

    def claim(self, claim: int) -> Claim | None:
        row = self._execute("SELECT claim FROM claims WHERE id = ?", (claim,)).fetchone()
        return json.decode(row[0], type=Claim) if row else None

    def claims(self, live: bool) -> list[Claim]:
        found = self._execute(f"SELECT claim FROM claims {'WHERE closed_at IS NULL' * live} ORDER BY id")
        return [json.decode(claim, type=Claim) for (claim,) in found]

    def keyed(self, user: str, key: str) -> tuple[int, bytes] | None:
        row = self._execute(
            "SELECT job, digest FROM keys WHERE owner = ? AND key = ?", (user, key)
        ).fetchone()
        return (row[0], row[1]) if row else None

    def after(self, job: int) -> tuple[Dependency, ...]:
        query = "SELECT kind, upstream, position FROM dependencies WHERE job = ? ORDER BY bit"
        return tuple(Dependency(After(kind), *rest) for kind, *rest in self._execute(query, (job,)))

    def endings(
        self, after: Iterable[Dependency], window: Positions = (0, NEVER)
    ) -> dict[int, UpstreamOutcome]:
        """Finds which of the dependencies and their tasks have ended. A pruned job counts as failed.

        For `--after-each`, only the tasks in the `window` are looked at.
        """
        by_task: dict[int, bool] = {}
        positions: dict[int, set[int]] = {}
        for kind, upstream, position in after:
            by_task[upstream] = by_task.get(upstream, False) or kind is After.EACH
            if position is not None:
                positions.setdefault(upstream, set()).add(position)
        found = {}
        for upstream, wanted in by_task.items():
            entry = self.job(upstream)
            state = entry.state if entry else State.FAILED
            runs = self._ended_runs(entry.job, *window) if entry and wanted else []
            states = {
                position: self.task_range(upstream, position).state if entry else state
                for position in positions.get(upstream, ())
            }
            tasks = {position: one is State.SUCCEEDED for position, one in states.items() if one in ENDED}
            found[upstream] = UpstreamOutcome(
                state is State.SUCCEEDED if state in ENDED else None, runs, tasks
            )
        return found

    def _ended_runs(self, job: JobRecord, first: int, end: int) -> list[tuple[int, int, bool]]:
        """Lists the ended tasks among [first, end), as runs of neighbours that all succeeded or all did not.

        Each task that ran has a row, so the many that succeeded are not read. They are the gaps in the rest.
        """
        end, runs = min(end, job.size), list[tuple[int, int, bool]]()
        others = "WHERE state != 'succeeded'" if job.failed or job.cancelled else _LIVE_RANGES
        query = f"""SELECT first, stop, state FROM spans {others}
            AND job = ? AND stop > ? AND stop <= ? ORDER BY stop"""
        last_stop = self.task_range(job.id, end - 1).end
        for start, stop, state in self._execute(query, (job.id, first, last_stop)):
            if first < start:
                runs.append((first, start, True))
                first = start
            if state in ENDED:
                follows = runs and runs[-1][1:] == (first, False)
                runs.append((runs.pop()[0] if follows else first, min(stop, end), False))
            first = stop
        return [*runs, (first, end, True)] if first < end else runs

    def dependents(self, job: int) -> list[int]:
        return [
            row[0]
            for row in self._execute("SELECT DISTINCT job FROM dependencies WHERE upstream = ?", (job,))
        ]

    def task_ranges(self, job: int, position: int = 0, states: Sequence[State] = ()) -> Iterator[TaskRange]:
        """Yields a job's task ranges in order, starting with the one that holds `position`."""
        where = f"job = ? AND stop > ? AND {_one_of(states) if states else 'true'} ORDER BY stop LIMIT ?"
        while page := list(self._task_ranges(where, job, position, _RANGES_AT_A_TIME)):
            position = page[-1].end
            yield from page
            if len(page) < _RANGES_AT_A_TIME:
                return

    def task_range(self, job: int, position: int) -> TaskRange:
        return next(self._task_ranges("job = ? AND stop > ? ORDER BY stop LIMIT 1", job, position))

    def first_failure(self, job: int) -> TaskRange:
        return next(self._task_ranges("job = ? AND state = 'failed' ORDER BY ended_at, stop LIMIT 1", job))

    def _task_ranges(self, where: str, *values: int) -> Iterator[TaskRange]:
        for row in self._execute(f"SELECT {rows.TASK_RANGE} FROM spans WHERE {where}", values):
            yield rows.to_task_range(row, self._specs)

    def failures(self, job: int) -> list[tuple[str, int | None, int]]:
        """Groups a job's failed tasks as (reason, exit code, count), commonest first.

        The exit code is None unless it is the cause of the failure.
        """
        return self._execute(
            """SELECT reason, CASE WHEN reason IN ('exit', 'signal') THEN exit_code END AS code,
                CAST(sum(stop - first) AS BIGINT) AS tasks
            FROM spans INDEXED BY failed_spans WHERE job = ? AND state = 'failed'
            GROUP BY reason, code ORDER BY tasks DESC, reason, code LIMIT 50""",
            (job,),
        ).fetchall()

    def failed_with(self, job: int, reason: str, exit_code: int | None, most: int) -> list[TaskRange]:
        found = self._execute(
            f"""SELECT {rows.TASK_RANGE} FROM spans INDEXED BY failed_spans
            WHERE job = ? AND state = 'failed' AND reason = ? AND (? OR exit_code = ?)
            ORDER BY stop LIMIT ?""",
            (job, reason, exit_code is None, exit_code, most),
        )
        return [rows.to_task_range(row, self._specs) for row in found]

    def shared_attempts(self, task_range: TaskRange, most: int) -> list[Attempt]:
        """Returns the last attempts of a task's source, except any that a retry made after the task ended."""
        assert task_range.source
        return self.attempts(
            *task_range.source, most, task_range.outcome.ended_at if task_range.outcome else NEVER
        )

    def attempts(self, job: int, position: int | None, most: int, by: int = NEVER) -> list[Attempt]:
        """Returns the last started attempts of a task or, with no position, of a job's last tasks.

        An attempt whose prepare step is running has not started, even if that step holds a grant.
        """
        first, last = (0, 2**62) if position is None else (position, position)
        found = self._execute(
            f"""SELECT {rows.ATTEMPT} FROM attempts
            WHERE job = ? AND position BETWEEN ? AND ? AND started_at <= ?
                AND (ended_at IS NOT NULL OR NOT EXISTS (
                    SELECT 1 FROM spans s WHERE s.job = attempts.job AND s.stop = attempts.position + 1
                        AND s.attempts = attempts.number AND s.state = 'preparing'))
            ORDER BY position DESC, number DESC LIMIT ?""",
            (job, first, last, by, most),
        )
        return [rows.to_attempt(row) for row in found][::-1]

    def written_on(self, worker: str, after: AttemptKey) -> list[Attempt]:
        """Returns the next batch of one job's attempts that ended on a worker and wrote output."""
        found = self._execute(
            f"""SELECT {rows.ATTEMPT} FROM attempts
            WHERE job = ? AND (position, number) > (?, ?) AND worker = ?
                AND (stdout_bytes > 0 OR stderr_bytes > 0)
            ORDER BY position, number LIMIT 500""",
            (*after, worker),
        )
        return [rows.to_attempt(row) for row in found]

    def attempt(self, key: AttemptKey) -> Attempt | None:
        query = f"SELECT {rows.ATTEMPT} FROM attempts WHERE job = ? AND position = ? AND number = ?"
        row = self._execute(query, key).fetchone()
        return rows.to_attempt(row) if row else None

    def success(self, identity: str) -> TaskRange | None:
        """Returns the latest task with this identity that succeeded."""
        where = f"identity = ? AND state = 'succeeded' AND {rows.NOT_PRUNED} ORDER BY ended_at DESC LIMIT 1"
        query = f"SELECT {rows.TASK_RANGE} FROM spans WHERE {where}"
        row = self._execute(query, (identity,)).fetchone()
        return rows.to_task_range(row, self._specs) if row else None

    def outputs(self, job: int, position: int | None = None) -> list[tuple[int, str]]:
        """Returns the position and the output tree of each task that has outputs."""
        first, last = (0, 2**62) if position is None else (position + 1, position + 1)
        where = f"job = ? AND stop BETWEEN ? AND ? AND {rows.OUTPUTS} IS NOT NULL ORDER BY stop"
        query = f"SELECT first, {rows.OUTPUTS} FROM spans WHERE {where}"
        return self._execute(query, (job, first, last)).fetchall()

    def last_outputs(self, job: int, position: int) -> str | None:
        """Returns the output tree of a task's last attempt that left any."""
        row = self._execute(
            """SELECT outputs FROM attempts WHERE job = ? AND position = ? AND outputs IS NOT NULL
            ORDER BY number DESC LIMIT 1""",
            (job, position),
        ).fetchone()
        return str(row[0]) if row else None

    def reused(self, job: int) -> bool:
        """Whether every task of a job reused the result of another task."""
        query = "SELECT 1 FROM spans WHERE job = ? AND (source_job IS NULL OR state != 'succeeded') LIMIT 1"
        return self._execute(query, (job,)).fetchone() is None

    def existing(self, jobs: Sequence[int]) -> set[int]:
        """Returns the ids among `jobs` that have not been pruned."""
        query = "SELECT id FROM jobs WHERE id BETWEEN ? AND ?"
        return {job for (job,) in self._execute(query, (min(jobs), max(jobs)))} & set(jobs)

    def noticed(self) -> set[str]:
        """Returns the users who have notices waiting."""
        return {user for (user,) in self._execute("SELECT DISTINCT owner FROM notices")}

    def history(self, after: tuple[int, int], most: int) -> list[tuple[int, int, int, int, SchedulingSpec]]:
        """Returns the next ended tasks that ran, past the job and position in `after`.

        Each is a tuple of job, position, time queued, run time without pauses, and scheduling spec.
        """
        found = self._execute(
            f"""SELECT s.job, s.first, s.queued_at, a.ended_at - a.started_at, s.terms, a.pauses
            FROM spans s JOIN attempts a ON a.job = s.job AND a.position = s.first AND a.number = s.attempts
            WHERE (s.job, s.stop) > (?, ?) AND s.ended_at IS NOT NULL AND s.{rows.NOT_PRUNED}
            ORDER BY s.job, s.stop LIMIT ?""",
            (after[0], after[1] + 1, most),
        )
        return [
            (job, first, queued_at, max(0, ran - _paused_ms(pauses)), self._specs.get(spec_id))
            for job, first, queued_at, ran, spec_id, pauses in found
        ]


def _paused_ms(pauses: bytes | None) -> int:
    return json.decode(pauses, type=PauseHistory).freed_ms if pauses else 0


def _one_of(states: Sequence[State]) -> str:
    return f"state IN ({', '.join(repr(State(state).value) for state in states)})"
