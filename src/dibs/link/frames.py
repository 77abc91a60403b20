"""Messages as frames of a byte stream: a 4-byte length, then MessagePack."""

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from msgspec import msgpack

M = TypeVar("M")

_encode = msgpack.Encoder().encode


def frame(message: object) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(4) + body


class Reader(Generic[M]):
    def __init__(self, kinds: Any) -> None:
        self._decode = msgpack.Decoder(kinds).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[M]:
        """The messages that are now whole. Raises msgspec.DecodeError at one that is malformed."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= 4 and len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
            body = buffer[4:end]
            del buffer[:end]
            yield self._decode(body)
