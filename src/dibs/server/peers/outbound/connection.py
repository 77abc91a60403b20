"""The coordinator's connection to one peer: its NATS for messages, and its API for files."""

import asyncio
import logging
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Protocol, TypeVar

from msgspec import Raw, ValidationError, convert, msgpack

from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.leader_discovery import Remote, trusting
from dibs.link import nats
from dibs.model import errors, limits
from dibs.model.access.roles import Role, Server
from dibs.model.access.tokens import token_id
from dibs.model.errors import DibsError, InvalidError, NotAllowedError, UnreachableError
from dibs.model.multi_site import Peer
from dibs.model.protocol import peer_messages
from dibs.model.protocol.peer_messages import Asked, PeerReply, PeerRequest, Refusal, Told
from dibs.model.text.escaping import printable, quote_short
from dibs.system import clock
from dibs.system.home import Home

log = logging.getLogger(__name__)

T = TypeVar("T")

ANSWER_S = 2.0
_RESEND_S = 0.6
_DIAL_BACK_S, _LEAVE_S = 45.0, 3.0
_MIN_PAUSE_S, _MAX_PAUSE_S = 0.2, 10.0


class RevokedError(NotAllowedError):
    """The peer has answered that it does not know this site's token."""


class PeerEventListener(Protocol):
    def on_message(self, told: Told) -> None:
        """Receives a message that is not the answer to an `ask`."""

    def on_revoked(self) -> None: ...


class PeerConnection:
    """Keeps a connection to a peer open, sends it requests, and matches its replies."""

    def __init__(self, home: Home, peer: Peer) -> None:
        self.name = peer.name
        self._home = home
        self.remote = Remote(home, peer.token)
        self.api = Connection(home, remote=self.remote)
        self.trouble: str | None = None
        self.revoked = False
        self.heard_at: int | None = None
        self.skew_ms = 0
        """How far the peer's clock is ahead of ours, beyond what the delay of a message could explain."""
        self._id = token_id(self.remote.ticket.secret)
        self._bus = nats.Bus[PeerReply](PeerReply, self._on_reply, limits.PEER_REPLY_BYTES)
        self._servers: list[str] = []
        self._pending: dict[int, tuple[PeerRequest, asyncio.Future[PeerReply]]] = {}
        self._wanted = asyncio.Event()

    async def check_role(self) -> None:
        known = await in_thread(lambda: self.api.call(requests.whoami().with_timeout(10)))
        if known["role"] != Role.PEER:
            raise InvalidError(
                f"that token is for a {quote_short(known['role'])}, not a peer",
                "the other site makes one with dibs token create --role peer",
            )

    async def answer_invitation(self, token: str) -> None:
        """Gives the peer a token of this site's, and waits until the peer has connected with it."""
        await self._call(requests.answer_invitation(token), _DIAL_BACK_S)

    async def leave(self) -> None:
        """Has the peer revoke this site's token, unless it has done so already."""
        with suppress(NotAllowedError):
            await self._call(requests.leave_peer(), _LEAVE_S)

    async def _call(self, request: requests.ApiRequest[T], within_s: float) -> None:
        def call() -> None:
            with closing(Connection(self._home, remote=self.remote)) as api:
                api.call(request.with_timeout(within_s))

        try:
            await asyncio.wait_for(in_thread(call), within_s)
        except (TimeoutError, ValueError):
            raise UnreachableError(f"{self.name} does not answer") from None
        except DibsError as error:
            raise type(error)(printable(error.message[:1000])) from None

    async def flush(self) -> None:
        await self._bus.flush()

    async def find_servers(self) -> None:
        self._servers = await in_thread(self._find_servers)

    def _find_servers(self) -> list[str]:
        self.remote.leader()
        try:
            servers = convert(self.api.call(requests.server_addresses().with_timeout(10)), list[Server])
        except NotAllowedError as error:
            raise RevokedError(error.message, error.hint) from None
        except (ValidationError, ValueError):
            raise UnreachableError("its list of servers is malformed") from None
        finally:
            self.api.close()
        if not (addresses := [server.nats for server in servers if server.nats]):
            raise InvalidError("that site does not run NATS", "its server has to be started with --fleet")
        return addresses

    async def run(self, listener: PeerEventListener) -> None:
        """Connects and reconnects to the peer's NATS, until cancelled."""
        self._listener, pause_s = listener, _MIN_PAUSE_S
        while True:
            try:
                if not await self._connect_to_any():
                    await self.find_servers()
                    if not await self._connect_to_any():
                        raise UnreachableError("its NATS server does not answer")
                pause_s = _MIN_PAUSE_S
            except DibsError as error:
                if self.trouble != (trouble := printable(error.message[:500])):
                    log.warning("the peer %s: %s", self.name, trouble)
                    if isinstance(error, RevokedError):
                        listener.on_revoked()
                self.revoked = isinstance(error, RevokedError)
                self.trouble, pause_s = trouble, min(2 * pause_s, _MAX_PAUSE_S)
            self._wanted.clear()
            await asyncio.sleep(_MIN_PAUSE_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wanted.wait(), pause_s - _MIN_PAUSE_S)

    async def _connect_to_any(self) -> bool:
        """Tries each known NATS server. Returns True when a connection was made and has since been lost."""
        for address in self._servers:
            with suppress(ConnectionError, ValueError):
                tls = trusting(self.remote.certificate())
                subjects = [nats.PEER_DOWN + self._id]
                await self._bus.run(address, self.remote.ticket.secret, tls, subjects, self._connected)
                self._servers = self._servers[1:] + self._servers[:1]
                return True
        return False

    def _connected(self) -> None:
        self.trouble = None
        for request, _ in self._pending.values():
            self._bus.publish(nats.PEER_UP + self._id, request)

    def _on_reply(self, subject: str, reply: PeerReply) -> None:
        self.heard_at = clock.now()
        if reply.id not in self._pending:
            self._listener.on_message(reply.told)
        elif not (future := self._pending[reply.id][1]).done():
            future.set_result(reply)

    def tell(self, message: Asked) -> None:
        """Sends a message without waiting. Any reply goes to the listener that was passed to `run`."""
        self._send(PeerRequest(peer_messages.PROTOCOL, 0, Raw(msgpack.encode(message))))

    def _send(self, request: PeerRequest) -> None:
        self._wanted.set()
        self._bus.publish(nats.PEER_UP + self._id, request)

    async def ask(self, message: Asked, kind: type[T], within_s: float = ANSWER_S) -> T:
        """Sends a request, repeating it until the peer replies, and returns the reply.

        Raises UnreachableError if no reply comes in time. If the peer refuses, raises the peer's error.
        """
        request = PeerRequest(peer_messages.PROTOCOL, secrets.randbits(59) + 1, Raw(msgpack.encode(message)))
        future, began = asyncio.Future[PeerReply](), clock.now()
        self._pending[request.id] = request, future
        try:
            async with asyncio.timeout(within_s):
                while not future.done():
                    self._send(request)
                    await asyncio.wait([future], timeout=_RESEND_S)
        except TimeoutError:
            if len(self._servers) > 1:
                self._bus.hang_up()  # This NATS server may have been cut off from the leader's.
            cause = f": {self.trouble}" if self.trouble else f" within {within_s:g} s"
            raise UnreachableError(f"{self.name} does not answer{cause}") from None
        finally:
            del self._pending[request.id]
        reply = future.result()
        self.skew_ms = clock.offset_ms(reply.now, began)
        if isinstance(told := reply.told, Refusal):
            error = errors.from_json({"code": told.code})
            raise type(error)(
                f"at {self.name}, {printable(told.message)}", told.hint and printable(told.hint)
            )
        if not isinstance(told, kind):
            raise UnreachableError(f"{self.name} sent an unexpected kind of reply")
        return told


async def in_thread(function: Callable[[], T]) -> T:
    """Runs a function in its own thread, so a hanging peer blocks neither the shared pool nor a stop."""
    future: Future[T] = Future()

    def call() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(future)
