"""Deletes old history, a limited batch at a time."""

from dibs.model.records import AttemptKey
from dibs.store.db.database import Database
from dibs.store.rows import SpecTable
from dibs.store.tables.programs import Programs

_JOBS_AT_A_TIME = 500
_ATTEMPTS_AT_A_TIME = 10_000
_TABLES_BY_JOB = (
    *("keys", "programs", "items", "dependencies", "spans", "attempts"),
    *("job_trees", "passings", "passed_lists"),
    *("batches", "replies", "webhooks", "endings", "unexported"),
)


class Pruning:
    """The queries behind `dibs prune`."""

    def __init__(self, database: Database, specs: SpecTable, programs: Programs) -> None:
        self._database = database
        self._specs = specs
        self._programs = programs

    def prunable(self, ended_by: int, after: int) -> list[int]:
        """Lists the next batch of jobs that ended by `ended_by` and that nothing still needs.

        A job is needed while a live job depends on it, another job has reused its result, or its webhook
        is due.
        """
        found = self._database.execute(
            """SELECT id FROM jobs AS old WHERE id > ? AND ended_at <= ? AND NOT EXISTS (
                SELECT 1 FROM dependencies JOIN jobs AS dependent ON dependent.id = job
                WHERE upstream = old.id AND dependent.ended_at IS NULL
            ) AND NOT EXISTS (SELECT 1 FROM spans WHERE source_job = old.id AND job != old.id)
            AND NOT EXISTS (SELECT 1 FROM endings WHERE job = old.id AND due_at IS NOT NULL)
            ORDER BY id LIMIT ?""",
            (after, ended_by, _JOBS_AT_A_TIME),
        )
        return [job for (job,) in found]

    def jobs(self, ended_by: int, after: int) -> list[int]:
        """Deletes the next batch of `prunable` jobs, and returns their ids."""
        found = [(job,) for job in self.prunable(ended_by, after)]
        self._database.executemany("DELETE FROM jobs WHERE id = ?", found)
        for table in _TABLES_BY_JOB:
            self._database.executemany(f"DELETE FROM {table} WHERE job = ?", found)
        return [job for (job,) in found]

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
        self._database.executemany(
            "DELETE FROM attempts WHERE job = ? AND position = ? AND number = ?", found
        )
        return found

    def claims(self, closed_by: int) -> None:
        self._database.execute("DELETE FROM claims WHERE closed_at <= ?", (closed_by,))

    def leftovers(self) -> None:
        """Deletes the environments and scheduling specs that no job uses."""
        self._database.execute("DELETE FROM environments WHERE id NOT IN (SELECT environment FROM programs)")
        self._database.execute("DELETE FROM terms WHERE id NOT IN (SELECT terms FROM spans)")
        self._specs.forget()
        self._programs.forget()
