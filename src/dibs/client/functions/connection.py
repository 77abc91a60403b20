"""An executor's connection. What it asks outlasts a restart of the server, as a wait does."""

import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import BinaryIO, TypeVar

from dibs.client.files import transfers
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.recovery import Outage
from dibs.client.http.requests import ApiRequest, JobAction
from dibs.model import limits
from dibs.model.errors import InvalidError, UnreachableError

T = TypeVar("T")


def _persist(action: Callable[[], T]) -> T:
    outage = Outage()
    while True:
        with suppress(UnreachableError):
            return action()
        time.sleep(outage.pause_s())


class ExecutorConnection(Connection):
    def __init__(self, other: Connection) -> None:
        super().__init__(other.home, other._may_start, other.remote)
        self._listening: socket.socket | None = None

    def close(self) -> None:
        with suppress(IndexError):  # Another thread is closing it too.
            super().close()

    def lines(self, request: ApiRequest[Iterator[object]]) -> Iterator[bytes]:
        """Of a stream. The first is blank, and comes as soon as it is open."""
        with self._exchange(request) as (response, self._listening):
            yield b"\n"
            yield from iter(response.readline, b"")

    def hang_up(self) -> None:
        """Breaks off the stream that another thread is reading."""
        if self._listening:
            with suppress(OSError):
                socket.socket.shutdown(self._listening, socket.SHUT_RDWR)  # Below TLS, which is in use.

    def post(self, request: ApiRequest[T], files: dict[str, bytes]) -> T:
        """Not through `transfers.send`, whose threads cannot start while the program exits."""

        def attempt() -> T:
            sizes = {digest: len(data) for digest, data in files.items()}
            for digest in self.call(requests.missing_files(sizes)) if files else ():
                self.call(requests.upload_file(digest, sizes[digest], [files[digest]]))
            return self.call(request)

        return _persist(attempt)

    def act(self, action: JobAction, ids: list[str]) -> None:
        for first in range(0, len(ids), limits.IDS):
            request = requests.act(action, ids[first : first + limits.IDS]).with_timeout(requests.SILENCE_S)
            try:
                _persist(partial(self.call, request))
            except InvalidError:  # One has ended and been pruned, which must not hold up the rest.
                for half in (ids[: len(ids) // 2], ids[len(ids) // 2 :]) if len(ids) > 1 else ():
                    self.act(action, half)
                return

    def fetch(self, digest: str, name: str) -> BinaryIO:
        def attempt() -> BinaryIO:
            with ExitStack() as stack:
                file = stack.enter_context(tempfile.TemporaryFile())
                transfers.receive(self, digest, file.write, name)
                file.seek(0)
                stack.pop_all()
            return file

        return _persist(attempt)
