"""Carries out a user's request for a multi-site booking, and waits briefly for the outcome."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from dibs.model.errors import BusyError, InvalidError, UnreachableError, error_context
from dibs.model.multi_site import MultiSiteBooking
from dibs.model.protocol.peer_messages import BookingRequest, Verb
from dibs.model.records import Claim
from dibs.model.resources import Needs, settled
from dibs.model.text.escaping import quote_short
from dibs.server.audit.claims import audit_claims, end_claims
from dibs.server.claims.booking_times import Times
from dibs.server.claims.schemas import BookingChange, BookingSpec, When
from dibs.server.engine.pacing import paced
from dibs.server.engine.watchers import TIMELINE
from dibs.server.jobs import submit
from dibs.server.jobs.validate import ValidatedJob
from dibs.server.peers.outbound import planner, remote_jobs
from dibs.server.peers.outbound.planner import MultiSitePlan
from dibs.server.process.state import RequestContext

_CONFIRM_S, SETTLE_S = 5.0, 2.0
_TRIES = 5
"""The number of times to search for the earliest slot, if others keep taking it first."""


async def validated_jobs(context: RequestContext, spec: BookingSpec) -> dict[str, ValidatedJob]:
    """Validates a booked workflow. A step that may go to a peer is made portable, wherever it then runs."""
    steps = (
        await submit.validated_in_turns(
            context.commit_loop, context.caller, spec.workflow, booked=True, group=spec.group
        )
        if spec.workflow
        else {}
    )
    async for step, validated in paced(list(steps.items())):
        if planner.others(context, planner.choices(context, spec, validated)):
            with error_context(f"step {quote_short(step)}"):
                steps[step] = remote_jobs.portable(validated)
    return steps


def multi_site_of(context: RequestContext, booking: Claim) -> MultiSiteBooking:
    if (multi_site := context.commit_loop.store.peers.multi_site_booking(booking.joint or "")) is None:
        raise InvalidError(f"booking {booking.id} is over: its state is {booking.state}")
    return multi_site


async def add(
    context: RequestContext, spec: BookingSpec, steps: Mapping[str, ValidatedJob]
) -> tuple[MultiSiteBooking, list[str], dict[str, int]]:
    """Makes a multi-site booking. Returns it, any warnings, and the ids of a workflow's jobs.

    The booking may still be waiting for a peer's confirmation.
    """
    commit_loop, jobs = context.commit_loop, dict[str, int]()

    def submit_steps(steps: Mapping[str, ValidatedJob], multi_site: MultiSiteBooking) -> None:
        for validated, part in zip(steps.values(), multi_site.parts, strict=False):
            validated.scheduling = replace(validated.scheduling, claim=part.claim)
        jobs.update(submit.Submission(commit_loop, context.caller, steps).commit() if steps else {})
        _audit(context, "add", multi_site)

    async def begin() -> tuple[str, list[str]]:
        for validated in steps.values():
            validated.scheduling = replace(validated.scheduling, claim=None)
            commit_loop.view.check_priority(
                validated.scheduling.user,
                validated.scheduling.group,
                validated.scheduling.priority,
                context.caller.admin,
            )
        warnings = _warnings(plan := await planner.draft(context, spec, steps))
        multi_site, on_held = plan.multi_site_booking(), partial(submit_steps, plan.steps)
        await commit_loop.transact(partial(context.leader.peers.coordinator.begin, multi_site, on_held))
        return multi_site.id, warnings

    return *await _book_with_retries(
        context, planner.peers_needed(context, spec, steps), begin, spec.asap
    ), jobs


async def move(context: RequestContext, booking: Claim, when: When) -> tuple[MultiSiteBooking, list[str]]:
    def begin() -> tuple[str, list[str]]:
        Times(when, context.commit_loop.now).moved(booking)
        multi_site = _settled_booking(context, booking)
        warnings = _warnings(plan := MultiSitePlan(context, when).move(multi_site))
        requested = {part.ref: wanted for part, wanted in zip(multi_site.live, plan.requests(), strict=True)}
        context.leader.peers.coordinator.change(multi_site, requested, partial(_audit, context, "move"))
        return multi_site.id, warnings

    sites = [part.site for part in multi_site_of(context, booking).live if part.site]
    return await _book_with_retries(context, sites, partial(context.commit_loop.transact, begin), when.asap)


async def change_edges(
    context: RequestContext, booking: Claim, change: BookingChange, verb: str
) -> tuple[MultiSiteBooking, list[str]]:
    """Moves the booking's edges at every site. For a workflow, changes only the given step."""
    commit_loop = context.commit_loop
    if change.preempt:
        raise InvalidError("--preempt cannot go with a peer, since displacing could not be undone")
    if change.needs != Needs() or change.series or change.name is not None:
        raise InvalidError(
            f"booking {booking.id} spans sites, so only its times can change", "make another booking"
        )

    def begin() -> tuple[str, list[str]]:
        times, requested = Times(When(at=change.at, timezone=change.timezone), commit_loop.now), {}
        start, end = times.edges(booking, change)
        for part in (multi_site := _settled_booking(context, booking)).live:
            claim = commit_loop.view.claims[part.claim or 0]
            if claim.id == booking.id or not multi_site.workflow:
                claim = times.shifted(claim, start - booking.start, end - booking.end)
            requested[part.ref] = BookingRequest(settled(claim.shape, claim.grant), claim.start, claim.end)
        context.leader.peers.coordinator.change(multi_site, requested, partial(_audit, context, verb))
        return multi_site.id, []

    return await _book_with_retries(context, [], partial(commit_loop.transact, begin), retry=False)


async def cancel(context: RequestContext, booking: Claim) -> None:
    commit_loop = context.commit_loop
    if multi_site := commit_loop.store.peers.multi_site_booking(booking.joint or ""):
        claims = [part.claim for part in multi_site.parts if part.claim]
        await commit_loop.transact(lambda: end_claims(commit_loop, context.caller.user, claims))
        await wait_until(context, multi_site.id, lambda multi_site: multi_site.closed, SETTLE_S)


def _audit(context: RequestContext, verb: str, multi_site: MultiSiteBooking) -> None:
    """Records a change in the step that decides it, when the claims do not have their new times yet."""
    claims = [
        replace(claim, start=part.wish.start, end=part.wish.end)
        for part in multi_site.live
        if (claim := context.commit_loop.view.claims.get(part.claim or 0))
    ]
    audit_claims(context.commit_loop, context.caller.user, verb, claims)


def _settled_booking(context: RequestContext, booking: Claim) -> MultiSiteBooking:
    multi_site = multi_site_of(context, booking)
    if not multi_site.at_rest or any(
        part.claim not in context.commit_loop.view.claims for part in multi_site.live
    ):
        raise BusyError(
            f"the booking's last change has not yet reached {multi_site.silent or 'every site'}",
            "see dibs peer ls",
        )
    return multi_site


def _warnings(plan: MultiSitePlan) -> list[str]:
    found = plan.availability()
    if found.available is None:
        raise BusyError(f"unknown: {'; '.join(found.warnings)}", "see dibs peer ls")
    if not found.available:
        raise BusyError(f"unavailable: {'; '.join(found.warnings)}", found.hint)
    return found.warnings


async def _book_with_retries(
    context: RequestContext,
    sites: list[str],
    begin: Callable[[], Awaitable[tuple[str, list[str]]]],
    retry: bool,
) -> tuple[MultiSiteBooking, list[str]]:
    for _ in range(_TRIES if retry else 1):
        await context.leader.peers.refresh(sites)
        multi_site_id, warnings = await begin()
        await wait_until(context, multi_site_id, lambda multi_site: multi_site.verb is not Verb.HOLD, None)
        multi_site = await wait_until(
            context, multi_site_id, lambda multi_site: multi_site.decided, _CONFIRM_S
        )
        if multi_site.silence:
            raise BusyError(f"unknown: {multi_site.failure}, so nothing was changed", "see dibs peer ls")
        if multi_site.decided:
            multi_site = await wait_until(
                context, multi_site_id, lambda multi_site: multi_site.at_rest, SETTLE_S
            )
        if not multi_site.failure:
            return multi_site, warnings
    raise BusyError(f"unavailable: {multi_site.failure}")


async def wait_until(
    context: RequestContext,
    multi_site_id: str,
    done: Callable[[MultiSiteBooking], bool],
    within_s: float | None,
) -> MultiSiteBooking:
    commit_loop = context.commit_loop
    with commit_loop.watchers.watch([TIMELINE]) as watch, suppress(TimeoutError):
        async with asyncio.timeout(within_s):
            while (multi_site := commit_loop.store.peers.multi_site_booking(multi_site_id)) and not (
                done(multi_site) or commit_loop.watchers.closing
            ):
                await watch.changes()
    if multi_site is None or commit_loop.watchers.closing:
        raise UnreachableError("the server is stopping", "dibs book ls and dibs lease ls show what you hold")
    return multi_site
