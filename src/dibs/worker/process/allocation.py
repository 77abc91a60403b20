"""Runs a worker inside an allocation from a provider, such as a Slurm job.

The command is `python -m dibs.worker.borrowed CPUS MEMORY`, and an environment variable holds its
`AllocationSettings`. The worker gets a new home in the machine's temporary folder. Nothing that it starts or
stores outlasts it.
"""

import asyncio
import logging
import os
import shutil
import signal
import tempfile
import time
from contextlib import suppress

import uvloop
from msgspec import json
from msgspec.structs import replace

from dibs.config.settings import AllocationSettings, WorkerSettings
from dibs.model.errors import DibsError, UnreachableError
from dibs.model.providers import OWN_MEM_BYTES
from dibs.model.resources import CPU, MEM
from dibs.model.text.units import format_duration, parse_size, parse_thousandths
from dibs.system import clock, visible_gpus
from dibs.system.home import Home
from dibs.worker.machine import linux
from dibs.worker.process.service import WorkerService

_POLL_S = 0.5
_GRACE_S = 10.0
_FAILURE_DELAY_MS = 500
"""How long a failure is held back. Slurm signals every process, so a job may die before its worker knows."""


def _fit_to_allocation(settings: WorkerSettings, cpus: str, memory: str) -> WorkerSettings:
    """Limits the worker to its allocation. The machine may be larger, and need not hide the rest."""
    amounts = {CPU: parse_thousandths(cpus), MEM: max(0, parse_size(memory) - OWN_MEM_BYTES)}
    size = replace(settings.size, amounts=settings.size.amounts | amounts, swap_bytes=0)
    return replace(settings, size=size, visible_devices=visible_gpus.listed() or "")


async def _run_worker(home: Home, settings: WorkerSettings, give_up_after_ms: int) -> None:
    worker, stopping = WorkerService(home, settings, _FAILURE_DELAY_MS), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    async def stop_on_signal() -> None:
        """Stops with no last report, as the provider kills the jobs too and that is not their fault."""
        await stopping.wait()
        await worker.say_goodbye(report=False)

    async def give_up() -> None:
        """Raises once the worker has been both idle and disconnected for too long.

        Running attempts are left to finish, since the server may yet come back for their results.
        """
        active_at = clock.steady()
        while clock.steady() - active_at < give_up_after_ms:
            await asyncio.sleep(_POLL_S)
            if worker.link.connected or worker.running:
                active_at = clock.steady()
        raise UnreachableError(f"giving up after {format_duration(give_up_after_ms)}: {worker.link.problem}")

    tasks = [asyncio.create_task(work) for work in (worker.run(), stop_on_signal(), give_up())]
    await next(asyncio.as_completed(tasks))


def _stop_descendants() -> None:
    """Stops all descendants, because not every provider would find them after this process has exited."""
    deadline, signalled = time.monotonic() + _GRACE_S, set[int]()
    while pids := linux.descendants(os.getpid()):
        late = time.monotonic() > deadline
        for pid in pids if late else set(pids) - signalled:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL if late else signal.SIGTERM)
        signalled.update(pids)
        time.sleep(0.02)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def main(cpus: str, memory: str) -> int:
    os.umask(0o077)
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s worker %(levelname)s %(message)s")
    allocation = json.decode(os.environ.pop(AllocationSettings.VARIABLE), type=AllocationSettings)
    linux.become_subreaper()
    home = Home(tempfile.mkdtemp(prefix=f"dibs-{allocation.setup.name}-"))
    try:
        settings = _fit_to_allocation(allocation.setup, cpus, memory)
        uvloop.run(_run_worker(home, settings, allocation.give_up_after_ms))
    except (DibsError, OSError) as error:
        logging.error("%s", getattr(error, "message", error))
        return 1
    finally:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        _stop_descendants()
        shutil.rmtree(home.path, ignore_errors=True)
    return 0
