"""Changes more jobs and tasks than one commit should take.

The request is checked in full, and then stored as pieces in one commit. From then on all of it takes effect:
each piece is carried out and deleted in a commit of its own, and a new leader first finishes what is left.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from msgspec import json
from msgspec.structs import replace

from dibs.core.events import Target
from dibs.model import limits
from dibs.model.errors import InvalidError, StoreError, UnreachableError
from dibs.server.api.schemas import Changed, Retry
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.pacing import paced, split
from dibs.server.jobs.access import resolve_own, resolve_own_in_turns
from dibs.server.jobs.bulk.changed_bookings import ChangedBookings
from dibs.server.jobs.bulk.job_change import JobChange
from dibs.server.jobs.bulk.new_jobs import NewJobs
from dibs.server.jobs.bulk.pieces import PIECE, packed, windows
from dibs.server.jobs.control import JobControl
from dibs.server.jobs.retry import RetryPlan, retry_tasks
from dibs.server.process.state import RequestContext
from dibs.system import clock

_PIECES = json.Decoder(JobChange | NewJobs | ChangedBookings)
_CHECKED_AT_A_TIME = 100
_REVIVAL_SIZE = 9
"""Reviving a job takes about as long as changing this many task ranges."""
_REQUEUE_SIZE = 20
"""The same for requeueing a task, with the end and the new start that soon follow."""
_PAST_TENSE = {
    "cancel": "cancelled",
    "hold": "held",
    "unhold": "released",
    "pause": "paused",
    "resume": "resumed",
    "requeue": "requeued",
    "retry": "retried",
}

_Owners = dict[str, dict[int, None]]
"""The jobs that a change concerns, by their owner."""


async def make(context: RequestContext, change: JobChange, ids: list[str]) -> tuple[list[Target], Changed]:
    """Checks a change to live jobs, stores it and carries it out. Returns its targets, and the response."""
    commit_loop, control = context.commit_loop, JobControl(context.commit_loop, change.caller)
    targets, answer, owners = await _targets(context, change, ids), Changed(0, []), _Owners()
    # What could start in between is changed first: a job before those that it waits for, and a task that
    # waits before one whose end would make room for it.
    releasing = change.action == "unhold"
    weight = _REQUEUE_SIZE if change.action in ("requeue", "pause", "resume") else 1
    waiting, running = list[tuple[Target, int]](), list[tuple[Target, int]]()
    async for target in paced(targets if releasing else reversed(targets)):
        answer.count += bool(commit_loop.view.task_ranges(target))
        answer.notes += change.check(control, target)
        async for part in paced(
            windows(commit_loop.view, target, PIECE // weight)[:: 1 if releasing else -1]
        ):
            task_ranges = commit_loop.view.task_ranges(part)
            size = PIECE if part.end else weight * max(1, len(task_ranges))
            (running if any(map(commit_loop.view.run_of, task_ranges)) else waiting).append((part, size))
            if task_ranges and (not releasing or any(one.held for one in task_ranges)):
                owners.setdefault(task_ranges[0].spec.user, {})[part.job] = None
    await _store_and_finish(commit_loop, change, _pieces(change, waiting + running), owners)
    return targets, replace(answer, notes=answer.notes[:1]) if change.action == "requeue" else answer


def _pieces(change: JobChange, targets: list[tuple[Target, int]]) -> Iterator[JobChange]:
    """Packs the targets. A window has a piece to itself, and only a job's first window is logged."""
    begun = set[int]()
    for piece in packed(targets):
        first = piece[0]
        yield replace(change, targets=piece, logged=not (first.end and first.job in begun))
        if first.end:
            begun.add(first.job)


async def retry(context: RequestContext, request: Retry) -> Changed:
    """Retries tasks, in several commits if there are very many."""
    commit_loop, caller = context.commit_loop, context.caller
    await _pass_on(commit_loop)
    change = JobChange("retry", caller, request.states, retry_request=replace(request, ids=[]))
    plan, targets = RetryPlan(commit_loop, caller, request), await _targets(context, change, request.ids)
    async for _ in paced(plan.work_out(targets)):
        pass
    sized = ((part, _REVIVAL_SIZE + task_ranges) for part, task_ranges in plan.parts)
    pieces = [replace(change, retried=parts) async for parts in paced(packed(sized))]

    def at_once() -> Changed:
        named = resolve_own(context, request.ids)
        return retry_tasks(commit_loop, caller, change.narrowed(commit_loop, named), request)

    if len(pieces) == 1 and max(len(request.ids), len(targets)) <= PIECE:
        return await commit_loop.transact(at_once)
    owners = _Owners()
    async for job, task_ranges in paced(plan.chosen.items()):
        owners.setdefault(task_ranges[0].spec.user, {})[job] = None
    await _store_and_finish(commit_loop, change, pieces, owners)
    return plan.answer


async def _targets(context: RequestContext, change: JobChange, ids: list[str]) -> list[Target]:
    """Returns the targets in order, each once, or refuses the request."""
    named = {
        (one.job, -1 if one.position is None else one.position): None
        async for one in paced(await resolve_own_in_turns(context, ids))
    }
    targets = list[Target]()
    async for keys in paced(split(sorted(named), _CHECKED_AT_A_TIME)):
        wanted = [Target(job, None if position < 0 else position) for job, position in keys]
        targets += change.narrowed(context.commit_loop, wanted)
        if len(targets) > limits.IDS:
            raise InvalidError(f"more than {limits.IDS:,} jobs and single tasks are in those states")
    return targets


async def _store_and_finish(
    commit_loop: CommitLoop, change: JobChange, pieces: Iterable[JobChange], owners: _Owners
) -> None:
    now, control = max(commit_loop.now, clock.now()), JobControl(commit_loop, change.caller)
    encoded = [json.encode(replace(piece, accepted_at=now)) async for piece in paced(pieces)]

    def accept() -> None:
        commit_loop.store.pending_changes.add(encoded)
        for owner, jobs in owners.items():
            if owner != change.caller.user:
                control.notify(owner, sorted(jobs), _PAST_TENSE[change.action], change.reason)

    await commit_loop.transact(accept)
    await finish_accepted(commit_loop)


async def finish_accepted(commit_loop: CommitLoop) -> None:
    """Does what `finish` does, for a request whose pieces have just been stored."""
    try:
        await finish(commit_loop)
    except (StoreError, UnreachableError) as error:
        raise type(error)(
            error.message, "the change is stored, and the server will finish it later"
        ) from None


async def finish(commit_loop: CommitLoop) -> None:
    """Carries out every piece that is stored by now."""
    for _ in range(commit_loop.store.pending_changes.count()):
        await commit_loop.transact(partial(_carry_out_next, commit_loop))


async def finish_passing_on(commit_loop: CommitLoop) -> None:
    """Waits until the ends of jobs and claims have reached all that waited for them, if they can.

    Those ends are stored, and the rest follows from them, so a failure here must not fail their request.
    """
    with suppress(StoreError, UnreachableError):
        await _pass_on(commit_loop)


async def _pass_on(commit_loop: CommitLoop) -> None:
    await commit_loop.tick_while(lambda: commit_loop.view.is_passing_on)


def _carry_out_next(commit_loop: CommitLoop) -> None:
    if stored := commit_loop.store.pending_changes.take():
        _PIECES.decode(stored).carry_out_piece(commit_loop)
