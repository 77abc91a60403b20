"""Pruning and backups. Both leave the commit loop free most of the time."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO

from dibs.model import clock
from dibs.model.home import Home
from dibs.model.records import AttemptKey
from dibs.model.times import NEVER
from dibs.model.units import DAY
from dibs.server.site import Site
from dibs.server.streams import STREAMS
from dibs.store import database

_KEPT_MS = DAY
_SWEEP_S = 3600


async def sweep_workspaces(site: Site, home: Home) -> None:
    """Runs until cancelled, deleting the workspaces of leases that ended over a day ago."""
    while True:
        folder, old = os.path.dirname(home.workspace(0)), []
        for name in filter(str.isdecimal, os.listdir(folder) if os.path.isdir(folder) else ()):
            lease = site.store.queries.claim(int(name))
            if lease and not lease.holds_room and (lease.ended_at or NEVER) < clock.now() - _KEPT_MS:
                old.append(lease.id)
        await asyncio.to_thread(_remove_workspaces, home, old)
        await asyncio.sleep(_SWEEP_S)


def _remove_workspaces(home: Home, leases: list[int]) -> None:
    for lease in leases:
        shutil.rmtree(home.workspace(lease), ignore_errors=True)


async def prune(site: Site, home: Home, ended_by: int) -> int:
    """Deletes jobs that had ended by then, with their logs. Gives their number."""
    pruning, count, jobs = site.store.pruning, 0, [0]
    while jobs := await site.transact(partial(pruning.jobs, ended_by, jobs[-1])):
        count += len(jobs)
        await asyncio.to_thread(_remove_job_logs, home, jobs)
    live = site.core.tasks.jobs.values()
    for job in [job.id for job in live if job.spans[0].terms.service or job.spans[0].terms.cron]:
        while keys := await site.transact(partial(pruning.attempts, job, ended_by)):
            await asyncio.to_thread(_remove_attempt_logs, home, keys)
    # A lease and its workspace can be inspected for a day, whatever is asked for.
    claims = await site.transact(partial(pruning.claims, min(ended_by, site.now - _KEPT_MS)))
    await asyncio.to_thread(_remove_workspaces, home, claims)
    await site.transact(pruning.leftovers)
    return count


def _remove_job_logs(home: Home, jobs: list[int]) -> None:
    for job in jobs:
        shutil.rmtree(home.job_logs(job), ignore_errors=True)


def _remove_attempt_logs(home: Home, keys: list[AttemptKey]) -> None:
    for key in keys:
        for stream in STREAMS:
            with suppress(FileNotFoundError):
                os.unlink(home.log(key, stream))


def backup(home: Home) -> tuple[int, Iterator[bytes]]:
    """The size and content of a copy of the store. Call it in a thread."""
    with database.store_errors("cannot make a backup"), tempfile.TemporaryDirectory(dir=home.path) as folder:
        path = os.path.join(folder, "backup.db")
        database.copy(home.store, path)
        return os.path.getsize(path), _blocks(open(path, "rb"))


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while block := file.read(2**20):
            yield block
