"""Reads one attempt's logs in the order in which they were written, from any place or from near their end.

The file of times has a record for the start of each piece of output, and a piece ends where the next piece of
its stream begins. Output that has no record comes before its stream's next piece, and has no time. That is
all the output of a keeper of 0.1.0, and any whose records `max_log_size` has cut.
"""

import asyncio
import re
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing
from copy import copy
from typing import NamedTuple

from msgspec import Struct

from dibs.model.errors import InvalidError
from dibs.model.records import Attempt
from dibs.model.text.units import SECOND, format_size
from dibs.server.logs.replication import LogReplicator
from dibs.system import clock
from dibs.system.capped_logs import PIECE
from dibs.system.home import STREAMS, TIMES

_BLOCK_BYTES = 64 * 1024
_LATEST_MS = 2**47
"""A later time in a record is damage, and would not fit a date."""
_JOINED_RECORDS = 4096
"""The most records that are joined into one piece, so that a reader who wants little reads few of them."""
_LOWEST_BIT = bytes(byte % 2 for byte in range(256))


class Cursor(Struct):
    """A place in a job's output. An attempt of 0 means that the attempt has not been chosen yet."""

    position: int = 0
    attempt: int = 0
    stdout: int = 0
    stderr: int = 0
    record: int = 0
    """How many records of the file of times lie behind this place."""

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        if not re.fullmatch(r"[0-9]{1,15}(-[0-9]{1,15}){3,4}", text):
            raise InvalidError("that is not a cursor of this stream")
        return cls(*map(int, text.split("-")))

    def __str__(self) -> str:
        text = f"{self.position}-{self.attempt}-{self.stdout}-{self.stderr}"
        return f"{text}-{self.record}" if self.record else text

    def offset(self, stream: str) -> int:
        return self.stdout if stream == "stdout" else self.stderr

    def move(self, stream: str, offset: int) -> None:
        setattr(self, stream, offset)

    @property
    def bytes_before(self) -> int:
        return self.stdout + self.stderr


class _Piece(NamedTuple):
    record: int
    stream: str
    end: int
    at: int | None


class OrderedLog:
    """What one attempt had written to some streams when `measure` was called."""

    def __init__(
        self, replicator: LogReplicator, attempt: Attempt, user: str, streams: Sequence[str]
    ) -> None:
        self._replicator, self._attempt, self._user = replicator, attempt, user
        self._streams = streams
        self.sizes = dict.fromkeys(streams, 0)
        self._records = self._begun = 0
        """The number of records, and how many of them had been written before the streams were measured."""
        self._timed = False
        self._only_time: int | None = None
        self.lacks_records = False
        """Whether the order or the time of some output was wanted, and has turned out to be unknown."""

    async def measure(self, cursor: Cursor, ordered: bool, timed: bool, before: Cursor | None = None) -> None:
        """Fixes the end of what is read. The file of times is left alone unless it makes a difference."""
        await self._measure_streams(before)
        unread = sum(size > cursor.offset(stream) for stream, size in self.sizes.items())
        running, self._timed = self._attempt.outcome is None, timed
        if not (unread and (timed or (ordered and len(self._streams) > 1 and (running or unread > 1)))):
            return
        self._begun = self._records = await self._size(TIMES) // PIECE.size
        if running:
            # A keeper writes a record before its piece. So every piece before the last of those counted is
            # whole by now, and the records that are counted next show where those pieces end.
            await self._measure_streams(before)
            self._records = await self._size(TIMES) // PIECE.size
            self._begun = self._begun or self._records
        if not self._records:
            # A keeper makes no file of times for one piece at the very start of a short attempt.
            outcome, began = self._attempt.outcome, self._attempt.started_at or 0
            several = sum(map(bool, self.sizes.values())) > 1
            if not several and (outcome.ended_at if outcome else clock.now()) - began < SECOND:
                self._only_time = began
            self.lacks_records = several or (timed and not self._only_time)

    def until(self, end: Cursor) -> "OrderedLog":
        """Returns the part of this log that lies before a cursor."""
        part = copy(self)
        part.sizes = {stream: min(size, end.offset(stream)) for stream, size in self.sizes.items()}
        return part

    async def _measure_streams(self, before: Cursor | None) -> None:
        for stream in self._streams:
            size = await self._size(stream)
            self.sizes[stream] = min(size, before.offset(stream)) if before else size

    async def _size(self, name: str) -> int:
        return await self._replicator.size(self._attempt, self._user, name)

    def _blocks(self, name: str, offset: int) -> AsyncGenerator[tuple[int, bytes]]:
        return self._replicator.read(self._attempt, self._user, name, offset)

    # Reading forwards.

    async def read(self, cursor: Cursor) -> AsyncGenerator[tuple[str, bytes, int | None]]:
        """Yields each piece's stream, bytes and time, and moves the cursor past it. A cut is one piece."""
        async with AsyncExitStack() as stack:
            pieces, readers = {}, {}
            for stream in (one for one in self._streams if self.sizes[one] > cursor.offset(one)):
                pieces[stream] = await stack.enter_async_context(
                    aclosing(self._pieces(stream, cursor.record))
                )
                blocks = self._blocks(stream, cursor.offset(stream))
                readers[stream] = _BlockReader(await stack.enter_async_context(aclosing(blocks)))
            heads = [await anext(one) for one in pieces.values()]
            while heads:
                heads.remove(piece := min(heads, key=lambda head: head.record))
                stream = piece.stream
                while (offset := cursor.offset(stream)) < piece.end:
                    start, data = await readers[stream].take(piece.end)
                    if start <= offset and not data:
                        break
                    cursor.record = max(cursor.record, piece.record)
                    if start > offset:
                        cursor.move(stream, start)
                        yield stream, _cut_mark(start - offset), piece.at
                    if data:
                        cursor.move(stream, start + len(data))
                        yield stream, data, piece.at
                if following := await anext(pieces[stream], None):
                    heads.append(following)

    async def _pieces(self, stream: str, first: int) -> AsyncGenerator[_Piece]:
        """Yields a stream's pieces from a record on. Neighbours are joined unless their times are wanted."""
        size = self.sizes[stream]
        last, at, expected = first - 1, self._only_time, first
        async with aclosing(self._record_blocks(first)) as blocks:
            async for block in blocks:
                if block.first > expected:
                    at, self.lacks_records = None, True
                expected = block.end
                for record, time, offset in block.of(stream):
                    final = record >= self._begun or offset >= size
                    if final or self._timed or record > last + 1 or not record % _JOINED_RECORDS:
                        yield _Piece(last, stream, min(offset, size), at)
                    if final:
                        return
                    last, at = record, time if 0 < time < _LATEST_MS else None
        yield _Piece(last, stream, size, at)

    async def seek(self, share: float) -> Cursor:
        """Returns the place that lies a share of the way, from 0 to 1, through the longer stream."""
        stream = max(self.sizes, key=self.sizes.__getitem__)
        cursor, found = Cursor(), -1
        cursor.move(stream, target := int(share * self.sizes[stream]))
        async with aclosing(self._record_blocks(0)) as blocks:
            async for block in blocks:
                if (last := block.last_of(stream)) and last.offset > target:
                    found = max([found, *(one.number for one in block.of(stream) if one.offset <= target)])
                    break
                found = last.number if last else found
        cursor.record = max(0, found)
        for other in self.sizes.keys() - {stream} if found >= 0 or stream == "stderr" else ():
            cursor.move(other, self.sizes[other])
            async with aclosing(self._record_blocks(found + 1)) as blocks:
                async for block in blocks:
                    if following := next(block.of(other), None):
                        cursor.move(other, min(following.offset, self.sizes[other]))
                        break
        return cursor

    async def _record_blocks(self, first: int) -> AsyncGenerator["_Records"]:
        if first < self._records:
            async with aclosing(self._blocks(TIMES, first * PIECE.size)) as blocks:
                async for start, data in blocks:
                    yield _Records(start, data)
                    await asyncio.sleep(0)

    # Reading backwards.

    async def rewind(self, cursor: Cursor, lines: int | None, most_bytes: int | None) -> None:
        """Puts the cursor before the last lines, or before the last bytes if those are fewer.

        Only that much of the streams is read. A last line counts even if it has no newline.
        """
        self._begun = self._records
        for stream, size in self.sizes.items():
            cursor.move(stream, size)
        cursor.record = max(0, self._records - 1)
        if lines == 0:
            return
        newlines, bytes_left = None, most_bytes or sum(self.sizes.values())
        async with aclosing(self._backwards()) as pieces:
            async for record, stream, start, data in pieces:
                newlines = (lines or 2**62) + data.endswith(b"\n") if newlines is None else newlines
                keep_from, count = max(0, len(data) - bytes_left), data.count(b"\n")
                if count >= newlines:
                    keep_from = max(keep_from, len(data.rsplit(b"\n", newlines)[0]) + 1)
                cursor.move(stream, start + keep_from)
                cursor.record = record
                newlines, bytes_left = newlines - count, bytes_left - len(data)
                if newlines <= 0 or bytes_left <= 0:
                    return
        cursor.stdout = cursor.stderr = cursor.record = 0

    async def _backwards(self) -> AsyncGenerator[tuple[int, str, int, bytes]]:
        """Yields the output from its end to its start: a record's number, a stream, an offset and bytes."""
        blocks = {stream: (size, b"") for stream, size in self.sizes.items()}
        ends = dict(self.sizes)
        async with aclosing(self._starts_backwards()) as starts:
            async for record, stream, first in starts:
                while ends.get(stream, 0) > first:
                    if blocks[stream][0] >= ends[stream]:
                        blocks[stream] = await self._block_before(stream, ends[stream])
                    start, data = blocks[stream]
                    end, ends[stream] = ends[stream], max(first, start)
                    if piece := data[ends[stream] - start : end - start]:
                        yield record, stream, ends[stream], piece

    async def _starts_backwards(self) -> AsyncGenerator[tuple[int, str, int]]:
        end = self._records * PIECE.size
        while end:
            end, data = await self._block_before(TIMES, end)
            block = _Records(end, data)
            firsts = {stream: next(block.of(stream), None) for stream in self._streams}
            wanted = [one for one, first in firsts.items() if first and first.offset < self.sizes[one]]
            starts = [(one.number, stream, one.offset) for stream in wanted for one in block.of(stream)]
            for start in sorted(starts, reverse=True):
                yield start
        for stream in reversed(self._streams):
            yield 0, stream, 0

    async def _block_before(self, name: str, end: int) -> tuple[int, bytes]:
        """Returns the last bytes that are kept before `end`, with their offset, which is 0 if none are."""
        await asyncio.sleep(0)
        offset, found = max(0, end - _BLOCK_BYTES), (0, b"")
        while offset < end and (block := await self._block_at(name, offset))[1] and block[0] < end:
            found, offset = (block[0], block[1][: end - block[0]]), block[0] + len(block[1])
        if found[1] or not offset:
            return found
        # This lies in the part that was cut, so search for the end of the part before it.
        kept, cut = -1, offset
        while cut - kept > 1:
            start, data = await self._block_at(name, middle := (kept + cut) // 2)
            kept, cut = (middle, cut) if data and start == middle else (kept, middle)
        return await self._block_before(name, cut)

    async def _block_at(self, name: str, offset: int) -> tuple[int, bytes]:
        async with aclosing(self._blocks(name, offset)) as blocks:
            return await anext(blocks, None) or (offset, b"")


class _BlockReader:
    """Hands out the blocks of one stream in smaller pieces."""

    def __init__(self, blocks: AsyncGenerator[tuple[int, bytes]]) -> None:
        self._blocks = blocks
        self._start, self._rest = 0, memoryview(b"")

    async def take(self, end: int) -> tuple[int, bytes]:
        """Returns the next bytes before `end`, with their offset. A cut may put that offset beyond `end`."""
        if not self._rest:
            # With a tuple as its default, `anext` can raise SystemError (CPython gh-128078).
            block = await anext(self._blocks, None)
            self._start, data = block or (0, b"")
            self._rest = memoryview(data)
        start, data = self._start, bytes(self._rest[: max(0, end - self._start)])
        self._start, self._rest = start + len(data), self._rest[len(data) :]
        return start, data


class _Record(NamedTuple):
    number: int
    time: int
    offset: int


class _Records:
    """The whole records in a block of the file of times. Passing those of another stream costs little."""

    def __init__(self, start: int, data: bytes) -> None:
        self._data = data[-start % PIECE.size :]
        self.first = -(-start // PIECE.size)
        self.end = self.first + len(self._data) // PIECE.size
        lowest_bytes = self._data[PIECE.size // 2 :: PIECE.size][: self.end - self.first]
        self._streams = lowest_bytes.translate(_LOWEST_BIT)

    def _at(self, index: int) -> _Record:
        time, place = PIECE.unpack_from(self._data, index * PIECE.size)
        return _Record(self.first + index, time, place // 2)

    def of(self, stream: str) -> Iterator[_Record]:
        number, index = STREAMS.index(stream), -1
        while (index := self._streams.find(number, index + 1)) >= 0:
            yield self._at(index)

    def last_of(self, stream: str) -> _Record | None:
        index = self._streams.rfind(STREAMS.index(stream))
        return self._at(index) if index >= 0 else None


def _cut_mark(cut_bytes: int) -> bytes:
    """Returns the line that stands in for the part of a log that was cut."""
    return f"\n[dibs: {format_size(cut_bytes)} of output cut here, because of max_log_size]\n".encode()
