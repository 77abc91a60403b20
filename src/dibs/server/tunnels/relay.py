"""Joins a client's connection to a worker's, and copies bytes between the two on the event loop.

`dibs.model.protocol.tunnel_frames` describes the steps. Nothing here touches the commit loop or the database.
"""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable

from dibs.client.tunnels.dial import set_keepalive
from dibs.model import limits
from dibs.model.errors import BusyError
from dibs.model.protocol.tunnel_frames import UPGRADE
from dibs.system import clock

_ACCEPTED = f"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: {UPGRADE}\r\n\r\n".encode()
_REFUSED = b"HTTP/1.1 403 Forbidden\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
_CHECK_S = 1.0
_GREETING_BYTES = 4096


class _TunnelEnd(asyncio.Protocol):
    """The client's or the worker's connection. It is read only while the other connection keeps up.

    It is also read only once in each turn of the event loop. The loop would otherwise read megabytes at a
    time, and every step of every other request would wait for their encryption.
    """

    other: "_TunnelEnd"

    def __init__(self, tunnel: "RelayedTunnel") -> None:
        self.tunnel = tunnel
        self.ticket = secrets.token_hex(32)
        self.transport: asyncio.Transport | None = None
        self.full = False
        """Whether the connection has more to send than it should buffer."""

    def data_received(self, data: bytes) -> None:
        tunnel = self.tunnel
        if not tunnel.begun:
            tunnel.greeting += data
            if self is tunnel.client or len(tunnel.greeting) > _GREETING_BYTES:
                tunnel.abort()
            else:
                tunnel.begin_if_ready()
        elif self.other.transport and not self.other.transport.is_closing():
            self.other.transport.write(data)
            if self.transport and not self.transport.is_closing():
                self.transport.pause_reading()
                asyncio.get_running_loop().call_soon(self.read_on)

    def read_on(self) -> None:
        if self.transport and not self.transport.is_closing() and not self.other.full:
            self.transport.resume_reading()

    def pause_writing(self) -> None:
        self.full = True

    def resume_writing(self) -> None:
        self.full = False
        self.other.read_on()

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport = None
        if self.other is self.tunnel.client and self.other.transport:
            self.other.transport.close()  # The client still gets what has been written to it.
        elif self is self.tunnel.client or self.tunnel.joined:
            self.tunnel.abort()


class RelayedTunnel:
    """One tunnel, from when its tickets are made until its client's connection has closed."""

    def __init__(self, relay: "TunnelRelay", user: str, request: bytes, allowed: Callable[[], bool]) -> None:
        self.user, self.request, self.allowed = user, request, allowed
        self.client, self.worker = _TunnelEnd(self), _TunnelEnd(self)
        self.client.other, self.worker.other = self.worker, self.client
        self.joined = self.begun = False
        self.greeting = b""
        self.join_by = clock.steady() + 1000 * limits.TUNNEL_TICKET_S
        self._relay = relay

    def begin_if_ready(self) -> None:
        """Sends the request once the client has joined and the far end has spoken.

        A keeper that refuses also hangs up. A request that met that closed socket could destroy the refusal.
        """
        client, worker = self.client.transport, self.worker.transport
        if client and (self.greeting or not worker):
            self.begun = True
            client.write(self.greeting)
            if worker and not worker.is_closing():
                worker.write(self.request)
            else:
                client.close()

    def abort(self) -> None:
        self._relay.forget(self)
        for end in (self.client, self.worker):
            if end.transport:
                end.transport.abort()


class TunnelRelay:
    """All the tunnels of one server."""

    def __init__(self) -> None:
        self._tunnels: set[RelayedTunnel] = set()
        self._tickets: dict[str, _TunnelEnd] = {}
        self._timer: asyncio.TimerHandle | None = None

    def reserve(self, user: str, request: bytes, allowed: Callable[[], bool]) -> RelayedTunnel:
        """Makes a tunnel's tickets. `request` is its first frame, and it lasts only while it is `allowed`."""
        hint = "close some of dibs exec, dibs forward or ssh, and try again"
        if Counter(one.user for one in self._tunnels)[user] >= limits.TUNNELS_PER_USER:
            raise BusyError(f"you have {limits.TUNNELS_PER_USER} tunnels open, which is the limit", hint)
        if len(self._tunnels) >= limits.TUNNELS:
            raise BusyError(f"the site has {limits.TUNNELS:,} tunnels open, which is the limit", hint)
        self._tunnels.add(tunnel := RelayedTunnel(self, user, request, allowed))
        self._tickets.update((end.ticket, end) for end in (tunnel.client, tunnel.worker))
        self._timer = self._timer or asyncio.get_running_loop().call_later(_CHECK_S, self._check)
        return tunnel

    def attach(self, ticket: str, transport: asyncio.Transport) -> None:
        """Takes over a connection that has asked to be upgraded."""
        end = self._tickets.pop(ticket, None)
        if end is None or not end.tunnel.allowed():
            transport.write(_REFUSED)
            transport.close()
            return
        end.transport, tunnel = transport, end.tunnel
        transport.set_protocol(end)
        transport.write(_ACCEPTED)
        set_keepalive(transport)
        if end is tunnel.client:
            tunnel.joined = True
            tunnel.begin_if_ready()

    def forget(self, tunnel: RelayedTunnel) -> None:
        self._tunnels.discard(tunnel)
        for end in (tunnel.client, tunnel.worker):
            self._tickets.pop(end.ticket, None)

    def _check(self) -> None:
        for tunnel in list(self._tunnels):
            if not tunnel.allowed() or (not tunnel.joined and clock.steady() > tunnel.join_by):
                tunnel.abort()
        self._timer = asyncio.get_running_loop().call_later(_CHECK_S, self._check) if self._tunnels else None

    def close(self) -> None:
        for tunnel in list(self._tunnels):
            tunnel.abort()
