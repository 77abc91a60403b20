"""Plans many bookings without keeping other requests waiting, and still books them in one step.

Searching a fleet for every occurrence of a series can take seconds. A *draft* therefore does that in turns,
while the site goes on changing. The step that books plans again, and needs to look only at the place that the
draft has found for each booking. If too many of those have been taken meanwhile, a new draft is made.
"""

import asyncio
from collections.abc import Callable
from contextlib import closing
from functools import partial
from time import perf_counter
from typing import TypeVar

from dibs.server.claims.booking_plan import Plan, Search
from dibs.server.claims.schemas import When
from dibs.server.process.state import RequestContext

T = TypeVar("T")

TURN_S = 0.025
_PAUSE_S = 0.002
"""A pause costs more the more has been planned, so pauses are few, and long enough for a whole request."""
_MOST_DRAFTS = 3
_MOST_MISSES = 5


async def draft(context: RequestContext, when: When, search: Callable[[Plan], Search]) -> Plan:
    """Plans in turns. Each slot was free when it was found, but may have been taken since."""
    while True:
        view, plan = context.commit_loop.view, Plan(context.commit_loop, context.caller, when)
        pause_at = perf_counter() + TURN_S
        with closing(search(plan)) as steps:
            for _ in steps:
                if perf_counter() > pause_at:
                    with plan.suspended():
                        await asyncio.sleep(_PAUSE_S)
                    if context.commit_loop.view is not view:
                        break  # The scheduler was reloaded, and this plan reads the old one.
                    pause_at = perf_counter() + TURN_S
            else:
                return plan


async def commit(
    context: RequestContext, when: When, search: Callable[[Plan], Search], take: Callable[[Plan], T]
) -> T:
    """Makes a plan and passes it to `take`, in one step of the commit loop. Raises BusyError if it fails."""

    def step(drafted: Plan, may_give_up: bool) -> T | None:
        plan = Plan(context.commit_loop, context.caller, when, drafted)
        with closing(search(plan)) as steps:
            if any(may_give_up and plan.misses > _MOST_MISSES for _ in steps):
                return None
        return take(plan)

    drafts = 0
    while True:
        drafted, drafts = await draft(context, when, search), drafts + 1
        drafted.check_available()
        taken = await context.commit_loop.transact(partial(step, drafted, drafts < _MOST_DRAFTS))
        if taken is not None:
            return taken
