"""Plans many bookings without keeping other requests waiting, and still books all of them or none.

Searching a fleet for every occurrence of a series can take seconds. A *draft* therefore does that in turns,
while the site goes on changing. The step that books plans again, and needs to look only at the place that the
draft has found for each booking. If too many of those have been taken meanwhile, a new draft is made.
`large_bookings.py` takes over if there are too many bookings even for that step, unless it has failed twice.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from time import perf_counter
from typing import NamedTuple, Protocol, TypeVar

from dibs.model.errors import BusyError
from dibs.server.audit.claims import audit_claims
from dibs.server.claims import large_bookings
from dibs.server.claims.booking_plan import Plan, Search
from dibs.server.claims.schemas import When
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.pacing import PLANNING_TURN_S
from dibs.server.process.state import RequestContext

_PAUSE_S = 0.002
"""A pause costs more the more has been planned, so pauses are few, and long enough for a whole request."""
_MOST_DRAFTS = 3
_MOST_MISSES = 5


class Suspendable(Protocol):
    def suspended(self) -> AbstractContextManager[None]: ...


P = TypeVar("P", bound=Suspendable)


class BookedPlan(NamedTuple):
    plan: Plan
    warnings: list[str]
    jobs: dict[str, int]
    """The ids of a workflow's jobs."""


async def draft(context: RequestContext, when: When, search: Callable[[Plan], Search]) -> Plan:
    return await in_turns(
        context.commit_loop, partial(Plan, context.commit_loop, context.caller, when), search
    )


async def in_turns(commit_loop: CommitLoop, make_plan: Callable[[], P], search: Callable[[P], Search]) -> P:
    """Plans in turns. Each slot was free when it was found, but may have been taken since."""
    while True:
        view, plan = commit_loop.view, make_plan()
        pause_at = perf_counter() + PLANNING_TURN_S
        with closing(search(plan)) as steps:
            for _ in steps:
                if perf_counter() > pause_at:
                    with plan.suspended():
                        await asyncio.sleep(_PAUSE_S)
                    if commit_loop.view is not view:
                        break  # The scheduler was reloaded, and this plan reads the old one.
                    pause_at = perf_counter() + PLANNING_TURN_S
            else:
                return plan


async def commit(
    context: RequestContext, verb: str, when: When, search: Callable[[Plan], Search]
) -> BookedPlan:
    """Makes a plan and books it. Raises BusyError if that fails. `verb` is for the audit log."""
    commit_loop, caller = context.commit_loop, context.caller

    def step(drafted: Plan, may_give_up: bool) -> BookedPlan | None:
        plan = Plan(commit_loop, caller, when, drafted)
        with closing(search(plan)) as steps:
            if any(may_give_up and plan.misses > _MOST_MISSES for _ in steps):
                return None
        plan.check_available()
        displaced = (
            f"it displaces {commit_loop.view.name_holders(plan.displaced)}" if plan.displaced else None
        )
        warnings, jobs = plan.warnings(), plan.take()
        audit_claims(commit_loop, caller.user, verb, plan.bookings, displaced)
        return BookedPlan(plan, warnings, jobs)

    drafts = 0
    await large_bookings.cancel_abandoned(commit_loop)
    while True:
        drafted, drafts = await draft(context, when, search), drafts + 1
        drafted.check_available()
        if drafted.is_large and drafts < _MOST_DRAFTS:
            with suppress(BusyError):  # The next draft finds other slots, or says what is in the way.
                make_plan = partial(Plan, commit_loop, caller, when, drafted, in_pieces=True)
                plan, jobs = await large_bookings.book(commit_loop, caller, make_plan, search)
                return BookedPlan(plan, plan.warnings(), jobs)
        elif taken := await commit_loop.transact(partial(step, drafted, drafts < _MOST_DRAFTS)):
            return taken
