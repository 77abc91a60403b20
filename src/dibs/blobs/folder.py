"""Keeps each file under its digest, in a folder."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Self

from dibs.system.tree_io import blocks


class Incoming:
    """A temporary file that receives an upload and hashes it.

    The file is deleted at the end of the `with` block, unless `Folder.put` has moved it.
    """

    def __init__(self, folder: str) -> None:
        os.makedirs(folder, 0o700, exist_ok=True)
        fd, self.path = tempfile.mkstemp(dir=folder)
        self._file = open(fd, "wb")  # noqa: SIM115
        self._hash = sha256()
        self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(FileNotFoundError):
            os.unlink(self.path)

    def write(self, data: bytes) -> None:
        self._hash.update(data)
        self._file.write(data)
        self.size += len(data)

    def finish(self, durable: bool) -> str:
        """Flushes the file, to the disk if `durable` is set, and returns its digest."""
        self._file.flush()
        if durable:
            os.fsync(self._file.fileno())
        return self._hash.hexdigest()


class Folder:
    """A folder of read-only files, each at `FIRST_TWO_DIGITS/DIGEST`."""

    def __init__(self, path: str, durable: bool = True) -> None:
        self._path = path
        self._durable = durable

    def incoming(self) -> Incoming:
        return Incoming(f"{self._path}/incoming")

    def clear_incoming(self) -> None:
        shutil.rmtree(f"{self._path}/incoming", ignore_errors=True)

    def path(self, digest: str) -> str:
        return f"{self._path}/{digest[:2]}/{digest}"

    def put(self, digest: str, incoming: Incoming) -> None:
        os.makedirs(parent := os.path.dirname(self.path(digest)), 0o700, exist_ok=True)
        os.chmod(incoming.path, 0o400)
        os.replace(incoming.path, self.path(digest))
        for folder in (parent, self._path) if self._durable else ():
            fd = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def has(self, digest: str) -> bool:
        return os.path.exists(self.path(digest))

    def read(self, digest: str) -> Iterator[bytes]:
        """Yields a file's content in blocks. For a missing file, the first block raises FileNotFoundError."""
        with open(self.path(digest), "rb") as file:
            yield from blocks(file)

    def delete(self, digest: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path(digest))

    def listing(self) -> Iterator[tuple[str, os.stat_result]]:
        for prefix in os.listdir(self._path) if os.path.isdir(self._path) else ():
            for entry in os.scandir(f"{self._path}/{prefix}") if len(prefix) == 2 else ():
                yield entry.name, entry.stat()
