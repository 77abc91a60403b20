"""Stores one attempt's output. The files are made when it first prints, so a silent attempt has none.

Each stream has a file with exactly its bytes. A third file, of `PIECE` records, says when each piece of
output arrived. An attempt that has only one piece and ends within 100 ms has no third file, because
making it would slow short tasks. Under `max_log_size`, `dibs.system.capped_logs` cuts the middle out of each.
"""

import errno
import os
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from dibs.model.protocol.worker_messages import Start
from dibs.model.records import Outcome
from dibs.model.states import Reason
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import SECOND, format_duration, format_size
from dibs.system import clock
from dibs.system.capped_logs import PIECE, LogWriter, remove_attempts
from dibs.system.home import LOG_FILES, STREAMS, is_nearly_full, log_path

if TYPE_CHECKING:
    from dibs.worker.keeper.user_log import UserLog

RETRY_MS = 250

_TIMES = len(STREAMS)
_SAME_PIECE_MS, _AT_START_MS = 10, 100
_BYTES_BETWEEN_CHECKS = 2**19


class LogFiles:
    """The log files of one attempt.

    Output that the disk refuses waits in memory. The keeper reads no more meanwhile, so the job waits too.
    """

    # A silent attempt changes none of these, so they are not set for each.
    _piece, _first = (-1, 0), b""
    _unchecked_bytes = _failed_at = 0
    _waited_ms = 0
    """How long the output has waited for the disk in total."""
    error: int | None = None
    """The errno of the last write, while output is waiting."""
    flush_at = NEVER
    """When `flush` must be called, to write the first piece's time, which is being held back."""
    user_log: "UserLog | None" = None

    def __init__(self, folder: str, start: Start, attached: bool) -> None:
        """An attached keeper makes its files readable by everyone, so that its worker can read them."""
        self._folder, self._key, self._attached = folder, start.key, attached
        self._most_bytes = start.max_log_bytes
        self._writers: dict[int, LogWriter] = {}
        self._pending: list[tuple[int, bytes]] = []
        self._at_start_until = 0 if start.files else clock.steady() + _AT_START_MS
        self._sizes = [0] * _TIMES
        """The size of each stream, including output that is still waiting."""
        if os.access(f"{folder}/{start.key[0]}", os.F_OK):
            self._handle_existing_files(keep=start.files is not None)

    def _writer(self, file: int) -> LogWriter:
        name = LOG_FILES[file]
        path = log_path(self._folder, self._key, name)
        writer = self._writers[file] = LogWriter(path, name, self._most_bytes, self._attached)
        return writer

    def _handle_existing_files(self, keep: bool) -> None:
        """Deals with log files that already have this attempt's name.

        With `keep`, they hold what its prepare step printed, and the attempt appends to them. Otherwise they
        date from before a backup was restored, and are deleted.
        """
        if any(os.access(log_path(self._folder, self._key, stream), os.F_OK) for stream in STREAMS):
            if keep:
                with suppress(OSError):
                    self._sizes = [self._writer(file).resume().size for file in range(len(STREAMS))]
                    self._writer(_TIMES).resume()
            else:
                remove_attempts(self._folder, [self._key])

    def add(self, stream: int, data: bytes) -> None:
        now = clock.now()
        if stream != self._piece[0] or not 0 <= now - self._piece[1] < _SAME_PIECE_MS:
            self._piece = stream, now
            record = PIECE.pack(now, 2 * self._sizes[stream] + stream)
            if any(self._sizes) or clock.steady() > self._at_start_until:
                self._pending.append((_TIMES, self._first + record))
                record = b""
            self._first, self.flush_at = record, self._at_start_until if record else NEVER
        self._pending.append((stream, data))
        self._sizes[stream] += len(data)
        self._unchecked_bytes += len(data)
        self.flush()
        if self.user_log:
            self.user_log.write(data)

    def flush(self) -> None:
        """Writes the waiting output. After a failure, it tries again at most every `RETRY_MS`."""
        began = clock.steady()
        if began >= self.flush_at:
            self._pending.append((_TIMES, self._first))
            self._first, self.flush_at = b"", NEVER
        if self.error and began - self._failed_at < RETRY_MS:
            return
        since = self._failed_at if self.error else began
        try:
            if self.error or self._unchecked_bytes > _BYTES_BETWEEN_CHECKS:
                self._check_space()
            while self._pending:
                file, data = self._pending[0]
                written = (self._writers.get(file) or self._writer(file)).write(data)
                if written < len(data):
                    self._pending[0] = file, data[written:]
                else:
                    del self._pending[0]
            self.error = None
        except OSError as error:
            self.error, self._failed_at = error.errno or errno.EIO, clock.steady()
        self._waited_ms += clock.steady() - since

    def _check_space(self) -> None:
        self._unchecked_bytes = 0
        if is_nearly_full(self._folder):
            raise OSError(errno.ENOSPC, "")

    def close(self, outcome: Outcome, stopped: bool) -> Outcome:
        """Closes the files, and adds their sizes to the outcome, with a note of any output that is lost."""
        incomplete = self.user_log.close() if self.user_log else None
        if not (self._writers or self._pending or incomplete):
            return replace(outcome, stdout_bytes=self._sizes[0], stderr_bytes=self._sizes[1])
        reason, details, lost_bytes = outcome.reason, [outcome.detail, incomplete], 0
        for file, writer in self._writers.items():
            try:
                writer.close()
            except OSError as error:  # NFS reports a full quota only at the close.
                reason = reason or Reason.OUTPUT
                details.append(f"some of its {LOG_FILES[file]} may be lost: {error.strerror}")
        if reason is Reason.TIMEOUT and self._waited_ms >= SECOND:
            details.append(f"it spent {format_duration(self._waited_ms)} waiting for its output to be stored")
        for file, data in self._pending:
            if file != _TIMES:
                self._sizes[file] -= len(data)
                lost_bytes += len(data)
        if lost_bytes and self.error:
            reason = reason or (Reason.CANCELLED if stopped else Reason.OUTPUT)
            details.append(
                f"the last {format_size(lost_bytes)} of its output are lost: {os.strerror(self.error)}"
            )
        detail, (stdout, stderr) = "; ".join(filter(None, details)) or None, self._sizes
        return replace(outcome, reason=reason, detail=detail, stdout_bytes=stdout, stderr_bytes=stderr)
