"""Sends and receives a tunnel's frames in a tunnel process, whose threads may block."""

import os
import select
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress

from msgspec import json

from dibs.model.errors import DibsError, to_json
from dibs.model.protocol.tunnel_frames import HEADER, LARGEST_BODY_BYTES, FrameKind, tunnel_frame

_PING_MS = 1000
_LAST_FRAME_S = 0.2


class FrameStream:
    """The socket that leads to the client. One thread may receive, and any may send."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(True)
        self._file = self._socket.makefile("rb")
        self._sending = threading.Lock()
        self.carries_command = False
        self.finished = False
        """Whether nothing more is sent, because the last frame has been or the client has gone."""

    def close(self) -> None:
        self._file.close()
        self._socket.close()

    def frames(self) -> Iterator[tuple[int, bytes]]:
        """Yields the kind and body of each frame, until the client has gone."""
        with suppress(OSError):
            while len(header := self._file.read(HEADER.size)) == HEADER.size:
                kind, size = HEADER.unpack(header)
                if size > LARGEST_BODY_BYTES or len(body := self._file.read(size)) < size:
                    break
                yield kind, body
        self.finished = True

    def send(self, kind: FrameKind, body: bytes = b"") -> None:
        with self._sending:
            try:
                if not self.finished:
                    self._socket.sendall(tunnel_frame(kind, body))
                self.finished |= kind is FrameKind.EXIT
            except OSError:
                self.finished = True

    def fail(self, error: DibsError) -> None:
        """Sends an error as the last frame, unless the client is not reading."""
        if not self.finished and self._sending.acquire(timeout=_LAST_FRAME_S):
            with suppress(OSError):
                self._socket.send(
                    tunnel_frame(FrameKind.ERROR, json.encode(to_json(error))), socket.MSG_DONTWAIT
                )
            self.finished = True
            self._sending.release()
        self.finished = True

    def write_input(self, fd: int, data: bytes) -> None:
        """Writes the client's data to a non-blocking descriptor, for as long as both are there."""
        left, poll = memoryview(data), select.poll()
        poll.register(fd, select.POLLOUT)
        while left and not self.finished:
            try:
                left = left[os.write(fd, left) :]
            except BlockingIOError:
                if not poll.poll(_PING_MS):
                    self.send(FrameKind.PING)
            except OSError:
                return
