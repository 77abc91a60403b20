"""Follows a stream whose request is built from a file, and restarts the stream whenever the file is
edited.
"""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from dibs.cli.render import output
from dibs.model.errors import InvalidError

T = TypeVar("T")

_POLL_S = 0.2


class _Edited(BaseException):
    pass


def follow(path: str | None, stream: Callable[[], Iterator[T]]) -> Iterator[T]:
    """Yields the stream's lines. An invalid file is fatal only at first; later, the next edit is awaited."""
    if path is None or not os.path.isfile(path):
        yield from stream()
        return
    begun = False
    while True:
        version = _file_version(path)
        with suppress(_Edited):
            try:
                lines = stream()
                while True:
                    with _until_edited(path, version):
                        line = next(lines, None)
                    if line is None:
                        return
                    begun = True
                    yield line
            except InvalidError as error:
                if not begun:
                    raise
                output.error(error)
                with _until_edited(path, version):
                    while True:
                        signal.pause()


def _file_version(path: str) -> object:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_mtime_ns, status.st_size
    return None


@contextmanager
def _until_edited(path: str, version: object) -> Iterator[None]:
    """Interrupts the block when the file changes. A missing file is assumed to be in the middle of a save."""

    def check(number: int, frame: object) -> None:
        if _file_version(path) not in (version, None):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise _Edited

    signal.signal(signal.SIGALRM, check)
    signal.setitimer(signal.ITIMER_REAL, _POLL_S, _POLL_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
