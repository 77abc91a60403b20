"""What the store needs of a database. Its SQL is SQLite's, kept to what PostgreSQL can be given too."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib.resources import files
from itertools import islice
from typing import Any, Protocol

from dibs.model.errors import StoreError

Row = tuple[Any, ...]
_KEYS_AT_A_TIME = 250


class Rows(Protocol):
    def __iter__(self) -> Iterator[Any]: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Database(Protocol):
    name: str
    """For messages. It holds no password."""

    def execute(self, sql: str, values: Sequence[object] = (), /) -> Rows: ...
    def executemany(self, sql: str, rows: Iterable[Sequence[object]], /) -> object: ...
    def close(self) -> None: ...

    def stream(self, sql: str) -> Iterator[Row]:
        """Rows, without holding them all. Nothing else may be asked until they are used up."""

    def begin(self) -> int:
        """Opens a transaction that keeps other writers out, and gives the store's epoch."""

    def verify(self) -> None:
        """Raises StoreError if it is damaged anywhere, so that it can be left as it is."""

    def probe(self) -> None:
        """Raises StoreError if the connection has been lost."""

    def commit(self) -> None: ...
    def rollback(self) -> None: ...

    def errors(self, doing: str) -> AbstractContextManager[None]:
        """Turns what goes wrong inside into a StoreError."""


def migrations() -> list[str]:
    """The scripts that build the schema. A store's version is the number of them that it has had."""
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


def upsert(table: str, columns: str, keys: int) -> str:
    """Writes a whole row. The first `keys` columns are its primary key."""
    names = columns.split(", ")
    changes = ", ".join(f"{name} = excluded.{name}" for name in names[keys:])
    return (
        f"INSERT INTO {table} ({columns}) VALUES ({', '.join('?' * len(names))}) "
        f"ON CONFLICT ({', '.join(names[:keys])}) DO UPDATE SET {changes}"
    )


def batches(keys: Iterable[Any]) -> Iterator[tuple[str, list[Any]]]:
    """As many keys at a time as suit one `IN (...)`, each lot with its placeholders."""
    rest = iter(keys)
    while batch := list(islice(rest, _KEYS_AT_A_TIME)):
        yield ", ".join("?" * len(batch)), batch


def next_id_sql(table: str, column: str = "id") -> str:
    """The next number of a column. There is one writer at a time, so it needs no sequence."""
    return f"(SELECT coalesce(max({column}), 0) + 1 FROM {table})"
