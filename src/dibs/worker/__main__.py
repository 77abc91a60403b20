"""The worker process: `python -m dibs.worker HOME MODE`, as `dibs.system.daemon` describes.

It reads its setup from the home. TERM stops it and leaves its jobs running, and USR1 cancels them first. One
that has no credential is tied to its server, and also stops when its standard input closes.
"""

import asyncio
import signal
import sys
from contextlib import suppress

import uvloop
from msgspec import DecodeError, json

import dibs
from dibs.config.settings import WorkerSettings
from dibs.model.errors import BusyError, InvalidError, NotAllowedError, UnreachableError
from dibs.system import daemon
from dibs.system.home import Home, read_saved
from dibs.worker.machine import linux
from dibs.worker.process.service import WorkerService

_JOIN_S = 20
_LAST_WORKER_S = 10
"""The worker of a server that was killed may still be on its way out."""


async def _work(home: Home, setup: WorkerSettings, mode: str, ready: daemon.Ready) -> None:
    loop, runner = asyncio.get_running_loop(), WorkerService(home, setup)
    signals = asyncio.Queue[int]()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        loop.add_signal_handler(number, signals.put_nowait, number)

    def server_gone() -> None:
        loop.remove_reader(sys.stdin)
        signals.put_nowait(signal.SIGTERM)

    if setup.token is None:
        loop.add_reader(sys.stdin, server_gone)

    async def attend() -> None:
        if mode != daemon.FOREGROUND:
            await _await_joining(runner, must=mode == daemon.BACKGROUND)
        ready({})
        if mode == daemon.CANCELLING or await signals.get() == signal.SIGUSR1:
            await runner.adopted.wait()
            await runner.cancel_jobs()
        await runner.say_goodbye()

    tasks = [asyncio.create_task(runner.run()), asyncio.create_task(attend())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        if runner.adopted.is_set():
            runner.shut_down()


async def _await_joining(runner: WorkerService, must: bool) -> None:
    await runner.adopted.wait()
    with suppress(TimeoutError):
        async with asyncio.timeout(_JOIN_S if must else _JOIN_S / 4):
            while not (runner.link.joined.is_set() or runner.link.refused):
                await asyncio.sleep(0.01)
    if must and runner.link.refused:
        raise NotAllowedError(f"the server refused this worker: {runner.link.problem}")
    if must and not runner.link.joined.is_set():
        raise UnreachableError(f"the worker could not join: {runner.link.problem}")


def _serve(home: Home, mode: str, ready: daemon.Ready) -> None:
    try:
        setup = json.decode(read_saved(home.setup) or b"", type=WorkerSettings)
    except DecodeError:
        raise InvalidError(
            f"{home.setup} is missing or damaged", "dibs worker start --join writes it"
        ) from None
    if not daemon.lock(home.worker_lock, 1 if setup.token else _LAST_WORKER_S, dibs.__version__):
        raise BusyError(f"a worker is already running in {home.path}")
    linux.become_subreaper()
    uvloop.run(_work(home, setup, mode, ready))


if __name__ == "__main__":
    sys.exit(daemon.run("worker", _serve))
