"""Deletes old history, a limited batch at a time."""

from collections.abc import Container, Iterator

from dibs.model.records import AttemptKey
from dibs.model.text.timestamps import NEVER
from dibs.store.db.database import Database
from dibs.store.rows import NOT_PRUNED, SpecTable
from dibs.store.tables.programs import Programs

JOBS_AT_A_TIME = 500
_ATTEMPTS_AT_A_TIME = 10_000
_ROWS_AT_A_TIME = 5000
_TABLES_BY_JOB = (
    *("keys", "programs", "dependencies", "job_trees", "passed_lists"),
    *("batches", "webhooks", "endings", "unexported", "marks", "serials"),
)
_TABLES_BY_TASK = {
    "spans": ("stop", 1),
    "attempts": ("position", 1),
    "passings": ("position", 1),
    "replies": ("position", 10),
    "use_histories": ("position", 5),
    "items": ("first", 100),
}
"""The tables that grow with an array, each with its key's next column, and the weight of one row."""
_NEEDED = (
    ("SELECT job, 0 FROM endings WHERE job {} AND due_at IS NOT NULL", "its webhook has yet to be called"),
    (
        "SELECT DISTINCT source_job, job FROM spans WHERE source_job {} AND job != source_job AND "
        + NOT_PRUNED,
        "job {} has reused its result",
    ),
    (
        "SELECT upstream, job FROM dependencies JOIN jobs ON id = job WHERE upstream {} AND ended_at IS NULL",
        "job {} depends on it, and has not ended",
    ),
)
"""The reasons to keep a job that has ended. Each query gives the job, and the job that needs it or 0."""


class Pruning:
    """The queries behind `dibs prune`, `keep_jobs` and `keep_logs`."""

    def __init__(self, database: Database, specs: SpecTable, programs: Programs) -> None:
        self._database = database
        self._specs = specs
        self._programs = programs

    def ended(self, ended_by: int) -> Iterator[list[int]]:
        """Yields the ids of the jobs that had ended by `ended_by`, in batches."""
        query, jobs = "SELECT id FROM jobs WHERE id > ? AND ended_at <= ? ORDER BY id LIMIT ?", [0]
        while jobs := [job for (job,) in self._database.execute(query, (jobs[-1], ended_by, JOBS_AT_A_TIME))]:
            yield jobs

    def examine(
        self, jobs: list[int], ended_by: int, gone: Container[int] = ()
    ) -> tuple[dict[int, str], dict[int, str]]:
        """Divides a batch into the jobs that may be deleted, with their users, and the rest, with reasons.

        The jobs in `gone` count as deleted already.
        """
        execute, among = self._database.execute, f"IN ({', '.join('?' * len(jobs)) or 'NULL'})"
        kept = {
            job: reason.format(other)
            for query, reason in _NEEDED
            for job, other in execute(query.format(among), jobs)
            if other not in gone
        }
        owners = {}
        for job, user, ended_at in execute(f"SELECT id, owner, ended_at FROM jobs WHERE id {among}", jobs):
            if ended_at is None or ended_at > ended_by:
                kept[job] = "it has not ended" if ended_at is None else "it ended too recently"
            elif job not in kept:
                owners[job] = user
        return owners, kept

    def delete(self, jobs: list[int]) -> None:
        """Deletes jobs. The rows of very many tasks are only hidden, and are left to `sweep`."""
        found = [(job,) for job in jobs]
        self._database.executemany("DELETE FROM jobs WHERE id = ?", found)
        for table in _TABLES_BY_JOB:
            self._database.executemany(f"DELETE FROM {table} WHERE job = ?", found)
        self._database.executemany("INSERT INTO pruned_jobs VALUES (?)", found)
        self.sweep()

    def unswept(self) -> bool:
        return self._database.execute("SELECT 1 FROM pruned_jobs LIMIT 1").fetchone() is not None

    def sweep(self) -> None:
        """Deletes a limited number of the rows that pruned jobs' tasks have left."""
        execute, left = self._database.execute, _ROWS_AT_A_TIME
        jobs = [job for (job,) in execute("SELECT job FROM pruned_jobs LIMIT ?", (JOBS_AT_A_TIME,))]
        among = f"job IN ({', '.join('?' * len(jobs)) or 'NULL'})"
        for table, (column, weight) in _TABLES_BY_TASK.items():
            most = left // weight + 1
            query = f"SELECT job, {column} FROM {table} WHERE {among} ORDER BY job, {column} LIMIT ?"
            if len(keys := execute(query, (*jobs, most)).fetchall()) == most:
                last_job, last = keys[-1]
                self._database.executemany(
                    f"DELETE FROM {table} WHERE job = ? AND {column} <= ?",
                    [(job, last if job == last_job else NEVER) for job in jobs if job <= last_job],
                )
                return
            execute(f"DELETE FROM {table} WHERE {among}", jobs)
            left -= weight * len(keys)
        execute(f"DELETE FROM pruned_jobs WHERE {among}", jobs)

    def logs_expired_by(self) -> int:
        """Returns a time: the attempts that had ended by then have lost their logs to `keep_logs`."""
        return int(self._database.execute("SELECT logs_expired_by FROM site").fetchone()[0])

    def expire_logs(self, ended_by: int, now: int) -> None:
        """Moves `logs_expired_by` forward, or back if a change of the clock has left it in the future."""
        self._database.execute(
            "UPDATE site SET logs_expired_by = ? WHERE logs_expired_by < ? OR logs_expired_by > ?",
            (ended_by, ended_by, now),
        )

    def submitted_by(self, jobs: list[int], moment: int) -> list[tuple[int, int | None]]:
        """Returns the jobs of a batch that had been submitted by a time, each with its end or None."""
        query = (
            f"SELECT id, ended_at FROM jobs WHERE id IN ({', '.join('?' * len(jobs))}) AND submitted_at <= ?"
        )
        return self._database.execute(query, (*jobs, moment)).fetchall()

    def attempt_ends(self, job: int) -> Iterator[list[tuple[int, int, int | None]]]:
        """Yields the position, number and end of each of a job's attempts, in batches."""
        query = """SELECT position, number, ended_at FROM attempts
            WHERE job = ? AND (position, number) > (?, ?)
            ORDER BY position, number LIMIT ?"""
        last = (0, 0)
        while found := self._database.execute(query, (job, *last, _ATTEMPTS_AT_A_TIME)).fetchall():
            yield found
            if len(found) < _ATTEMPTS_AT_A_TIME:
                return
            last = found[-1][:2]

    def attempts(self, job: int, ended_by: int) -> list[AttemptKey]:
        """Deletes a batch of old attempts of a job that recurs for ever.

        A task's last attempt is kept, and so is the last one that left outputs.
        """
        found: list[AttemptKey] = self._database.execute(
            """SELECT a.job, position, number FROM attempts a
            JOIN spans s ON s.job = a.job AND s.stop = position + 1
            WHERE a.job = ? AND a.ended_at <= ? AND number < s.attempts AND (a.outputs IS NULL OR EXISTS (
                SELECT 1 FROM attempts b
                WHERE b.job = a.job AND b.position = a.position AND b.number > a.number
                    AND b.outputs IS NOT NULL
            )) LIMIT ?""",
            (job, ended_by, _ATTEMPTS_AT_A_TIME),
        ).fetchall()
        for table in ("attempts", "use_histories"):
            self._database.executemany(
                f"DELETE FROM {table} WHERE job = ? AND position = ? AND number = ?", found
            )
        return found

    def claims(self, closed_by: int) -> None:
        closed = "FROM claims WHERE closed_at <= ?"
        self._database.execute(f"DELETE FROM use_histories WHERE job IN (SELECT id {closed})", (closed_by,))
        self._database.execute(f"DELETE {closed}", (closed_by,))

    def leftovers(self) -> None:
        """Deletes the environments and scheduling specs that no job uses."""
        self._database.execute("DELETE FROM environments WHERE id NOT IN (SELECT environment FROM programs)")
        self._database.execute("DELETE FROM terms WHERE id NOT IN (SELECT terms FROM spans)")
        self._specs.forget()
        self._programs.forget()
