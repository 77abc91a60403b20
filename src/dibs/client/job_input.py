"""Writes to a job's standard input or terminal.

Each block of standard input names its offset, so it can be sent again after any failure.
"""

import os
import select
import time
from binascii import crc32
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import IO

from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.recovery import Outage
from dibs.model.errors import DibsError, InvalidError, UnreachableError
from dibs.model.limits import INPUT_BLOCK_BYTES
from dibs.model.states import ENDED

_RETRY_S, _GATHER_S = 0.3, 0.001
InputSource = bytes | IO[bytes] | Iterable[bytes]


def send_input(connection: Connection, job_id: str, source: InputSource, close: bool) -> None:
    """Sends the bytes after any that the job already has. Like a pipe, it stops if the job takes no more."""
    if (place := _write(connection, job_id, 0, b"", end=False)) is None:
        return
    for block, end in chain(zip(_blocks(source), repeat(False)), [(b"", True)] * close):
        expected = place[0] + len(block), crc32(block, place[1])
        if (place := _write(connection, job_id, place[0], block, end)) is None:
            return
        if place != expected:
            raise DibsError(f"another client is also writing to the standard input of job {job_id}")


def _write(
    connection: Connection, job_id: str, offset: int, block: bytes, end: bool
) -> tuple[int, int] | None:
    """Returns the size and checksum of all the input once the block is taken, or None if it is closed."""
    request, outage = requests.write_input(job_id, offset, block, end), Outage()
    while True:
        try:
            receipt = connection.call(request)
        except UnreachableError:
            time.sleep(outage.pause_s())
            continue
        outage.end()
        if receipt["closed"]:
            return None
        if (taken := receipt["taken"]) is not None and taken >= offset + len(block) + end:
            return taken, receipt["crc32"]


def send_keys(connection: Connection, job_id: str, keys: bytes | str, size: tuple[int, int] | None) -> None:
    """Types into a job's terminal, once the job runs."""
    request = requests.type_keys(job_id, keys.encode() if isinstance(keys, str) else keys, size)
    while (job := connection.call(requests.show(job_id)))["tty"] and job["state"] not in ENDED:
        if connection.call(request)["count"]:
            return
        time.sleep(_RETRY_S)
    raise InvalidError(f"job {job_id} has {'ended' if job['tty'] else 'no terminal'}")


def _blocks(source: InputSource) -> Iterator[bytes]:
    pieces: Iterable[object]
    if read := getattr(source, "read1", None) or getattr(source, "read", None):
        pieces = iter(lambda: read(INPUT_BLOCK_BYTES) or None, None)
    else:
        pieces = [source] if isinstance(source, bytes | bytearray | memoryview | str) else source
    for piece in pieces:
        if not isinstance(piece, bytes | bytearray | memoryview):
            raise InvalidError(f"standard input must be bytes, not {type(piece).__name__}")
        data = bytes(piece)
        yield from (data[at : at + INPUT_BLOCK_BYTES] for at in range(0, len(data), INPUT_BLOCK_BYTES))


def read_blocks(fd: int) -> Iterator[bytes]:
    """Yields a descriptor's bytes as they come. A block has all that is ready, since each costs a request."""
    block = b""
    while True:
        if block and (len(block) == INPUT_BLOCK_BYTES or not select.select([fd], [], [], _GATHER_S)[0]):
            yield block
            block = b""
        select.select([fd], [], [])  # Another program may have made the descriptor non-blocking.
        if not (data := os.read(fd, INPUT_BLOCK_BYTES - len(block))):
            yield block
            return
        block += data
