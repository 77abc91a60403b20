"""Writes and reads a log that keeps only its start and its end once it has outgrown `max_log_size`.

The file `NAME` holds the first half of that size. Later output goes to `NAME.new`. When that file holds a
quarter of the size, it replaces `NAME.old`, and a fresh one is begun. Each of those two files begins with the
offset of its first byte. An offset always counts all that the job wrote, so a cursor or a record of times
stays right across a cut, and a reader needs neither a lock nor the size that was set.
"""

import os
import struct
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress

from dibs.system.home import LOG_FILES, TIMES, log_path, open_private

NEWEST = ".new"
_OLDER, _DRAFT = ".old", ".draft"
_OFFSET = struct.Struct("<Q")
_MOST_OFFSET = 10**15
PIECE = struct.Struct("<qQ")
"""A record of the file of times: milliseconds since 1970, then twice the piece's offset in its stream, plus 1
if the stream is stderr. Each part of a log is a multiple of its size, so that no cut falls inside a record.
"""


class LogReader:
    """The parts of one log as they were when it was opened. A log that does not exist is empty."""

    def __init__(self, path: str, opener: Callable[[str], int] | None = None) -> None:
        self._stack = ExitStack()
        self.parts: list[tuple[int, int, int, int]] = []
        """Each part's first offset, its end, its descriptor, and the length of its header."""
        with suppress(FileNotFoundError, NotADirectoryError), ExitStack() as stack:
            self._open(path, opener or (lambda name: os.open(name, os.O_RDONLY)), stack)
            self._stack = stack.pop_all()
        self.parts.sort()
        self.size = max((end for _, end, _, _ in self.parts), default=0)
        """The number of bytes that were written, including any that were cut."""

    def _open(self, path: str, opener: Callable[[str], int], stack: ExitStack) -> None:
        """Measures the newest part first, so that a writer who moves on meanwhile leaves no false gap."""
        stack.callback(os.close, head := opener(path))
        for suffix in (NEWEST, _OLDER):
            with suppress(FileNotFoundError, struct.error):
                stack.callback(os.close, fd := opener(path + suffix))
                (start,) = _OFFSET.unpack(os.pread(fd, _OFFSET.size, 0))
                if 0 < start < _MOST_OFFSET:
                    self.parts.append((start, start + os.fstat(fd).st_size - _OFFSET.size, fd, _OFFSET.size))
        self.parts.append((0, os.fstat(head).st_size, head, 0))

    def __enter__(self) -> "LogReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def read(self, offset: int, most: int) -> tuple[int, bytes]:
        """Returns the first bytes that are kept from `offset` on, with the offset at which they begin."""
        for start, end, fd, header in self.parts:
            if (first := max(start, offset)) < end:
                return first, os.pread(fd, min(most, end - first), header + first - start)
        return offset, b""


class LogWriter:
    """Appends to one log, and keeps it within a size."""

    def __init__(self, path: str, name: str, most_bytes: int | None, public: bool = False) -> None:
        """`name` is one of `LOG_FILES`. The file of times gets a quarter of `most_bytes`."""
        self._path, self._public = path, public
        most_bytes = (most_bytes // 4 if name == TIMES else most_bytes) if most_bytes else _MOST_OFFSET
        self._part_bytes = max(1, most_bytes // (4 * PIECE.size)) * PIECE.size
        self._fd: int | None = None
        self._suffix, self._full_at = "", 2 * self._part_bytes
        self.size = 0
        """The number of bytes that were written, including any that were cut."""

    def resume(self) -> "LogWriter":
        """Continues after what the log already holds."""
        with LogReader(self._path) as log:
            self.size = log.size
            if log.parts and (start := log.parts[-1][0]):
                in_newest = os.path.exists(self._path + NEWEST)
                self._suffix, self._full_at = NEWEST, start + self._part_bytes if in_newest else self.size
        return self

    def write(self, data: bytes) -> int:
        """Stores the first part of the data, and returns its length. If it raises, it can be called again."""
        if self.size >= self._full_at:
            # Whole parts that the rest of this data would replace at once need not be written.
            skipped = max(0, (len(data) - 1) // self._part_bytes - 1) * self._part_bytes
            self._begin_part(self.size + skipped)
            if skipped:
                return skipped
        if self._fd is None:
            self._fd = self._open(self._suffix, os.O_APPEND)
        written = os.write(self._fd, data[: self._full_at - self.size])
        self.size += written
        return written

    def skip_to(self, offset: int) -> None:
        """Leaves out the bytes up to `offset`, for a copy of a log from which they have been cut."""
        if offset > self.size:
            os.close(self._open("", os.O_APPEND))
            self._begin_part(offset)

    def _begin_part(self, start: int) -> None:
        self.close()
        with open(self._open(_DRAFT, os.O_TRUNC), "wb") as draft:
            draft.write(_OFFSET.pack(start))
        if start > self.size:  # Earlier parts would leave a second gap.
            _unlink(self._path + _OLDER, self._path + NEWEST)
        with suppress(FileNotFoundError):
            os.replace(self._path + NEWEST, self._path + _OLDER)
        os.replace(self._path + _DRAFT, self._path + NEWEST)
        self._suffix, self.size, self._full_at = NEWEST, start, start + self._part_bytes

    def _open(self, suffix: str, flag: int) -> int:
        path, flags = self._path + suffix, os.O_WRONLY | os.O_CREAT | flag
        try:
            fd = open_private(path, flags)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            if self._public:
                os.chmod(os.path.dirname(path), 0o777)
            fd = open_private(path, flags)
        if self._public:
            os.fchmod(fd, 0o644)
        return fd

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)


def log_size(path: str) -> int:
    """Returns the number of bytes that were written to a log, including any that were cut."""
    with suppress(OSError), LogReader(path) as log:
        return log.size
    return 0


def remove_attempts(folder: str, keys: Iterable[tuple[int, int, int]], finished: Iterable[int] = ()) -> None:
    """Deletes the logs of attempts, and then the folders of the `finished` jobs if they are empty."""
    for key in keys:
        for path in (log_path(folder, key, name) for name in LOG_FILES):
            # An attached user could replace their job's folder with a link to another user's.
            if os.path.lexists(path) and not os.path.islink(os.path.dirname(path)):
                _unlink(path + _DRAFT, path + _OLDER, path + NEWEST, path)
    for job in finished:
        with suppress(OSError):
            os.rmdir(f"{folder}/{job}")


def _unlink(*paths: str) -> None:
    for path in paths:
        with suppress(OSError):
            os.unlink(path)
