"""Copies to the server any logs that exist only on a worker that is about to be removed."""

import asyncio

from dibs.model.protocol.packets import ListKept
from dibs.model.records import Attempt
from dibs.server.process.state import LeaderServices
from dibs.system.capped_logs import log_size
from dibs.system.home import STREAMS, TIMES, Home, log_path


async def logs(home: Home, leader: LeaderServices, worker: str) -> bool:
    """Copies what is missing of a worker's logs. Most were already copied while they were written.

    If the worker does not answer, this function returns False or raises OutOfReachError.
    """
    after = 0
    while kept := await leader.questions.ask(worker, ListKept(after)):
        if not kept.jobs or kept.jobs[-1] <= after:
            return True
        for job in kept.jobs:
            await _copy_job(home, leader, worker, job)
        after = kept.jobs[-1]
    return False


async def _copy_job(home: Home, leader: LeaderServices, worker: str, job: int) -> None:
    queries, last = leader.commit_loop.store.queries, (job, 0, 0)
    entry = queries.job(job)
    while entry and (attempts := queries.written_on(worker, last)):
        for attempt in attempts:
            for stream in STREAMS:
                await _copy_rest(home, leader, attempt, entry.user, stream)
            await leader.replicator.catch_up(attempt, entry.user, TIMES)
        last = attempts[-1].key
        await asyncio.sleep(0)


async def _copy_rest(home: Home, leader: LeaderServices, attempt: Attempt, user: str, stream: str) -> None:
    """Copies the rest of one log, by reading it.

    The loop repeats for as long as the copy grows, because another reader may be extending the same copy.
    """
    path, offset = log_path(home.copies, attempt.key, stream), -1
    while offset < (offset := log_size(path)) < (getattr(attempt.outcome, f"{stream}_bytes") or 0):
        async for _ in leader.replicator.read(attempt, user, stream, offset):
            pass
