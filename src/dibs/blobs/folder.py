"""Keeps each file under its digest, in a folder."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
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
        os.chmod(incoming.path, 0o400)
        self._move_in({digest: incoming.path})

    def put_all(self, contents: Mapping[str, bytes]) -> None:
        """Stores small files. All are written before any is synced, which spares the disk most syncs."""
        os.makedirs(folder := f"{self._path}/incoming", 0o700, exist_ok=True)
        own = os.urandom(8).hex()  # Another thread may be writing the same file.
        paths = {digest: f"{folder}/{digest}.{own}" for digest in contents}
        try:
            with ExitStack() as stack:
                fds = []
                for digest, path in paths.items():
                    fds.append(fd := os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400))
                    stack.callback(os.close, fd)
                    rest = memoryview(contents[digest])
                    while rest:
                        rest = rest[os.write(fd, rest) :]
                for fd in fds if self._durable else ():
                    os.fsync(fd)
            self._move_in(paths)
        except OSError:
            for path in paths.values():
                with suppress(FileNotFoundError):
                    os.unlink(path)
            raise

    def _move_in(self, paths: Mapping[str, str]) -> None:
        for digest, path in paths.items():
            try:
                os.replace(path, self.path(digest))
            except FileNotFoundError:
                os.makedirs(os.path.dirname(self.path(digest)), 0o700, exist_ok=True)
                os.replace(path, self.path(digest))
        parents = {os.path.dirname(self.path(digest)) for digest in paths}
        for folder in (*parents, self._path) if self._durable else ():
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
