"""Carries packets between the site and its workers: the built-in one on its socket, and the rest on NATS."""

import asyncio
import logging
import secrets
import ssl
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from dibs.link.channel import Channel
from dibs.model.access.roles import Server
from dibs.model.protocol.packets import (
    Answer,
    Forget,
    FromServer,
    FromWorker,
    Lead,
    ListKept,
    LogsGrew,
    Probe,
    Question,
    ReadLog,
)
from dibs.model.records import AttemptKey, is_proxy
from dibs.server.api.token_cache import TokenCache
from dibs.server.engine.commit_loop import CommitLoop
from dibs.system import clock

if TYPE_CHECKING:
    from dibs.link.nats import Bus

log = logging.getLogger(__name__)

_ANSWER_S = 5.0
_AGAIN_S = 0.1


class Links:
    def __init__(self, commit_loop: CommitLoop, token_cache: TokenCache) -> None:
        self._commit_loop = commit_loop
        self._token_cache = token_cache
        self._channel: Channel[FromWorker] | None = None
        self._bus: Bus[FromWorker] | None = None
        self._asked: dict[tuple[str, int], asyncio.Future[Answer]] = {}
        self.on_grew: Callable[[str, list[AttemptKey]], None] = lambda worker, keys: None
        self.ask_proxy: Callable[[ReadLog], Awaitable[Answer | None]] | None = None
        self.nats_up = asyncio.Event()
        commit_loop.transmit = self._transmit

    def accept(self) -> Channel[FromWorker]:
        """For a connection to the socket in the home. The latest one is the built-in worker's."""
        name = self._commit_loop.built_in or ""

        def heard(packet: FromWorker) -> None:
            if self._channel is channel:
                self._heard(name, packet)

        def closed() -> None:
            if self._channel is channel:
                self._channel = None
                self._commit_loop.disconnected(name)

        self.close()
        channel = self._channel = Channel[FromWorker](FromWorker, heard, closed)
        return channel

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    async def use_nats(
        self, addresses: Callable[[], Sequence[str]], secret: bytes, tls: ssl.SSLContext
    ) -> None:
        """Runs until cancelled."""
        from dibs.link import nats

        def heard(subject: str, packet: FromWorker) -> None:
            self._commit_loop.link_heard_at = clock.steady()
            token = self._token_cache.tokens.get(subject.removeprefix(nats.UP))
            if token and token.worker:
                self._heard(token.worker, packet)

        def up() -> None:
            self._commit_loop.link_heard_at = clock.steady()
            self.nats_up.set()
            self.announce(self._commit_loop.sessions.servers)

        async def echo(bus: nats.Bus[FromWorker]) -> None:
            """Silent workers cannot be told from a NATS server that is frozen, unless something comes."""
            while True:
                await asyncio.sleep(self._commit_loop.pulse_ms / 1000)
                bus.publish(f"{nats.UP}echo", LogsGrew([]))

        self._bus, self._commit_loop.link_heard_at = nats.Bus(FromWorker, heard), 0
        echoing = asyncio.create_task(echo(self._bus))
        try:
            while True:
                for address in addresses():
                    with suppress(ConnectionError):
                        await self._bus.run(address, secret, tls, [nats.UP + "*"], up)
                        log.warning("lost NATS at %s", address)
                        break
                await asyncio.sleep(_AGAIN_S)
        finally:
            echoing.cancel()

    def announce(self, servers: list[Server]) -> None:
        self._commit_loop.sessions.servers = servers
        if self._bus:
            self._bus.broadcast(Lead(self._commit_loop.store.epoch, servers))

    def _transmit(self, worker: str, packet: FromServer) -> None:
        if self._channel and worker == self._commit_loop.built_in:
            self._channel.send([packet])
        elif self._bus and (token := self._token_cache.workers.get(worker)):
            self._bus.send_to_worker(token.id, packet)

    def _heard(self, worker: str, packet: FromWorker) -> None:
        if isinstance(packet, LogsGrew):
            self.on_grew(worker, packet.keys)
        elif not isinstance(packet, Answer):
            self._commit_loop.receive(worker, packet)
        elif (future := self._asked.get((worker, packet.id))) and not future.done():
            future.set_result(packet)

    async def ask(self, worker: str, about: ReadLog | ListKept | Forget | Probe) -> Answer | None:
        """None if the worker is away, or does not answer in time."""
        if is_proxy(worker) and isinstance(about, ReadLog) and self.ask_proxy:
            return await self.ask_proxy(about)
        if worker not in self._commit_loop.sessions.open:
            return None
        question = Question(secrets.randbits(62), about)
        future = self._asked[worker, question.id] = asyncio.Future[Answer]()
        self._transmit(worker, question)
        try:
            return await asyncio.wait_for(future, _ANSWER_S)
        except TimeoutError:
            return None
        finally:
            del self._asked[worker, question.id]
