"""Follows a stream that is made from a file, and begins it anew whenever the file is edited."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from dibs.cli.render import output
from dibs.model.errors import InvalidError

T = TypeVar("T")

_LOOK_S = 0.2


class _Edited(BaseException):
    pass


def follow(path: str | None, stream: Callable[[], Iterator[T]]) -> Iterator[T]:
    """A mistake in the file ends it only at the start. Later the next edit is waited for."""
    if path is None or not os.path.isfile(path):
        yield from stream()
        return
    begun = False
    while True:
        mark = _mark(path)
        with suppress(_Edited):
            try:
                lines = stream()
                while True:
                    with _until_edited(path, mark):
                        line = next(lines, None)
                    if line is None:
                        return
                    begun = True
                    yield line
            except InvalidError as error:
                if not begun:
                    raise
                output.error(error)
                with _until_edited(path, mark):
                    while True:
                        signal.pause()


def _mark(path: str) -> object:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_mtime_ns, status.st_size
    return None


@contextmanager
def _until_edited(path: str, mark: object) -> Iterator[None]:
    """Breaks into whatever blocks inside. A file that is missing is taken to be in the middle of a save."""

    def look(number: int, frame: object) -> None:
        if _mark(path) not in (mark, None):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise _Edited

    signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, _LOOK_S, _LOOK_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
