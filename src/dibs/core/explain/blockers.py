"""Explains what keeps a queued task off one worker.

Four causes are checked in turn: too little is free or open to the task's user, a booking needs the free
capacity, a paused job needs it to resume, or it is earmarked for another job.
"""

from dibs.core.claims.timeline import Timeline, beside_paused, needed_on, unbooked
from dibs.core.explain.answer import Why, job_ids
from dibs.core.explain.pauses import pauses_for, ways_back
from dibs.core.explain.unschedulable import gpu_need
from dibs.core.placement.earmarks import Earmark, plan, usable_capacity
from dibs.core.queue.queue import Lane
from dibs.core.scheduler import Scheduler
from dibs.core.workers.capacity import lacking, with_freed
from dibs.core.workers.gpu_access import Consider
from dibs.core.workers.worker import CLOSING, WorkerState
from dibs.model.records import SchedulingSpec, TaskRange
from dibs.model.resources import CPU, DISK, GPU, KIND, MEM, PEAK, Shape, describe
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import SECOND, WHOLE, format_duration, format_size

_IDLE_HOLDERS_SHOWN = 3


class Obstacles:
    """Adds reasons and hints to a `Why`, for one worker at a time."""

    def __init__(
        self, why: Why, core: Scheduler, task_range: TaskRange, lane: Lane | None, now: int, top_priority: int
    ) -> None:
        """`top_priority` is the highest that the asker may give the job, so hints suggest none above it."""
        self._top_priority = top_priority
        self._why = why
        self._core = core
        self._task_range = task_range
        self._spec = task_range.spec
        self._lane = lane
        self._now = now
        self._named = core.claims.named

    def on(self, worker: WorkerState) -> None:
        why, spec = self._why, self._spec
        earmarks = self._core.earmarks.get(worker, [])
        others = [earmark for earmark in earmarks if earmark.lane is not self._lane]
        staying = worker.staying_paused_for(self._lane)
        if not worker.fit(spec.shape, worker.free):
            closed_gpus(why, worker, spec.shape)
            if not worker.fit(spec.shape, worker.free, gpus=Consider.ALL):
                self._shortage(worker)
            self._idle_holders(worker)
            pauses_for(why, self._core, worker, self._task_range, self._now)
        elif not worker.fit(spec.shape, unbooked(worker, needed_on(worker, spec, self._now), self._now)):
            self._booked(worker)
        elif not worker.fit(
            spec.shape, beside_paused(worker, worker.free, spec.claim_ms, self._now, staying)
        ):
            if (back := ways_back(why, worker, staying, self._now)) < NEVER and (hint := self._shorter(back)):
                why.hints.append(hint)
        elif not worker.fit(spec.shape, usable_capacity(worker.free, others, spec, self._now)):
            self._earmarked_for_other(
                next(earmark for earmark in others if not earmark.allows_backfill(spec, self._now))
            )
        for earmark in earmarks:
            if earmark.lane is self._lane and self._lane.head is self._task_range:
                ids = job_ids(earmark.waits_for)
                if earmark.preempting:
                    why.add(
                        "",
                        f"It starts on {worker.name} once the work preempted for it stops: "
                        f"{self._named(ids)}.",
                        ids,
                    )
                elif earmark.start == NEVER:
                    reason = (
                        f"Capacity on {worker.name} is earmarked for it, "
                        "but the jobs there have no time limit."
                    )
                    why.add("", reason, ids)
                else:
                    left = format_duration(earmark.start - self._now)
                    why.add(
                        "", f"Capacity on {worker.name} is earmarked for it, and is free within {left}.", ids
                    )

    def _shortage(self, worker: WorkerState) -> None:
        shape = self._spec.shape
        needs = dict(shape.least) | ({CPU: worker.total[CPU]} if shape.all_cpu else {})
        names = lacking(worker.free, tuple(needs.items())) or [GPU]
        for name in [name for name in names if name != PEAK or MEM not in names]:
            held = {gpu.resource for gpu in worker.devices_for(shape)} if name == GPU else {name}
            ids = job_ids([run for run in worker.runs.values() if not held.isdisjoint(dict(run.grant))])
            free = max(0, worker.free[name])
            if name in lacking(worker.free, tuple(needs.items())):
                reason = f"It needs {describe(name, needs[name])}, "
                reason += f"and {worker.name} has {describe(name, free)} free"
            elif shape.gpu >= WHOLE:
                reason = f"It needs {gpu_need(shape)}, and {worker.name} has too few such GPUs free"
            else:
                reason = f"No GPU of {worker.name} has capacity for {_gpu_need(shape)}"
            hint = None
            if (
                free
                and len(set(names) - {PEAK}) == 1
                and name not in (GPU, PEAK)
                and not name.startswith(KIND)
                and not self._blocked_by_earmark(worker)
            ):
                hint = f"With {_flag(name, free)} it would fit on {worker.name} now."
            short = {CPU: "CPU", MEM: "memory", PEAK: "memory", GPU: "GPU"}.get(name, name)
            self._why.add(f"needs {short}", f"{reason}; the rest is held by {self._named(ids)}.", ids, hint)
        if worker.allocation or not worker.fit(shape, worker.total):
            return
        if self._lane and plan(self._lane, worker, self._now) is None:
            ids = job_ids([run for run in worker.runs.values() if run.never_ends])
            reason = f"It cannot fit beside the services on {worker.name}, which never end."
            self._why.add("", reason, ids, f"Cancelling {self._named(ids)} would free enough capacity.")
        elif not self._why.hints and self._would_preempt(worker):
            self._why.hints.append(
                f"At a higher priority it would preempt the jobs in its way on {worker.name}."
            )

    def _idle_holders(self, worker: WorkerState) -> None:
        if self._spec.shape.needs_gpu:
            here = (
                one for one in self._core.idle_gpus.warned if any(run.worker is worker for run in one.runs)
            )
            others = {one.job: one for one in here if one.job != self._task_range.job}
            for holder in list(others.values())[:_IDLE_HOLDERS_SHOWN]:
                self._why.add("", holder.explained(self._now), [holder.job])

    def _booked(self, worker: WorkerState) -> None:
        spec, grant = self._spec, worker.fit(self._spec.shape, worker.free, stretch=False) or ()
        until = Timeline(worker).holds_until(grant, self._now)
        ids = [claim.id for claim in worker.calendar if claim.start <= until < claim.end] or [
            worker.calendar[0].id
        ]
        cause = "it could not end by then"
        if spec.least_gap_ms and not spec.lease:
            cause = (
                f"having been stopped after {format_duration(spec.least_gap_ms)}, it waits for a longer gap"
            )
        left = format_duration(until - self._now)
        if CLOSING in ids:
            reason = f"{worker.name} has capacity for it, but its allocation ends in {left}, and {cause}."
            if not worker.ends_at:
                reason = f"{worker.name} has capacity for it, but when its allocation ends is not yet known."
            self._why.add("allocation ends", reason, hint=self._shorter(until))
            return
        reason = (
            f"{worker.name} has capacity for it, but {self._named(ids)} needs that in {left}, and {cause}."
        )
        self._why.add(f"kept out by {self._named(ids[:1])}", reason, ids, self._shorter(until))

    def _shorter(self, until: int) -> str | None:
        return shorter_limit(self._task_range.job, self._spec, until - self._now)

    def _blocked_by_earmark(self, worker: WorkerState) -> bool:
        return any(earmark.lane is not self._lane for earmark in self._core.earmarks.get(worker, ()))

    def _would_preempt(self, worker: WorkerState) -> bool:
        runs = [
            run
            for run in worker.runs.values()
            if run.task_range.spec.preemptible and not (run.attempt.stop or run.guaranteed)
            if run.task_range.spec.priority < self._top_priority
        ]
        pausable = [run for run in runs if run.pausable]
        freed = [run.grant for run in runs if run not in pausable]
        freed += [run.lent for run in pausable if run.can_pause and not run.is_paused]
        return bool(worker.fit(self._spec.shape, with_freed(worker.free, freed)))

    def _earmarked_for_other(self, earmark: Earmark) -> None:
        job, name = earmark.lane.head.job, earmark.worker.name
        reason = f"{name} has capacity for it, but that is earmarked for {self._named([job])}"
        hint = None
        if earmark.start < NEVER:
            reason += f", which starts within {format_duration(earmark.start - self._now)}"
            hint = None if earmark.preempting else self._shorter(earmark.start)
        self._why.add(f"behind {self._named([job])}", reason + ".", [job], hint)
        if not (earmark.preempting or self._spec.preemptible or self._spec.action):
            self._why.hints.append(
                "Submitted with --preemptible, it could use that capacity until it is needed."
            )


def shorter_limit(job: int, spec: SchedulingSpec, gap_ms: int) -> str | None:
    """Returns a hint with a time limit under which a task would end within the gap, if there is one."""
    # The limit is rounded down, which leaves the user time to type the command.
    limit_ms = (gap_ms - spec.grace_ms) * 19 // 20
    if limit_ms < SECOND or spec.lease:
        return None
    return f"It would start now after: dibs update {job} --time {format_duration(limit_ms)}"


def closed_gpus(why: Why, worker: WorkerState, shape: Shape) -> None:
    """Names the GPUs that a task cannot have because they are set aside or in use outside dibs."""
    set_aside = worker.closed_gpus(shape, Consider.HEALTHY)
    for reason in worker.closed_gpus(shape):
        if reason in set_aside:
            why.add("GPU set aside", f"{reason}.")
        else:
            hint = "An admin can hand such GPUs out anyway with: dibs config set use_busy_gpus true"
            why.add("GPU in use outside dibs", f"{reason}, so no other user's job gets it.", hint=hint)


def _gpu_need(shape: Shape) -> str:
    return f"{format_size(shape.gpu_mem_bytes)} more" if shape.gpu_mem_bytes else describe(GPU, shape.gpu)


def _flag(name: str, amount: int) -> str:
    if name == CPU:
        return f"--cpu {amount / WHOLE:.10g}"
    return f"--{name} {amount >> 20}MiB" if name in (MEM, DISK) else f"--resource {name}={amount}"
