"""Keeps up the link of a worker that has joined a fleet."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress

from msgspec import convert

from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.leader_discovery import Remote, trusting
from dibs.link import nats
from dibs.model.access.roles import Server
from dibs.model.access.tokens import split_address, token_id
from dibs.model.errors import NotAllowedError, UnreachableError
from dibs.model.protocol.packets import Connect, FromServer, FromWorker, Lead, Welcome
from dibs.system.home import Home

log = logging.getLogger(__name__)

_FIRST_PAUSE_S, _LAST_PAUSE_S = 0.2, 2.0
_MOST_KNOCKS = 6


class NatsTransport:
    def __init__(self, home: Home, token: str, on_packet: Callable[[FromServer], None]) -> None:
        self._remote = Remote(home, token)
        self._api = Connection(home, remote=self._remote)
        self._on_packet = on_packet
        self._bus = nats.Bus[FromServer](FromServer, self._heard)
        self._id = token_id(self._remote.ticket.secret)
        self._up = nats.UP + self._id
        self._servers: list[Server] = []
        self._noted: list[str] = []
        self._knocks = 0
        self.trouble: str | None = None
        self.address = ""

    def _heard(self, subject: str, packet: FromServer) -> None:
        self._knocks = 0
        if isinstance(packet, Welcome | Lead) and packet.servers:
            self._servers = packet.servers
            self._remote.learn([server.api for server in packet.servers])
        self._on_packet(packet)

    async def run(self, on_up: Callable[[], None]) -> None:
        pause_s = _FIRST_PAUSE_S
        while True:
            if await self._use_any(on_up):
                pause_s = _FIRST_PAUSE_S
            else:
                known = self._servers
                await self._ask_for_servers()
                if self._servers and not known:
                    continue
                pause_s = min(2 * pause_s, _LAST_PAUSE_S)
            # At random, so that a fleet does not come back all at once.
            await asyncio.sleep(pause_s * secrets.SystemRandom().uniform(0.5, 1))

    async def _use_any(self, on_up: Callable[[], None]) -> bool:
        """True once a connection was made, and has been lost again."""
        addresses = [server.nats for server in self._servers if server.nats]
        secrets.SystemRandom().shuffle(addresses)
        for address in addresses:
            self.address = await asyncio.to_thread(_own_address, address)
            try:
                tls = trusting(await asyncio.to_thread(self._remote.certificate))
                subjects = (nats.DOWN + self._id, nats.EVERYONE)
                await self._bus.run(address, self._remote.ticket.secret, tls, subjects, on_up)
            except (ConnectionError, UnreachableError) as error:
                self._note(f"cannot reach NATS at {address}: {error}")
            else:
                self._note(f"lost NATS at {address}")
                return True
        return False

    async def _ask_for_servers(self) -> None:
        try:
            answer = await asyncio.to_thread(self._api.call, requests.server_addresses().with_timeout(10))
        except UnreachableError as error:
            self._note(error.message)
        except NotAllowedError as error:
            raise NotAllowedError(
                error.message, "if this worker was removed, start it with --join TOKEN"
            ) from None
        else:
            self._servers = convert(answer, list[Server])
        finally:
            self._api.close()

    def _note(self, trouble: str) -> None:
        if trouble not in self._noted:
            log.warning("%s", trouble)
        self.trouble, self._noted = trouble, [*self._noted[-7:], trouble]

    def send(self, packet: FromWorker) -> None:
        self._bus.publish(self._up, packet)
        self._knocks += isinstance(packet, Connect)
        if self._knocks > _MOST_KNOCKS and len(self._servers) > 1:
            self._knocks = 0
            self._bus.hang_up()  # This NATS server may have been cut off from the leader's.

    async def flush(self) -> None:
        await self._bus.flush()


def _own_address(toward: str) -> str:
    with suppress(OSError):
        family, _, _, _, address = socket.getaddrinfo(*split_address(toward), type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # This only picks a route. Nothing is sent.
            return str(probe.getsockname()[0])
    return ""
