"""Describes the queue: the first task of each lane in order, and each worker's prefetch window."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from time import thread_time

from msgspec import Struct

from dibs.core.view import (
    QueueHead,
    Run,
    Worker,
)
from dibs.model.records import TaskRange
from dibs.model.resources import CPU, GPU, MEM, amounts_to_json, shape_to_json
from dibs.model.states import State
from dibs.model.text.timestamps import NEVER, rfc3339
from dibs.server.admin import views
from dibs.server.api.ids import task_id
from dibs.server.api.schemas import Amounts
from dibs.server.dashboard.schemas import Head, Overview
from dibs.server.dashboard.timeline import head_name
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.jobs.views import moment
from dibs.server.process.state import LeaderServices
from dibs.system import clock

_LANES_SHOWN = 50
_LANES_SEARCHED, _RANGES_SEARCHED = 500, 200
_ESTIMATING_S = 0.02
"""After this much CPU time, an overview estimates no further start but that of the caller's first job."""
_MOST_ESTIMATING_S = 0.1
"""After this much, it also gives up an estimate that is under way, which `dibs why` would finish."""


class LaneView(Struct):
    head: str
    phase: str
    """The phase that the lane is waiting for: `prepare` or `run`."""
    tasks: int
    user: str
    priority: int
    kind: str | None
    needs: Amounts
    why: str


class WindowView(Struct):
    worker: str
    running: int
    prepare_slots: int
    preparing: list[str]
    ready: list[str]
    """The tasks that have been prepared, or that were sent ahead because they are very short."""
    earmarked_for: list[str]
    prepare_slots_used: int
    """A prepare step that has needs of its own uses no slot, whether it waits or runs."""


class KindSelectorView(Struct):
    kind: str
    selector: str
    trouble: str | None


class QueueView(Struct):
    lanes: list[LaneView]
    """The first fifty lanes of each phase."""
    windows: list[WindowView]
    file_store_used: int
    file_store_size: int
    selector: str | None
    selector_trouble: str | None
    kind_selectors: list[KindSelectorView]


def queue_view(leader: LeaderServices) -> QueueView:
    view, policy = leader.commit_loop.view, leader.commit_loop.settings.policy

    def lane_view(lane: QueueHead, phase: str) -> LaneView:
        spec, head = lane.spec, lane.head
        name = str(head.job) if spec.lease else task_id(leader.commit_loop.store, head.job, head.first)
        why = view.why(head, clock.now(), briefly=True).short
        return LaneView(
            name,
            phase,
            lane.tasks,
            spec.user,
            spec.priority,
            spec.shape.kind,
            shape_to_json(spec.shape)[0],
            why,
        )

    def window_view(worker: Worker) -> WindowView:
        def ids(runs: list[Run]) -> list[str]:
            return [
                task_id(leader.commit_loop.store, run.task_range.job, run.task_range.first) for run in runs
            ]

        runs = [*worker.staged.values(), *worker.window.values()]
        preparing = [r for r in runs if r.task_range.state is State.PREPARING or r.task_range.spec.deferred]
        return WindowView(
            *(worker.name, len(worker.attempts()), worker.machine.prepare_slots),
            preparing=ids(preparing),
            ready=ids([run for run in runs if run not in preparing]),
            earmarked_for=[str(earmark.job) for earmark in view.earmarks(worker.name)],
            prepare_slots_used=sum(not (run.runs_step or run.task_range.spec.deferred) for run in preparing),
        )

    phases = (("run", view.queue_heads()), ("prepare", view.queue_heads(to_prepare=True)))
    return QueueView(
        [lane_view(lane, phase) for phase, heads in phases for lane in islice(heads, _LANES_SHOWN)],
        [window_view(worker) for worker in view.workers.values()],
        *(leader.files.used_bytes, leader.files.limit_bytes),
        *(policy.selector, view.selector_trouble(policy.selector) if policy.selector else None),
        [KindSelectorView(kind, name, view.selector_trouble(name)) for kind, name in policy.kind_selectors],
    )


class _QueuedJob(Struct):
    lane: QueueHead
    first: TaskRange
    tasks: int


def _jobs_in(lane: QueueHead, most: int) -> list[_QueuedJob]:
    jobs: dict[int, _QueuedJob] = {}
    for task_range in islice(lane, _RANGES_SEARCHED):
        if task_range.job not in jobs and len(jobs) == most:
            break
        jobs.setdefault(task_range.job, _QueuedJob(lane, task_range, 0)).tasks += task_range.size
    return list(jobs.values())


def _heads(commit_loop: CommitLoop, user: str, most: int, now: int) -> Iterator[Head]:
    view, began_s = commit_loop.view, thread_time()
    lanes = list(islice(view.queue_heads(), _LANES_SEARCHED))
    own = next((lane for lane in lanes if lane.spec.user == user), None)
    rounds = zip_longest(*(_jobs_in(lane, most + 1 - len(lanes[:most])) for lane in lanes[:most]))
    jobs = list(filter(None, chain.from_iterable(rounds)))[:most]
    jobs += _jobs_in(own, 1) if own and own not in lanes[:most] else []
    earmarked = {one.lane: one.start for one in view.earmarks()}
    for one in jobs:
        spec, job, leads = one.lane.spec, one.first.job, one.first is one.lane.head
        in_full = (leads and one.lane is own) or thread_time() - began_s < _ESTIMATING_S
        why = view.why(one.first, now, briefly=not in_full)
        for _ in why.work_out_start():
            if thread_time() - began_s > _MOST_ESTIMATING_S:
                break
        start = earmarked.get(one.lane, NEVER) if leads else NEVER
        yield Head(
            *(str(job), "lease" if spec.lease else "job", head_name(commit_loop, job), spec.user, one.tasks),
            *(shape_to_json(spec.shape)[0], why.short),
            moment(max(now, start) if start < NEVER else why.start),
        )


def overview(commit_loop: CommitLoop, user: str, heads: int) -> Overview:
    view, now = commit_loop.view, max(commit_loop.now, clock.now())
    workers = view.workers.values()
    usable = [worker for worker in workers if worker.usable]
    available = [worker.available for worker in usable]
    return Overview(
        site=commit_loop.name,
        now=rfc3339(now),
        workers=Counter(map(views.worker_state, workers)),
        total=amounts_to_json(
            (name, sum(one.total.get(name, 0) for one in workers)) for name in (CPU, MEM, GPU)
        ),
        free=amounts_to_json(
            (name, sum(max(0, one.get(name, 0)) for one in available)) for name in (CPU, MEM, GPU)
        ),
        running=sum(len(worker.attempts()) for worker in workers),
        queued=view.backlog,
        heads=list(_heads(commit_loop, user, heads, now)),
    )
