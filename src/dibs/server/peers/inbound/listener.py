"""Answers the peers that connect to this site's NATS."""

import asyncio
import logging
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count

from msgspec import DecodeError, msgpack

from dibs.link import nats
from dibs.model import limits
from dibs.model.access.roles import Role
from dibs.model.errors import DibsError, InvalidError, NotAllowedError, StoreError, UnreachableError
from dibs.model.protocol import peer_messages
from dibs.model.protocol.peer_messages import Asked, PeerReply, PeerRequest, Refusal, Told, Version
from dibs.model.text.escaping import printable
from dibs.server.engine.watchers import TIMELINE
from dibs.server.peers import introductions
from dibs.server.peers.inbound.bookings import PeerBookings, Rights
from dibs.server.peers.inbound.calendar_feed import Publisher
from dibs.server.peers.inbound.jobs import PeerJobs
from dibs.server.process.state import LeaderServices, ServerProcess
from dibs.system import background, clock

log = logging.getLogger(__name__)

_WATCH_TTL_MS = 5000
"""Calendar changes are sent for this long after a peer last asked for them."""
_DEBOUNCE_S, _RECONNECT_S = 0.1, 0.1
_MAX_REQUESTS_PER_PEER = 256
_decode = msgpack.Decoder(Asked).decode


class PeerListener:
    """Receives peers' requests, checks their tokens, replies, and streams calendar changes to them."""

    def __init__(self, process: ServerProcess, leader: LeaderServices) -> None:
        self._process = process
        self._leader = leader
        self._commit_loop = leader.commit_loop
        self._bus = nats.Bus[PeerRequest](PeerRequest, self._on_request, limits.PEER_REQUEST_BYTES)
        self._counter = count(1)
        self._publishers: dict[str, Publisher] = {}
        self._streams: dict[str, tuple[int, Version]] = {}
        """For each watching peer's token: until when it gets changes, and the last version that it got."""
        self._streaming = asyncio.Event()
        self._answering: dict[str, set[asyncio.Task[None]]] = {}

    async def run(self, addresses: Callable[[], Sequence[str]], secret: bytes, tls: ssl.SSLContext) -> None:
        """Stays connected to NATS and answers peers, until cancelled."""
        streaming = background.keep_running("sending calendars to peers", self._stream)
        try:
            while True:
                for address in addresses():
                    with suppress(ConnectionError):
                        await self._bus.run(address, secret, tls, [nats.PEER_UP + "*"], lambda: None)
                        break
                await asyncio.sleep(_RECONNECT_S)
        finally:
            for task in (streaming, *(task for tasks in self._answering.values() for task in tasks)):
                task.cancel()

    def _rights(self, token_id: str) -> Rights | None:
        token = self._process.token_cache.tokens.get(token_id)
        return (
            Rights.of(token)
            if token and token.role is Role.PEER and self._process.token_cache.holds(token)
            else None
        )

    def _on_request(self, subject: str, request: PeerRequest) -> None:
        tasks = self._answering.setdefault(token_id := subject.removeprefix(nats.PEER_UP), set())
        if (
            len(tasks) < _MAX_REQUESTS_PER_PEER and self._leader.valid()
        ):  # The peer repeats a request that is dropped.
            tasks.add(task := background.start("answering a peer", self._answer(token_id, request)))
            task.add_done_callback(tasks.discard)

    def _reply(self, token_id: str, request_id: int, reply: Told) -> None:
        self._bus.publish(nats.PEER_DOWN + token_id, PeerReply(request_id, clock.now(), reply))

    async def _answer(self, token_id: str, request: PeerRequest) -> None:
        try:
            if (rights := self._rights(token_id)) is None:
                raise NotAllowedError("its token has expired, or been revoked")
            reply = await self._handle(rights, _decode_request(request))
        except (UnreachableError, StoreError):
            return
        except DibsError as error:
            log.warning("refused a message of the peer %s: %s", token_id, printable(error.message[:500]))
            reply = Refusal(error.code, error.message[:1000], error.hint and error.hint[:1000])
        if reply:
            self._reply(token_id, request.id, reply)

    async def _handle(self, rights: Rights, message: Asked) -> Told | None:
        commit_loop, token = self._commit_loop, rights.token
        if token not in self._publishers:
            self._publishers[token] = Publisher(commit_loop, rights, self._counter)
        publisher, jobs = (
            self._publishers[token],
            PeerJobs(commit_loop, self._leader.files, self._leader.replicator, rights),
        )
        match message:
            case peer_messages.WatchCalendar():
                calendar = publisher.calendar(message.since)
                if message.stay:
                    if token not in self._streams:
                        log.info("the peer %s is watching the calendar", token)
                    self._streams[token] = clock.steady() + _WATCH_TTL_MS, calendar.version
                    self._streaming.set()
                return calendar
            case peer_messages.UnwatchCalendar():
                self._stop_stream(token)
                return None
            case peer_messages.Ping():
                return await self._pong(token, message)
            case peer_messages.Steps():
                return await commit_loop.transact(lambda: self._take_steps(token, message))
            case peer_messages.ListOffers():
                return publisher.offers(message.needs, clock.now())
            case peer_messages.ListLeases():
                return publisher.leases()
            case peer_messages.RunAttempt():
                return await jobs.run(message)
            case peer_messages.ReadOutput():
                return await jobs.output(message)

    async def _pong(self, token_id: str, ping: peer_messages.Ping) -> peer_messages.Pong:
        token = self._process.token_cache.tokens.get(token_id)
        return peer_messages.Pong(
            self._process.name,
            self._commit_loop.settings.introduce_as,
            await introductions.willing_peers(self._leader) if ping.introduce else None,
            invited=bool(token and token.invited),
        )

    def _take_steps(self, token: str, message: peer_messages.Steps) -> peer_messages.Standings:
        if (rights := self._rights(token)) is None:
            raise NotAllowedError("its token has been revoked")
        bookings = PeerBookings(self._commit_loop, rights)
        return peer_messages.Standings([bookings.take(step) for step in message.steps])

    def _stop_stream(self, token: str) -> None:
        if self._streams.pop(token, None):
            log.info("the peer %s has stopped watching the calendar", token)

    async def _stream(self) -> None:
        while await self._streaming.wait():
            with self._commit_loop.watchers.watch([TIMELINE]) as watch:
                while self._streams:
                    await watch.changes(1.0)
                    with suppress(StoreError):
                        self._send_changes()
                    await asyncio.sleep(_DEBOUNCE_S)
            self._streaming.clear()

    def _send_changes(self) -> None:
        for token, (until, sent) in list(self._streams.items()):
            if until < clock.steady() or not self._rights(token):
                self._stop_stream(token)
            elif (changes := self._publishers[token].calendar(sent)).version != sent:
                self._streams[token] = until, changes.version
                self._reply(token, 0, changes)


def _decode_request(request: PeerRequest) -> Asked:
    if request.protocol != peer_messages.PROTOCOL:
        raise InvalidError(
            f"the coordinator speaks protocol {request.protocol}, and the owner {peer_messages.PROTOCOL}",
            "upgrade dibs at the site that has the lower number",
        )
    try:
        message: Asked = _decode(request.asked)
    except (DecodeError, RecursionError, UnicodeError) as error:
        raise InvalidError(f"it is malformed: {error}") from None
    return message
