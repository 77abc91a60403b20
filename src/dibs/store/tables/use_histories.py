"""Stores the history of what each attempt used, and adds up what the attempts of a job used."""

from collections.abc import Iterable

from msgspec import Struct, json, msgpack

from dibs.model.jobs.pauses import PauseHistory
from dibs.model.records import AttemptKey
from dibs.model.use_history import UseHistory, largest
from dibs.store.db.database import Database, Row, upsert

_PUT = upsert(
    "use_histories",
    "job, position, number, peak_cpu, gpus_used, gpu_mem_bytes, gpu_utilisation, gpu_samples, history",
    3,
)
_RUN_MS = "(ended_at - started_at)"
_ENDED = "FROM attempts WHERE job = ? AND position >= ? AND position < ? AND ended_at IS NOT NULL"
# An attempt under a second long counts as a second long, since its times are too rough to divide by.
_ATTEMPTS = f"""
    SELECT count(*), count(*) - count(reason), max({_RUN_MS}), max(peak_mem_bytes),
        max(CAST(cpu_ms AS DOUBLE PRECISION) / CASE WHEN {_RUN_MS} > 1000 THEN {_RUN_MS} ELSE 1000 END),
        CAST(sum(cpu_ms) AS BIGINT), CAST(sum(CASE WHEN cpu_ms IS NOT NULL THEN {_RUN_MS} END) AS BIGINT)
    {_ENDED} AND pauses IS NULL"""
_PAUSED = f"SELECT reason, {_RUN_MS}, peak_mem_bytes, cpu_ms, pauses {_ENDED} AND pauses IS NOT NULL"
_HISTORIES = """
    SELECT count(gpus_used), max(peak_cpu), max(gpus_used), max(gpu_mem_bytes),
        sum(gpu_utilisation), CAST(sum(gpu_samples) AS BIGINT)
    FROM use_histories WHERE job = ? AND position >= ? AND position < ?"""


class UseTotals(Struct):
    """What some ended attempts used. A peak is that of the attempt with the highest, or None if unknown."""

    attempts: int = 0
    succeeded: int = 0
    longest_ms: int = 0
    mem_bytes: int | None = None
    mean_cpu: float | None = None
    """The highest mean number of CPUs that one attempt kept busy."""
    peak_cpu: float | None = None
    cpu_ms: int = 0
    cpu_measured_ms: int = 0
    """The run time of the attempts whose CPU time is known."""
    gpu_measured: int = 0
    """The number of attempts for which it is known which of their GPUs worked."""
    gpus_used: int | None = None
    gpu_mem_bytes: int | None = None
    gpu_utilisation: float = 0.0
    """The sum over `gpu_samples` samples."""
    gpu_samples: int = 0


class UseHistories:
    """The queries on `use_histories`. A lease's or booking's history has the key (id, 0, 0)."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def put(self, histories: Iterable[tuple[AttemptKey, UseHistory]]) -> None:
        self._database.executemany(_PUT, [(*key, *_row(history)) for key, history in histories])

    def get(self, key: AttemptKey) -> UseHistory | None:
        query = "SELECT history FROM use_histories WHERE job = ? AND position = ? AND number = ?"
        row = self._database.execute(query, key).fetchone()
        return msgpack.decode(row[0], type=UseHistory) if row else None

    def add_up(self, totals: UseTotals, job: int, first: int, end: int) -> None:
        """Adds the attempts of the tasks at positions [first, end) to the totals."""
        execute, span = self._database.execute, (job, first, end)
        for sums in (execute(_ATTEMPTS, span).fetchone(), *map(_without_pauses, execute(_PAUSED, span))):
            count, succeeded, longest_ms, mem_bytes, mean_cpu, cpu_ms, run_ms = sums
            totals.attempts += count
            totals.succeeded += succeeded
            totals.longest_ms = max(totals.longest_ms, longest_ms or 0)
            totals.mem_bytes = largest(totals.mem_bytes, mem_bytes)
            totals.mean_cpu = largest(totals.mean_cpu, mean_cpu)
            totals.cpu_ms += cpu_ms or 0
            totals.cpu_measured_ms += run_ms or 0
        measured, peak_cpu, gpus_used, gpu_mem_bytes, utilisation, samples = execute(
            _HISTORIES, span
        ).fetchone()
        totals.peak_cpu = largest(totals.peak_cpu, peak_cpu)
        totals.gpu_measured += measured
        totals.gpus_used = largest(totals.gpus_used, gpus_used)
        totals.gpu_mem_bytes = largest(totals.gpu_mem_bytes, gpu_mem_bytes)
        totals.gpu_utilisation += utilisation or 0
        totals.gpu_samples += samples or 0


def _without_pauses(attempt: Row) -> Row:
    """Returns what `_ATTEMPTS` would for one attempt, if the time for which it was paused were cut out."""
    reason, run_ms, mem_bytes, cpu_ms, pauses = attempt
    run_ms = max(0, run_ms - json.decode(pauses, type=PauseHistory).stopped_ms)
    mean_cpu, measured_ms = (None, None) if cpu_ms is None else (cpu_ms / max(run_ms, 1000), run_ms)
    return 1, reason is None, run_ms, mem_bytes, mean_cpu, cpu_ms, measured_ms


def _row(history: UseHistory) -> Row:
    """Returns the history, after the figures that `add_up` needs, so that it need decode no history."""
    gpus = history.gpu_totals()
    known = gpus and all(gpu.idle.count for gpu in gpus)
    return (
        history.peak_cpu,
        sum(gpu.was_used for gpu in gpus) if known else None,
        largest(*(gpu.mem_bytes for gpu in gpus)),
        sum(gpu.utilisation.total for gpu in gpus),
        sum(gpu.utilisation.count for gpu in gpus),
        msgpack.encode(history),
    )
