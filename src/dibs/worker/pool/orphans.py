"""Kills the processes of an attempt whose keeper has died."""

import asyncio
import os
from collections.abc import Callable, Container
from contextlib import suppress

import psutil

from dibs.system.home import KEEPER_VARIABLE

_RETRY_S = 0.02


async def kill(keeper_id: str, session: int | None, keepers: Callable[[], Container[int]]) -> None:
    """Kills a dead keeper's processes, and returns once none is left.

    `keepers` returns the process ids of the living keepers, which are this process's only rightful children.
    """
    while found := _find(keeper_id, session, keepers()):
        for process in found:
            with suppress(psutil.Error):
                process.kill()
        await asyncio.sleep(_RETRY_S)
    reap()


def session_is_empty(session: int) -> bool:
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == session and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def reap() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _find(keeper_id: str, session: int | None, keepers: Container[int]) -> list[psutil.Process]:
    living = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                living.append(process)
    if any(process.pid == session for process in living):
        session = None  # The keeper is dead, so its id has been reused by an unrelated process.
    found = []
    for process in living:
        with suppress(psutil.Error, OSError):
            if os.getuid() in (0, process.uids().real) and (
                # The worker is a subreaper too, so the orphans of its own keepers become its children.
                (process.ppid() == os.getpid() and process.pid not in keepers)
                or os.getsid(process.pid) == session
                or process.environ().get(KEEPER_VARIABLE) == keeper_id
            ):
                found += [process, *process.children(recursive=True)]
    return found
