"""Decides what becomes of a task once one of its attempts has ended.

Three things queue a task again at no cost. A preempted task keeps its place in the queue, and so does a task
that ran out of memory and can have more. A task that continues, by `--requeue-on` or because it asked to,
goes behind those that wait.

A service restarts after a back-off. A lost attempt uses one of the task's `lost_retries`, and a failed one
uses one of its `retries`. Otherwise a cron task waits for its next firing, and any other task ends with the
attempt's outcome. An attempt that was ended for its idle GPUs is not retried, since a retry would be as idle.
"""

from collections.abc import Callable

from msgspec.structs import replace

from dibs.core.jobs.tasks import LONGEST_BACK_OFF_MS, Tasks
from dibs.model.jobs import requeue_on
from dibs.model.records import Outcome, SchedulingSpec, TaskRange
from dibs.model.states import Reason, State
from dibs.model.text.timestamps import NEVER, next_firing
from dibs.model.text.units import MINUTE, SECOND

SHORT_RUNS = 10
"""A task stops continuing at this many short attempts in a row."""
_FIRST_BACK_OFF_MS = SECOND

Grow = Callable[[SchedulingSpec], SchedulingSpec | str]
"""Gives a spec with more memory, or names the limit that forbids one."""


def apply_retry_policy(
    tasks: Tasks, task_range: TaskRange, outcome: Outcome, ran_ms: int, now: int, grow: Grow
) -> None:
    if not (outcome.reason or task_range.spec.recurs):
        tasks.finish(task_range, State.SUCCEEDED, outcome)
        return
    if outcome.reason and wants_another_attempt(task_range.spec, outcome):
        if outcome.reason is Reason.MEMORY:
            refusal = _retry_with_more_memory(tasks, task_range, grow)
        else:
            refusal = _continue(tasks, task_range, ran_ms, now)
        if refusal is None:
            return
        outcome = replace(outcome, detail="; ".join(filter(None, (outcome.detail, refusal))))
    spec, reason = task_range.spec, outcome.reason
    if reason is Reason.CANCELLED:
        tasks.finish(task_range, State.CANCELLED, replace(outcome, reason=None))
    elif reason is Reason.EXPIRED:
        tasks.finish(task_range, State.FAILED, replace(outcome, detail=expiry(spec.claim)))
    elif reason is Reason.PREEMPTED:
        tasks.settle(task_range)
    elif spec.service:  # A service that stayed up for the longest back-off starts again from the shortest.
        task_range.failures = 1 if ran_ms >= LONGEST_BACK_OFF_MS else task_range.failures + 1
        tasks.postpone(task_range, now + back_off_ms(task_range.failures))
    elif reason is Reason.LOST and task_range.losses < spec.lost_retries:
        task_range.losses += 1
        tasks.settle(task_range)
    elif reason not in (None, Reason.LOST, Reason.IDLE) and task_range.failures < spec.retries:
        task_range.failures += 1
        tasks.settle(task_range)
    elif spec.cron:
        task_range.failures = task_range.losses = 0
        if spec.requeues:
            tasks.amend(task_range, replace(spec, requeues=0, short_runs=0))
        tasks.postpone(task_range, next_firing(spec.cron, spec.timezone, now))
    else:
        tasks.finish(task_range, State.FAILED, outcome)


def wants_another_attempt(spec: SchedulingSpec, outcome: Outcome) -> bool:
    """Whether the task has asked to run again after such an end, without using up a retry."""
    if outcome.reason is Reason.MEMORY:
        return bool(spec.mem_up_to_bytes)
    return outcome.reason is Reason.REQUEUED or requeue_on.matches(spec.requeue_on, outcome)


def _retry_with_more_memory(tasks: Tasks, task_range: TaskRange, grow: Grow) -> str | None:
    """Queues the task again, or returns why it cannot have more memory."""
    if isinstance(larger := grow(task_range.spec), str):
        return f"it gets no more, because it has reached {larger}"
    tasks.amend(task_range, larger)
    tasks.settle(task_range)
    return None


def _continue(tasks: Tasks, task_range: TaskRange, ran_ms: int, now: int) -> str | None:
    """Queues the task as if it were new, or returns why it may not continue."""
    spec = task_range.spec
    if spec.cut_short:
        return "it is not requeued, because an admin has shortened its time limit"
    is_short = ran_ms < min(MINUTE, max(SECOND, (spec.limit_ms or NEVER) // 2))
    short_runs = spec.short_runs + 1 if is_short else 0
    if short_runs >= SHORT_RUNS:
        tasks.amend(task_range, replace(spec, short_runs=0))
        return f"it is not requeued, because {SHORT_RUNS} attempts in a row ended almost at once"
    # A lane is in the order of job ids. The new count gives the task another lane, which is ranked by age.
    tasks.amend(task_range, replace(spec, requeues=spec.requeues + 1, short_runs=short_runs))
    if short_runs > 2:
        tasks.postpone(task_range, now + back_off_ms(short_runs - 2))
    else:
        task_range.queued_at = now
        tasks.settle(task_range)
    return None


def back_off_ms(failures: int) -> int:
    return min(_FIRST_BACK_OFF_MS << min(failures - 1, 16), LONGEST_BACK_OFF_MS)


def expiry(claim: int | None) -> str:
    return f"the lease or booking {claim}, which it was to run in, ended"
