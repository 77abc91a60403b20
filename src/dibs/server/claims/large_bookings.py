"""Books more slots than one commit should take, and still books all of them or none.

The slots of a draft are checked again a few at a time, and each commit holds its own as tentative bookings.
One more commit then decides: it stores their confirmation, and a workflow's jobs, as the pieces of a large
change. If that commit never comes, the bookings that were held are cancelled.
"""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from time import perf_counter
from weakref import WeakKeyDictionary

from dibs.model.errors import DibsError, InvalidError, StoreError, UnreachableError
from dibs.model.records import Claim
from dibs.server.api.principal import Principal
from dibs.server.audit.claims import audit_claims
from dibs.server.claims.booking_plan import Plan, Search
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.pacing import PLANNING_TURN_S, paced
from dibs.server.jobs.bulk import large_changes, large_submissions
from dibs.server.jobs.bulk.changed_bookings import store_change
from dibs.server.jobs.bulk.pieces import PIECE

_turns: WeakKeyDictionary[CommitLoop, asyncio.Lock] = WeakKeyDictionary()
"""Requests take turns, or two could each hold a part of what the other needs."""


async def book(
    commit_loop: CommitLoop,
    caller: Principal,
    make_plan: Callable[[], Plan],
    search: Callable[[Plan], Search],
) -> tuple[Plan, dict[str, int]]:
    """Returns the plan that was booked, and the ids of a workflow's jobs. Raises BusyError if it fails."""
    async with _turns.setdefault(commit_loop, asyncio.Lock()):
        await _cancel_held(commit_loop)
        try:
            await _hold(commit_loop, plan := make_plan(), search)
            jobs = await _decide(commit_loop, caller, plan)
        except DibsError:
            with suppress(StoreError, UnreachableError):
                await _cancel_held(commit_loop)
            raise
        await large_changes.finish_accepted(commit_loop)
    return plan, jobs


async def _hold(commit_loop: CommitLoop, plan: Plan, search: Callable[[Plan], Search]) -> None:
    def hold_some() -> bool:
        """Returns whether more may be left."""
        with plan.holding():
            pause_at = perf_counter() + PLANNING_TURN_S
            return any(count == PIECE or perf_counter() > pause_at for count, _ in enumerate(steps, 1))

    with closing(search(plan)) as steps:
        while await commit_loop.transact(hold_some):
            pass


async def _decide(commit_loop: CommitLoop, caller: Principal, plan: Plan) -> dict[str, int]:
    def confirm() -> None:
        plan.check_held()
        store_change(commit_loop, "confirm", plan.bookings)
        audit_claims(commit_loop, caller.user, "add", plan.bookings)

    if not (steps := {step: job async for step, job in paced(plan.steps_in_slots())}):
        await commit_loop.transact(confirm)
        return {}
    try:
        return (await large_submissions.accept(commit_loop, caller, steps, confirm)).ids
    except InvalidError:
        plan.check_held()  # A job is refused if its slot has gone, and that is the true cause.
        raise


async def _cancel_held(commit_loop: CommitLoop) -> None:
    def held() -> list[Claim]:
        return [one for one in commit_loop.view.tentative_bookings() if one.awaits_its_series]

    if held():
        # A request that was interrupted may have decided after all, or may have its deciding step queued.
        await commit_loop.transact(lambda: None)
        await large_changes.finish(commit_loop)
        await commit_loop.transact(lambda: store_change(commit_loop, "cancel", held()))
        await large_changes.finish(commit_loop)


async def cancel_abandoned(commit_loop: CommitLoop) -> None:
    """Cancels what was held for a request that a crash or a failed commit has cut short."""
    if not (turn := _turns.setdefault(commit_loop, asyncio.Lock())).locked():
        async with turn:
            await _cancel_held(commit_loop)
