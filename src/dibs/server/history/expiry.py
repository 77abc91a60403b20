"""Applies `keep_jobs`, `keep_actions` and `keep_logs`, which delete old jobs and logs without being asked."""

import asyncio
from contextlib import suppress
from functools import partial

from dibs.model.access.audit import AuditEntry
from dibs.model.errors import StoreError
from dibs.model.text.units import HOUR
from dibs.server.history import prune
from dibs.server.process import disk_reserve, housekeeping
from dibs.server.process.state import LeaderServices
from dibs.system import capped_logs, clock
from dibs.system.home import Home, numbered

_POLL_S = 1.0
_ACTIONS_AT_A_TIME = 50_000
_PASSES = 10
"""A period that is shorter than this many hours is checked this many times in each period."""


async def keep_expiring(leader: LeaderServices, home: Home) -> None:
    """Deletes what has expired, hourly and whenever the settings change, until cancelled."""
    commit_loop, applied, due = leader.commit_loop, None, 0
    while True:
        await asyncio.sleep(_POLL_S)
        settings = commit_loop.settings
        periods = settings.keep_jobs_ms, settings.keep_logs_ms, settings.keep_actions_ms
        if periods == applied and clock.steady() < due:
            continue
        with suppress(StoreError):
            await _expire_actions(leader, home, settings.keep_actions_ms)
            await _expire(leader, home, settings.keep_jobs_ms, settings.keep_logs_ms)
        applied, due = periods, clock.steady() + min([HOUR, *(ms // _PASSES for ms in periods if ms)])


async def _expire_actions(leader: LeaderServices, home: Home, actions_ms: int | None) -> None:
    """Deletes the old actions of builds. That is routine, so the audit log is not told."""
    store, ended_by = leader.commit_loop.store, clock.now() - (actions_ms or 0)
    while actions_ms and (jobs := store.builds.ended_actions(ended_by, _ACTIONS_AT_A_TIME)):
        plan = await prune.plan(store.pruning, ended_by, jobs)
        await prune.carry_out(leader, home, plan, lambda jobs, first: None, thorough=False)
        if not plan.owners or len(jobs) < _ACTIONS_AT_A_TIME:
            return


async def _expire(leader: LeaderServices, home: Home, jobs_ms: int | None, logs_ms: int | None) -> None:
    commit_loop, pruning, now = leader.commit_loop, leader.commit_loop.store.pruning, clock.now()
    if jobs_ms:
        plan = await prune.plan(pruning, max(0, now - jobs_ms))

        def record(jobs: list[int], first: bool) -> None:
            if first and plan.owners:
                detail = f"{plan.summary()} (keep_jobs)"
                commit_loop.audit(AuditEntry(commit_loop.now, None, "site.prune", "", None, detail))

        await prune.carry_out(leader, home, plan, record, thorough=False)
    # The time is stored before any file is deleted, so that no log is ever missing without an explanation.
    if logs_ms or pruning.logs_expired_by() > now:
        step = partial(pruning.expire_logs, now - logs_ms if logs_ms else 0, now)
        await disk_reserve.with_reserve(home, partial(commit_loop.transact, step))
    if logs_ms:
        for folder in (home.logs, home.copies):
            jobs = await asyncio.to_thread(numbered, folder)
            async for keys, finished in housekeeping.expired_logs(commit_loop.store, jobs):
                await asyncio.to_thread(capped_logs.remove_attempts, folder, keys, finished)
        for worker in list(commit_loop.gateway.sessions.open):
            await housekeeping.sweep(leader, worker)
    if commit_loop.store.usage.has_old_seconds(now):
        await commit_loop.transact(partial(commit_loop.store.usage.drop_old_seconds, now))
