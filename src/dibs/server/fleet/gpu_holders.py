"""Finds who holds each GPU of a worker, and for how long they have left it idle."""

from dibs.core.view import SchedulerView
from dibs.model.resources import device_ids
from dibs.server.fleet.schemas import HolderView
from dibs.server.stats.recorder import UseRecorder


def gpu_holders(view: SchedulerView, recorder: UseRecorder, name: str) -> dict[str, list[HolderView]]:
    """Returns the holders by the GPU's id. A lease or booking stands for the jobs inside it."""
    holders: dict[str, list[HolderView]] = {}
    for run in view.workers[name].runs.values() if name in view.workers else ():
        job, series = run.task_range.job, recorder.fresh(run.attempt.key)
        kind = claim.kind.value if (claim := view.claims.get(job)) else "job"
        samples = series.latest.gpus if series else ()
        idle_s = {one.id: one.idle_ms / 1000 for one in samples if one.idle_ms is not None}
        for gpu in device_ids(run.grant):
            holder = HolderView(kind, str(job), run.task_range.spec.user, idle_s.get(gpu))
            holders.setdefault(gpu, []).append(holder)
    return holders
