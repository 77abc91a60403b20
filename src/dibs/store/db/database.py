"""The interface to a database, and helpers that build SQL.

Queries are written for SQLite, in a subset that `postgres.py` can translate for PostgreSQL.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib.resources import files
from itertools import islice
from typing import Any, Protocol

from dibs.model.errors import StoreError

Row = tuple[Any, ...]
_KEYS_AT_A_TIME = 250


class Rows(Protocol):
    """The result of a query."""

    def __iter__(self) -> Iterator[Any]: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Database(Protocol):
    """A connection to SQLite or PostgreSQL."""

    name: str
    """The database's name, for messages. It holds no password."""

    def execute(self, sql: str, values: Sequence[object] = (), /) -> Rows: ...
    def executemany(self, sql: str, rows: Iterable[Sequence[object]], /) -> object: ...
    def close(self) -> None: ...

    def insert_many(self, sql: str, rows: Sequence[Row]) -> None:
        """Runs an `INSERT ... VALUES (?, ?, ...)` for each row. It may be quicker than `executemany`."""

    def stream(self, sql: str) -> Iterator[Row]:
        """Yields rows without holding them all in memory. No other query may run until all are read."""

    def matching(self, column: str, text: str, whole: bool) -> tuple[str, list[str]]:
        """Builds the SQL for whether a column holds a text, or is that text, in any case. It has no NUL."""

    def begin(self) -> int:
        """Opens a transaction that locks other writers out, and returns the database's epoch."""

    def verify(self) -> None:
        """Raises StoreError if the database is damaged anywhere, so that the caller can leave it
        untouched.
        """

    def probe(self) -> None:
        """Raises StoreError if the connection has been lost."""

    def commit(self) -> None: ...
    def rollback(self) -> None: ...

    def errors(self, doing: str) -> AbstractContextManager[None]:
        """Turns a database error inside the block into a StoreError whose message begins with `doing`."""


def migrations() -> list[str]:
    """Returns the scripts that build the schema. A database's version is the number of them applied."""
    scripts = sorted((files("dibs.store") / "migrations").iterdir(), key=lambda script: script.name)
    return [script.read_text() for script in scripts]


def tables() -> list[str]:
    return re.findall(r"^CREATE TABLE (\w+)", "\n".join(migrations()), re.MULTILINE)


def check_version(name: str, version: int, newest: int) -> None:
    if version > newest:
        raise StoreError(
            f"the store {name} was written by a newer dibs: its format is {version}, and this one reads "
            f"up to {newest}",
            "upgrade dibs; the store has not been touched",
        )


def cases_of(letter: str) -> str:
    """Returns a character in each of its cases. The databases themselves know only the cases of ASCII."""
    forms = (letter, letter.lower(), letter.upper(), letter.upper().lower())
    return "".join(dict.fromkeys(form for form in forms if len(form) == 1))


def upsert(table: str, columns: str, keys: int) -> str:
    """Builds the SQL that inserts or replaces a whole row. The first `keys` columns are the primary key."""
    names = columns.split(", ")
    changes = ", ".join(f"{name} = excluded.{name}" for name in names[keys:])
    return (
        f"INSERT INTO {table} ({columns}) VALUES ({', '.join('?' * len(names))}) "
        f"ON CONFLICT ({', '.join(names[:keys])}) DO UPDATE SET {changes}"
    )


def batches(keys: Iterable[Any]) -> Iterator[tuple[str, list[Any]]]:
    """Splits keys into batches that suit one `IN (...)`, and yields each batch with its placeholders."""
    rest = iter(keys)
    while batch := list(islice(rest, _KEYS_AT_A_TIME)):
        yield ", ".join("?" * len(batch)), batch


def update_many(database: Database, sql: str, rows: Iterable[Row]) -> None:
    """Runs an `UPDATE ... IN ({keys})` for rows whose last value is a key. Rows alike share a statement."""
    alike: dict[Row, list[object]] = defaultdict(list)
    for row in rows:
        alike[row[:-1]].append(row[-1])
    single = []
    for values, keys in alike.items():
        if len(keys) == 1:
            single.append((*values, *keys))
        else:
            for marks, some in batches(keys):
                database.execute(sql.replace("{keys}", marks), (*values, *some))
    if single:
        database.executemany(sql.replace("{keys}", "?"), single)


def next_id_sql(table: str, column: str = "id") -> str:
    """Builds the SQL for a column's next number. There is one writer at a time, so no sequence is needed."""
    return f"(SELECT coalesce(max({column}), 0) + 1 FROM {table})"
