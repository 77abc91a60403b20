"""One term of leading the site: from taking the store over until the server stops or is deposed."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial

from dibs.core.events import Joined
from dibs.link import unix
from dibs.server.engine import selector as selecting
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.selector import Selector
from dibs.server.engine.sessions import WorkerEvent
from dibs.server.engine.worker_links import Links
from dibs.server.files import store as files
from dibs.server.files.result_cache import ResultCache
from dibs.server.files.store import FileStore
from dibs.server.fleet.autoscaler import borrow
from dibs.server.logs.replication import LogReplicator
from dibs.server.peers.outbound.registry import Peers
from dibs.server.process import housekeeping
from dibs.server.process.bootstrap import Bootstrap
from dibs.server.process.nats_server import NatsServer
from dibs.server.process.state import LeaderServices, ServerProcess
from dibs.store.db import election
from dibs.store.db.connect import open_database
from dibs.store.store import Store
from dibs.system import background, clock

log = logging.getLogger(__name__)


class _LoopTimers:
    now, steady = staticmethod(clock.now), staticmethod(clock.steady)

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    def later(self, delay_ms: int, callback: Callable[[], None]) -> Callable[[], None]:
        if delay_ms:
            return self._loop.call_later(delay_ms / 1000, callback).cancel
        return self._loop.call_soon(callback).cancel


class Leader:
    def __init__(
        self, node: ServerProcess, founding: Bootstrap, broker: NatsServer | None, cancel_first: bool
    ) -> None:
        self._node = node
        self._founding = founding
        self._broker = broker
        self._cancel_first = cancel_first
        self._blobs = files.backend(node.home, node.settings.file_store)
        if node.settings.policy.selector:
            selecting.check_installed(node.settings.policy.selector)
        self.worker_joined = asyncio.Event()

    @asynccontextmanager
    async def term(
        self, epoch: int | None, valid: Callable[[], bool], on_fatal: Callable[[], None]
    ) -> AsyncIterator[LeaderServices]:
        """The epoch is that of an election, if there was one."""
        node = self._node
        with ExitStack() as stack:
            connection = open_database(node.location)
            stack.callback(connection.close)
            if epoch:
                election.depose(connection, epoch)
            # An epoch is never less than the time, so that a site restored from a backup has a newer one too.
            store = Store(connection, epoch or clock.now() // 1000, elected=epoch is not None)
            node.keyring.replace(store.roster.tokens())
            site = CommitLoop(store, node.settings, timers := _LoopTimers(), on_fatal)
            site.name, site.built_in, site.sessions.servers = node.name, node.worker, node.servers
            if node.settings.webhook_hosts or node.settings.otlp_endpoint or store.outbox.has_webhooks():
                from dibs.server.monitoring.outbox import OutboxWriter

                stack.callback(OutboxWriter(node, site).close)
            links = Links(site, node.keyring)
            selector = Selector(site, name) if (name := node.settings.policy.selector) else None
            copies, stored = LogReplicator(node.home, site, links), FileStore(site, self._blobs)
            peers = Peers(node.home, site, timers, stored, copies)
            stack.callback(peers.close)
            links.ask_annex = peers.read_log
            term = LeaderServices(site, links, copies, stored, selector, peers, valid)
            try:
                if self._cancel_first:
                    await site.cancel_everything()
                    self._cancel_first = False
                await self._connect(term, stack)
                node.term = term
                log.info("leading, in epoch %d", store.epoch)
                yield term
            finally:
                site.watchers.close()
                node.term = None
                await site.close()

    async def _connect(self, term: LeaderServices, stack: ExitStack) -> None:
        node, links = self._node, term.links

        def heard(event: WorkerEvent) -> None:
            term.copies.notice(event)
            term.files.notice(event)
            if isinstance(event, Joined) and event.machine.name == node.worker:
                self.worker_joined.set()

        term.site.on_heard, links.on_grew = heard, term.copies.want
        stack.callback(term.copies.close)
        stack.callback(links.close)
        stack.callback(unix.remove, node.home.worker_socket)
        listener = unix.listen(node.home.worker_socket)
        stack.callback(
            (await asyncio.get_running_loop().create_unix_server(links.accept, sock=listener)).close
        )

        def keep_running(what: str, work: Callable[[], Awaitable[object]]) -> None:
            stack.callback(background.keep_running(what, work).cancel)

        keep_running("sweeping", partial(housekeeping.keep_sweeping, term))
        keep_running("looking for earlier results", ResultCache(term.site, term.files).run)
        keep_running("borrowing", partial(borrow, node, term))
        if term.selector:
            keep_running("the selector", term.selector.run)
        if broker := self._broker:
            from dibs.client.http.leader_discovery import trusting
            from dibs.server.peers.inbound.listener import PeerListener

            def addresses() -> list[str]:
                return [broker.address, *(one.nats for one in node.servers if one.nats and one.id != node.id)]

            tls = trusting(self._founding.certificate)
            for serve in (links.use_nats, PeerListener(node, term).run):
                keep_running("serving on NATS", partial(serve, addresses, self._founding.nats_secret, tls))
