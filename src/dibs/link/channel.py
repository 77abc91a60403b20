"""Sends and receives framed messages over a stream socket, on the event loop."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterable
from typing import Any, Generic, cast

from msgspec import DecodeError

from dibs.link.frames import M, Reader, frame

log = logging.getLogger(__name__)


def _skip_unknown(message: object) -> None:
    """Logs and skips a message, which may be from a later version.

    Hanging up on a keeper would end its job.
    """
    log.warning("skipped a message of an unknown kind: %s", isinstance(message, dict) and message.get("type"))


class Channel(asyncio.Protocol, Generic[M]):
    """One end of a connection. It decodes messages of the given `kinds`, and passes them to `on_message`."""

    def __init__(self, kinds: Any, on_message: Callable[[M], None], on_close: Callable[[], None]) -> None:
        self._reader = Reader[M](kinds, _skip_unknown)
        self._on_message = on_message
        self._on_close = on_close
        self._transport: asyncio.Transport | None = None
        self._early: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.writelines(self._early)
        self._early.clear()

    def data_received(self, data: bytes) -> None:
        try:
            for message in self._reader.feed(data):
                self._on_message(message)
        except DecodeError as error:
            log.error("closing a link after a malformed message: %s", error)
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()

    def send(self, messages: Iterable[object]) -> None:
        """Sends messages. They wait if the connection is not up yet, and are dropped if it has closed."""
        data = b"".join(map(frame, messages))
        if self._transport is None:
            self._early.append(data)
        elif not self._transport.is_closing():
            self._transport.write(data)

    def send_with_fd(self, message: object, fd: int) -> bool:
        """Sends a message together with a descriptor. Returns False if earlier messages are in the way."""
        transport, data = self._transport, frame(message)
        if transport is None or transport.is_closing() or transport.get_write_buffer_size():
            return False
        with socket.fromfd(
            transport.get_extra_info("socket").fileno(), socket.AF_UNIX, socket.SOCK_STREAM
        ) as sock:
            try:
                sent = socket.send_fds(sock, [data], [fd])
            except BlockingIOError:
                return False
        transport.write(data[sent:])
        return True

    def close(self) -> None:
        if self._transport:
            self._transport.close()
