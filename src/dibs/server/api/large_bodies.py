"""Decodes the JSON of a large request in pieces, so that other requests are served meanwhile.

A thread would not help, since the decoder holds the GIL. What makes a request large is a long list of lines
or rows. Such a list is cut between two items, and the pieces are decoded one after another.

A row becomes a tuple. The garbage collector soon ignores a tuple of strings, whereas it would visit a million
lists in each full collection.
"""

import asyncio
import re
from typing import Any

from litestar import Request
from litestar.exceptions import SerializationException
from msgspec import DecodeError, Raw, json

from dibs.server.engine.pacing import paced

PIECE_BYTES = 2**20
_DEEPEST_LIST = 4
"""The lines of a step in a booked workflow are inside this many objects. Anything deeper is decoded whole."""
_OBJECT, _ROWS, _LIST = re.compile(rb"\s*\{"), re.compile(rb"\s*\[\s*\["), re.compile(rb"\s*\[")
_BETWEEN_LINES = re.compile(rb'"\s*(,)\s*"')
_BETWEEN_ROWS = re.compile(rb'"\s*\]\s*(,)\s*\[\s*"')
_ITEMS = json.Decoder(list[tuple[Any, ...] | dict[str, Any] | str | int | float | bool | None])


class PacedRequest(Request[Any, Any, Any]):
    """A request whose body, if it is large, is decoded in pieces."""

    async def json(self) -> Any:
        if len(body := await self.body()) <= PIECE_BYTES:
            return await super().json()
        try:
            return await self.decode(memoryview(body))
        except DecodeError as error:
            raise SerializationException(str(error)) from error

    @classmethod
    async def decode(cls, text: memoryview, depth: int = 0) -> Any:
        """Does what `json.decode` does, and passes each large object through `convert_object`."""
        if len(text) > PIECE_BYTES and depth <= _DEEPEST_LIST:
            await asyncio.sleep(0)
            if _OBJECT.match(text):
                members = paced(json.decode(text, type=dict[str, Raw]).items())
                fields = {name: await cls.decode(memoryview(raw), depth + 1) async for name, raw in members}
                return await cls.convert_object(fields)
            if opening := _LIST.match(text):
                return await _items(text, opening.end())
        return json.decode(text)

    @staticmethod
    async def convert_object(fields: dict[str, Any]) -> object:
        """A subclass may give a large object its type here, where that work can be paced too."""
        return fields


async def _items(text: memoryview, first: int) -> list[Any]:
    """Decodes a list whose first item begins at `first`."""
    between = _BETWEEN_ROWS if _ROWS.match(text) else _BETWEEN_LINES
    items, size = list[Any](), PIECE_BYTES
    while cut := between.search(text, first + size):
        try:
            items += _ITEMS.decode(b"[" + text[first : cut.start(1)] + b"]")
            first, size = cut.end(1), PIECE_BYTES
        except DecodeError:
            size *= 2  # The comma was inside an item. Doubling keeps the total work linear.
        await asyncio.sleep(0)
    items += _ITEMS.decode(b"[" + text[first:])
    return items
