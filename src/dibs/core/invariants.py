"""Checks what must be true of the core between events.

The checks are slow: use them in tests and simulations.
"""

from collections import Counter, defaultdict
from itertools import pairwise

from dibs.core.claims.job_index import JobsByClaim
from dibs.core.claims.timeline import Timeline
from dibs.core.queue.fair_share import Share
from dibs.core.scheduler import Scheduler
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import take, with_freed
from dibs.model.jobs.pauses import while_paused
from dibs.model.records import TaskRange
from dibs.model.states import State
from dibs.model.text.timestamps import NEVER


def check(core: Scheduler) -> None:
    _check_capacity(core)
    _check_pools(core)
    _check_jobs(core)
    _check_queue(core)
    _check_shares(core)
    _check_pauses(core)


def _check_capacity(core: Scheduler) -> None:
    for worker in (*core.fleet.workers.values(), *core.claims.open.values()):
        free = dict(worker.total)
        for run in worker.runs.values():
            take(free, worker.taken_by(run))
            assert (run.task_range.state is State.RUNNING or run.runs_step) and (
                run.is_claim or core.runs.by_range[run.task_range] is run
            )
        assert free == worker.free, f"{worker.name} has lost count of its capacity"
        assert min(free.values()) >= 0, f"{worker.name} is overcommitted: {free}"
        assert all(run.task_range.state is State.QUEUED for run in worker.window.values())
        for run in worker.staged.values():
            ready = core.runs.ready.get(run.task_range) is run
            assert run.task_range.state is (State.QUEUED if ready else State.PREPARING)
            assert run.task_range.spec.shape.staged_on == (worker.name if ready else None)
            holds = run.key in worker.runs or run.key in worker.claim_attempts
            assert holds == run.runs_step, f"job {run.task_range.job} holds capacity outside its prepare step"
            assert ready or not run.task_range.spec.deferred


def _check_pools(core: Scheduler) -> None:
    pools, claims = core.fleet.pools, core.claims
    if not pools.total:
        return
    runs = [run for worker in core.fleet.workers.values() for run in worker.runs.values()]
    holders = {run for run in runs if pools.pooled(run.grant)}
    holders |= {inner.parent_claim for inner in pools.open.values() if inner.parent_claim}
    assert holders == set(pools.runs.values()), "the pools have lost count of their holders"
    assert with_freed(pools.free, map(pools.taken_by, holders)) == pools.total, "the pools have lost count"
    assert min(pools.free.values()) >= 0, "a pool is overcommitted"
    for run in runs:
        inner = pools.open.get(run.task_range.spec.claim or 0)
        assert run.drawn_from is inner and (not inner or inner.runs[run.key] is run)
    booked = (one for one in claims.live.values() if one.counts and one.id not in claims.open)
    assert set(pools.calendar) == {one for one in booked if pools.pooled(one.grant)}
    promised = Timeline(pools).capacity(core.context.now, NEVER)
    assert min(promised.values()) >= 0, f"a pool is promised beyond its size: {promised}"


def _check_shares(core: Scheduler) -> None:
    shares, claims = core.shares, core.claims
    runs: dict[Share, set[ActiveAttempt]] = defaultdict(set)
    bookings: dict[Share, set[int]] = defaultdict(set)
    for worker in (*core.fleet.workers.values(), core.fleet.pools):
        for run in worker.runs.values():
            claim = claims.live[run.task_range.job] if run.is_claim else None
            owner = claim or run.task_range.spec
            for share in shares.of(owner.user, owner.group) if not claim or claim.counts else ():
                runs[share].add(run)
        for booking in worker.calendar:
            for share in shares.of(booking.user, booking.group) if booking.counts else ():
                bookings[share].add(booking.id)
    for share in (*shares.values(), *shares.group_shares.values()):
        assert set(share.runs) == runs[share], f"{share.name} has lost count of its attempts"
        assert set(share.bookings) == bookings[share], f"{share.name} has lost count of its bookings"
        firm = [run for run in share.runs if not run.task_range.spec.preemptible]
        for counted, holders in ((share.held, share.runs), (share.charged, firm)):
            total = with_freed(dict.fromkeys(counted, 0), (run.counted for run in holders))
            assert counted == total, f"{share.name} has lost count of its holdings"


def _check_pauses(core: Scheduler) -> None:
    pauses, runs = core.runs.pauses, core.runs.by_range.values()
    assert set(pauses.pausing) == {run for run in runs if run.is_pausing}
    assert set(pauses.workers) == {run.worker for run in runs if run.is_paused}
    for run in runs:
        attempt, pause = run.attempt, run.pause
        assert pause is (attempt.pauses.current if attempt.pauses else None)
        assert (run in run.worker.paused) == run.is_paused
        held = (while_paused(run.whole, pause.gpu_bytes), () if run.is_paused else run.lent) if pause else ()
        assert dict(run.grant) == (with_freed({}, held) if pause else dict(run.whole))
        assert not pause or run.task_range.spec.nodes == 1
        assert run.resumes_by is None or (pause and run.is_paused and not pause.held_by)


def _check_jobs(core: Scheduler) -> None:
    backlog = 0
    for job in core.tasks.jobs.values():
        counts: Counter[State] = Counter()
        for task_range in job.task_ranges:
            counts[task_range.state] += task_range.size
            assert task_range.size > 0 and (
                task_range.state is not State.RUNNING or task_range in core.runs.by_range
            )
            assert (
                task_range.state is not State.WAITING
                or task_range.held
                or task_range.unmet
                or task_range.wake_at
                or task_range.verdict
                or task_range.spec.cache
            )
            assert not task_range.spec.deferred or task_range in core.runs.ready
            assert (most := task_range.spec.max_running) is None or core.tasks.running_beside(
                task_range
            ) <= most
        assert all(before.end <= after.first for before, after in pairwise(job.task_ranges))
        live = {
            State.WAITING: job.waiting,
            State.QUEUED: job.queued,
            State.RUNNING: job.running,
            State.PREPARING: job.preparing,
        }
        assert job.task_ranges and counts == Counter(live), f"job {job.id} has lost count of its tasks"
        backlog += job.waiting + job.queued
    assert backlog == core.tasks.backlog
    by_claim = JobsByClaim()
    for task_range in (one for job in core.tasks.jobs.values() for one in job.task_ranges):
        by_claim.count(task_range.job, task_range.spec, task_range.size)
    assert by_claim == core.tasks.by_claim, "the claims have lost count of their jobs"


def _check_queue(core: Scheduler) -> None:
    in_lanes: set[TaskRange] = set()
    for lane in (
        lane
        for queue in (core.queue, core.tasks.unprepared, *core.tasks.claim_queues.values())
        for lane in queue.lanes.values()
    ):
        task_ranges = list(lane)
        assert task_ranges[0] is lane.head and len(task_ranges) == lane.task_ranges
        assert sum(task_range.size for task_range in task_ranges) == lane.tasks
        assert all(
            task_range.state is State.QUEUED and task_range not in core.runs.by_range
            for task_range in task_ranges
        )
        assert lane in lane.group.lanes and all(a.age < b.age for a, b in pairwise(lane.group.lanes))
        in_lanes.update(task_ranges)
    for job in core.tasks.jobs.values():
        outside = [s for s in job.task_ranges if s.state is State.QUEUED and s not in in_lanes]
        if parked := [task_range for task_range in outside if task_range not in core.runs.by_range]:
            executor = parked[0].spec.executor
            alike = (
                one for one in in_lanes if one.job == job.id or (executor and one.spec.executor == executor)
            )
            assert core.tasks.capped(parked[0]) or any(alike), f"job {job.id} is stuck"
