"""Serves the API on Unix sockets and over TLS. Other users' slow or huge requests are cut off."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dibs.model import limits
from dibs.model.access.tokens import join_address
from dibs.model.errors import InvalidError
from dibs.model.protocol import tunnel_frames
from dibs.server.api import local_users
from dibs.server.tunnels.relay import TunnelRelay

_SHUTDOWN_GRACE_S = 2
_UNIX_IDLE_S, _TCP_IDLE_S = 3600, 120


class _UpgradingProtocol(HttpToolsProtocol):
    """An HTTP connection that is handed to the relay if it asks to become one end of a tunnel.

    This takes the place of uvicorn's upgrade to a WebSocket. No web page can send such a request.
    """

    tunnels: TunnelRelay | None = None

    def _should_upgrade(self) -> bool:
        return (
            self.tunnels is not None
            and self.cycle is None
            and self.url == tunnel_frames.PATH.encode()
            and self._get_upgrade() == tunnel_frames.UPGRADE.encode()
        )

    def handle_websocket_upgrade(self) -> None:
        assert self.tunnels
        self.connections.discard(self)
        self.tunnels.attach(dict(self.headers).get(b"dibs-ticket", b"").decode("latin-1"), self.transport)


class _TimeoutProtocol(_UpgradingProtocol):
    """An HTTP connection that is aborted if a request is too large or arrives too slowly.

    A request has `limits.REQUEST_S` seconds to arrive, and each piece of its body extends that deadline.
    """

    _timer: asyncio.TimerHandle | None = None
    _header_bytes: int | None = 0
    _deadline = 0.0
    _body_bytes = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.timeout_keep_alive = _TCP_IDLE_S
        self._start_timer()

    def _start_timer(self) -> None:
        if self._timer is None:
            self._deadline = self.loop.time() + limits.REQUEST_S
            self._timer = self.loop.call_at(self._deadline, self._check_deadline)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _check_deadline(self) -> None:
        if self.loop.time() < self._deadline - 0.01:
            self._timer = self.loop.call_at(self._deadline, self._check_deadline)
        else:
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        self._start_timer()
        super().data_received(data)
        if self._timer and self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > limits.HEADER_BYTES:
                self.transport.abort()

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > limits.HEADER_BYTES:
            raise ValueError("the headers are too large")  # The parser turns this into a 400.
        self._header_bytes = None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._deadline += len(body) / limits.SLOWEST_BYTES_PER_S
        self._body_bytes += len(body)
        # The API refuses a large body itself, but only on routes that read the body. Uploads of files are
        # limited by the file store instead.
        if self._body_bytes > 2 * limits.REQUEST_BYTES and not self.url.startswith(b"/v1/files/"):
            self.transport.abort()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = self._body_bytes = 0
        self._stop_timer()
        super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)


class _LocalUserProtocol(_TimeoutProtocol):
    """A connection on the socket of `--local-users`. Each of its requests carries the caller in its state."""

    def connection_made(self, transport: Any) -> None:
        # The key is set first, so that a failure here cannot make a request look like the owner's.
        self.app_state = {local_users.STATE_KEY: None}
        super().connection_made(transport)
        self.app_state[local_users.STATE_KEY] = local_users.LocalCaller(transport.get_extra_info("socket"))


class Http(uvicorn.Server):
    """A uvicorn server that starts with no sockets. `listen` adds each socket when it is ready."""

    def __init__(self, app: Any, tunnels: TunnelRelay | None = None) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=_UNIX_IDLE_S,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE_S + 1,
        )
        super().__init__(config)
        self._up = asyncio.Event()
        self._tunnels = tunnels

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals alone. `ServerLifecycle` handles them, because it must end the streams first."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._up.set()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stops, and disconnects stalled clients, for each of which uvicorn would log a traceback."""

        def disconnect_all() -> None:
            for connection in list(self.server_state.connections):
                connection.transport.abort()

        timer = asyncio.get_running_loop().call_later(_SHUTDOWN_GRACE_S, disconnect_all)
        await super().shutdown(sockets)
        timer.cancel()

    async def listen(
        self, listener: socket.socket, tls: ssl.SSLContext | None = None, for_local_users: bool = False
    ) -> None:
        await self._up.wait()
        kind = _LocalUserProtocol if for_local_users else _TimeoutProtocol if tls else _UpgradingProtocol

        def accept() -> _UpgradingProtocol:
            protocol = kind(self.config, self.server_state, {})
            protocol.tunnels = self._tunnels
            return protocol

        server = await asyncio.get_running_loop().create_server(
            accept,
            sock=listener,
            ssl=tls,
            backlog=self.config.backlog,
            ssl_handshake_timeout=limits.REQUEST_S if tls else None,
        )
        self.servers.append(server)


def bind(host: str, *ports: int) -> socket.socket:
    """Listens on the first of the ports that is free."""
    for port in ports:
        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            return socket.create_server(address[:2], family=family, backlog=2048)
        except (OSError, OverflowError, UnicodeError) as error:
            cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
    raise InvalidError(f"cannot listen on {join_address(host, port)}: {cause}")
