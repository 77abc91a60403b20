"""The SQLite backend, which checks that the file belongs to dibs and is safe to use, and migrates it."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from urllib.parse import quote

import psutil

from dibs.model.errors import DiskFullError, StoreError
from dibs.store.db import bulk_insert, database
from dibs.store.db.database import Row
from dibs.system.home import open_private

_APPLICATION_ID = int.from_bytes(b"dibs")
_DAMAGED = "the store is damaged; put a backup in its place"
_NETWORK_FILE_SYSTEMS = frozenset(
    ("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "ceph", "lustre", "gpfs", "beegfs", "9p", "panfs")
) | {"fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.rclone", "fuse.s3fs", "wekafs"}

# Python searches for an adapter each time that it binds a None, which was half the cost of writing a row.
sqlite3.register_adapter(type(None), {None: None}.get)


class Sqlite:
    """A `Database` in a SQLite file."""

    def __init__(self, path: str) -> None:
        self.name = path
        self._connection = connection = _connect(path)
        self.execute, self.executemany = connection.execute, connection.executemany

    def insert_many(self, sql: str, rows: Sequence[Row]) -> None:
        bulk_insert.insert(self._connection, sql, rows)

    def stream(self, sql: str) -> Iterator[Row]:
        return self.execute(sql)

    def matching(self, column: str, text: str, whole: bool) -> tuple[str, list[str]]:
        """LIKE is quick, and decides for ASCII. It lets any other letter pass, which GLOB then checks."""
        like = "".join("\\" * (one in "%_\\") + one if one.isascii() else "_" for one in text)
        sql, patterns = f"{column} LIKE ? ESCAPE '\\'", [like if whole else f"%{like}%"]
        if text.isascii():
            return sql, patterns
        glob = "".join(one if one == "^" else f"[{database.cases_of(one)}]" for one in text)
        return f"{sql} AND {column} GLOB ?", [*patterns, glob if whole else f"*{glob}*"]

    def begin(self) -> int:
        self.execute("BEGIN IMMEDIATE")
        return int(self.execute("SELECT epoch FROM site").fetchone()[0])

    def commit(self) -> None:
        self.execute("COMMIT")

    def verify(self) -> None:
        if (found := self.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise StoreError(f"cannot use the store {self.name}: {found.splitlines()[-1]}", _DAMAGED)

    def probe(self) -> None:
        """Does nothing, since a connection to a file cannot be lost."""

    def rollback(self) -> None:
        with suppress(sqlite3.Error):
            self._connection.rollback()

    def close(self) -> None:
        self._connection.close()

    def errors(self, doing: str) -> AbstractContextManager[None]:
        return store_errors(doing)


def _connect(path: str) -> sqlite3.Connection:
    _check_file_system(os.path.dirname(path))
    scripts = database.migrations()
    with store_errors(f"cannot open the store {path}"):
        version = _version(path, len(scripts)) if os.path.exists(path) else 0
        # The file is created private first, because SQLite gives its -wal and -shm files the same mode.
        os.close(open_private(path, os.O_CREAT | os.O_RDONLY))
        connection = sqlite3.connect(path, isolation_level=None)
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA secure_delete = ON")
            for number, script in enumerate(scripts[version:], version + 1):
                stamp = f"PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {number};"
                connection.executescript(f"BEGIN IMMEDIATE; {script} {stamp} COMMIT;")
        except sqlite3.Error:
            connection.close()
            raise
    return connection


def examine(path: str) -> None:
    """Raises StoreError if the database is damaged or a server could not use it.

    Nothing is written, not even to the -wal and -shm files.
    """
    _check_file_system(os.path.dirname(path))
    options = (
        "&readonly_shm=1" * os.path.exists(f"{path}-shm") if os.path.exists(f"{path}-wal") else "&immutable=1"
    )
    if os.path.exists(path):
        with (
            store_errors(f"cannot read the store {path}"),
            closing(_connect_to_read(path, options)) as connection,
        ):
            _version(path, len(database.migrations()), options)
            if (verdict := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise StoreError(
                    f"{path} is damaged: {verdict.splitlines()[-1]}", "put a backup in its place"
                )


def _connect_to_read(path: str, options: str = "") -> sqlite3.Connection:
    uri = f"file:{quote(os.fsencode(path))}?mode=ro{options}"
    return sqlite3.connect(uri, uri=True, isolation_level=None)


def _version(path: str, newest: int, options: str = "") -> int:
    with closing(_connect_to_read(path, options)) as connection:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        (application,) = connection.execute("PRAGMA application_id").fetchone()
        (tables,) = connection.execute("SELECT count(*) FROM sqlite_master").fetchone()
    database.check_version(path, version, newest)
    if tables and application != _APPLICATION_ID:
        raise StoreError(f"{path} is not a store of dibs", "move it away, or set DIBS_HOME to another folder")
    return int(version)


def _check_file_system(folder: str) -> None:
    folder = os.path.realpath(folder)
    mounts = psutil.disk_partitions(all=True)
    above = [mount for mount in mounts if os.path.commonpath((folder, mount.mountpoint)) == mount.mountpoint]
    # If several file systems are mounted on one point, the last is the one in force.
    mount = max(reversed(above), key=lambda mount: len(mount.mountpoint), default=None)
    if mount and mount.fstype in _NETWORK_FILE_SYSTEMS:
        raise StoreError(
            f"{folder} is on a network file system ({mount.fstype}), where SQLite can lose data",
            "set DIBS_HOME to a folder on a local disk, such as /var/tmp/dibs-$USER",
        )


@contextmanager
def store_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        name = getattr(error, "sqlite_errorname", "")
        hint = None
        if name.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            # An exceeded disk quota shows as an I/O error.
            raise DiskFullError(f"{doing}: {error}") from error
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            hint = _DAMAGED
        raise StoreError(f"{doing}: {error}", hint) from error


def copy(path: str, destination: str) -> None:
    """Writes a consistent copy of a database that may be in use."""
    with closing(_connect_to_read(path)) as source, closing(sqlite3.connect(destination)) as target:
        source.backup(target)
