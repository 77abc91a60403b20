"""A keeper's journal: the file that records which attempts it began and how they ended.

A keeper writes `Begun` before it spawns a process, so an attempt that is in no journal was never started. The
file is not synced. After a reboot the worker therefore has a new incarnation, and the server counts the
attempts that are missing as lost.

A worker may read the journal of a keeper of a later version. Every kind of record must therefore have its
attempt's `key`, so that even an unknown record shows that the attempt began.
"""

import os
from contextlib import suppress

from msgspec import DecodeError, Struct, ValidationError, convert, field

from dibs.link.frames import Reader, frame
from dibs.model.protocol.worker_messages import Message, Result
from dibs.model.records import AttemptKey, Outcome
from dibs.model.resources import Amounts
from dibs.model.states import Reason
from dibs.system import clock


class Begun(Message, tag="Begun"):
    """The journal entry that a keeper writes just before it starts an attempt's process."""

    key: AttemptKey
    at: int
    grant: Amounts
    keeper_pid: int
    container: tuple[str, str, str | None] | None = None
    """The engine, the container's name and the account, which are all that is needed to remove it."""
    container_home: str | None = None
    """The folder that stands in for the account's home in the container."""
    grace_ms: int = 0
    cpus: tuple[int, ...] = ()
    """The CPUs to which the attempt is pinned."""


class Journal:
    """Writes the records. A result waits, so that it can share one write with the next `Begun`."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._size = 0
        self._frames = b""
        self.unwritten: list[Result] = []

    def add(self, result: Result) -> bytes:
        """Keeps a result for the next `write`, and returns its frame."""
        self.unwritten.append(result)
        self._frames += (encoded := frame(result))
        return encoded

    def write(self, begun: Begun | None = None) -> None:
        """Writes the waiting results and then `begun`. If this raises, the results go on waiting."""
        data, written = self._frames + frame(begun) if begun else self._frames, 0
        try:
            while written < len(data):
                written += os.pwrite(self._fd, data[written:], self._size + written)
        except OSError:
            os.ftruncate(self._fd, self._size)  # A full disk has cut the record short.
            raise
        self._size, self._frames, self.unwritten = self._size + written, b"", []


class Contents(Struct):
    """The contents of a journal: the results, and the attempt that has none yet."""

    results: dict[AttemptKey, Result] = field(default_factory=dict)
    unfinished: Begun | None = None
    whole: bool = True
    """False if the journal is damaged, so that the keeper may have begun attempts that are missing here."""

    def has(self, key: AttemptKey) -> bool:
        return key in self.results or (self.unfinished is not None and self.unfinished.key == key)

    def add(self, record: Begun | Result) -> None:
        if self.unfinished and self.unfinished.key != record.key:
            self.give_up(self.unfinished)
        self.unfinished = record if isinstance(record, Begun) else None
        if isinstance(record, Result):
            self.results[record.key] = record

    def add_unknown(self, fields: object) -> None:
        """Handles a record of an unknown kind.

        Whatever else it means, the attempt that it names has begun.
        """
        try:
            key = convert(fields, _AnyRecord).key
        except ValidationError:
            self.whole = False
            return
        if not self.has(key):
            self.add(Begun(key, clock.now(), (), 0))

    def give_up(self, begun: Begun) -> None:
        """Marks an attempt as lost, because it is over but no readable record says how it ended."""
        detail = "its keeper's journal has a record that this version of dibs cannot read"
        self.results[begun.key] = Result(
            begun.key, begun.at, Outcome(clock.now(), Reason.LOST, detail=detail)
        )
        self.unfinished = None


class _AnyRecord(Struct):
    key: AttemptKey


def read(path: str) -> Contents:
    """Reads a journal, ignoring a last record that a crash has cut short."""
    contents = Contents()
    try:
        with suppress(FileNotFoundError), open(path, "rb") as file:
            for record in Reader[Begun | Result](Begun | Result, contents.add_unknown).feed(file.read()):
                contents.add(record)
    except DecodeError:
        contents.whole = False
    return contents
