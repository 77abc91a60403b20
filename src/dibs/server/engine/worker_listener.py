"""Receives workers' packets from the Unix socket and from NATS, and passes each to the part that wants it."""

import asyncio
import logging
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress

from dibs.link.channel import Channel
from dibs.model.access.roles import Server
from dibs.model.errors import StoreError
from dibs.model.protocol.packets import Answer, FromWorker, Lead, LogsGrew
from dibs.model.protocol.samples import Samples
from dibs.server.api.token_cache import TokenCache
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.worker_links import WorkerLinks, WorkerQuestions
from dibs.server.logs.replication import LogReplicator
from dibs.server.stats.recorder import UseRecorder
from dibs.system import clock

log = logging.getLogger(__name__)

_RECONNECT_S = 0.1


class WorkerListener:
    """Opens the `WorkerLinks`. The link that a packet came by, not the packet, says which worker sent it."""

    def __init__(
        self,
        links: WorkerLinks,
        token_cache: TokenCache,
        commit_loop: CommitLoop,
        questions: WorkerQuestions,
        replicator: LogReplicator,
        recorder: UseRecorder,
    ) -> None:
        self._links = links
        self._token_cache = token_cache
        self._commit_loop = commit_loop
        self._questions = questions
        self._replicator = replicator
        self._recorder = recorder
        self.nats_up = asyncio.Event()

    def accept(self) -> Channel[FromWorker]:
        """Accepts a connection to the worker socket. The newest one counts as the built-in worker's."""
        links = self._links

        def received(packet: FromWorker) -> None:
            if links.channel is channel:
                self._route(links.built_in, packet)

        def closed() -> None:
            if links.channel is channel:
                links.channel = None
                self._commit_loop.disconnected(links.built_in)

        self.close()
        channel = links.channel = Channel[FromWorker](FromWorker, received, closed)
        return channel

    def close(self) -> None:
        if self._links.channel:
            self._links.channel.close()

    async def use_nats(
        self, addresses: Callable[[], Sequence[str]], secret: bytes, tls: ssl.SSLContext
    ) -> None:
        """Stays connected to the first NATS server that answers, until it is cancelled."""
        from dibs.link import nats

        outages = self._commit_loop.outages

        def received(subject: str, packet: FromWorker) -> None:
            outages.note_link(clock.steady())
            token = self._token_cache.tokens.get(subject.removeprefix(nats.UP))
            if token and token.worker:
                self._route(token.worker, packet)

        def connected() -> None:
            outages.note_link(clock.steady())
            self.nats_up.set()
            self.announce(self._commit_loop.gateway.sessions.servers)

        async def echo() -> None:
            """Sends packets to this server itself. If even these stop, NATS is at fault, not a worker."""
            while True:
                await asyncio.sleep(outages.pulse_ms / 1000)
                bus.publish(f"{nats.UP}echo", LogsGrew([]))

        bus = self._links.bus = nats.Bus[FromWorker](FromWorker, received)
        outages.note_link(0)
        echoing = asyncio.create_task(echo())
        try:
            while True:
                for address in addresses():
                    with suppress(ConnectionError):
                        await bus.run(address, secret, tls, [nats.UP + "*"], connected)
                        log.warning("lost the connection to NATS at %s", address)
                        break
                await asyncio.sleep(_RECONNECT_S)
        finally:
            echoing.cancel()

    def announce(self, servers: list[Server]) -> None:
        """Broadcasts to the workers that this server is the leader, with the list of the site's servers."""
        self._commit_loop.gateway.sessions.servers = servers
        if self._links.bus:
            self._links.bus.broadcast(Lead(self._commit_loop.store.epoch, servers))

    def _route(self, worker: str, packet: FromWorker) -> None:
        if isinstance(packet, LogsGrew):
            self._replicator.want(worker, packet.keys)
        elif isinstance(packet, Samples):
            with suppress(StoreError):  # The commit loop deals with a lost database, and samples are spare.
                self._recorder.receive(worker, packet)
        elif isinstance(packet, Answer):
            self._questions.on_answer(worker, packet)
        else:
            self._commit_loop.receive(worker, packet)
