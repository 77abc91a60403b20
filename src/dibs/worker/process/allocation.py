"""Runs a worker in an allocation: `python -m dibs.worker.borrowed CPUS MEMORY`.

An environment variable holds its `AllocationSettings`.

It has a new home in the machine's temporary folder. Nothing that it starts or stores outlasts it.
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
from dibs.system import clock
from dibs.system.home import Home
from dibs.worker.machine import linux
from dibs.worker.process.service import WorkerService

_LOOK_S = 0.5
_GRACE_S = 10.0
_DOUBT_MS = 500
"""Slurm signals every process, and a job may die of that before its worker has been told."""


def _sized(setup: WorkerSettings, cpus: str, memory: str) -> WorkerSettings:
    """The machine may be larger than the allocation, and need not hide the rest."""
    amounts = {CPU: parse_thousandths(cpus), MEM: max(0, parse_size(memory) - OWN_MEM_BYTES)}
    size = replace(setup.size, amounts=setup.size.amounts | amounts, swap_bytes=0)
    return replace(setup, size=size, visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES", ""))


async def _work(home: Home, setup: WorkerSettings, give_up_after_ms: int) -> None:
    runner, stopping = WorkerService(home, setup, _DOUBT_MS), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    async def leave() -> None:
        """The provider signals the jobs too, and how they then end is no fault of theirs."""
        await stopping.wait()
        await runner.say_goodbye(report=False)

    async def give_up() -> None:
        """What runs is left to finish, since the server may yet come back for its result."""
        wanted_at = clock.steady()
        while clock.steady() - wanted_at < give_up_after_ms:
            await asyncio.sleep(_LOOK_S)
            if runner.link.connected or runner.running:
                wanted_at = clock.steady()
        raise UnreachableError(f"giving up after {format_duration(give_up_after_ms)}: {runner.link.problem}")

    tasks = [asyncio.create_task(work) for work in (runner.run(), leave(), give_up())]
    await next(asyncio.as_completed(tasks))


def _end_descendants() -> None:
    """Not every provider would find them once this process had gone."""
    deadline, told = time.monotonic() + _GRACE_S, set[int]()
    while pids := linux.descendants(os.getpid()):
        late = time.monotonic() > deadline
        for pid in pids if late else set(pids) - told:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL if late else signal.SIGTERM)
        told.update(pids)
        time.sleep(0.02)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def main(cpus: str, memory: str) -> int:
    os.umask(0o077)
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s worker %(levelname)s %(message)s")
    brief = json.decode(os.environ.pop(AllocationSettings.VARIABLE), type=AllocationSettings)
    linux.become_subreaper()
    home = Home(tempfile.mkdtemp(prefix=f"dibs-{brief.setup.name}-"))
    try:
        uvloop.run(_work(home, _sized(brief.setup, cpus, memory), brief.give_up_after_ms))
    except (DibsError, OSError) as error:
        logging.error("%s", getattr(error, "message", error))
        return 1
    finally:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        _end_descendants()
        shutil.rmtree(home.path, ignore_errors=True)
    return 0
