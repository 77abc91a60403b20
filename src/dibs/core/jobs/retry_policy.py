"""What becomes of a task once an attempt at it has ended."""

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
    elif spec.service:  # One that stayed up for the longest back-off starts over with the first.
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
