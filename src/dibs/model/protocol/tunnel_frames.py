"""The frames of a tunnel, which is a two-way stream between a client and a process inside a running job.

    client                 server                 worker                 tunnel process
    POST .../tunnels  -->  OpenTunnel(ticket) --> hands its keeper a socket; the keeper forks
                           <-- Upgrade(ticket)
    Upgrade(ticket)   -->  <------------------------------------------  PING, or ERROR from the keeper
                           REQUEST ---------------------------------->
                      <----------------------------------------------  OPENED or ERROR
    DATA, RESIZE, EOF <--------------------------------------------->  DATA, STDERR, EOF, EXIT, ERROR

Each ticket is a secret that works once. The server and the worker only copy bytes, and stop reading while the
next party is not. TLS cannot close one direction alone, so that is the frame EOF. The client is the one that
closes a tunnel, since a socket that is closed with input unread may discard the output that it still holds.

A frame is one byte for its kind, four for its length, and its body. A reader skips unknown kinds.
"""

import struct
from enum import IntEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from dibs.model import limits

UPGRADE = "dibs-tunnel"
"""The protocol that a request names in its `Upgrade` header."""
PATH = "/v1/tunnel"
HEADER = struct.Struct("!BI")
SIZE = struct.Struct("!HH")
BLOCK_BYTES = 256 * 2**10
LARGEST_BODY_BYTES = 8 * limits.EXEC_COMMAND_BYTES

PLACEHOLDER = ["/bin/sh", "-c", "exec sleep 2147483647 # for as long as dibs exec or ssh is inside"]
"""The command of a job that lets tunnels into an idle lease. Its keeper ends it after the last of them."""


class FrameKind(IntEnum):
    REQUEST = 1
    """A `TunnelRequest`, as JSON."""
    OPENED = 2
    DATA = 3
    STDERR = 4
    EOF = 5
    RESIZE = 6
    """A terminal's rows and columns, packed as `SIZE`."""
    EXIT = 7
    """One byte, which is the command's exit status."""
    ERROR = 8
    """An error as JSON, in the form that the API gives it."""
    PING = 9
    """This asks for the request. It is also sent while input is blocked, to learn if the client has gone."""


_Cells = Annotated[int, Meta(ge=0, le=65_535)]


class TunnelRequest(Struct, frozen=True, omit_defaults=True):
    """What a tunnel is for. Its text is packed, as `dibs.model.text.escaping` describes."""

    action: Literal["exec", "shell", "sftp", "connect", "wait"]
    """`wait` does nothing, and so lasts for as long as the job."""
    command: list[str] = []
    """The words to `exec`. For `shell`, the line that the user's shell runs, if there is one."""
    terminal: tuple[_Cells, _Cells] | None = None
    """If set, the command runs on a terminal with this many rows and columns."""
    term: Annotated[str, Meta(max_length=limits.NAME_CHARS)] = ""
    """The value for TERM on that terminal."""
    host: Annotated[str, Meta(max_length=limits.NAME_CHARS)] = "localhost"
    port: Annotated[int, Meta(ge=0, le=65_535)] = 0


def tunnel_frame(kind: FrameKind, body: bytes = b"") -> bytes:
    return HEADER.pack(kind, len(body)) + body
