"""Brings a server up, and takes it down again."""

import asyncio
import gc
import logging
import os
import pwd
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import uvicorn

from dibs.link import unix
from dibs.link.channel import Channel
from dibs.model import clock
from dibs.model.errors import DibsError
from dibs.model.home import Home
from dibs.model.messages import ToServer
from dibs.model.settings import Settings
from dibs.server import app, housekeeping
from dibs.server.context import Context
from dibs.server.sessions import Sessions
from dibs.server.site import Caller, Site
from dibs.server.supervisor import supervise
from dibs.store.store import Store

log = logging.getLogger(__name__)

_WORKER_JOIN_S = 30
_LAST_REQUESTS_S = 2


class _Http(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are handled in `serve`, which has streams to end first."""
        yield


async def serve(
    home: Home, settings: Settings, visible_devices: str | None, cancel_first: bool, ready: Callable[[], None]
) -> None:
    loop, stopping, joined = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    with ExitStack() as stack:
        store = Store(home.store)
        stack.callback(store.close)
        site = Site(store, settings, on_fatal=stopping.set)
        sessions = Sessions(site, on_join=joined.set)
        if cancel_first:
            await site.cancel_everything()
        # A machine's name can change, and the attempts in the record belong to the old one.
        worker_name = next(iter(site.core.fleet.workers), _host_name())
        caller = Caller(_user_name(), admin=True)
        context = Context(
            settings.name or worker_name, home, site, sessions, caller, clock.now(), stopping.set
        )

        stack.callback(_remove, home.worker_socket)
        links = await loop.create_unix_server(lambda: _link(sessions), sock=unix.listen(home.worker_socket))
        stack.callback(links.close)
        stack.callback(asyncio.create_task(housekeeping.sweep_workspaces(site, home)).cancel)
        supervisor = None
        if not settings.no_worker:
            supervisor = asyncio.create_task(supervise(home, worker_name, settings.size, visible_devices))
        try:
            await asyncio.sleep(0)  # The worker starts up while the routes are built.
            http = _Http(_http_config(context))
            if supervisor:
                await _wait_for_worker(home, joined)
            stack.callback(_remove, home.api_socket)
            serving = asyncio.create_task(http.serve([unix.listen(home.api_socket)]))
            serving.add_done_callback(lambda _: stopping.set())
            gc.freeze()
            ready()
            log.info("serving %s", home.api_socket)
            await stopping.wait()
            site.watchers.close()
            http.should_exit = True
            await serving
        finally:
            if supervisor:
                supervisor.cancel()
                with suppress(asyncio.CancelledError):
                    await supervisor
            await site.close()
    log.info("stopped")


def _http_config(context: Context) -> uvicorn.Config:
    return uvicorn.Config(
        app.create(context),
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=3600,
        timeout_graceful_shutdown=_LAST_REQUESTS_S,
    )


def _link(sessions: Sessions) -> Channel[ToServer]:
    channel: Channel[ToServer] = Channel(
        ToServer, lambda message: sessions.heard(channel, message), lambda: sessions.closed(channel)
    )
    return channel


async def _wait_for_worker(home: Home, joined: asyncio.Event) -> None:
    try:
        await asyncio.wait_for(joined.wait(), _WORKER_JOIN_S)
    except TimeoutError:
        raise DibsError("the built-in worker did not start", f"see {home.server_log}") from None


def _host_name() -> str:
    return os.uname().nodename.partition(".")[0] or "local"


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
