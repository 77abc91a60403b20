"""Decides what becomes of a task once one of its attempts has ended.

A preempted task is queued again at no cost, and a service restarts after a back-off. A lost attempt uses one
of the task's `lost_retries`, and a failed one uses one of its `retries`. Otherwise a cron task waits for its
next firing, and any other task ends with the attempt's outcome.
"""

from msgspec.structs import replace

from dibs.core.jobs.tasks import LONGEST_BACK_OFF_MS, Tasks
from dibs.model.records import Outcome, TaskRange
from dibs.model.states import Reason, State
from dibs.model.text.timestamps import next_firing
from dibs.model.text.units import SECOND

_FIRST_BACK_OFF_MS = SECOND


def apply_retry_policy(tasks: Tasks, task_range: TaskRange, outcome: Outcome, ran_ms: int, now: int) -> None:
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
    elif reason not in (None, Reason.LOST) and task_range.failures < spec.retries:
        task_range.failures += 1
        tasks.settle(task_range)
    elif spec.cron:
        task_range.failures = task_range.losses = 0
        tasks.postpone(task_range, next_firing(spec.cron, spec.timezone, now))
    else:
        tasks.finish(task_range, State.FAILED if reason else State.SUCCEEDED, outcome)


def back_off_ms(failures: int) -> int:
    return min(_FIRST_BACK_OFF_MS << min(failures - 1, 16), LONGEST_BACK_OFF_MS)


def expiry(claim: int | None) -> str:
    return f"the lease or booking {claim}, which it was to run in, ended"
