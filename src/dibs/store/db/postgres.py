"""The PostgreSQL backend, which keeps all tables in a schema named dibs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.string import StrDumperUnknown

from dibs.model.errors import InvalidError, StoreAwayError, StoreError
from dibs.store.db import database
from dibs.store.db.database import Row, Rows
from dibs.store.db.watched_connection import WatchedConnection

_DEFAULTS: dict[str, Any] = {
    "connect_timeout": 3,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
    "tcp_user_timeout": 5000,
    "target_session_attrs": "read-write",
    "application_name": "dibs",
}
"""Connection options that notice a lost database within seconds. The URL may override any of them."""
_MIGRATION_LOCK = int.from_bytes(b"dibs")
_FROZEN = "PostgreSQL or its machine may be frozen; a change that was under way may or may not take effect"


class _TextDumper(StrDumperUnknown):
    """Replaces NUL in text, since PostgreSQL refuses it and a stray byte must not fail a commit."""

    def dump(self, obj: str) -> Any:
        return super().dump(obj.replace("\0", "\ufffd"))


@cache
def _translated(sql: str) -> str:
    return re.sub(r" INDEXED BY \w+", "", sql).replace("?", "%s")


def _translated_script(script: str) -> str:
    return script.replace(" INTEGER", " BIGINT").replace(" BLOB", " BYTEA").replace(" WITHOUT ROWID", "")


class Postgres:
    """A `Database` in PostgreSQL. It translates each query from SQLite's dialect."""

    _connection: WatchedConnection

    def __init__(self, url: str, migrate: bool = True) -> None:
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:  # The error's own message may quote the password.
            raise InvalidError(
                "store: that is not a URL of PostgreSQL", "write postgresql://USER@HOST:PORT/DATABASE"
            ) from None
        self.name = f"postgresql://{given.get('host', '')}/{given.get('dbname', '')}"
        with self.errors(f"cannot open the store {self.name}"):
            options: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "utf8"}
            self._connection = WatchedConnection.connect(autocommit=True, **options)
            try:
                self._prepare(migrate)
            except BaseException:
                self.close()
                raise

    def _prepare(self, migrate: bool) -> None:
        execute, scripts = self._connection.execute, database.migrations()
        self._connection.adapters.register_dumper(str, _TextDumper)
        execute("SET search_path = dibs")
        if self.execute("SHOW synchronous_commit").fetchone() == ("off",):
            execute("SET synchronous_commit = on")
        if self._version(len(scripts)) == len(scripts) or not migrate:
            return
        with self._connection.transaction():
            execute("SELECT pg_advisory_xact_lock(%s)", (_MIGRATION_LOCK,))
            if not (version := self._version(len(scripts))):
                if not self.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'dibs'").fetchone():
                    execute("CREATE SCHEMA dibs")
                execute("CREATE TABLE format AS SELECT 0 AS version")
            for script in scripts[version:]:
                execute(_translated_script(script).encode())
            execute("UPDATE format SET version = %s", (len(scripts),))

    def _version(self, newest: int) -> int:
        tables = self.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'dibs'").fetchall()
        if not tables:
            return 0
        if ("format",) not in tables:
            raise StoreError(f"the schema dibs of {self.name} is not a store of dibs", "use another database")
        version = int(self.execute("SELECT version FROM dibs.format").fetchone()[0])
        database.check_version(self.name, version, newest)
        return version

    def execute(self, sql: str, values: Sequence[object] = ()) -> Rows:
        try:
            return self._connection.execute(_translated(sql), values or None)
        except psycopg.Error as error:
            raise self._store_error(f"cannot use the store {self.name}", error) from error

    def executemany(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        if len(rows := list(rows)) == 1:
            self.execute(sql, rows[0])
        elif rows:
            self._connection.cursor().executemany(_translated(sql), rows)

    insert_many = executemany

    def stream(self, sql: str) -> Iterator[Row]:
        return self._connection.cursor().stream(_translated(sql))

    def matching(self, column: str, text: str, whole: bool) -> tuple[str, list[str]]:
        pattern = "".join(f"[{re.escape(database.cases_of(one))}]" for one in text)
        return f"{column} ~ ?", [f"^{pattern}$" if whole else pattern]

    def begin(self) -> int:
        self.execute("BEGIN")
        return int(self.execute("SELECT epoch FROM site FOR UPDATE").fetchone()[0])

    def commit(self) -> None:
        # PostgreSQL answers the commit of a transaction that has failed by quietly rolling it back.
        if self._connection.execute("COMMIT").statusmessage != "COMMIT":
            raise StoreError("cannot write to the store: the transaction had failed")

    def verify(self) -> None:
        """Does nothing, since PostgreSQL checks its own pages."""

    def probe(self) -> None:
        self.execute("SELECT 1")

    def rollback(self) -> None:
        with suppress(psycopg.Error):
            self._connection.rollback()

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def errors(self, doing: str) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise self._store_error(doing, error) from error

    def _store_error(self, doing: str, error: psycopg.Error) -> StoreError:
        if hasattr(self, "_connection") and self._connection.frozen:
            return StoreAwayError(f"{doing}: PostgreSQL does not answer", _FROZEN)
        lost = isinstance(error, psycopg.OperationalError) and (error.sqlstate or "08")[:2] in ("08", "57")
        cause = str(error).strip().partition("\n")[0]
        return (StoreAwayError if lost else StoreError)(f"{doing}: {cause}")
