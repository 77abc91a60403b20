"""Names and finds the sockets by which a site shows itself to the other accounts of a machine.

The sockets are abstract, like the one at which users attach to a worker. They need no folder that others can
read, the kernel lists them in /proc/net/unix, and they vanish with their process. Any account can listen
under any name, so a name proves nothing: only the uid that the kernel reports for the listener is trusted.
"""

import json
import os
import re
import socket
import time
from binascii import crc32
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from dibs.system.home import NAMESPACE_VARIABLE, Home, account_name
from dibs.system.peer_credentials import peer_is_sandboxed, peer_uid

API = "api"
"""The kind of socket on which a server with `--local-users` serves the API."""
SERVER, WORKER = "server", "worker"
"""The kinds of socket that send a list of the GPUs which their process offers, and then close."""
SHARED_WORKER = "shared"
"""Like `WORKER`, for a worker that runs another user's jobs under its own account."""

_ANSWER_S = 2.0
_ANSWER_BYTES = 65536


class SiteSocket(NamedTuple):
    name: str
    uid: int

    @property
    def account(self) -> str:
        return account_name(self.uid)


def _prefix() -> str:
    return f"dibs-site-{crc32(os.fsencode(os.environ.get(NAMESPACE_VARIABLE, ''))):08x}"


def name_of(kind: str, home: Home) -> str:
    """Returns the name of this account's socket for a home. The name is the same after a restart."""
    return f"{_prefix()}-{kind}-{os.getuid()}-{crc32(os.fsencode(home.path)):08x}"


def uid_in(name: str) -> int:
    """Returns the account whose socket has this name."""
    return int(name.split("-")[-2])


def connect(name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(_ANSWER_S)
        connection.connect(f"\0{name}")
    except OSError:
        connection.close()
        raise
    return connection


def _connections(*kinds: str) -> Iterator[tuple[SiteSocket, socket.socket]]:
    """Connects to each socket of these kinds in turn, except those on which a sandboxed job listens."""
    pattern = rf" @({_prefix()}-(?:{'|'.join(kinds)})-[0-9]+-[0-9a-f]{{8}})$"
    names = set()
    with suppress(OSError), open("/proc/net/unix", encoding="latin-1") as table:
        names = set(re.findall(pattern, table.read(), re.MULTILINE))
    for name in sorted(names):
        with suppress(OSError), connect(name) as connection:
            if not peer_is_sandboxed(connection):
                yield SiteSocket(name, peer_uid(connection)), connection


def find(*kinds: str) -> list[SiteSocket]:
    return [found for found, _ in _connections(*kinds)]


def offered_gpus() -> set[str] | None:
    """Returns the GPUs that sites' workers offer on this machine, each by its UUID or else by its id.

    Returns None if a worker does not answer, in which case any GPU may be that worker's.
    """
    gpus: set[str] = set()
    deadline = time.monotonic() + _ANSWER_S
    for _, connection in _connections(WORKER, SHARED_WORKER):
        try:
            connection.settimeout(max(0.01, deadline - time.monotonic()))
            gpus.update(map(str, json.loads(connection.recv(_ANSWER_BYTES))))
        except (OSError, ValueError, TypeError, RecursionError):
            return None
    return gpus
