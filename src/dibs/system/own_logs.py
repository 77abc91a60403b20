"""The logs of dibs's own processes: JSON lines in a file of limited size, or else plain text.

A log is also the standard error of a server, its worker and their keepers, and a keeper may outlive many
rotations. So the file is never renamed. It is copied and emptied, and all go on appending to it.
"""

import fcntl
import json
import logging
import os
import shutil
import sys
from contextlib import suppress
from datetime import UTC, datetime

from dibs.system.home import Home, open_private

MOST_BYTES = 8 * 2**20


def set_up(process: str, home: Home) -> None:
    handler: logging.Handler = logging.StreamHandler()
    for path in (home.server_log, home.worker_log):
        with suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(sys.stderr.fileno())):
                handler = _JsonLineHandler(process, path)
    logging.basicConfig(
        level=logging.INFO, format=f"%(asctime)s {process} %(levelname)s %(message)s", handlers=[handler]
    )
    logging.captureWarnings(True)
    logging.getLogger("asyncio").setLevel(logging.ERROR)  # asyncio warns whenever a TLS stream is closed.


class _JsonLineHandler(logging.Handler):
    """Appends each log record to a file as one line of JSON."""

    def __init__(self, process: str, path: str) -> None:
        super().__init__()
        self._process = process
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = json.dumps(self._fields(record))
        except Exception:
            self.handleError(record)
            return
        rotate(self._path)
        # A full disk must not stop the process. The file is opened for each line, so that logging goes on
        # at the same path after someone moves the log away.
        with suppress(OSError), open(self._path, "ab", buffering=0, opener=open_private) as file:
            file.write(f"{line}\n".encode())

    def _fields(self, record: logging.LogRecord) -> dict[str, object]:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, object] = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "process": self._process,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if job := getattr(record, "job", None):
            fields["job"] = str(job)
        if record.exc_info:
            fields["traceback"] = logging.Formatter().formatException(record.exc_info)
        return fields


def rotate(path: str) -> None:
    """Rotates a log if it is full: its content goes to PATH.1, and the old PATH.1 becomes PATH.2."""
    with suppress(OSError):
        if os.path.getsize(path) < MOST_BYTES:
            return
        with open(path, "r+b", buffering=0) as log:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if (size := os.fstat(log.fileno()).st_size) < MOST_BYTES:
                return  # Another process has just rotated the log.
            with suppress(FileNotFoundError):
                os.replace(f"{path}.1", f"{path}.2")
            # If the log grew far past its limit, only the end is kept.
            log.seek(max(0, size - 2 * MOST_BYTES))
            with open(f"{path}.1", "wb", buffering=0, opener=open_private) as copy:
                try:
                    shutil.copyfileobj(log, copy)
                finally:
                    log.truncate(0)
