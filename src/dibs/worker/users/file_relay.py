"""Carries files between a worker and a user agent, because neither can open the other's files."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO

from msgspec import DecodeError, msgpack
from msgspec.structs import replace

from dibs.link.frames import frame
from dibs.model import file_trees, limits
from dibs.model.file_trees import Entry, FileTroubleError
from dibs.system import tree_io
from dibs.system.tree_io import Sink, Source

_TIMEOUT_S = 600


class _Pipe:
    """A stream of frames. A file's content travels in frames of its own, and an empty frame ends it."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_TIMEOUT_S)
        self._file = connection.makefile("rwb")

    def send(self, value: object) -> None:
        self._file.write(frame(value))
        self._file.flush()

    def receive(self, kind: Any) -> Any:
        try:
            return msgpack.decode(
                self._file.read(min(int.from_bytes(self._file.read(4)), limits.TREE_BYTES)), type=kind
            )
        except DecodeError:
            raise FileTroubleError("its user's agent (dibs worker attach) stopped answering") from None

    def write(self, block: bytes) -> int:
        if block:
            self.send(block)
        return len(block)

    def read(self, size: int = -1) -> bytes:
        return bytes(self.receive(bytes))


def send_inputs(connection: socket.socket, entries: Sequence[Entry], subfolder: str, source: Source) -> None:
    pipe: Any = _Pipe(connection)
    with suppress(ConnectionError):
        pipe.send((entries, subfolder))
        for entry in entries:
            if entry.digest:
                source(entry, pipe)
                pipe.send(b"")
    if trouble := pipe.receive(str | None):
        raise FileTroubleError(trouble)


def receive_inputs(connection: socket.socket, folder: str) -> None:
    pipe: Any = _Pipe(connection)
    try:
        entries, subfolder = pipe.receive(tuple[list[Entry], str])
        tree_io.create(folder, subfolder)
        tree_io.lay_out(folder, entries, lambda entry, file: file.writelines(tree_io.blocks(pipe)))
    except (FileTroubleError, OSError) as error:
        pipe.send(getattr(error, "message", None) or str(error))
    else:
        pipe.send(None)


def send_outputs(connection: socket.socket, folder: str, paths: list[str], action: bool = False) -> None:
    pipe = _Pipe(connection)

    def sink(file: BinaryIO, path: str) -> tuple[str, int]:
        pipe.send(None)
        for block in tree_io.blocks(file):
            pipe.send(block)
        pipe.send(b"")
        sent.append(path)
        return str(len(sent) - 1), 0

    sent: list[str] = []
    pipe.send(tree_io.collect(folder, paths, sink, action=action))


def receive_outputs(connection: socket.socket, sink: Sink) -> tuple[list[Entry], str | None]:
    pipe: Any = _Pipe(connection)
    stored: dict[str | None, tuple[str, int]] = {}
    while (last := pipe.receive(tuple[list[Entry], str | None] | None)) is None:
        stored[str(len(stored))] = sink(pipe, "")
    entries = [
        replace(e, digest=stored[e.digest][0], size=stored[e.digest][1]) if e.digest in stored else e
        for e in last[0]
    ]
    return file_trees.decode(file_trees.encode(entries)), last[1]
