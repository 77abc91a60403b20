"""Brings a server up, has it lead or stand by, and takes it down again."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Coroutine
from contextlib import AsyncExitStack, closing, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from dibs.config.settings import Settings
from dibs.link import unix
from dibs.model.access.roles import Server, Token
from dibs.model.errors import DibsError, InvalidError, StoreError
from dibs.model.jobs.trace_context import ENDPOINT_VARIABLES
from dibs.server.api import app
from dibs.server.api.listener import Http
from dibs.server.process import bootstrap, nats_server, supervisor
from dibs.server.process.election import LeaderElection
from dibs.server.process.leader import Leader
from dibs.server.process.nats_server import NatsServer
from dibs.server.process.state import ServerProcess
from dibs.store.db.connect import open_database
from dibs.system import daemon
from dibs.system.home import Home

log = logging.getLogger(__name__)

_START_S = 30


class ServerLifecycle:
    def __init__(self, home: Home, settings: Settings) -> None:
        self._node = node = ServerProcess(home, settings)
        if settings.otlp_endpoint or any(map(os.environ.get, ENDPOINT_VARIABLES)):
            from dibs.server.monitoring import trace_setup

            node.settings, node.tracing_trouble = trace_setup.configured(settings)
        self._stack = AsyncExitStack()
        self._broker: NatsServer | None = None

    async def run(
        self, visible_devices: str | None, invite: bool, cancel_first: bool, ready: daemon.Ready
    ) -> None:
        node, home = self._node, self._node.home
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, node.stopping.set)
        if node.settings.fleet:
            nats_server.program()
        with (
            closing(open_database(node.location)) as store,
            store.errors(f"cannot use the store {store.name}"),
        ):
            founded = bootstrap.found(node, store, invite)
        async with self._stack:
            await self._start_broker(founded)
            leader = Leader(node, founded, self._broker, cancel_first)
            await self._take_part(leader)
            await supervisor.stop_old_worker(home)
            if not node.settings.no_worker:
                setup = replace(founded.setup, visible_devices=visible_devices)
                self._background(
                    supervisor.supervise("the worker", partial(supervisor.start_worker, home, setup))
                )
            await asyncio.sleep(0)  # The worker starts up while the routes are built.
            http = self._start_http()
            if founded.listener:
                await http.listen(founded.listener, founded.tls)
            if node.term and self._broker:
                await _in_time(node.term.links.nats_up, "NATS", home)
            if node.term and not node.settings.no_worker:
                await _in_time(leader.worker_joined, "the built-in worker", home)
            self._stack.callback(unix.remove, home.api_socket)
            await http.listen(unix.listen(home.api_socket))
            gc.freeze()
            ready({"say": founded.join_token and f"dibs worker start --join {founded.join_token}"})
            log.info("serving %s", node.record.api if node.record else home.api_socket)
            await node.stopping.wait()
        log.info("stopped")

    def _background(self, work: Coroutine[Any, Any, None]) -> None:
        """It runs until the server stops, and the server stops if it ends."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._node.stopping.set())

        async def end() -> None:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

        self._stack.push_async_callback(end)

    async def _start_broker(self, founded: bootstrap.Bootstrap) -> None:
        if founded.nats:
            self._broker = NatsServer(self._node, founded.nats, founded.cluster, founded.nats_secret)
            self._background(self._broker.run())
            await _in_time(self._broker.ready, "nats-server", self._node.home)
        elif old := nats_server.left_running(self._node.home):
            await supervisor.end(old[0])

    def _start_http(self) -> Http:
        http = Http(app.create(self._node))
        serving = asyncio.create_task(http.serve())
        serving.add_done_callback(lambda _: self._node.stopping.set())

        async def end() -> None:
            if self._node.term:
                self._node.term.site.watchers.close()
            http.should_exit = True
            await serving

        self._stack.push_async_callback(end)
        return http

    async def _take_part(self, leader: Leader) -> None:
        """Returns once this server leads or stands by."""
        node = self._node
        if not node.settings.store:
            await self._stack.enter_async_context(leader.term(None, lambda: True, node.stopping.set))
            return
        council, settled = LeaderElection(node.settings.store, node.id, self._on_roster), asyncio.Event()
        council.start()
        self._stack.push_async_callback(council.stop)
        self._background(_follow(council, leader, settled))
        await settled.wait()
        if not node.term and not node.settings.fleet and any(server.nats for server in node.servers):
            raise InvalidError(
                "this site has a fleet, so a standby needs one too", "add --listen and --fleet"
            )

    def _on_roster(self, tokens: list[Token], servers: list[Server]) -> None:
        node = self._node
        node.servers = servers
        with suppress(StoreError):
            # A leader reads them again, since it may have revoked one in the meantime.
            node.keyring.replace(node.term.site.store.roster.tokens() if node.term else tokens)
        if node.term and servers != node.term.site.sessions.servers:
            node.term.links.announce(servers)


async def _follow(council: LeaderElection, leader: Leader, settled: asyncio.Event) -> None:
    """Leads whenever this server holds the lease."""
    try:
        while True:
            await council.changed.wait()
            council.changed.clear()
            if (epoch := council.epoch) is not None:
                try:
                    async with leader.term(
                        epoch, partial(council.holds, epoch), partial(council.give_up, epoch)
                    ):
                        settled.set()
                        while council.epoch == epoch:
                            council.changed.clear()
                            await council.changed.wait()
                except StoreError as error:
                    log.error("%s", error)
                    council.give_up(epoch)
            log.info("standing by")
            settled.set()
    finally:
        settled.set()


async def _in_time(event: asyncio.Event, what: str, home: Home) -> None:
    try:
        await asyncio.wait_for(event.wait(), _START_S)
    except TimeoutError:
        raise DibsError(f"{what} did not start", f"see the logs in {home.path}") from None
