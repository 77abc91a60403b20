"""Prunes old jobs and makes backups, in ways that leave the commit loop free most of the time."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO, TypeVar

from dibs.model.errors import DiskFullError, StoreError
from dibs.model.protocol.packets import Forget, ListKept
from dibs.model.records import AttemptKey
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import DAY
from dibs.server.process import disk_reserve
from dibs.server.process.state import LeaderServices
from dibs.store.db.backup import backup
from dibs.store.store import Store
from dibs.system import clock
from dibs.system.home import LOG_FILES, Home, log_path

T = TypeVar("T")

_KEPT_MS = DAY
"""An ended lease and its workspace are kept for at least this long, so that they can be inspected."""
_SWEEP_S, _POLL_S = 3600, 1.0


async def keep_sweeping(leader: LeaderServices) -> None:
    """Cleans up old files on each worker soon after it connects, and then hourly, until cancelled."""
    while True:
        swept: set[str] = set()
        for _ in range(int(_SWEEP_S / _POLL_S)):
            await asyncio.sleep(_POLL_S)
            for worker in leader.commit_loop.gateway.sessions.open.keys() - swept:
                with suppress(StoreError):
                    await _sweep(leader, worker)
                swept.add(worker)


async def _sweep(leader: LeaderServices, worker: str) -> None:
    """Has a worker delete the logs of pruned jobs, and the workspaces of leases that ended long ago."""
    store, after = leader.commit_loop.store, 0
    while kept := await leader.questions.ask(worker, ListKept(after)):
        existing = store.queries.existing(kept.jobs) if kept.jobs else set()
        jobs = [job for job in kept.jobs if job not in existing]
        leases = [] if after else [lease for lease in kept.leases if _ended_long_ago(store, lease)]
        if jobs or leases:
            await leader.questions.ask(worker, Forget(jobs, leases=leases))
        if not kept.jobs or kept.jobs[-1] <= after:
            return
        after = kept.jobs[-1]


def _ended_long_ago(store: Store, lease_id: int) -> bool:
    lease = store.queries.claim(lease_id)
    return lease is None or (not lease.holds_capacity and (lease.ended_at or NEVER) < clock.now() - _KEPT_MS)


async def prune(leader: LeaderServices, home: Home, ended_by: int) -> int:
    """Deletes the jobs that had ended by `ended_by`, with their logs, and returns their number."""
    commit_loop, count, before = leader.commit_loop, 0, -1
    pruning = commit_loop.store.pruning

    def transact(step: Callable[[], T]) -> Awaitable[T]:
        return disk_reserve.with_reserve(home, partial(commit_loop.transact, step))

    async def delete_jobs(after: int) -> list[int]:
        try:
            return await commit_loop.transact(partial(pruning.jobs, ended_by, after))
        except DiskFullError:  # Deleting rows takes space too, so delete the logs first.
            await asyncio.to_thread(_remove_job_logs, home, pruning.prunable(ended_by, after))
            return await transact(partial(pruning.jobs, ended_by, after))

    while count > before:  # A job whose result was reused can be deleted only after the jobs that reused it.
        before, jobs = count, [0]
        while jobs := await delete_jobs(jobs[-1]):
            count += len(jobs)
            await asyncio.to_thread(_remove_job_logs, home, jobs)
    for job in [job.id for job in commit_loop.view.jobs.values() if job.task_ranges[0].spec.recurs]:
        while keys := await transact(partial(pruning.attempts, job, ended_by)):
            await asyncio.to_thread(_remove_attempt_logs, home, keys)
            await asyncio.gather(
                *(
                    leader.questions.ask(name, Forget(attempts=keys))
                    for name in commit_loop.gateway.sessions.open
                )
            )
    await transact(partial(pruning.claims, min(ended_by, commit_loop.now - _KEPT_MS)))
    await transact(partial(commit_loop.store.peers.prune_joints, min(ended_by, commit_loop.now - _KEPT_MS)))
    await transact(pruning.leftovers)
    await leader.files.collect()
    await asyncio.gather(*(_sweep(leader, worker) for worker in commit_loop.gateway.sessions.open))
    return count


def _remove_job_logs(home: Home, jobs: list[int]) -> None:
    for folder in (home.logs, home.copies):
        for job in jobs:
            shutil.rmtree(f"{folder}/{job}", ignore_errors=True)


def _remove_attempt_logs(home: Home, keys: list[AttemptKey]) -> None:
    for folder in (home.logs, home.copies):
        for path in (log_path(folder, key, stream) for key in keys for stream in LOG_FILES):
            with suppress(FileNotFoundError):
                os.unlink(path)


def stream_backup(home: Home, location: str) -> tuple[int, Iterator[bytes]]:
    """Copies the database, and returns the copy's size and content. Call it in a thread."""
    try:
        with tempfile.TemporaryDirectory(dir=home.path) as folder:
            backup(location, path := os.path.join(folder, "backup.db"))
            return os.path.getsize(path), _blocks(open(path, "rb"))
    except OSError as error:
        raise StoreError(f"cannot make a backup: {error.strerror}") from None


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while block := file.read(2**20):
            yield block
