"""Copies a whole database: into a backup, or from SQLite into PostgreSQL."""

from contextlib import closing
from itertools import islice

from dibs.config.settings import is_postgresql
from dibs.model.errors import InvalidError
from dibs.store.db import database, sqlite
from dibs.store.db.connect import open_database
from dibs.store.db.database import Database

_ROWS_AT_A_TIME = 5000


def backup(location: str, path: str) -> None:
    """Writes a consistent copy of a database, which may be in use, to a new SQLite file."""
    with sqlite.store_errors("cannot make a backup"):
        if not is_postgresql(location):
            sqlite.copy(location, path)
        with closing(open_database(path)) as target:
            target.begin()
            if is_postgresql(location):
                with closing(open_database(location)) as source, source.errors("cannot make a backup"):
                    source.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
                    _copy(source, target)
            # Workers will have forgotten the attempts that the copy shows as running. This makes a site
            # restored from it count them as lost, and not as never started.
            target.execute("UPDATE workers SET incarnation = ''")
            target.execute("DELETE FROM servers")
            target.commit()


def check_unused(url: str) -> None:
    with closing(open_database(url)) as target:
        _check_unused(target)


def _check_unused(target: Database) -> None:
    if target.execute("SELECT epoch FROM site").fetchone()[0]:
        raise InvalidError(f"{target.name} already holds a site", "give a database that dibs has not used")


def move(path: str, url: str) -> None:
    """Copies a SQLite file into PostgreSQL in one transaction. No server may be using the file."""
    with (
        closing(open_database(path)) as source,
        closing(open_database(url)) as target,
        source.errors("cannot read the store"),
        target.errors("cannot write to the new store"),
    ):
        target.begin()
        _check_unused(target)
        _copy(source, target)
        target.commit()


def _copy(source: Database, target: Database) -> None:
    for table in database.tables():
        target.execute(f"DELETE FROM {table}")
        rows = source.stream(f"SELECT * FROM {table}")
        while block := list(islice(rows, _ROWS_AT_A_TIME)):
            target.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(block[0]))})", block)
