"""The table of the pieces of large changes that have been accepted, and are yet to be carried out."""

from collections.abc import Iterable

from dibs.store.db.database import Database, next_id_sql


class PendingChanges:
    """A queue of encoded pieces, oldest first."""

    def __init__(self, database: Database) -> None:
        self._execute, self._many = database.execute, database.executemany

    def add(self, pieces: Iterable[bytes]) -> None:
        query = f"INSERT INTO pending_changes VALUES ({next_id_sql('pending_changes')}, ?)"
        self._many(query, [(piece,) for piece in pieces])

    def count(self) -> int:
        return int(self._execute("SELECT count(*) FROM pending_changes").fetchone()[0])

    def take(self) -> bytes | None:
        """Deletes the oldest piece, and returns it."""
        if not (row := self._execute("SELECT id, piece FROM pending_changes ORDER BY id LIMIT 1").fetchone()):
            return None
        self._execute("DELETE FROM pending_changes WHERE id = ?", (row[0],))
        return bytes(row[1])
