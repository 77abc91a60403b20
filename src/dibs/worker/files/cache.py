"""A worker's copies of stored files. Each is fetched once, and checked whenever it is used. For threads."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from hashlib import sha256
from heapq import nlargest
from io import BytesIO
from typing import BinaryIO, TypeVar

from dibs.blobs.folder import Folder
from dibs.client.files import transfers
from dibs.client.http.connection import Connection
from dibs.model import file_trees
from dibs.model.errors import StoreError, UnreachableError
from dibs.model.file_trees import Entry, StoppedError
from dibs.model.text.escaping import printable
from dibs.system.tree_io import blocks

log = logging.getLogger(__name__)

T = TypeVar("T")

_AGAIN_S, _LAST_AGAIN_S = 0.1, 3.0
_PATIENCE_S, _FEWEST_TRIES = 120.0, 3
_MARKED = 1000


def persist(action: Callable[[], T], stop: threading.Event, hurry: threading.Event | None = None) -> T:
    """For as long as the server is away. While only its store fails, for a time, or until told to hurry."""
    pause_s, tries, since = _AGAIN_S, 0, 0.0
    while True:
        try:
            return action()
        except UnreachableError:
            tries = 0
        except StoreError:
            tries, since = tries + 1, since if tries else time.monotonic()
            if tries >= _FEWEST_TRIES and (
                time.monotonic() > since + _PATIENCE_S or (hurry and hurry.is_set())
            ):
                raise
        if stop.wait(pause_s):
            raise StoppedError
        pause_s = min(2 * pause_s, _LAST_AGAIN_S)


class Cache:
    def __init__(self, path: str, limit_bytes: int, connection: Connection) -> None:
        self._folder = Folder(path, durable=False)
        self._limit_bytes = limit_bytes
        self._connection = connection
        self._lock = threading.Lock()
        self._fetching: dict[str, threading.Lock] = {}
        self._in_use: Counter[str] = Counter()
        self._folder.clear_incoming()
        listing = sorted(self._folder.listing(), key=lambda pair: pair[1].st_mtime)
        self._sizes = {digest: status.st_size for digest, status in listing}
        """That which was used longest ago comes first."""
        self._used_bytes = sum(self._sizes.values())
        self._parsed = lru_cache(8)(file_trees.decode)

    def marks(self) -> list[int]:
        with self._lock:
            return list(map(file_trees.mark, nlargest(_MARKED, self._sizes, self._sizes.__getitem__)))

    @contextmanager
    def using(self) -> Iterator[Callable[[str], None]]:
        """Gives what keeps a file from being evicted until the block ends."""
        held: list[str] = []

        def hold(digest: str) -> None:
            with self._lock:
                held.append(digest)
                self._in_use[digest] += 1

        try:
            yield hold
        finally:
            with self._lock:
                self._in_use -= Counter(held)
                self._trim()

    def _trim(self) -> None:
        for digest in list(self._sizes) if self._used_bytes > self._limit_bytes else ():
            if self._used_bytes > self._limit_bytes and not self._in_use[digest]:
                self._drop(digest)

    def _drop(self, digest: str) -> None:
        self._used_bytes -= self._sizes.pop(digest, 0)
        self._folder.delete(digest)

    def _note(self, digest: str, size: int) -> None:
        with self._lock:
            self._used_bytes += size - self._sizes.pop(digest, 0)
            self._sizes[digest] = size

    def path(self, digest: str) -> str:
        return self._folder.path(digest)

    def add(self, file: BinaryIO, hold: Callable[[str], None]) -> tuple[str, int]:
        with self._folder.incoming() as incoming:
            for block in blocks(file):
                incoming.write(block)
            hold(digest := incoming.finish(durable=False))
            self._folder.put(digest, incoming)
        self._note(digest, incoming.size)
        return digest, incoming.size

    def tree(self, digest: str, stop: threading.Event) -> list[Entry]:
        self.copy(Entry("a list of its files", 0, digest), data := BytesIO(), stop)
        return self._parsed(data.getvalue())

    def copy(self, entry: Entry, file: BinaryIO, stop: threading.Event) -> None:
        """What has been written must not be used unless this returns."""
        digest = entry.digest or ""
        with self.using() as hold:
            hold(digest)
            with self._lock:
                fetching = self._fetching.setdefault(digest, threading.Lock())
            while not fetching.acquire(timeout=_AGAIN_S):
                _check(stop)
            try:
                if not self._is_sound(digest, stop):
                    persist(lambda: self._fetch(digest, printable(entry.path), stop), stop)
            finally:
                fetching.release()
                with self._lock:
                    if self._in_use[digest] == 1:
                        self._fetching.pop(digest, None)
            for block in self._folder.read(digest):
                _check(stop)
                file.write(block)

    def _is_sound(self, digest: str, stop: threading.Event) -> bool:
        hasher, size = sha256(), 0
        try:
            for block in self._folder.read(digest):
                _check(stop)
                hasher.update(block)
                size += len(block)
        except FileNotFoundError:
            return False
        if sound := hasher.hexdigest() == digest:
            os.utime(self.path(digest))
            self._note(digest, size)
        else:
            log.error("the cached file %s is damaged, and is fetched again", digest)
        return sound

    def _fetch(self, digest: str, name: str, stop: threading.Event) -> None:
        with self._folder.incoming() as incoming:

            def write(block: bytes) -> None:
                _check(stop)
                incoming.write(block)

            transfers.receive(self._connection, digest, write, name)
            incoming.finish(durable=False)
            self._folder.put(digest, incoming)
        self._note(digest, incoming.size)


def _check(stop: threading.Event) -> None:
    if stop.is_set():
        raise StoppedError
