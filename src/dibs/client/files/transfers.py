"""Sends files to the site's store and gets them back, in constant memory, checking each digest."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from itertools import islice
from typing import BinaryIO

from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.model.errors import NotFoundError, UnreachableError
from dibs.model.file_trees import FileTroubleError
from dibs.system.tree_io import BLOCK_BYTES, blocks

Content = str | bytes
"""A file's path, or its bytes."""
Progress = Callable[[int, int], None]
"""Given how many more bytes have moved, and how many more are known to be coming."""

_AT_A_TIME = 4
_OFFERED_AT_A_TIME = 20_000


def no_progress(moved: int, coming: int) -> None:
    pass


def digest_of(file: BinaryIO) -> tuple[str, int]:
    hasher, size = sha256(), 0
    for block in blocks(file):
        hasher.update(block)
        size += len(block)
    return hasher.hexdigest(), size


def send(
    connection: Connection,
    files: Mapping[str, tuple[int, Content]],
    job: int | None = None,
    progress: Progress = no_progress,
) -> None:
    """Those that the store lacks. Each is given by its digest, with its size."""
    missing, offered = list[str](), iter(files)
    while sizes := {digest: files[digest][0] for digest in islice(offered, _OFFERED_AT_A_TIME)}:
        missing += connection.call(requests.missing_files(sizes, job))
    progress(0, sum(files[digest][0] for digest in missing))

    def put(digest: str) -> None:
        size, content = files[digest]
        connection.call(requests.upload_file(digest, size, _read(content, size, progress), job))

    pool = ThreadPoolExecutor(_AT_A_TIME)
    try:
        list(pool.map(put, missing))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _read(content: Content, size: int, progress: Progress) -> Iterator[bytes]:
    if isinstance(content, bytes):
        yield content
        progress(size, 0)
        return
    try:
        with open(content, "rb") as file:
            while size and (block := file.read(min(size, BLOCK_BYTES))):
                size -= len(block)
                yield block
                progress(len(block), 0)
    except OSError as error:
        raise FileTroubleError(f"cannot read {content}: {error.strerror}") from None
    if size:
        raise FileTroubleError(f"{content} changed while it was being sent")


def receive(connection: Connection, digest: str, write: Callable[[bytes], object], name: str) -> None:
    """What has been written must not be used unless this returns."""
    hasher = sha256()
    try:
        for block in connection.download(requests.download_file(digest)):
            hasher.update(block)
            write(block)
        if hasher.hexdigest() != digest:
            # A store that finds a file damaged drops it. If it is still there, the fault was on the way.
            next(connection.download(requests.download_file(digest)), None)
            raise UnreachableError(f"{name} did not arrive whole")
    except NotFoundError:
        raise FileTroubleError(
            f"the stored copy of {name} is damaged, or has been removed", "submit it again"
        ) from None
