"""The queries on builds. A build is the jobs of one user that have the same text in the column `build`."""

from dibs.model.states import State
from dibs.store.db.database import Database


class BuildTable:
    """Notes which jobs are the actions of a build, and finds them again."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def add_action(self, build: str, job: int) -> None:
        self._execute("UPDATE jobs SET build = ? WHERE id = ?", (build, job))

    def has(self, user: str, build: str) -> bool:
        query = "SELECT 1 FROM jobs WHERE build = ? AND owner = ? LIMIT 1"
        return self._execute(query, (build, user)).fetchone() is not None

    def live(self) -> list[tuple[str, str, int, int]]:
        """Returns the id, the user, and the numbers of live and of running actions of each live build."""
        return self._execute(
            f"""SELECT build, owner, count(*), count(CASE WHEN state = '{State.RUNNING}' THEN 1 END)
            FROM jobs INDEXED BY live_actions WHERE build IS NOT NULL AND ended_at IS NULL
            GROUP BY build, owner ORDER BY min(id)"""
        ).fetchall()

    def ended_actions(self, ended_by: int, most: int) -> list[int]:
        """Returns the ids of the first actions that had ended by a time."""
        query = """SELECT id FROM jobs INDEXED BY ended_actions WHERE build IS NOT NULL AND ended_at <= ?
            ORDER BY ended_at LIMIT ?"""
        return [job for (job,) in self._execute(query, (ended_by, most))]
