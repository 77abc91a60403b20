"""Cleans up old files on workers and makes backups, while leaving the commit loop mostly free."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import BinaryIO

from dibs.model.errors import StoreError
from dibs.model.protocol.packets import Forget, ListKept, SessionId
from dibs.model.records import AttemptKey
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import DAY
from dibs.server.logs.replication import OutOfReachError
from dibs.server.process.state import LeaderServices
from dibs.store.db.backup import backup
from dibs.store.db.database import batches
from dibs.store.store import Store
from dibs.system import clock
from dibs.system.home import LOG_FILES, Home

LEASES_KEPT_MS = DAY
"""An ended lease and its workspace are kept for at least this long, so that they can be inspected."""
_SWEEP_S, _POLL_S = 3600, 1.0
_ATTEMPTS_AT_A_TIME = 1000


async def keep_sweeping(leader: LeaderServices) -> None:
    """Cleans up old files on each worker whenever it connects, and then hourly, until cancelled."""
    while True:
        swept: dict[str, SessionId] = {}
        for _ in range(int(_SWEEP_S / _POLL_S)):
            await asyncio.sleep(_POLL_S)
            for worker, session in list(leader.commit_loop.gateway.sessions.open.items()):
                if swept.get(worker) != session.id:
                    swept[worker] = session.id
                    with suppress(StoreError, OutOfReachError):
                        await sweep(leader, worker, release_copied=True)


async def sweep(leader: LeaderServices, worker: str, release_copied: bool = False) -> None:
    """Has a worker delete expired logs, pruned jobs' files, and the workspaces of long-ended leases.

    With `release_copied`, the worker also deletes the logs of ended jobs, once the server has copies.
    """
    store, after = leader.commit_loop.store, 0
    while kept := await leader.questions.ask(worker, ListKept(after)):
        existing = store.queries.existing(kept.jobs) if kept.jobs else set()
        jobs = [job for job in kept.jobs if job not in existing]
        leases = [] if after else [lease for lease in kept.leases if _ended_long_ago(store, lease)]
        if jobs or leases:
            await leader.questions.ask(worker, Forget(jobs, leases=leases))
        async for keys, finished in expired_logs(store, sorted(existing)):
            await leader.questions.ask(worker, Forget(logs=[(key, []) for key in keys], finished=finished))
        for job in sorted(existing) if release_copied else ():
            if job not in leader.commit_loop.view.jobs and leader.replicator.worker_copies.are_spare(worker):
                await _release_copied(leader, worker, job)
        if not kept.jobs or kept.jobs[-1] <= after:
            return
        after = kept.jobs[-1]


def _ended_long_ago(store: Store, lease_id: int) -> bool:
    lease = store.queries.claim(lease_id)
    return lease is None or (
        not lease.holds_capacity and (lease.ended_at or NEVER) < clock.now() - LEASES_KEPT_MS
    )


async def expired_logs(store: Store, jobs: list[int]) -> AsyncIterator[tuple[list[AttemptKey], list[int]]]:
    """Yields batches of these jobs' attempts whose logs have expired, and the jobs left with no logs."""
    expired_by = store.pruning.logs_expired_by()
    for _, batch in batches(jobs if expired_by else ()):
        keys, finished = list[AttemptKey](), []
        for job, job_end in store.pruning.submitted_by(batch, expired_by):
            for found in store.pruning.attempt_ends(job):
                keys += [
                    (job, position, number) for position, number, end in found if end and end <= expired_by
                ]
                if len(keys) >= _ATTEMPTS_AT_A_TIME:
                    yield keys, []
                    keys = []
                await asyncio.sleep(0)
            finished += [job] if job_end and job_end <= expired_by else []
        if keys or finished:
            yield keys, finished
        await asyncio.sleep(0)


async def _release_copied(leader: LeaderServices, worker: str, job: int) -> None:
    """Copies what the server lacks of a job's logs on a worker, and has the worker delete its own."""
    store, last = leader.commit_loop.store, (job, 0, 0)
    entry, expired_by = store.queries.job(job), store.pruning.logs_expired_by()
    while entry and (attempts := store.queries.written_on(worker, last)):
        last = attempts[-1].key
        attempts = [one for one in attempts if one.outcome and one.outcome.ended_at > expired_by]
        for attempt in attempts:
            for name in LOG_FILES:
                await leader.replicator.catch_up(attempt, entry.user, name)
        await leader.replicator.worker_copies.release(worker, attempts)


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
