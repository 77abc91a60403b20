"""Messages as frames of a byte stream: a 4-byte length, then MessagePack."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from msgspec import ValidationError, msgpack

M = TypeVar("M")

_encode = msgpack.Encoder().encode


def frame(message: object) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(4) + body


class Reader(Generic[M]):
    def __init__(self, kinds: Any, on_unknown: Callable[[Any], None] | None = None) -> None:
        """`on_unknown` is given a message that is well formed but of none of the kinds, as plain data."""
        self._on_unknown = on_unknown
        self._decode = msgpack.Decoder(kinds).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[M]:
        """The messages that are now whole. Raises msgspec.DecodeError at one that is malformed."""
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
