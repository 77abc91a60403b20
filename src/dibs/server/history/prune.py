"""Deletes ended jobs with their logs and files, in batches that leave the commit loop free in between."""

import asyncio
import shutil
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from dibs.model.errors import DiskFullError
from dibs.model.protocol.packets import Forget
from dibs.model.records import AttemptKey
from dibs.model.text.escaping import plural
from dibs.model.text.timestamps import rfc3339
from dibs.server.engine.pacing import split
from dibs.server.process import disk_reserve, housekeeping
from dibs.server.process.state import LeaderServices
from dibs.store.pruning import JOBS_AT_A_TIME, Pruning
from dibs.system import capped_logs
from dibs.system.home import Home

T = TypeVar("T")


@dataclass
class PrunePlan:
    """The jobs that a prune deletes. A dry run reports the plan, so the two cannot differ."""

    ended_by: int
    whole_site: bool
    batches: list[list[int]] = field(default_factory=list)
    """The jobs in order of deletion. A job whose result was reused comes after the jobs that reused it."""
    owners: dict[int, str] = field(default_factory=dict)
    """The user of each job in `batches`."""
    kept: dict[int, str] = field(default_factory=dict)
    """The reason for keeping each job that was considered and is not in `batches`."""

    def summary(self) -> str:
        return f"{plural(len(self.owners), 'job')} that had ended by {rfc3339(self.ended_by)}"


async def plan(pruning: Pruning, ended_by: int, named: list[int] | None = None) -> PrunePlan:
    """Chooses the jobs that had ended by `ended_by` and that nothing needs, out of all or of those named."""
    chosen, before = PrunePlan(ended_by, named is None), -1
    batches = pruning.ended(ended_by) if named is None else split(named, JOBS_AT_A_TIME)
    while len(chosen.owners) > before:
        before, chosen.kept = len(chosen.owners), {}
        for batch in batches:
            owners, kept = pruning.examine(batch, ended_by, gone=chosen.owners)
            chosen.batches += [list(owners)] if owners else []
            chosen.owners |= owners
            chosen.kept |= kept
            await asyncio.sleep(0)
        batches = split(list(chosen.kept), JOBS_AT_A_TIME)
    return chosen


async def carry_out(
    leader: LeaderServices,
    home: Home,
    chosen: PrunePlan,
    record: Callable[[list[int], bool], None],
    thorough: bool,
) -> None:
    """Deletes the jobs of a plan. One that has been retried or become needed since moves to `chosen.kept`.

    `record` is called inside each transaction, with the jobs that it deletes and whether it is the first.
    A `thorough` prune looks for unused files even if it has deleted no job.
    """
    commit_loop, pruning = leader.commit_loop, leader.commit_loop.store.pruning

    def transact(step: Callable[[], T]) -> Awaitable[T]:
        return disk_reserve.with_reserve(home, partial(commit_loop.transact, step))

    def delete(batch: list[int], first: bool) -> tuple[list[int], dict[int, str]]:
        owners, kept = pruning.examine(batch, chosen.ended_by)
        pruning.delete(jobs := list(owners))
        record(jobs, first)
        return jobs, kept

    for number, batch in enumerate(chosen.batches or [[]]):
        try:
            jobs, kept = await commit_loop.transact(step := partial(delete, batch, number == 0))
        except DiskFullError:  # Deleting rows takes space too, so delete the logs first.
            await asyncio.to_thread(_remove_job_logs, home, list(pruning.examine(batch, chosen.ended_by)[0]))
            jobs, kept = await transact(step)
        chosen.kept |= kept
        for job in set(batch).difference(jobs):
            del chosen.owners[job]
        await asyncio.to_thread(_remove_job_logs, home, jobs)
        await sweep(leader, home)
    attempts = 0
    if chosen.whole_site:
        for job in [job.id for job in commit_loop.view.jobs.values() if job.task_ranges[0].spec.recurs]:
            while keys := await transact(partial(pruning.attempts, job, chosen.ended_by)):
                attempts += len(keys)
                await _remove_attempt_logs(leader, home, keys)
        closed_by = min(chosen.ended_by, commit_loop.now - housekeeping.LEASES_KEPT_MS)
        await transact(partial(pruning.claims, closed_by))
        await transact(partial(commit_loop.store.peers.prune_multi_site_bookings, closed_by))
    if chosen.owners or attempts or thorough:
        await transact(pruning.leftovers)
        await leader.files.collect()
        workers = list(commit_loop.gateway.sessions.open)
        await asyncio.gather(*(housekeeping.sweep(leader, worker) for worker in workers))


async def sweep(leader: LeaderServices, home: Home) -> None:
    """Deletes the rows of pruned arrays' tasks. A new leader does so too, in case a prune was cut short."""
    commit_loop, pruning = leader.commit_loop, leader.commit_loop.store.pruning
    while pruning.unswept():
        await disk_reserve.with_reserve(home, partial(commit_loop.transact, pruning.sweep))


def _remove_job_logs(home: Home, jobs: list[int]) -> None:
    for folder in (home.logs, home.copies):
        for job in jobs:
            shutil.rmtree(f"{folder}/{job}", ignore_errors=True)


async def _remove_attempt_logs(leader: LeaderServices, home: Home, keys: list[AttemptKey]) -> None:
    for folder in (home.logs, home.copies):
        await asyncio.to_thread(capped_logs.remove_attempts, folder, keys)
    workers = list(leader.commit_loop.gateway.sessions.open)
    await asyncio.gather(*(leader.questions.ask(name, Forget(attempts=keys)) for name in workers))
