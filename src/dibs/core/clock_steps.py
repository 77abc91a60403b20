"""Adjusts the live records when the wall clock jumps. To dibs, a suspended machine makes such a jump.

Stored times are on the wall clock. Those that stand for a duration move with the jump, and those that a user
has named stay. For example, after a jump of one hour, a lease that had 5 minutes left still has 5 minutes,
and a booking for 14:00 is still for 14:00. Cron schedules and the times of `--at` stay too.
"""

from msgspec.structs import replace

from dibs.model.records import Attempt, Changes, Claim, Snapshot, TaskRange
from dibs.model.resources import is_named
from dibs.model.states import ClaimState, Kind, State
from dibs.model.text.timestamps import next_firing
from dibs.model.text.units import MINUTE


def shift_times(snapshot: Snapshot, step_ms: int, now: int) -> Changes:
    """Changes the snapshot, and returns what must be stored. `now` is the time after the jump."""
    changes = Changes()

    def moved(moment: int | None) -> int | None:
        return moment and moment + step_ms

    bookings: dict[tuple[str, str | None], list[Claim]] = {}
    for claim in snapshot.claims:
        if claim.kind is not Kind.LEASE and not claim.holds_capacity:
            for place in _places(claim):
                bookings.setdefault(place, []).append(claim)

    def meets_a_booking(holder: Attempt | Claim, end: int) -> bool:
        """Whether the jump moves this end past the start of a booking, which must then go first."""
        starts = (booking.start for place in _places(holder) for booking in bookings.get(place, ()))
        return any(end <= start < end + step_ms for start in starts)

    running = {}
    for job in snapshot.jobs:
        job.started_at, changes.jobs[job.id] = moved(job.started_at), job
        for task_range in job.task_ranges:
            task_range.queued_at, task_range.wake_at = (
                moved(task_range.queued_at) or 0,
                _wake_at(task_range, step_ms, now),
            )
            changes.task_ranges[task_range.job, task_range.end] = task_range
            if task_range.state in (State.RUNNING, State.PREPARING):
                running[task_range.job, task_range.first] = task_range.spec
    for attempt in snapshot.attempts:
        spec = running.get(attempt.heir or attempt.key[:2])
        if spec and attempt.started_at and not attempt.claim:
            attempt.yields |= meets_a_booking(attempt, attempt.started_at + spec.claim_ms)
        attempt.started_at, attempt.staged_at = moved(attempt.started_at), moved(attempt.staged_at)
        attempt.stop_at, changes.attempts[attempt.key] = moved(attempt.stop_at), attempt
        if history := attempt.pauses:
            for pause in filter(None, (*history.past, history.current)):
                pause.asked_at += step_ms
                pause.freed_at, pause.retaken_at = moved(pause.freed_at), moved(pause.retaken_at)
    for claim in snapshot.claims:
        if claim.kind is Kind.LEASE:
            claim.yields |= meets_a_booking(claim, claim.end)
            claim.start, claim.end = moved(claim.start) or 0, moved(claim.end) or 0
            claim.created_at += step_ms
        if claim.kind is Kind.LEASE or claim.state is ClaimState.TENTATIVE:
            claim.expires_at += step_ms
            changes.claims[claim.id] = claim
    for account in snapshot.accounts:
        account.usage_at += step_ms
        changes.accounts[account.user] = account
    snapshot.allocations = [
        replace(
            one, asked_at=one.asked_at + step_ms, started_at=moved(one.started_at), ends_at=moved(one.ends_at)
        )
        for one in snapshot.allocations
    ]
    changes.allocations.update((one.name, one) for one in snapshot.allocations)
    return changes


def _places(holder: Attempt | Claim) -> list[tuple[str, str | None]]:
    """Names the holder's worker, and its named resources, since those may belong to the whole site."""
    return [("worker", holder.worker), *(("resource", name) for name, _ in holder.grant if is_named(name))]


def _wake_at(task_range: TaskRange, step_ms: int, now: int) -> int | None:
    if task_range.wake_at is None or task_range.delayed:
        return task_range.wake_at
    if not (task_range.spec.cron and task_range.state is State.WAITING):
        return task_range.wake_at + step_ms
    # A small correction must not repeat the firing that has just passed.
    return (
        next_firing(task_range.spec.cron, task_range.spec.timezone, now)
        if step_ms < -MINUTE
        else task_range.wake_at
    )
