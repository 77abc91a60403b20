"""What must be true of the core between events. Slow: for tests and simulations."""

from collections import Counter
from itertools import pairwise

from dibs.core.scheduler import Scheduler
from dibs.core.workers.capacity import take
from dibs.model.records import TaskRange
from dibs.model.states import State


def check(core: Scheduler) -> None:
    _check_room(core)
    assert min(core.fleet.pools_left.values(), default=0) >= 0, "a pool is overcommitted"
    _check_jobs(core)
    _check_queue(core)


def _check_room(core: Scheduler) -> None:
    for worker in (*core.fleet.workers.values(), *core.claims.open.values()):
        free = dict(worker.total)
        for run in worker.runs.values():
            take(free, run.grant)
            assert run.span.state is State.RUNNING and (run.is_claim or core.runs.by_span[run.span] is run)
        assert free == worker.free, f"{worker.name} has lost count of its room"
        assert min(free.values()) >= 0, f"{worker.name} is overcommitted: {free}"
        assert all(run.span.state is State.QUEUED for run in worker.window.values())
        for run in worker.staged.values():
            ready = core.runs.ready.get(run.span) is run
            assert run.span.state is (State.QUEUED if ready else State.PREPARING)
            assert run.span.terms.shape.staged_on == (worker.name if ready else None)


def _check_jobs(core: Scheduler) -> None:
    backlog = 0
    for job in core.tasks.jobs.values():
        counts: Counter[State] = Counter()
        for span in job.spans:
            counts[span.state] += span.size
            assert span.size > 0 and (span.state is not State.RUNNING or span in core.runs.by_span)
            assert (
                span.state is not State.WAITING
                or span.held
                or span.unmet
                or span.wake_at
                or span.verdict
                or span.terms.cache
            )
            assert span.terms.max_running is None or job.running <= span.terms.max_running
        assert all(before.end <= after.first for before, after in pairwise(job.spans))
        live = {
            State.WAITING: job.waiting,
            State.QUEUED: job.queued,
            State.RUNNING: job.running,
            State.PREPARING: job.preparing,
        }
        assert job.spans and counts == Counter(live), f"job {job.id} has lost count of its tasks"
        backlog += job.waiting + job.queued
    assert backlog == core.tasks.backlog


def _check_queue(core: Scheduler) -> None:
    in_lanes: set[TaskRange] = set()
    for lane in (
        lane
        for queue in (core.queue, core.tasks.unprepared, *core.tasks.claim_queues.values())
        for lane in queue.lanes.values()
    ):
        spans = list(lane)
        assert spans[0] is lane.head and len(spans) == lane.spans
        assert sum(span.size for span in spans) == lane.tasks
        assert all(span.state is State.QUEUED and span not in core.runs.by_span for span in spans)
        assert lane in lane.row.lanes and all(a.age < b.age for a, b in pairwise(lane.row.lanes))
        in_lanes.update(spans)
    for job in core.tasks.jobs.values():
        outside = [s for s in job.spans if s.state is State.QUEUED and s not in in_lanes]
        if parked := [span for span in outside if span not in core.runs.by_span]:
            assert core.tasks.capped(parked[0]) or in_lanes.intersection(job.spans), f"job {job.id} is stuck"
