"""The worker's cache of files from the file store.

Each file is fetched once, and its digest is checked whenever it is used. The methods block, so call them in
threads.
"""

import logging
import os
import threading
import time
from base64 import b64decode
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from hashlib import sha256
from heapq import nlargest
from io import BytesIO
from itertools import islice
from typing import BinaryIO, TypeVar

from dibs.blobs.folder import Folder
from dibs.client.files import transfers
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.model import file_trees, limits
from dibs.model.errors import DibsError, StoreError, UnreachableError
from dibs.model.file_trees import Entry, StoppedError
from dibs.model.text.escaping import printable
from dibs.system.tree_io import blocks

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_S, _LONGEST_RETRY_S = 0.1, 3.0
_GIVE_UP_S, _FEWEST_TRIES = 120.0, 3
_MOST_MARKS = 1000
_SMALL_BYTES = limits.BATCH_DOWNLOAD_BYTES // limits.BATCH_DOWNLOAD_FILES


def retry(action: Callable[[], T], stop: threading.Event, hurry: threading.Event | None = None) -> T:
    """Calls `action` until it succeeds. Raises StoppedError once `stop` is set.

    While the server is unreachable, it retries for ever. While only the file store fails, it gives up after
    two minutes, or sooner if `hurry` is set.
    """
    pause_s, tries, since = _RETRY_S, 0, 0.0
    while True:
        try:
            return action()
        except UnreachableError:
            tries = 0
        except StoreError:
            tries, since = tries + 1, since if tries else time.monotonic()
            if tries >= _FEWEST_TRIES and (
                time.monotonic() > since + _GIVE_UP_S or (hurry and hurry.is_set())
            ):
                raise
        if stop.wait(pause_s):
            raise StoppedError
        pause_s = min(2 * pause_s, _LONGEST_RETRY_S)


class Cache:
    """A folder of files named by digest, from which the least recently used are evicted."""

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
        """The size of each file, with the least recently used first."""
        self._used_bytes = sum(self._sizes.values())
        self._parsed = lru_cache(8)(file_trees.decode)

    def marks(self) -> list[int]:
        """Returns short hashes of the largest files, which tell the server what this worker has."""
        with self._lock:
            return list(map(file_trees.mark, nlargest(_MOST_MARKS, self._sizes, self._sizes.__getitem__)))

    @contextmanager
    def using(self) -> Iterator[Callable[[str], None]]:
        """Yields a function that protects the file with a given digest from eviction until the block ends."""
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
        excess, evicted = self._used_bytes - self._limit_bytes, []
        for digest, size in self._sizes.items():
            if excess <= 0:
                break
            if not self._in_use[digest]:
                evicted.append(digest)
                excess -= size
        for digest in evicted:
            self._drop(digest)

    def _drop(self, digest: str) -> None:
        self._used_bytes -= self._sizes.pop(digest, 0)
        self._folder.delete(digest)

    def _mark_used(self, digest: str, size: int) -> None:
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
        self._mark_used(digest, incoming.size)
        return digest, incoming.size

    def tree(self, digest: str, stop: threading.Event) -> list[Entry]:
        self.copy(Entry("a list of its files", 0, digest), data := BytesIO(), stop)
        return self._parsed(data.getvalue())

    def fetch_small(self, entries: Iterable[Entry], stop: threading.Event) -> None:
        """Fetches in batches the small files that the cache lacks, so that `copy` need not ask for each.

        Whatever does not arrive is left to `copy`, which retries, and names the file in its errors.
        """
        sizes = {one.digest: one.size for one in entries if one.digest and one.size <= _SMALL_BYTES}
        lacking = (digest for digest in sizes if digest not in self._sizes)
        budget_bytes = self._limit_bytes  # Any more would be evicted before it was copied.
        while len(batch := list(islice(lacking, limits.BATCH_DOWNLOAD_FILES))) > 1:
            _raise_if_stopped(stop)
            if (budget_bytes := budget_bytes - sum(map(sizes.__getitem__, batch))) < 0:
                return
            try:
                contents = self._connection.call(requests.download_files(batch))
            except DibsError:
                return
            with self.using() as hold:
                for content in contents:
                    self.add(BytesIO(b64decode(content)), hold)

    def copy(self, entry: Entry, file: BinaryIO, stop: threading.Event) -> None:
        """Copies a stored file into `file`, fetching it if need be. After an error, discard `file`."""
        digest = entry.digest or ""
        with self.using() as hold:
            hold(digest)
            with self._lock:
                fetching = self._fetching.setdefault(digest, threading.Lock())
            while not fetching.acquire(timeout=_RETRY_S):
                _raise_if_stopped(stop)
            try:
                if not self._is_intact(digest, stop):
                    retry(lambda: self._fetch(digest, printable(entry.path), stop), stop)
            finally:
                fetching.release()
                with self._lock:
                    if self._in_use[digest] == 1:
                        self._fetching.pop(digest, None)
            for block in self._folder.read(digest):
                _raise_if_stopped(stop)
                file.write(block)

    def _is_intact(self, digest: str, stop: threading.Event) -> bool:
        hasher, size = sha256(), 0
        try:
            for block in self._folder.read(digest):
                _raise_if_stopped(stop)
                hasher.update(block)
                size += len(block)
        except FileNotFoundError:
            return False
        if intact := hasher.hexdigest() == digest:
            os.utime(self.path(digest))
            self._mark_used(digest, size)
        else:
            log.error("the cached file %s is damaged, and is fetched again", digest)
        return intact

    def _fetch(self, digest: str, name: str, stop: threading.Event) -> None:
        with self._folder.incoming() as incoming:

            def write(block: bytes) -> None:
                _raise_if_stopped(stop)
                incoming.write(block)

            transfers.receive(self._connection, digest, write, name)
            incoming.finish(durable=False)
            self._folder.put(digest, incoming)
        self._mark_used(digest, incoming.size)


def _raise_if_stopped(stop: threading.Event) -> None:
    if stop.is_set():
        raise StoppedError
