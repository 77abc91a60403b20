"""Submits more jobs, or more items, than one commit should take.

The jobs' ids are reserved first, so that the jobs can be worked out and their items written in turns.
Nothing reads the items of a job that has no row. One commit then checks the queue's limits and stores the
jobs as the pieces of a large change, and that commit decides. If it never comes, the items are deleted.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from weakref import WeakValueDictionary

from msgspec import json

from dibs.model.errors import DibsError, StoreError, UnreachableError
from dibs.server.api.principal import Principal
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.pacing import paced, split
from dibs.server.jobs.bulk import large_changes
from dibs.server.jobs.bulk.new_jobs import NewJobs
from dibs.server.jobs.bulk.pieces import PIECE
from dibs.server.jobs.submit import Submission
from dibs.server.jobs.validate import ValidatedJob

ITEMS_AT_A_TIME = 100_000
_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
"""A user's submissions with keys take turns, because a key is known only once its piece has been stored."""


async def submit(commit_loop: CommitLoop, caller: Principal, steps: Mapping[str, ValidatedJob]) -> Submission:
    """Stores all of the jobs or none, in several commits if they are very many."""
    jobs = steps.values()
    keyed = any(job.spec.key is not None for job in jobs)
    large = len(jobs) > PIECE or sum(len(job.items) for job in jobs) > ITEMS_AT_A_TIME

    def at_once() -> Submission:
        submission = Submission(commit_loop, caller, steps)
        submission.commit()
        return submission

    async with _turns.setdefault(caller.user, asyncio.Lock()) if keyed else nullcontext():
        if not large:
            return await commit_loop.transact(at_once)
        if keyed:
            await large_changes.finish(commit_loop)  # A failed commit may have left pieces with these keys.
        submission = await accept(commit_loop, caller, steps)
        await large_changes.finish_accepted(commit_loop)
        return submission


async def accept(
    commit_loop: CommitLoop,
    caller: Principal,
    steps: Mapping[str, ValidatedJob],
    with_it: Callable[[], None] = lambda: None,
) -> Submission:
    """Stores the jobs as pieces. `with_it` runs in the commit that decides, and may still refuse."""
    store, submission = commit_loop.store, Submission(commit_loop, caller, steps, numbered=False)
    ids = await commit_loop.transact(partial(store.reserve_ids, len(steps)))
    try:
        async for _ in paced(submission.number(ids.start)):
            pass
        async for _ in paced(submission.check_each()):
            pass
        new = submission.new_jobs()
        if with_items := [(record.id, job) for record, job in new if job.items]:
            submission.check_whole()  # Deleting the items of refused jobs would be one long commit.
            await _write_items(commit_loop, with_items)
        now = commit_loop.now
        pieces = [json.encode(NewJobs.of(caller.user, part, now)) async for part in paced(split(new, PIECE))]

        def decide() -> None:
            submission.check_whole()
            with_it()
            store.pending_changes.add(pieces)
            store.release_ids(ids[len(new) :])

        await commit_loop.transact(decide)
    except DibsError as error:
        # After a failure of the database, the last commit may yet have been made.
        if not isinstance(error, StoreError | UnreachableError):
            with suppress(StoreError, UnreachableError):
                await commit_loop.transact(partial(_undo, commit_loop, ids))
        raise
    return submission


def _undo(commit_loop: CommitLoop, ids: range) -> None:
    commit_loop.store.programs.drop_unowned_items(ids)
    commit_loop.store.release_ids(ids)


async def _write_items(commit_loop: CommitLoop, jobs: list[tuple[int, ValidatedJob]]) -> None:
    batch, size = list[tuple[int, ValidatedJob, int]](), 0

    def write() -> None:
        for job, one, first in batch:
            commit_loop.store.programs.add_items(job, one.items[first : first + ITEMS_AT_A_TIME], first)

    for job, one in jobs:
        for first in range(0, len(one.items), ITEMS_AT_A_TIME):
            batch.append((job, one, first))
            if (size := size + min(len(one.items) - first, ITEMS_AT_A_TIME)) >= ITEMS_AT_A_TIME:
                await commit_loop.transact(write)
                batch, size = [], 0
    if batch:
        await commit_loop.transact(write)


async def recover(commit_loop: CommitLoop) -> None:
    """Finishes the changes that a crash has cut short, and deletes what it left of any other submission."""
    await large_changes.finish(commit_loop)
    store = commit_loop.store
    await commit_loop.transact(lambda: store.programs.drop_unowned_items(range(store.next_id())))
