"""Explains pauses: to the job that is paused, and to the tasks that wait because of one."""

from dibs.core.explain.answer import Why, job_ids
from dibs.core.jobs.pauses import purpose
from dibs.core.placement.short_jobs import is_short
from dibs.core.scheduler import Scheduler
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.worker import WorkerState
from dibs.model.jobs.pauses import PauseCause, PausePhase
from dibs.model.records import TaskRange
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import SECOND, format_duration

_PAUSED_SHOWN = 3


def explain_pause(why: Why, core: Scheduler, run: ActiveAttempt, now: int) -> None:
    """Says why an attempt is paused, and when it resumes."""
    pause, job = run.pause, run.task_range.job
    assert pause
    if run.attempt.stop:
        why.add("stopping", "It was paused, and is being stopped.")
        return
    if pause.phase is PausePhase.RESUMING:
        why.add("resuming", f"It is resuming on {run.worker.name}.")
        return
    state = "paused" if run.is_paused else "being paused"
    if pause.held_by:
        admin = ", an admin" * pause.binding
        hint = (
            f"{'An admin can resume it with: ' if pause.binding else 'It resumes after: '}dibs resume {job}"
        )
        why.add(f"{pause.phase} by {pause.held_by}", f"It is {state} by {pause.held_by}{admin}.", hint=hint)
    elif pause.cause is PauseCause.REQUEST:
        why.add("paused, waits to resume", f"It is {state}, and has been asked to resume.")
    else:
        other = core.claims.named([pause.for_id or 0])
        if pause.cause is PauseCause.BOOKING:
            other = f"booking {pause.for_id}"
        if run.is_paused and pause.for_id not in core.tasks.jobs and pause.for_id not in core.claims.live:
            why.add("paused, waits to resume", f"It was paused for {other}, and now waits for other work.")
        else:
            why.add(f"{pause.phase} for {other}", f"It is {state} {purpose(pause, other)}.")
    if not run.worker.host.online:
        why.add("", f"It waits for its worker, {run.worker.host.name}: {run.worker.host.fault}.")
    elif run.is_paused and not pause.held_by:
        _way_back(why, core, run, now)
    if run.is_paused and run.deadline < NEVER:
        left = _left(run.deadline, now)
        why.add("", f"It is stopped in {left} unless it has ended, since what it keeps is needed by then.")


def _way_back(why: Why, core: Scheduler, run: ActiveAttempt, now: int) -> None:
    lent, back = dict(run.lent), run.resumes_by
    holders = [one for one in run.worker.runs.values() if not lent.keys().isdisjoint(dict(one.grant))]
    if back is None:
        cause = core.ways_back.obstacle(run) or "services hold its CPUs or GPUs"
        why.add("", f"It cannot resume yet: {cause}.")
    elif back == NEVER:
        ids = job_ids([one for one in holders if one.ends_at == NEVER])
        waits = f"waits for {core.claims.named(ids)}, with no time limit" if ids else "waits for a booking"
        why.add("", f"Its way back on {run.worker.name} is reserved, but {waits}.", ids)
    else:
        ids = job_ids([one for one in holders if one.ends_at <= back])
        reason = f"Its way back on {run.worker.name} is reserved, and it resumes within {_left(back, now)}."
        why.add("", reason, ids)
        why.start = max(now, back)


def ways_back(why: Why, worker: WorkerState, staying: list[ActiveAttempt], now: int) -> int:
    """Names the paused jobs for which free capacity is kept. Returns when the first of them resumes."""
    runs = (run for run in worker.paused if run not in staying)
    returning = [(run.resumes_by, run.task_range.job) for run in runs if run.resumes_by is not None]
    for back, job in sorted(returning)[:_PAUSED_SHOWN]:
        when = f"within {_left(back, now)}" if back < NEVER else "as soon as it can"
        reason = f"What is free on {worker.name} is kept for job {job}, which is paused and resumes {when}."
        why.add(f"behind job {job}", reason, [job])
    return min(returning, default=(NEVER, 0))[0]


def pauses_for(why: Why, core: Scheduler, worker: WorkerState, task_range: TaskRange, now: int) -> None:
    """Tells a task that lacks capacity on a worker what pauses there mean for it."""
    spec, runs = task_range.spec, list(worker.runs.values())
    needs = dict(spec.shape.amounts)
    if ids := job_ids(
        [run for run in runs if run.pause and run.is_pausing and run.pause.for_id == task_range.job]
    ):
        why.add(
            "",
            f"It starts once the work that is being paused for it has paused: {core.claims.named(ids)}.",
            ids,
        )
        return
    for run in list(worker.paused)[:_PAUSED_SHOWN]:
        if any(needs.get(name, 0) > worker.free[name] for name, _ in run.grant):
            job = run.task_range.job
            why.add("", f"Job {job} is paused, which frees only its CPUs and GPUs.", [job])
    lenders = [run for run in runs if run.task_range.spec.pausable and run.can_pause and not run.pause]
    if not (lenders and core.policy.pause_for_ms):
        return
    most_ms = max(run.allowance_ms(now) for run in lenders) - spec.grace_ms
    most_ms = min(core.policy.pause_for_ms, most_ms - most_ms % SECOND)
    if is_short(spec, core.policy) and most_ms < (spec.limit_ms or 0):
        why.add("", f"No pausable job on {worker.name} may be paused for as long as its time limit.")
    if 0 < most_ms < (spec.limit_ms or NEVER) and not spec.lease:
        why.hints.append(f"With a --time of at most {format_duration(most_ms)}, jobs may be paused for it.")


def _left(moment: int, now: int) -> str:
    return format_duration(max(0, moment - now))
