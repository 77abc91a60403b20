"""What a worker and the attendant of someone who has attached to it say to each other."""

import socket
from collections.abc import Sequence

from msgspec import msgpack

from dibs.model.protocol.worker_messages import Message


class Attach(Message, tag="Attach"):
    home: str


class Spawn(Message, tag="Spawn"):
    """Comes with a keeper's socket, its journal and the folder for its logs."""

    keeper: str


class KillOrphans(Message, tag="Bury"):
    """End what a dead keeper left. It is sent back once that is done."""

    keeper: str
    session: int | None


class DeleteFolders(Message, tag="Discard"):
    folders: list[str]
    """Inside the attendant's home."""


class RelayFiles(Message, tag="Ferry"):
    """Comes with a socket on which to lay a folder out, or else to collect outputs from it."""

    folder: str
    outputs: list[str] | None = None


_decode = msgpack.Decoder(Attach | Spawn | KillOrphans | DeleteFolders | RelayFiles).decode


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(connection: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    socket.send_fds(connection, [msgpack.encode(message)], fds)


def receive(
    connection: socket.socket, most_fds: int = 0
) -> tuple[Attach | Spawn | KillOrphans | DeleteFolders | RelayFiles, list[int]]:
    """Raises msgspec.DecodeError once the other end has gone."""
    data, fds, _, _ = socket.recv_fds(connection, 65536, most_fds)
    return _decode(data), fds
