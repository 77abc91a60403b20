"""Describes what running attempts, leases and bookings are using, and their histories."""

from collections.abc import Iterable, Iterator

from dibs.core.events import Target
from dibs.core.view import Run, SchedulerView, Worker
from dibs.model.protocol.samples import AttemptSample, GpuSample
from dibs.model.records import display_name
from dibs.model.resources import amounts_to_json, device_ids
from dibs.model.states import Kind
from dibs.model.text.timestamps import rfc3339
from dibs.model.use_history import UseHistory
from dibs.server.api.ids import task_id
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.stats.recorder import UseRecorder
from dibs.server.stats.schemas import GpuUse, HistoryPoint, StatsView


def runs_on(
    view: SchedulerView, workers: Iterable[Worker], kinds: Iterable[Kind] = (Kind.LEASE,)
) -> Iterator[Run]:
    """Yields the attempts that run on some workers, and their open claims of some kinds."""
    for worker in workers:
        yield from worker.attempts()
        for run in worker.runs.values() if view.claims else ():
            if (claim := view.claims.get(run.attempt.job)) and claim.kind in kinds:
                yield run


def all_runs(view: SchedulerView) -> Iterator[Run]:
    return runs_on(view, [*view.workers.values(), *view.proxies.values()])


def runs_of_job(view: SchedulerView, target: Target) -> list[Run]:
    """Lists the running attempts of a job or a task."""
    if not (job := view.jobs.get(target.job)) or not job.running:
        return []
    if target.position is not None or job.size == 1:
        runs: Iterable[Run] = filter(None, map(view.run_of, view.task_ranges(target)))
    else:  # An array may have far more task ranges than the site has attempts.
        runs = (run for run in all_runs(view) if run.task_range.job == target.job)
    return [run for run in runs if run.attempt.started_at is not None]


def runs_of_claim(view: SchedulerView, claim_id: int) -> list[Run]:
    """Lists an open lease or booking, and the attempts inside it."""
    if not (claim := view.claims.get(claim_id)) or not claim.holds_capacity:
        return []
    runs = runs_on(view, [view.worker_of(claim)], (Kind.LEASE, Kind.BOOKING))
    return [run for run in runs if claim_id in (run.attempt.job, run.attempt.claim)]


def describe(
    commit_loop: CommitLoop, recorder: UseRecorder, runs: Iterable[Run], most: int | None = None
) -> list[StatsView]:
    """Describes the runs in the order of their ids, or the first `most` of them."""
    runs = sorted(runs, key=lambda run: (run.task_range.job, run.task_range.first))[:most]
    store, claims, views = commit_loop.store, commit_loop.view.claims, []
    titles = store.history.titles({run.task_range.job for run in runs})
    for run in runs:
        attempt, task, series = run.attempt, run.task_range, recorder.fresh(run.attempt.key)
        sample = series.latest if series else AttemptSample(attempt.key)
        gpus, claim = {one.id: one for one in sample.gpus}, claims.get(task.job)
        idle_ms = series.idle_ms if series else None
        views.append(
            StatsView(
                job=str(claim.id) if claim else task_id(store, task.job, task.first),
                kind="job" if claim is None else "lease" if claim.kind is Kind.LEASE else "booking",
                name=claim.name if claim else titles[task.job][1],
                user=task.spec.user,
                worker=display_name(attempt.worker),
                attempt=attempt.number or None,
                inside=str(attempt.claim) if attempt.claim else None,
                granted=amounts_to_json(run.grant),
                cpu=sample.cpu,
                mem=sample.mem_bytes,
                gpus=[_gpu(gpus.get(one) or GpuSample(one)) for one in device_ids(run.grant)],
                idle_s=None if idle_ms is None else idle_ms / 1000,
                sampled_at=rfc3339(series.sampled_at) if series else None,
            )
        )
    return views


def _gpu(sample: GpuSample) -> GpuUse:
    return GpuUse(sample.id, sample.utilisation, sample.mem_bytes)


def points(history: UseHistory) -> list[HistoryPoint]:
    return [
        HistoryPoint(
            rfc3339(point.at),
            point.cpu.value,
            point.mem_bytes,
            [
                GpuUse(one, gpu.utilisation.value, gpu.mem_bytes)
                for one, gpu in zip(history.gpu_ids, point.gpus, strict=True)
            ],
        )
        for point in history.points
    ]
