"""Finds the lines of a log that have some text, whatever its case and its colours."""

import re
from collections.abc import Iterator
from contextlib import aclosing

from msgspec.structs import replace

from dibs.model.errors import InvalidError
from dibs.server.engine.pacing import Pacer
from dibs.server.logs.ordered_log import Cursor
from dibs.server.logs.viewer.pages import PagedLog
from dibs.server.logs.viewer.schemas import Match, Matches
from dibs.system import clock

MOST_MATCHES = 100
_TURN_MS = 1000
_OVERLAP_BYTES = 2048
"""How much of a stream is searched again with its next piece, for a match that spans the two."""
_SHOWN_BEFORE, _SHOWN_AFTER = 80, 200
_ESCAPE = re.compile(rb"(\x1b\[[0-9;?]{0,64}[A-Za-z])")
_LINE_END = re.compile(rb"[\r\n]")
_UNSEEN = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class _Needle:
    """The text to find. Case is folded on bytes, which is quick and leaves every offset as it was."""

    def __init__(self, text: str) -> None:
        cases = {(char.upper().encode(), char.lower().encode()) for char in text if not char.isascii()}
        self._cases = sorted((upper, lower) for upper, lower in cases if len(upper) == len(lower))
        self._bytes = self._folded(text.encode())

    def _folded(self, data: bytes) -> bytes:
        for upper, lower in self._cases:
            data = data.replace(upper, lower)
        return data.lower()

    def find(self, data: bytes, seen: int) -> Iterator[tuple[int, str]]:
        """Yields where each line's first match ends, if that is after `seen`, with the text around it."""
        plain = _ESCAPE.sub(b"", data) if b"\x1b" in data else data
        folded, escapes = self._folded(plain), _ESCAPE.finditer(data)
        if (at := folded.find(self._bytes)) < 0:
            return
        escape, hidden = next(escapes, None), 0
        while at >= 0:
            end = at + len(self._bytes)
            while escape and escape.start() < end + hidden:
                hidden, escape = hidden + len(escape[0]), next(escapes, None)
            if end + hidden > seen:
                yield end + hidden, _around(plain, at, end)
            line_end = _LINE_END.search(plain, end)
            at = folded.find(self._bytes, line_end.end()) if line_end else -1


def _around(plain: bytes, start: int, end: int) -> str:
    before = _LINE_END.split(plain[max(0, start - _SHOWN_BEFORE) : start])[-1]
    after = _LINE_END.split(plain[end : end + _SHOWN_AFTER])[0]
    return _UNSEEN.sub(" ", (before + plain[start:end] + after).decode(errors="replace"))


async def find(log: PagedLog, start: Cursor, text: str) -> Matches:
    """Searches from a cursor, until it has many matches or its time is up."""
    if _LINE_END.search(text.encode()):
        raise InvalidError("the text to find must be on one line")
    needle, cursor, pacer, matches = _Needle(text), replace(start), Pacer(), list[Match]()
    earlier = dict.fromkeys(log.log.sizes, b"")
    for stream, data in (await log.lead(start))[0]:
        earlier[stream] = _unfinished_line(earlier[stream] + data)
    until = clock.steady() + _TURN_MS
    async with aclosing(log.log.read(cursor)) as pieces:
        async for stream, piece, _ in pieces:
            data = earlier[stream] + piece
            for end, line in needle.find(data, len(earlier[stream])):
                place = replace(cursor)
                place.move(stream, max(0, cursor.offset(stream) - len(data) + end))
                matches.append(Match(str(place), place.bytes_before, line))
                if len(matches) == MOST_MATCHES:
                    return Matches(matches, str(place), place.bytes_before, log.size)
            if clock.steady() > until:
                return Matches(matches, str(cursor), cursor.bytes_before, log.size)
            earlier[stream] = _unfinished_line(data)
            await pacer.pause_if_due()
    return Matches(matches, None, log.size, log.size)


def _unfinished_line(data: bytes) -> bytes:
    return data[-_OVERLAP_BYTES:].rpartition(b"\n")[2].rpartition(b"\r")[2]
