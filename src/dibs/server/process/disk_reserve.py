"""A file that reserves some disk space, so that jobs can be cancelled and pruned when the disk is full."""

import os
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from dibs.model.errors import DiskFullError
from dibs.server.process.state import ServerProcess
from dibs.system.home import Home, open_private
from dibs.system.tree_io import DISK_FULL

T = TypeVar("T")

_WHOLE_BYTES, _PART_BYTES = 4 * 2**20, 2**19


def _size(home: Home) -> int:
    with suppress(OSError):
        return os.path.getsize(home.reserve)
    return 0


def _release_part(home: Home) -> bool:
    if size := _size(home):
        os.truncate(home.reserve, max(0, size - _PART_BYTES))
    return size > 0


def check(process: ServerProcess) -> None:
    """Refills the reserve, or raises DiskFullError. Call it before accepting new work.

    New work must not use up the space that was released for cancelling and pruning.
    """
    if not process.settings.store:
        _refill(process.home)


def _refill(home: Home) -> None:
    if (size := _size(home)) >= _WHOLE_BYTES:
        return
    if shutil.disk_usage(home.path).free < _WHOLE_BYTES - size + _PART_BYTES:
        raise DiskFullError(f"the disk that holds {home.path} is full")
    try:
        with open(home.reserve, "ab", opener=open_private) as file:
            file.write(os.urandom(_WHOLE_BYTES - size))  # A file system may store zeros in no space at all.
    except OSError as error:
        if error.errno in DISK_FULL:
            raise DiskFullError(f"the disk that holds {home.path} is full") from None


def prepare(home: Home) -> None:
    """Fills the reserve at startup, and releases a part of it if the server lacks the space to start."""
    with suppress(DiskFullError):
        _refill(home)
    if shutil.disk_usage(home.path).free < _PART_BYTES:
        _release_part(home)


async def with_reserve(home: Home, change: Callable[[], Awaitable[T]]) -> T:
    """Makes a change to the database, and releases as much of the reserve as the change needs."""
    while True:
        try:
            return await change()
        except DiskFullError:
            if not _release_part(home):
                raise
