"""Decodes a large message in pieces, so that other requests are served meanwhile.

A thread would not help, since the decoder holds the GIL. Protocol Buffers lets a message be cut between any
two fields, and the pieces be merged in their order.
"""

from collections.abc import Iterator
from itertools import count
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.server.engine.pacing import paced

M = TypeVar("M", bound=Message)

PIECE_BYTES = 2**18
_VARINT, _WITH_LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
"""The size of a value, by the wire types that have one size."""


async def decode(kind: type[M], content: bytes) -> M:
    """Does what `kind.FromString` does."""
    if len(content) <= PIECE_BYTES:
        return kind.FromString(content)
    await _merge(message := kind(), content, count(1))
    return message


async def _merge(message: Message, content: bytes, counter: Iterator[int]) -> None:
    merged = 0
    async for number, start, value, end in paced(_fields(content)):
        if next(counter) > limits.BUILD_MESSAGE_FIELDS:
            raise InvalidError(f"a message has more than {limits.BUILD_MESSAGE_FIELDS:,} fields and items")
        field = message.DESCRIPTOR.fields_by_number.get(number) if end - value > PIECE_BYTES else None
        if field and field.message_type:
            message.MergeFromString(content[merged:start])
            inner = getattr(message, field.name)
            await _merge(inner if isinstance(inner, Message) else inner.add(), content[value:end], counter)
            merged = end
        elif end - merged > PIECE_BYTES:
            message.MergeFromString(content[merged:end])
            merged = end
    message.MergeFromString(content[merged:])


def _fields(content: bytes) -> Iterator[tuple[int, int, int, int]]:
    """Yields each field's number, and where the field begins, where its value begins, and where it ends."""
    end = 0
    while (start := end) < len(content):
        tag, value = _varint(content, start)
        number, wire_type = divmod(tag, 8)
        if wire_type == _WITH_LENGTH:
            size, value = _varint(content, value)
            end = value + size
        elif wire_type == _VARINT:
            _, end = _varint(content, value)
        elif wire_type in _FIXED_BYTES:
            end = value + _FIXED_BYTES[wire_type]
        else:
            raise DecodeError("a field has an unknown wire type")
        if end > len(content):
            raise DecodeError("a field is cut short")
        yield number, start, value, end


def _varint(content: bytes, start: int) -> tuple[int, int]:
    """Returns the number that begins at an offset, and the offset after it."""
    number = 0
    for place, byte in enumerate(content[start : start + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, start + place + 1
    raise DecodeError("a number is cut short or too long")
