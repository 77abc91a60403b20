"""Starts the services that only the leader runs, and stops them when this server stops leading."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

from dibs.core.events import Joined
from dibs.link import unix
from dibs.model.errors import DibsError
from dibs.server.api.job_tokens import JobTokenMaker
from dibs.server.audit.retention import keep_deleting_old_events
from dibs.server.engine.commit_loop import Commit, CommitLoop
from dibs.server.engine.worker_links import WorkerLinks, WorkerQuestions
from dibs.server.engine.worker_listener import WorkerListener
from dibs.server.files.result_cache import ResultCache
from dibs.server.files.store import FileStore, backend
from dibs.server.fleet.autoscaler import borrow
from dibs.server.history import prune
from dibs.server.history.expiry import keep_expiring
from dibs.server.jobs.bulk import large_submissions
from dibs.server.logs.replication import LogReplicator
from dibs.server.notify.notifier import Notifier
from dibs.server.peers.outbound.directory import PeerDirectory
from dibs.server.peers.outbound.registry import Peers
from dibs.server.process import housekeeping
from dibs.server.process.bootstrap import Bootstrap
from dibs.server.process.nats_server import NatsServer
from dibs.server.process.recovery import keep_recovering
from dibs.server.process.state import LeaderServices, ServerProcess
from dibs.server.selectors.plugin import check_installed
from dibs.server.selectors.service import keep_selecting
from dibs.server.stats.idle_reports import keep_reporting_idle_gpus
from dibs.server.stats.recorder import UseRecorder
from dibs.server.stats.used import UsedViews
from dibs.store.db import election
from dibs.store.db.connect import open_database
from dibs.store.store import Store
from dibs.system import background, clock

log = logging.getLogger(__name__)


class _LoopTimers:
    """The commit loop's `Timers`, on the real clocks and the asyncio event loop."""

    now, steady = staticmethod(clock.now), staticmethod(clock.steady)

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    def later(self, delay_ms: int, callback: Callable[[], None]) -> Callable[[], None]:
        if delay_ms:
            return self._loop.call_later(delay_ms / 1000, callback).cancel
        return self._loop.call_soon(callback).cancel


class Leader:
    """Builds the `LeaderServices` each time that this server becomes the leader."""

    def __init__(
        self, process: ServerProcess, bootstrap: Bootstrap, nats_server: NatsServer | None, cancel_first: bool
    ) -> None:
        self._process = process
        self._bootstrap = bootstrap
        self._nats_server = nats_server
        self._cancel_first = cancel_first
        self._blobs = backend(process.home, process.settings.file_store)
        check_installed(process.settings)
        self.worker_joined = asyncio.Event()

    @asynccontextmanager
    async def leader(
        self, epoch: int | None, valid: Callable[[], bool], on_fatal: Callable[[], None]
    ) -> AsyncIterator[LeaderServices]:
        """Leads the site while the context is open. `epoch` is the election's, or None without one."""
        process = self._process
        async with AsyncExitStack() as stack:
            connection = open_database(process.location)
            stack.callback(connection.close)
            if epoch:
                election.fence(connection, epoch)
            # An epoch is never less than the time, so that a site restored from a backup has a newer one too.
            store = Store(connection, epoch or clock.now() // 1000, elected=epoch is not None)
            process.token_cache.replace(store.access.tokens())
            process.token_cache.replace_users(store.access.users().values())
            links, timers = WorkerLinks(process.worker, process.token_cache), _LoopTimers()
            commit_loop = CommitLoop(process.name, store, process.settings, timers, links, on_fatal)
            commit_loop.gateway.job_token = JobTokenMaker(process)
            commit_loop.subscribe(self._note_built_in_worker)
            self._open_outbox_when_needed(commit_loop, stack)
            notifier = Notifier(commit_loop)
            stack.callback(notifier.close)
            questions, directory = WorkerQuestions(links, commit_loop.gateway.sessions), PeerDirectory(store)
            replicator = LogReplicator(process.home, commit_loop, questions, directory)
            recorder, used_views = UseRecorder(commit_loop), UsedViews(commit_loop)
            listener = WorkerListener(
                links, process.token_cache, commit_loop, questions, replicator, recorder
            )
            listener.announce(process.servers)
            stored = FileStore(commit_loop, self._blobs)
            peers = Peers(process.home, commit_loop, timers, stored, replicator, directory)
            stack.callback(peers.close)
            leader = LeaderServices(
                *(commit_loop, listener, questions, replicator, stored, peers, notifier),
                *(recorder, used_views, valid),
            )
            try:
                with suppress(
                    DibsError
                ):  # The server must start even if its disk is full, and tries again later.
                    await large_submissions.recover(commit_loop)
                if self._cancel_first:
                    await commit_loop.cancel_everything(process.owner)
                    self._cancel_first = False
                await self._connect(leader, stack)
                if process.build_endpoint:
                    from dibs.server.remote_execution import service

                    await stack.enter_async_context(service.serving(process, leader))
                async with process.reconfiguring:
                    if commit_loop.settings is not process.settings:  # A reload came in meanwhile.
                        await commit_loop.reconfigure(process.settings)
                    process.leader = leader
                log.info("leading, in epoch %d", store.epoch)
                yield leader
            finally:
                commit_loop.watchers.close()
                process.leader = None
                await recorder.write(everything=True)
                await commit_loop.close()

    def _open_outbox_when_needed(self, commit_loop: CommitLoop, stack: AsyncExitStack) -> None:
        """Starts the writer of jobs' webhooks and traces, at once or after the reload that turns them on."""
        opened = False

        def open_outbox() -> None:
            nonlocal opened
            current, outbox = commit_loop.settings, commit_loop.store.outbox
            if not opened and (current.webhook_hosts or current.otlp_endpoint or outbox.has_webhooks()):
                from dibs.server.monitoring.outbox import OutboxWriter

                stack.callback(OutboxWriter(self._process, commit_loop).close)
                opened = True

        open_outbox()
        commit_loop.on_reconfigure.append(open_outbox)

    def _note_built_in_worker(self, commit: Commit) -> None:
        for event in () if self.worker_joined.is_set() else commit.worker_events:
            if isinstance(event, Joined) and event.machine.name == self._process.worker:
                self.worker_joined.set()

    async def _connect(self, leader: LeaderServices, stack: AsyncExitStack) -> None:
        process, listener = self._process, leader.listener
        stack.callback(leader.replicator.close)
        stack.callback(listener.close)
        stack.callback(unix.remove, process.home.worker_socket)
        sock = unix.listen(process.home.worker_socket)
        stack.callback(
            (await asyncio.get_running_loop().create_unix_server(listener.accept, sock=sock)).close
        )

        def keep_running(what: str, work: Callable[[], Awaitable[object]]) -> None:
            stack.callback(background.keep_running(what, work).cancel)

        keep_running("cleaning up workers' old files", partial(housekeeping.keep_sweeping, leader))
        keep_running("deleting old jobs and logs", partial(keep_expiring, leader, process.home))
        keep_running("finishing a prune", partial(prune.sweep, leader, process.home))
        keep_running("deleting workers' copies of logs", leader.replicator.worker_copies.run)
        keep_running("deleting old events", partial(keep_deleting_old_events, leader.commit_loop))
        keep_running("looking for earlier results", ResultCache(leader.commit_loop, leader.files).run)
        keep_running("finishing large changes", partial(keep_recovering, leader.commit_loop))
        keep_running("storing what jobs use", leader.recorder.keep_writing)
        keep_running(
            "reporting idle GPUs", partial(keep_reporting_idle_gpus, leader.commit_loop, leader.recorder)
        )
        keep_running("the autoscaler", partial(borrow, process, leader))
        keep_running("selectors", partial(keep_selecting, leader.commit_loop, leader.questions, leader.files))
        if nats_server := self._nats_server:
            from dibs.client.http.leader_discovery import trusting
            from dibs.server.peers.inbound.listener import PeerListener

            def addresses() -> list[str]:
                return [
                    nats_server.address,
                    *(one.nats for one in process.servers if one.nats and one.id != process.id),
                ]

            tls = trusting(self._bootstrap.certificate)
            for serve in (listener.use_nats, PeerListener(process, leader).run):
                keep_running("serving on NATS", partial(serve, addresses, self._bootstrap.nats_secret, tls))
