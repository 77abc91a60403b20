"""The audit log's table."""

from collections.abc import Iterable

from msgspec.structs import astuple

from dibs.model.access.audit import AuditEntry
from dibs.store.db.database import Database, next_id_sql

_ADD = f"INSERT INTO events VALUES ({next_id_sql('events')}, ?, ?, ?, ?, ?, ?, ?)"


class AuditTable:
    """The queries on the audit log. There is one writer at a time, so ids rise in the order of commits."""

    def __init__(self, database: Database) -> None:
        self._execute, self._many = database.execute, database.executemany

    def add(self, entries: Iterable[AuditEntry]) -> None:
        self._many(_ADD, map(astuple, entries))
