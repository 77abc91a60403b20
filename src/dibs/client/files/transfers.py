"""Uploads files to the site's file store and downloads them, in constant memory, checking each digest."""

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
"""The content of a file to upload, given as its path or as its bytes."""
Progress = Callable[[int, int], None]
"""Reports progress: the bytes moved since the last call, and the bytes added to the total."""

_PARALLEL_UPLOADS = 4
_DIGESTS_PER_REQUEST = 20_000


def no_progress(moved: int, coming: int) -> None:
    pass


def digest_of(file: BinaryIO) -> tuple[str, int]:
    """Returns the SHA-256 digest and the size of a file."""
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
    """Uploads the files that the file store lacks. `files` maps each digest to a size and a content."""
    missing, offered = list[str](), iter(files)
    while sizes := {digest: files[digest][0] for digest in islice(offered, _DIGESTS_PER_REQUEST)}:
        missing += connection.call(requests.missing_files(sizes, job))
    progress(0, sum(files[digest][0] for digest in missing))

    def put(digest: str) -> None:
        size, content = files[digest]
        connection.call(requests.upload_file(digest, size, _read(content, size, progress), job))

    pool = ThreadPoolExecutor(_PARALLEL_UPLOADS)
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
    """Downloads a file, and passes each block to `write`.

    The digest is checked at the end, so the caller must discard what was written if this raises.
    """
    hasher = sha256()
    try:
        for block in connection.download(requests.download_file(digest)):
            hasher.update(block)
            write(block)
        if hasher.hexdigest() != digest:
            # The store deletes a file that it finds damaged, and a second request then raises NotFoundError.
            # If the file is still there, it was damaged in transit.
            next(connection.download(requests.download_file(digest)), None)
            raise UnreachableError(f"{name} was damaged in transit")
    except NotFoundError:
        raise FileTroubleError(
            f"the stored copy of {name} is damaged, or has been removed", "submit it again"
        ) from None
