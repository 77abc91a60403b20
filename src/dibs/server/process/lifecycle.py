"""Starts a server, runs it as the leader or a standby, and shuts it down."""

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

from dibs.config.keys import Table
from dibs.config.load import LastStart
from dibs.config.settings import Settings
from dibs.link import announce, unix
from dibs.model.access.roles import Server, Token
from dibs.model.errors import DibsError, InvalidError, StoreAwayError, StoreError
from dibs.model.monitoring.trace_context import ENDPOINT_VARIABLES
from dibs.server.api import app
from dibs.server.api.listener import Http
from dibs.server.process import bootstrap, nats_server, supervisor
from dibs.server.process.election import LeaderElection
from dibs.server.process.leader import Leader
from dibs.server.process.nats_server import NatsServer
from dibs.server.process.state import ServerProcess
from dibs.store.db.connect import open_database
from dibs.system import daemon, site_sockets
from dibs.system.home import Home

log = logging.getLogger(__name__)

_START_TIMEOUT_S = 30


class ServerLifecycle:
    """Starts the parts of a server in order, and stops them in the reverse order."""

    def __init__(self, home: Home, settings: Settings, start: LastStart) -> None:
        self._process = process = ServerProcess(home, settings, start)
        if settings.otlp_endpoint or any(map(os.environ.get, ENDPOINT_VARIABLES)):
            from dibs.server.monitoring import trace_setup

            process.settings, process.tracing_trouble = trace_setup.configured(settings)
        self._stack = AsyncExitStack()
        self._nats_server: NatsServer | None = None

    async def run(self, invite: bool, cancel_first: bool, ready: daemon.Ready) -> Table | None:
        """Serves until the server is stopped. Returns the flags to start again with, if it is to restart."""
        process, home = self._process, self._process.home
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, process.stop)
        if process.settings.fleet:
            nats_server.program()
        with (
            closing(open_database(process.location)) as store,
            store.errors(f"cannot use the store {store.name}"),
        ):
            prepared = bootstrap.prepare(process, store, invite)
        async with self._stack:
            await self._start_nats_server(prepared)
            leader = Leader(process, prepared, self._nats_server, cancel_first)
            await self._lead_or_stand_by(leader)
            await supervisor.stop_old_worker(home)
            if not process.settings.no_worker:
                setup = replace(prepared.setup, visible_devices=process.start.visible_devices)
                self._background(
                    supervisor.supervise("the worker", partial(supervisor.start_worker, home, setup))
                )
            await asyncio.sleep(0)  # The worker starts up while the routes are built.
            http = self._start_http()
            if prepared.listener:
                await http.listen(prepared.listener, prepared.tls)
            if process.leader and self._nats_server:
                await _await_start(process.leader.listener.nats_up, "NATS", home)
            if process.leader and not process.settings.no_worker:
                await _await_start(leader.worker_joined, "the built-in worker", home)
            if process.settings.local_users:
                self._background(self._serve_local_users(http))
            elif process.settings.listen:
                self._background(announce.announce(site_sockets.SERVER, home))
            await asyncio.sleep(0)  # Those sockets are open by the time that the start is reported.
            self._stack.callback(unix.remove, home.api_socket)
            await http.listen(unix.listen(home.api_socket))
            gc.freeze()
            say = prepared.join_token and f"dibs worker start --join {prepared.join_token}"
            ready({"say": say, "until": prepared.join_token_expires_at})
            log.info("serving %s", process.record.api if process.record else home.api_socket)
            await process.stopping.wait()
        log.info("stopped")
        return process.next_flags

    def _background(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs `work` until the server stops. If `work` ends first, the server stops too."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._process.stopping.set())

        async def end() -> None:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

        self._stack.push_async_callback(end)

    async def _serve_local_users(self, http: Http) -> None:
        await http.listen(await announce.listen(site_sockets.API, self._process.home), for_local_users=True)
        await self._process.stopping.wait()

    async def _start_nats_server(self, prepared: bootstrap.Bootstrap) -> None:
        if prepared.nats:
            self._nats_server = NatsServer(
                self._process, prepared.nats, prepared.cluster, prepared.nats_secret
            )
            self._background(self._nats_server.run())
            await _await_start(self._nats_server.ready, "nats-server", self._process.home)
        elif old := nats_server.left_running(self._process.home):
            await supervisor.end(old[0])

    def _start_http(self) -> Http:
        http = Http(app.create(self._process), self._process.tunnels)
        serving = asyncio.create_task(http.serve())
        serving.add_done_callback(lambda _: self._process.stopping.set())

        async def end() -> None:
            if self._process.leader:
                self._process.leader.commit_loop.watchers.close()
            self._process.tunnels.close()
            http.should_exit = True
            await serving

        self._stack.push_async_callback(end)
        return http

    async def _lead_or_stand_by(self, leader: Leader) -> None:
        """Joins the election, or leads at once on SQLite. Returns when this server leads or stands by."""
        process = self._process
        if not process.settings.store:
            await self._stack.enter_async_context(leader.leader(None, lambda: True, process.stopping.set))
            return
        leader_election, settled = (
            LeaderElection(process.settings.store, process.id, self._on_roster, self._on_outage),
            asyncio.Event(),
        )
        leader_election.start()
        self._stack.push_async_callback(leader_election.stop)
        self._background(_lead_when_elected(leader_election, leader, settled))
        await settled.wait()
        if (
            not process.leader
            and not process.settings.fleet
            and any(server.nats for server in process.servers)
        ):
            raise InvalidError(
                "this site has a fleet, so a standby needs one too", "add --listen and --fleet"
            )

    def _on_outage(self, outage: StoreAwayError | None) -> None:
        self._process.store_outage = outage

    def _on_roster(self, tokens: list[Token], servers: list[Server]) -> None:
        process = self._process
        process.servers = servers
        with suppress(StoreError):
            # A leader reads the tokens again, because it may have revoked one since the election's thread
            # read them.
            process.token_cache.replace(
                process.leader.commit_loop.store.access.tokens() if process.leader else tokens
            )
        if process.leader and servers != process.leader.commit_loop.gateway.sessions.servers:
            process.leader.listener.announce(servers)


async def _lead_when_elected(leader_election: LeaderElection, leader: Leader, settled: asyncio.Event) -> None:
    """Runs the leader's services whenever this server holds the leader's lease."""
    try:
        while True:
            await leader_election.changed.wait()
            leader_election.changed.clear()
            if (epoch := leader_election.epoch) is not None:
                try:
                    async with leader.leader(
                        epoch, partial(leader_election.holds, epoch), partial(leader_election.give_up, epoch)
                    ):
                        settled.set()
                        while leader_election.epoch == epoch:
                            leader_election.changed.clear()
                            await leader_election.changed.wait()
                except StoreError as error:
                    log.error("%s", error)
                    leader_election.give_up(epoch)
            log.info("standing by")
            settled.set()
    finally:
        settled.set()


async def _await_start(event: asyncio.Event, what: str, home: Home) -> None:
    try:
        await asyncio.wait_for(event.wait(), _START_TIMEOUT_S)
    except TimeoutError:
        raise DibsError(f"{what} did not start", f"see the logs in {home.path}") from None
