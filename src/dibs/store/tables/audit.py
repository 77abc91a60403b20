"""The audit log's table."""

from collections.abc import Sequence

from msgspec.structs import astuple

from dibs.model.access.audit import AuditEntry, AuditFilter
from dibs.store.db.database import Database, next_id_sql

_ADD = "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_ADD_NEXT = f"INSERT INTO events VALUES ({next_id_sql('events')}, ?, ?, ?, ?, ?, ?, ?)"
_EXPIRED_AT_A_TIME = 10_000


class AuditTable:
    """The queries on the audit log. There is one writer at a time, so ids rise in the order of commits.

    The table has no index but its ids, because each index would add a page to the commit of every submission.
    A search therefore scans, and its caller limits the range of ids.
    """

    def __init__(self, database: Database) -> None:
        self._execute, self._many = database.execute, database.insert_many

    def add(self, entries: Sequence[AuditEntry]) -> None:
        if len(entries) == 1:  # Most commits have one entry, which needs no query for its id.
            self._execute(_ADD_NEXT, astuple(entries[0]))
        else:
            self._many(_ADD, [(id, *astuple(one)) for id, one in enumerate(entries, self.ids().stop)])

    def ids(self) -> range:
        """Returns the ids of the entries that are kept."""
        query = "SELECT (SELECT min(id) FROM events), (SELECT max(id) FROM events)"
        first, last = self._execute(query).fetchone()
        return range(first or 1, (last or 0) + 1)

    def search(
        self, wanted: AuditFilter, ids: range, newest: bool, most: int
    ) -> list[tuple[int, AuditEntry]]:
        """Returns the oldest or the newest of the matching entries among `ids`, each with its id."""
        conditions = ["id >= ? AND id < ?"]
        values: list[object] = [ids.start, ids.stop]
        for condition, value in (
            ("? IN (actor, owner)", wanted.user),
            ("actor = ?", wanted.actor),
            ("subject = ?", wanted.subject),
            ("at >= ?", wanted.since),
            ("at < ?", wanted.until),
        ):
            if value is not None:
                conditions.append(condition)
                values.append(value)
        if wanted.actions:
            conditions.append("(" + " OR ".join(["'.' || action || '.' LIKE ?"] * len(wanted.actions)) + ")")
            values += [f"%.{action}.%" for action in wanted.actions]
        found = self._execute(
            f"SELECT * FROM events WHERE {' AND '.join(conditions)} ORDER BY id {'DESC' * newest} LIMIT ?",
            [*values, most],
        )
        return [(row[0], AuditEntry(*row[1:])) for row in found]

    def expired(self, before: int) -> int | None:
        """Returns the last id in the next batch of entries that are older than `before`, or None.

        The newest entry never expires, because the next id is worked out from it.
        """
        ids, last = self.ids(), None
        query = "SELECT id, at FROM events WHERE id < ? ORDER BY id"
        for entry, at in self._execute(
            query, (min(ids.stop - 1, ids.start + _EXPIRED_AT_A_TIME),)
        ).fetchall():
            if at >= before:
                break
            last = entry
        return last

    def delete_through(self, last: int) -> None:
        self._execute("DELETE FROM events WHERE id <= ?", (last,))
