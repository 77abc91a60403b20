"""Encodes messages as frames of a byte stream: a 4-byte length, then MessagePack."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from msgspec import ValidationError, msgpack

M = TypeVar("M")

_encode = msgpack.Encoder().encode


def frame(message: object) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(4) + body


class Reader(Generic[M]):
    """Splits a byte stream into frames, and decodes them."""

    def __init__(self, kinds: Any, on_unknown: Callable[[Any], None] | None = None) -> None:
        """`on_unknown` receives, as plain data, any well-formed message of none of the `kinds`."""
        self._on_unknown = on_unknown
        self._decode = msgpack.Decoder(kinds).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[M]:
        """Adds data, and yields the complete messages. Raises msgspec.DecodeError at a malformed one."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= 4 and len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
            body = buffer[4:end]
            del buffer[:end]
            try:
                message = self._decode(body)
            except ValidationError:
                if self._on_unknown is None:
                    raise
                self._on_unknown(msgpack.decode(body))
            else:
                yield message
