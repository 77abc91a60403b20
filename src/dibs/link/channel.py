"""One end of a stream of messages, on the event loop."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Any, Generic, cast

from msgspec import DecodeError

from dibs.link.frames import M, Reader, frame

log = logging.getLogger(__name__)


def _pass_over(message: object) -> None:
    """The other end may be of a later version. To hang up on a keeper would end its job."""
    log.warning(
        "passed over a message of an unknown kind: %s", isinstance(message, dict) and message.get("type")
    )


class Channel(asyncio.Protocol, Generic[M]):
    def __init__(self, kinds: Any, on_message: Callable[[M], None], on_close: Callable[[], None]) -> None:
        self._reader = Reader[M](kinds, _pass_over)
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
        """What is sent before the connection is up waits for it. What is sent after it closed is dropped."""
        data = b"".join(map(frame, messages))
        if self._transport is None:
            self._early.append(data)
        elif not self._transport.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        if self._transport:
            self._transport.close()
