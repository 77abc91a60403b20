"""The transport of a worker that has joined a fleet, which reaches the server through NATS."""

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

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.2, 2.0
_MOST_UNANSWERED_CONNECTS = 6


class NatsTransport:
    """Stays connected to one of the site's NATS servers, and tries the others when that one fails."""

    def __init__(self, home: Home, token: str, on_packet: Callable[[FromServer], None]) -> None:
        self._remote = Remote(home, token)
        self._api = Connection(home, remote=self._remote)
        self._on_packet = on_packet
        self._bus = nats.Bus[FromServer](FromServer, self._on_bus_packet)
        self._id = token_id(self._remote.ticket.secret)
        self._up = nats.UP + self._id
        self._servers: list[Server] = []
        self._logged: list[str] = []
        self._unanswered_connects = 0
        self.problem: str | None = None
        self.address = ""

    def _on_bus_packet(self, subject: str, packet: FromServer) -> None:
        self._unanswered_connects = 0
        if isinstance(packet, Welcome | Lead) and packet.servers:
            self._servers = packet.servers
            self._remote.learn([server.api for server in packet.servers])
        self._on_packet(packet)

    async def run(self, on_up: Callable[[], None]) -> None:
        pause_s = _FIRST_PAUSE_S
        while True:
            if await self._connect_to_any(on_up):
                pause_s = _FIRST_PAUSE_S
            else:
                known = self._servers
                await self._ask_for_servers()
                if self._servers and not known:
                    continue
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            # The pause is random, so that a fleet's workers do not all reconnect at once.
            await asyncio.sleep(pause_s * secrets.SystemRandom().uniform(0.5, 1))

    async def _connect_to_any(self, on_up: Callable[[], None]) -> bool:
        """Tries each NATS server in turn. Returns True once a connection was made and lost again."""
        addresses = [server.nats for server in self._servers if server.nats]
        secrets.SystemRandom().shuffle(addresses)
        for address in addresses:
            self.address = await asyncio.to_thread(_own_address, address)
            try:
                tls = trusting(await asyncio.to_thread(self._remote.certificate))
                subjects = (nats.DOWN + self._id, nats.EVERYONE)
                await self._bus.run(address, self._remote.ticket.secret, tls, subjects, on_up)
            except (ConnectionError, UnreachableError) as error:
                self._log_problem(f"cannot reach NATS at {address}: {error}")
            else:
                self._log_problem(f"lost NATS at {address}")
                return True
        return False

    async def _ask_for_servers(self) -> None:
        try:
            answer = await asyncio.to_thread(self._api.call, requests.server_addresses().with_timeout(10))
        except UnreachableError as error:
            self._log_problem(error.message)
        except NotAllowedError as error:
            raise NotAllowedError(
                error.message, "if this worker was removed, start it with --join TOKEN"
            ) from None
        else:
            self._servers = convert(answer, list[Server])
        finally:
            self._api.close()

    def _log_problem(self, problem: str) -> None:
        if problem not in self._logged:
            log.warning("%s", problem)
        self.problem, self._logged = problem, [*self._logged[-7:], problem]

    def send(self, packet: FromWorker) -> None:
        self._bus.publish(self._up, packet)
        self._unanswered_connects += isinstance(packet, Connect)
        if self._unanswered_connects > _MOST_UNANSWERED_CONNECTS and len(self._servers) > 1:
            self._unanswered_connects = 0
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
