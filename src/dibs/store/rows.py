"""Converts the structs of `dibs.model.records` to database rows and back."""

from functools import lru_cache
from hashlib import sha256

from msgspec import json
from msgspec.structs import replace

from dibs.model.jobs.pauses import PauseHistory
from dibs.model.records import Attempt, Claim, JobRecord, Outcome, SchedulingSpec, TaskKey, TaskRange
from dibs.model.resources import Amounts
from dibs.model.states import Reason, State, job_state
from dibs.store.db.database import Database, Row, next_id_sql

JOB = "id, started_at, ended_at, waiting, queued, running, succeeded, failed, cancelled, preparing"
_OUTCOME = "ended_at, reason, exit_code, detail, outputs"
TASK_RANGE = (
    "job, stop, first, terms, state, queued_at, wake_at, held, unmet, attempts, failures, losses, "
    f"verdict, identity, source_job, source_position, {_OUTCOME}"
)
ATTEMPT = (
    "job, position, number, worker, granted, started_at, lender, claim, yields, stop, stop_at, staged_at, "
    f"heir_job, heir_position, {_OUTCOME}, folder, peak_mem_bytes, cpu_ms, stdout_bytes, stderr_bytes, "
    "grace_ms, group_name, pauses"
)
OUTPUTS = """coalesce(spans.outputs, CASE WHEN spans.state != 'succeeded' AND spans.attempts > 0 THEN (
    SELECT a.outputs FROM attempts a
    WHERE a.job = spans.job AND a.position = spans.first AND a.outputs IS NOT NULL AND a.heir_job IS NULL
    ORDER BY a.number DESC LIMIT 1
) END)"""
"""The SQL for a task's outputs: those it ended with, or else those of the last attempt that left any."""
NOT_PRUNED = "job NOT IN (SELECT job FROM pruned_jobs)"
"""The condition for a query that reads the tasks of any job. See `Pruning.sweep`."""
_NO_TASK = (None, None)
STATES = {state.value: state for state in State}
_NAMES: dict[str, str] = {one: one.value for one in (*State, *Reason)}
"""The plain text of each state and reason. This is quicker than `value`."""


class SpecTable:
    """Gives equal scheduling specs one id in the database, and one object in memory."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.id = lru_cache(100_000)(self._id)
        self.get = lru_cache(100_000)(self._get)

    def forget(self) -> None:
        self.id.cache_clear()
        self.get.cache_clear()

    def _id(self, spec: SchedulingSpec) -> int:
        execute, digest = self._database.execute, sha256(encoded := json.encode(spec)).digest()
        while not (row := execute("SELECT id FROM terms WHERE digest = ?", (digest,)).fetchone()):
            execute(f"INSERT INTO terms VALUES ({next_id_sql('terms')}, ?, ?)", (digest, encoded))
        return int(row[0])

    def _get(self, spec_id: int) -> SchedulingSpec:
        (encoded,) = self._database.execute("SELECT terms FROM terms WHERE id = ?", (spec_id,)).fetchone()
        return json.decode(encoded, type=SchedulingSpec)


def from_job(job: JobRecord) -> Row:
    counts = (job.waiting, job.queued, job.running, job.succeeded, job.failed, job.cancelled, job.preparing)
    return (_job_state(counts, job.started_at is not None), job.started_at, job.ended_at, *counts, job.id)


@lru_cache(256)
def _job_state(counts: tuple[int, ...], started: bool) -> str:
    return job_state(JobRecord(0, [], (), None, None, *counts).counts, started).value


def from_claim(claim: Claim) -> Row:
    return claim.id, claim.kind.value, None if claim.holds_capacity else claim.ended_at, json.encode(claim)


def to_job(row: Row) -> JobRecord:
    return JobRecord(row[0], [], (), *row[1:])


def from_task_range(task_range: TaskRange, specs: SpecTable) -> Row:
    outcome = task_range.outcome
    row = (
        task_range.job,
        task_range.end,
        task_range.first,
        specs.id(task_range.spec),
        _NAMES[task_range.state],
        task_range.queued_at,
        task_range.wake_at,
        1 if task_range.held else 0,
        f"{task_range.unmet:x}" if task_range.unmet else None,
        task_range.attempts,
        task_range.failures,
        task_range.losses,
        task_range.verdict and json.encode(task_range.verdict),
        task_range.identity,
    )
    return row + (task_range.source or _NO_TASK) + (_ending(outcome) if outcome else (None,) * 5)


def to_task_range(row: Row, specs: SpecTable) -> TaskRange:
    job, stop, first, spec_id, state, queued_at, wake_at, held, unmet, attempts, failures, losses = row[:12]
    return TaskRange(
        *(job, first, stop, specs.get(spec_id), STATES[state], queued_at, wake_at, bool(held)),
        *(int(unmet, 16) if unmet else 0, attempts, failures, losses, _to_outcome(row[16:])),
        verdict=row[12] and json.decode(row[12], type=Outcome),
        identity=row[13],
        source=_to_task(row[14:16]),
    )


def from_attempt(attempt: Attempt) -> Row:
    row = (
        attempt.job,
        attempt.position,
        attempt.number,
        attempt.worker,
        json.encode(attempt.grant),
        attempt.started_at,
        attempt.lender,
        attempt.claim,
        1 if attempt.yields else 0,
        attempt.stop and _NAMES[attempt.stop],
        attempt.stop_at,
        attempt.staged_at,
    )
    outcome = _from_outcome(attempt.outcome) if attempt.outcome else (None,) * 10
    rest = attempt.grace_ms, attempt.group, attempt.pauses and json.encode(attempt.pauses)
    return row + (attempt.heir or _NO_TASK) + outcome + rest


def to_attempt(row: Row) -> Attempt:
    job, position, number, worker, granted, started_at, lender, claim, yields, stop, stop_at = row[:11]
    return Attempt(
        *(job, position, number, worker, json.decode(granted, type=Amounts), started_at, lender, claim),
        yields=bool(yields),
        stop=stop and Reason(stop),
        stop_at=stop_at,
        staged_at=row[11],
        heir=_to_task(row[12:14]),
        outcome=_to_outcome(row[14:24]),
        grace_ms=row[24],
        group=row[25],
        pauses=row[26] and json.decode(row[26], type=PauseHistory),
    )


def _ending(outcome: Outcome) -> Row:
    """Returns the columns of an outcome that a task shares with an attempt."""
    reason = outcome.reason and _NAMES[outcome.reason]
    return outcome.ended_at, reason, outcome.exit_code, outcome.detail, outcome.outputs


def _from_outcome(outcome: Outcome) -> Row:
    used = outcome.folder, outcome.peak_mem_bytes, outcome.cpu_ms, outcome.stdout_bytes, outcome.stderr_bytes
    return _ending(outcome) + used


def _to_outcome(row: Row) -> Outcome | None:
    if row[0] is None:
        return None
    ended_at, reason, exit_code, detail, outputs, *rest = row
    folder = rest.pop(0) if rest else None
    outcome = Outcome(ended_at, reason and Reason(reason), exit_code, detail, *rest)
    return replace(outcome, outputs=outputs, folder=folder) if outputs or folder else outcome


def _to_task(row: Row) -> TaskKey | None:
    return None if row[0] is None else (row[0], row[1])
