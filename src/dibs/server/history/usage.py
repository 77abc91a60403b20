"""Adds up CPU and GPU hours: those of ended work from the ledger, and those of running work so far."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

from dibs.core.view import SchedulerView
from dibs.model.records import Charge
from dibs.model.resources import CPU, GPU
from dibs.model.text.units import DAY, HOUR, SECOND, WHOLE
from dibs.store.tables.usage import IDLE_GPU, PRECISE_MS, QUARTER_MS, Payer, UsageLedger

Hours = tuple[float, float]
"""CPU hours and GPU hours."""
_DIGITS = 6
"""Hours are rounded to about 4 ms, which hides the errors of floating-point sums."""


def rounded_down(moment: int, now: int) -> int:
    """Returns the nearest earlier time at which the ledger can divide use."""
    return moment - moment % (SECOND if moment >= now - PRECISE_MS else QUARTER_MS)


def _running(view: SchedulerView, now: int) -> Iterator[Charge]:
    """Yields the use so far of each attempt, lease and booking. The attempts inside a claim are left out."""
    for worker in view.workers.values():
        for run in worker.runs.values():
            attempt = run.attempt
            claim = view.claims.get(attempt.job)
            if claim is None or claim.counts:
                start, end = (
                    (claim.start, min(now, claim.end)) if claim else (attempt.charged_until(now), now)
                )
                yield run.task_range.spec.user, attempt.group, attempt.grant, start, end


def _add_running(
    used: dict[Payer, list[float]], view: SchedulerView, now: int, since: int, until: int
) -> None:
    for user, group, grant, start, end in _running(view, now):
        amounts, held_ms = dict(grant), max(0, min(end, until) - max(start, since))
        totals = used.setdefault((user, group or ""), [0.0, 0.0])
        totals[0] += amounts.get(CPU, 0) * held_ms
        totals[1] += amounts.get(GPU, 0) * held_ms


def _of_accounts(view: SchedulerView) -> dict[Payer, list[float]]:
    """Returns all the use that has ended, from the sums in users' accounts, which have no groups or dates."""
    accounts = (view.share(user).account for user in view.users)
    return {(one.user, ""): [one.cpu_s * WHOLE * SECOND, one.gpu_s * WHOLE * SECOND] for one in accounts}


def _summed(used: dict[Payer, list[float]], by: Literal["user", "group"]) -> dict[str, Hours]:
    sums: dict[str, Hours] = defaultdict(lambda: (0.0, 0.0))
    for (user, group), (cpu, gpu) in used.items():
        name = user if by == "user" else group
        sums[name] = sums[name][0] + cpu / (WHOLE * HOUR), sums[name][1] + gpu / (WHOLE * HOUR)
    return sums


def all_time_hours(view: SchedulerView, now: int) -> dict[str, Hours]:
    """Returns each user's hours without reading the database. A user who has none maps to zeros."""
    _add_running(used := _of_accounts(view), view, now, 0, now)
    return _summed(used, "user")


def hours(
    view: SchedulerView,
    ledger: UsageLedger,
    now: int,
    since: int | None,
    until: int | None,
    by: Literal["user", "group"],
) -> dict[str, Hours]:
    """Returns the hours of each user or group that has any. The bounds must have been `rounded_down`.

    An account can hold more than the ledger: the hours of jobs that were pruned before the ledger existed.
    Those hours have no date and no group, and count in every period that has no `since`.
    """
    after_all = rounded_down(now + DAY, now)
    used = ledger.used(since, min(until or after_all, after_all))
    if since is None:
        undated = _of_accounts(view)
        for (user, _), dated in (used if until is None else ledger.used(None, after_all)).items():
            rest = undated.setdefault((user, ""), [0.0, 0.0])
            rest[:] = rest[0] - dated[0], rest[1] - dated[1]
        for payer, (cpu, gpu) in undated.items():
            totals = used.setdefault(payer, [0.0, 0.0])
            totals[:] = totals[0] + max(0.0, cpu), totals[1] + max(0.0, gpu)
    _add_running(used, view, now, since or 0, until or now)
    rounded = {
        name: (max(0.0, round(cpu, _DIGITS)), max(0.0, round(gpu, _DIGITS)))
        for name, (cpu, gpu) in sorted(_summed(used, by).items())
    }
    return {name: pair for name, pair in rounded.items() if any(pair)}


def idle_gpu_hours(
    ledger: UsageLedger,
    unwritten: Iterable[Charge],
    now: int,
    since: int | None,
    until: int | None,
    by: Literal["user", "group"],
) -> dict[str, float]:
    """Returns the part of each user's or group's GPU hours in which a GPU is known to have had no work."""
    idle = ledger.used(since, until or rounded_down(now + DAY, now), [IDLE_GPU])
    for user, group, grant, start, end in unwritten:
        idle_ms = max(0, min(end, until or end) - max(start, since or 0))
        idle.setdefault((user, group or ""), [0.0])[0] += dict(grant)[IDLE_GPU] * idle_ms
    sums: dict[str, float] = defaultdict(float)
    for (user, group), (amount,) in idle.items():
        sums[user if by == "user" else group] += amount / (WHOLE * HOUR)
    return {name: max(0.0, round(total, _DIGITS)) for name, total in sums.items()}
