"""What becomes of a task once an attempt at it has ended."""

from msgspec.structs import replace

from dibs.core.jobs.tasks import LONGEST_BACK_OFF_MS, Tasks
from dibs.model.records import Outcome, TaskRange
from dibs.model.states import Reason, State
from dibs.model.text.timestamps import next_firing
from dibs.model.text.units import SECOND

_FIRST_BACK_OFF_MS = SECOND


def apply_retry_policy(tasks: Tasks, span: TaskRange, outcome: Outcome, ran_ms: int, now: int) -> None:
    terms, reason = span.terms, outcome.reason
    if reason is Reason.CANCELLED:
        tasks.finish(span, State.CANCELLED, replace(outcome, reason=None))
    elif reason is Reason.EXPIRED:
        tasks.finish(span, State.FAILED, replace(outcome, detail=expiry(terms.claim)))
    elif reason is Reason.PREEMPTED:
        tasks.settle(span)
    elif terms.service:  # One that stayed up for the longest back-off starts over with the first.
        span.failures = 1 if ran_ms >= LONGEST_BACK_OFF_MS else span.failures + 1
        tasks.postpone(span, now + back_off_ms(span.failures))
    elif reason is Reason.LOST and span.losses < terms.lost_retries:
        span.losses += 1
        tasks.settle(span)
    elif reason not in (None, Reason.LOST) and span.failures < terms.retries:
        span.failures += 1
        tasks.settle(span)
    elif terms.cron:
        span.failures = span.losses = 0
        tasks.postpone(span, next_firing(terms.cron, terms.timezone, now))
    else:
        tasks.finish(span, State.FAILED if reason else State.SUCCEEDED, outcome)


def back_off_ms(failures: int) -> int:
    return min(_FIRST_BACK_OFF_MS << min(failures - 1, 16), LONGEST_BACK_OFF_MS)


def expiry(claim: int | None) -> str:
    return f"the lease or booking {claim}, which it was to run in, ended"
