"""Defines an executor's connection, whose requests are retried while the server restarts."""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import BinaryIO, TypeVar

from dibs.client.files import transfers
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.recovery import retry_through_outage
from dibs.client.http.requests import ApiRequest, JobAction
from dibs.model import limits
from dibs.model.errors import InvalidError

T = TypeVar("T")


class ExecutorConnection(Connection):
    """A connection that an executor's threads share. One of them can interrupt another's stream."""

    def __init__(self, other: Connection) -> None:
        super().__init__(other.home, other._may_start, other.remote)
        self._stream_socket: socket.socket | None = None

    def close(self) -> None:
        with suppress(IndexError):  # Another thread is closing it too.
            super().close()

    def lines(self, request: ApiRequest[Iterator[object]]) -> Iterator[bytes]:
        """Yields the raw lines of a stream. A blank line comes first, as soon as the stream opens."""
        with self._exchange(request) as (response, self._stream_socket):
            yield b"\n"
            yield from iter(response.readline, b"")

    def interrupt_stream(self) -> None:
        """Closes the stream that another thread is reading."""
        if self._stream_socket:
            with suppress(OSError):
                # This goes past the TLS layer, which the reading thread is using.
                socket.socket.shutdown(self._stream_socket, socket.SHUT_RDWR)

    def post(self, request: ApiRequest[T], files: dict[str, bytes]) -> T:
        """Uploads the files that the server lacks, and then sends the request.

        This does not use `transfers.send`, because its threads cannot start while the program exits.
        """

        def attempt() -> T:
            sizes = {digest: len(data) for digest, data in files.items()}
            for digest in self.call(requests.missing_files(sizes)) if files else ():
                self.call(requests.upload_file(digest, sizes[digest], [files[digest]]))
            return self.call(request)

        return retry_through_outage(attempt)

    def act(self, action: JobAction, ids: list[str]) -> None:
        for first in range(0, len(ids), limits.IDS):
            request = requests.act(action, ids[first : first + limits.IDS]).with_timeout(requests.SILENCE_S)
            try:
                retry_through_outage(partial(self.call, request))
            except InvalidError:
                # One of the jobs has ended and been pruned. Halving the list lets the others through.
                for half in (ids[: len(ids) // 2], ids[len(ids) // 2 :]) if len(ids) > 1 else ():
                    self.act(action, half)
                return

    def fetch(self, digest: str, name: str) -> BinaryIO:
        """Downloads a stored file into a temporary file, and returns that file open at its start."""

        def attempt() -> BinaryIO:
            with ExitStack() as stack:
                file = stack.enter_context(tempfile.TemporaryFile())
                transfers.receive(self, digest, file.write, name)
                file.seek(0)
                stack.pop_all()
            return file

        return retry_through_outage(attempt)
