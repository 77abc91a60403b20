"""Logs in the current folder, written as a keeper would write them and read without a server."""

import asyncio
from contextlib import closing

from msgspec.structs import replace

from dibs.model.records import Attempt, Outcome
from dibs.server.logs.ordered_log import Cursor, OrderedLog
from dibs.system.capped_logs import PIECE, LogReader, LogWriter, log_size
from dibs.system.home import STREAMS, TIMES

ENDED = Attempt(1, 0, 1, "a", (), started_at=1000, outcome=Outcome(60_000))


class Files:
    """Stands in for the replicator, with logs in the current folder."""

    def __init__(self, most_bytes=None, block=48):
        self.most_bytes, self.block, self.bytes_read = most_bytes, block, 0
        self.pieces = []

    def append(self, name, data):
        with closing(LogWriter(name, name, self.most_bytes).resume()) as log:
            while data:
                data = data[log.write(data) :]

    def write(self, stream, data):
        self.pieces.append((stream, data, at := 1000 + len(self.pieces)))
        self.append(TIMES, PIECE.pack(at, 2 * log_size(stream) + STREAMS.index(stream)))
        self.append(stream, data)

    def write_at_random(self, dice, count):
        for _ in range(count):
            self.write(dice.choice(STREAMS), bytes(dice.choices(b"abc\n", k=dice.randint(1, 30))))
        return self

    def written(self, streams=STREAMS):
        return [(stream, byte, at) for stream, data, at in self.pieces if stream in streams for byte in data]

    async def size(self, attempt, user, name):
        return log_size(name)

    async def read(self, attempt, user, name, offset):
        with LogReader(name) as log:
            while (block := log.read(offset, self.block))[1]:
                offset, self.bytes_read = block[0] + len(block[1]), self.bytes_read + len(block[1])
                yield block

    def shown(
        self, streams=STREAMS, cursor=None, timed=True, tail=None, before=None, most=None, attempt=ENDED
    ):
        """Returns each byte with its stream and time. The cursor is moved, and `start` is where it began."""

        async def read():
            self.log = log = OrderedLog(self, attempt, "ada", streams)
            await log.measure(place := cursor or Cursor(), True, timed, before)
            if tail is not None:
                await log.rewind(place, tail, None)
            self.start, found = replace(place), []
            async for piece in log.read(place):
                found.append(piece)
                if len(found) == most:
                    break
            return [(stream, byte, at) for stream, data, at in found for byte in data]

        return asyncio.run(read())


def composed(pages):
    """Puts pages, each `(changes, advance)`, together into the text of their rows, as the web page does."""
    rows, origin = {}, 0
    for changes, advance in pages:
        for change in changes:
            old = "" if change.drop is None else rows.get(origin + change.row, "")
            kept = old[: max(0, len(old) - (change.drop or 0))]
            rows[origin + change.row] = kept + "".join(span.text for span in change.spans)
        origin += advance
    return [rows.get(row, "") for row in range(min([0, *rows]), max([origin - 1, *rows]) + 1)]
