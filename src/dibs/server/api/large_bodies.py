"""Decodes the JSON of a large request in pieces, so that other requests are served meanwhile.

A thread would not help, since the decoder holds the GIL. What makes a request large is a long list of lines
or rows. Such a list is cut between two items, and the pieces are decoded one after another.
"""

import asyncio
import re
from typing import Any

from litestar import Request
from litestar.exceptions import SerializationException
from msgspec import DecodeError, Raw, ValidationError, convert, json
from msgspec.structs import replace

from dibs.model.jobs.spec import JobSpec
from dibs.server.engine.pacing import paced, split

PIECE_BYTES = 2**20
_DEEPEST_LIST = 4
"""The lines of a step in a booked workflow are inside this many objects. Anything deeper is decoded whole."""
_ITEM_TYPES = {"each_line": list[str], "each_row": list[list[str]]}
_ITEMS_AT_A_TIME = 2000
_OBJECT, _ROWS, _LIST = re.compile(rb"\s*\{"), re.compile(rb"\s*\[\s*\["), re.compile(rb"\s*\[")
_BETWEEN_LINES = re.compile(rb'"\s*(,)\s*"')
_BETWEEN_ROWS = re.compile(rb'"\s*\]\s*(,)\s*\[\s*"')


class PacedRequest(Request[Any, Any, Any]):
    """A request whose body, if it is large, is decoded in pieces."""

    async def json(self) -> Any:
        if len(body := await self.body()) <= PIECE_BYTES:
            return await super().json()
        try:
            return await decode(memoryview(body))
        except DecodeError as error:
            raise SerializationException(str(error)) from error


async def decode(text: memoryview, depth: int = 0) -> Any:
    """Does what `json.decode` does, except that a large job with lines or rows becomes a `JobSpec`."""
    if len(text) > PIECE_BYTES and depth <= _DEEPEST_LIST:
        await asyncio.sleep(0)
        if _OBJECT.match(text):
            members = json.decode(text, type=dict[str, Raw]).items()
            fields = {name: await decode(memoryview(raw), depth + 1) async for name, raw in paced(members)}
            return await _as_job(fields) or fields
        if opening := _LIST.match(text):
            return await _items(text, opening.end())
    return json.decode(text)


async def _as_job(fields: dict[str, Any]) -> JobSpec | None:
    """Checks the types of a job's lines and rows in pieces. The framework would copy them all in one call.

    The result is None for anything else, and for a job with a mistake, which the framework then names.
    """
    items = {name: fields[name] for name in _ITEM_TYPES if isinstance(fields.get(name), list)}
    if not items:
        return None
    try:
        spec = convert(fields | {name: [] for name in items}, JobSpec, strict=False)
        for name, values in items.items():
            async for piece in paced(split(values, _ITEMS_AT_A_TIME)):
                convert(piece, _ITEM_TYPES[name])
    except ValidationError:
        return None
    return replace(spec, **items)


async def _items(text: memoryview, first: int) -> list[Any]:
    """Decodes a list whose first item begins at `first`."""
    between = _BETWEEN_ROWS if _ROWS.match(text) else _BETWEEN_LINES
    items, size = list[Any](), PIECE_BYTES
    while cut := between.search(text, first + size):
        try:
            items += json.decode(b"[" + text[first : cut.start(1)] + b"]")
            first, size = cut.end(1), PIECE_BYTES
        except DecodeError:
            size *= 2  # The comma was inside an item. Doubling keeps the total work linear.
        await asyncio.sleep(0)
    items += json.decode(b"[" + text[first:])
    return items
