"""Fits new needs to a booking that exists already, so that its GPUs and its jobs are disturbed least."""

from msgspec.structs import replace

from dibs.core.claims.job_index import JobsByClaim
from dibs.core.workers.capacity import Capacity, lacking, with_freed
from dibs.core.workers.gpu_access import Consider
from dibs.core.workers.worker import WorkerState
from dibs.model.records import Claim
from dibs.model.resources import Amounts, Shape, device_ids
from dibs.model.text.units import WHOLE


def refit(
    worker: WorkerState,
    shape: Shape,
    capacity: Capacity,
    before: Claim,
    inner: WorkerState | None,
    gpus: Consider,
) -> Amounts | None:
    """Like `WorkerState.fit`, but prefers the GPUs that the booking's tasks use, and then its other GPUs."""
    if not (grant := worker.fit(shape, capacity, gpus=gpus)) or not (chosen := device_ids(grant)):
        return grant
    busy = [one for run in inner.runs.values() for one in device_ids(run.grant)] if inner else []
    single = replace(shape, gpu=min(shape.gpu, WHOLE), most=())
    kept = [
        one
        for one in (*busy, *device_ids(before.grant))
        if (not shape.devices or one in shape.devices)
        and worker.fit(replace(single, device=one), capacity, gpus=gpus)
    ]
    ids = list(dict.fromkeys(kept + chosen))[: len(chosen)]
    return worker.fit(replace(shape, device=",".join(ids)), capacity, gpus=gpus)


def jobs_left_out(
    smaller: WorkerState, inner: WorkerState | None, booking: int, index: JobsByClaim
) -> list[int]:
    """Lists the jobs that run in a booking or wait for it, and would not fit if its inside were `smaller`."""
    taken = {run: inner.taken_by(run) for run in inner.runs.values()} if inner else {}
    short = set(lacking(smaller.total, tuple(with_freed({}, taken.values()).items())))
    jobs = [run.task_range.job for run, grant in taken.items() if short.intersection(dict(grant))]
    jobs += sorted(index.jobs(booking, lambda spec: smaller.could_hold(spec.shape) is None))
    return list(dict.fromkeys(jobs))
