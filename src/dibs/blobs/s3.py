"""Keeps each file under its digest, in S3. The usual `AWS_` variables give the endpoint and credentials."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from dibs.blobs.folder import Folder, Incoming
from dibs.system.tree_io import BLOCK_BYTES

_PARTS, _SMALLEST_PART_BYTES = 10_000, 5 * 2**20
_PUTS_AT_A_TIME = 16


class S3:
    """A prefix in an S3 bucket that holds files by digest. Every failure is raised as an OSError."""

    def __init__(self, url: str, spool: Folder) -> None:
        """Opens the bucket. Uploads pass through the local `spool`, so only verified files are stored."""
        self.incoming, self.clear_incoming = spool.incoming, spool.clear_incoming
        with _as_os_error():
            # A transfer may take hours, so the only tight timeout is the one on a silent connection.
            options: dict[str, object] = {"timeout": timedelta(days=1), "read_timeout": timedelta(minutes=1)}
            options["allow_http"] = os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("1", "true")
            retries = {"max_retries": 3, "retry_timeout": timedelta(seconds=20)}
            self._store = S3Store.from_url(url, client_options=options, retry_config=retries)  # type: ignore[arg-type]
            with suppress(FileNotFoundError):
                self._store.head("0" * 64)

    def put(self, digest: str, incoming: Incoming) -> None:
        with _as_os_error():
            part_bytes = max(_SMALLEST_PART_BYTES, incoming.size // (_PARTS - 1))
            self._store.put(digest, Path(incoming.path), chunk_size=part_bytes, max_concurrency=2)

    def put_all(self, contents: Mapping[str, bytes]) -> None:
        with _as_os_error(), ThreadPoolExecutor(_PUTS_AT_A_TIME) as threads:
            list(threads.map(self._store.put, contents, contents.values()))

    def has(self, digest: str) -> bool:
        """Returns True: the database's list of files is trusted, since asking S3 about each would be slow."""
        return True

    def read(self, digest: str) -> Iterator[bytes]:
        with _as_os_error():
            yield from map(bytes, self._store.get(digest).stream(min_chunk_size=BLOCK_BYTES))

    def delete(self, digest: str) -> None:
        with _as_os_error(), suppress(FileNotFoundError):
            self._store.delete(digest)


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except BaseError as error:
        raise OSError(0, str(error).partition("\n")[0][:300]) from None
