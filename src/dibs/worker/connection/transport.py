"""The interface that carries a worker's packets, and the Unix socket transport of a built-in worker."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from dibs.link import unix
from dibs.link.channel import Channel
from dibs.model.protocol.packets import FromServer, FromWorker
from dibs.system.home import Home

_PAUSE_S = 0.2


class Transport(Protocol):
    """Carries packets between a worker and the server. It may drop them while it is disconnected."""

    problem: str | None
    """Why the last connection failed, if that is known."""
    address: str
    """This machine's address on the route to the server."""

    async def run(self, on_up: Callable[[], None]) -> None:
        """Stays connected until cancelled, and calls `on_up` after each new connection.

        Raises NotAllowedError once the site has revoked this worker.
        """

    def send(self, packet: FromWorker) -> None: ...
    async def flush(self) -> None: ...


class SocketTransport:
    """The transport of a built-in worker, which reaches its server through a Unix socket."""

    def __init__(self, home: Home, on_packet: Callable[[FromServer], None]) -> None:
        self._home = home
        self._on_packet = on_packet
        self._channel: Channel[FromServer] | None = None
        self.problem: str | None = None
        self.address = "127.0.0.1"

    async def run(self, on_up: Callable[[], None]) -> None:
        while True:
            closed = asyncio.Event()
            channel = Channel[FromServer](FromServer, self._on_packet, closed.set)
            with suppress(OSError):
                connection = unix.connect(self._home.worker_socket)
                await asyncio.get_running_loop().create_unix_connection(lambda: channel, sock=connection)  # noqa: B023
                self._channel = channel
                on_up()
                await closed.wait()
            await asyncio.sleep(_PAUSE_S)

    def send(self, packet: FromWorker) -> None:
        if self._channel:
            self._channel.send([packet])

    async def flush(self) -> None:
        await asyncio.sleep(0)
