"""Keeps the processes that a server starts running: its built-in worker, and its NATS server."""

import asyncio
import logging
import signal
import subprocess
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress

import psutil
from msgspec import json

from dibs.config.settings import WorkerSettings
from dibs.system import daemon
from dibs.system.home import Home, open_private, read_saved, save

log = logging.getLogger(__name__)

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 10.0
_POLL_S = 0.25
_EXIT_S = 5.0


def alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error, ChildProcessError):
        if isinstance(process, psutil.Popen):
            return process.poll() is None
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


async def end(process: psutil.Process) -> None:
    deadline = asyncio.get_running_loop().time() + _EXIT_S
    with suppress(psutil.Error):
        process.terminate()
        while alive(process):
            if (late_s := asyncio.get_running_loop().time() - deadline) > _EXIT_S:
                log.error("process %d does not end, even when it is killed", process.pid)
                return
            if late_s > 0:
                process.kill()
            await asyncio.sleep(0.005)


async def supervise(
    what: str, start: Callable[[], Awaitable[psutil.Process]], on_poll: Callable[[], None] = lambda: None
) -> None:
    """Keeps a process running until cancelled, and then ends it. Calls `on_poll` at each check on it."""
    loop, pause_s = asyncio.get_running_loop(), _FIRST_PAUSE_S
    while True:
        began = loop.time()
        try:
            process = await start()
        except OSError as error:
            log.error("cannot start %s: %s", what, error)
        else:
            try:
                while alive(process):
                    on_poll()
                    await asyncio.sleep(_POLL_S)
            finally:
                await end(process)
            log.warning("%s ended, and is started again", what)
        pause_s = (
            _FIRST_PAUSE_S if loop.time() - began > _LONGEST_PAUSE_S else min(2 * pause_s, _LONGEST_PAUSE_S)
        )
        await asyncio.sleep(pause_s)


async def stop_old_worker(home: Home) -> None:
    """Stops a built-in worker that an earlier server left running.

    A worker that has a credential outlives a server that is killed, so that it can connect to a standby.
    """
    await asyncio.to_thread(daemon.stop, home.worker_lock, signal.SIGTERM)


async def start_worker(home: Home, setup: WorkerSettings) -> psutil.Process:
    """Starts the built-in worker.

    A worker without a credential exits when its standard input closes, as it does when the server dies.
    """
    if read_saved(home.setup) != (encoded := json.encode(setup)):
        save(home.setup, encoded)
    with open(home.worker_log, "ab", opener=open_private) if setup.token else nullcontext() as output:
        return psutil.Popen(
            daemon.argv("dibs.worker", home, daemon.FOREGROUND),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd="/",
            start_new_session=True,
        )
