"""The entry point of the worker process: `python -m dibs.worker HOME MODE`.

`dibs.system.daemon` describes the modes. The worker reads its settings from its home. TERM stops it and
leaves its jobs running, while USR1 cancels the jobs first. A built-in worker, which has no token, is tied to
its server: it also stops when its standard input closes.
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
_LOCK_WAIT_S = 10
"""How long a built-in worker waits for its lock. The worker of a killed server may still be exiting."""


async def _run_worker(home: Home, settings: WorkerSettings, mode: str, ready: daemon.Ready) -> None:
    loop, worker = asyncio.get_running_loop(), WorkerService(home, settings)
    signals = asyncio.Queue[int]()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        loop.add_signal_handler(number, signals.put_nowait, number)

    def on_server_gone() -> None:
        loop.remove_reader(sys.stdin)
        signals.put_nowait(signal.SIGTERM)

    if settings.token is None:
        loop.add_reader(sys.stdin, on_server_gone)

    async def run_until_stopped() -> None:
        if mode != daemon.FOREGROUND:
            await _wait_until_joined(worker, required=mode == daemon.BACKGROUND)
        ready({})
        if mode == daemon.CANCELLING or await signals.get() == signal.SIGUSR1:
            await worker.adopted.wait()
            await worker.cancel_jobs()
        await worker.say_goodbye()

    tasks = [asyncio.create_task(worker.run()), asyncio.create_task(run_until_stopped())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        if worker.adopted.is_set():
            worker.shut_down()


async def _wait_until_joined(worker: WorkerService, required: bool) -> None:
    """Waits for the server to accept the worker. If `required`, raises an error when it does not."""
    await worker.adopted.wait()
    with suppress(TimeoutError):
        async with asyncio.timeout(_JOIN_S if required else _JOIN_S / 4):
            while not (worker.link.joined.is_set() or worker.link.refused):
                await asyncio.sleep(0.01)
    if required and worker.link.refused:
        raise NotAllowedError(f"the server refused this worker: {worker.link.problem}")
    if required and not worker.link.joined.is_set():
        raise UnreachableError(f"the worker could not join: {worker.link.problem}")


def _serve(home: Home, mode: str, ready: daemon.Ready) -> None:
    try:
        settings = json.decode(read_saved(home.setup) or b"", type=WorkerSettings)
    except DecodeError:
        raise InvalidError(
            f"{home.setup} is missing or damaged", "dibs worker start --join writes it"
        ) from None
    if not daemon.lock(home.worker_lock, 1 if settings.token else _LOCK_WAIT_S, dibs.__version__):
        raise BusyError(f"a worker is already running in {home.path}")
    linux.become_subreaper()
    uvloop.run(_run_worker(home, settings, mode, ready))


if __name__ == "__main__":
    sys.exit(daemon.run("worker", _serve))
