"""The messages that a worker exchanges with the user agent of someone who has attached to it."""

import socket
from collections.abc import Sequence

from msgspec import msgpack

from dibs.model.protocol.worker_messages import Message


class Attach(Message, tag="Attach"):
    """The user agent's first message, which names its home."""

    home: str
    version: str = "0.1.0"
    why_no_cgroups: str | None = None
    """Why systemd would give this user's keepers no cgroups, if it would not."""


class Spawn(Message, tag="Spawn"):
    """Asks for a new keeper. Three descriptors come with it: the keeper's socket, journal and log folder."""

    keeper: str


class KillOrphans(Message, tag="Bury"):
    """Asks the user agent to kill what a dead keeper left. The agent sends it back when that is done."""

    keeper: str
    session: int | None


class DeleteFolders(Message, tag="Discard"):
    """Asks the user agent to delete workspaces and private folders."""

    folders: list[str]
    """Paths relative to the user agent's home."""


class RelayFiles(Message, tag="Ferry"):
    """Asks the user agent to lay out a folder, or to collect `outputs` from it.

    A socket comes with the message, and the files travel over it.
    """

    folder: str
    outputs: list[str] | None = None
    action: bool = False


_decode = msgpack.Decoder(Attach | Spawn | KillOrphans | DeleteFolders | RelayFiles).decode


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(connection: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    socket.send_fds(connection, [msgpack.encode(message)], fds)


def receive(
    connection: socket.socket, most_fds: int = 0
) -> tuple[Attach | Spawn | KillOrphans | DeleteFolders | RelayFiles, list[int]]:
    """Returns the next message and its descriptors. Raises msgspec.DecodeError if the other end has gone."""
    data, fds, _, _ = socket.recv_fds(connection, 65536, most_fds)
    return _decode(data), fds
