"""Listens on the sockets of `dibs.system.site_sockets`, by which other accounts find a site."""

import asyncio
import json
import logging
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count

from dibs.system import site_sockets
from dibs.system.home import Home

log = logging.getLogger(__name__)

_RETRY_S = 1.0


async def listen(kind: str, home: Home) -> socket.socket:
    """Returns a listening socket, waiting for as long as another process has its name.

    Any account can take the name, and that must not keep the rest of the site from starting.
    """
    listener, name, tries = socket.socket(socket.AF_UNIX), site_sockets.name_of(kind, home), count()
    while True:
        try:
            listener.bind(f"\0{name}")
        except OSError as error:
            if not next(tries):
                log.error("other accounts cannot find this site yet: socket @%s: %s", name, error.strerror)
            await asyncio.sleep(_RETRY_S)
        else:
            listener.listen(1024)
            listener.setblocking(False)
            return listener


async def announce(kind: str, home: Home, gpus: Callable[[], Sequence[str]] = list) -> None:
    """Sends the list of GPUs to everyone who connects, until cancelled."""
    with await listen(kind, home) as listener:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # The process may have run out of descriptors for a moment.
                await asyncio.sleep(_RETRY_S)
                continue
            with connection, suppress(OSError):
                connection.send(json.dumps(gpus()).encode())
            await asyncio.sleep(0)
