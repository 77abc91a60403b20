"""Carries out a user's request for a multi-site booking, and waits briefly for the outcome."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from dibs.core.events import EndClaims
from dibs.model.errors import BusyError, InvalidError, UnreachableError, error_context
from dibs.model.multi_site import MultiSiteBooking
from dibs.model.protocol.peer_messages import BookingRequest, Verb
from dibs.model.records import Claim
from dibs.model.resources import settled
from dibs.model.text.escaping import quote_short
from dibs.server.claims.booking_times import Times
from dibs.server.claims.schemas import BookingSpec, Extension, When
from dibs.server.engine.watchers import TIMELINE
from dibs.server.jobs import submit
from dibs.server.jobs.validate import ValidatedJob
from dibs.server.peers.outbound import planner, remote_jobs
from dibs.server.peers.outbound.planner import MultiSitePlan
from dibs.server.process.state import RequestContext

_CONFIRM_S, _SETTLE_S = 5.0, 2.0
_TRIES = 5
"""The number of times to search for the earliest slot, if others keep taking it first."""


def validated_jobs(context: RequestContext, spec: BookingSpec) -> dict[str, ValidatedJob]:
    """Validates a booked workflow. A step that may go to a peer is made portable, wherever it then runs."""
    steps = (
        submit.validated_jobs(context.commit_loop, context.caller, spec.workflow, booked=True)
        if spec.workflow
        else {}
    )
    for step, validated in steps.items():
        if planner.others(context, planner.choices(context, spec, validated)):
            with error_context(f"step {quote_short(step)}"):
                steps[step] = remote_jobs.portable(validated)
    return steps


def joint_of(context: RequestContext, booking: Claim) -> MultiSiteBooking:
    if (joint := context.commit_loop.store.peers.joint(booking.joint or "")) is None:
        raise InvalidError(f"booking {booking.id} is over: its state is {booking.state}")
    return joint


async def add(
    context: RequestContext, spec: BookingSpec, steps: Mapping[str, ValidatedJob]
) -> tuple[MultiSiteBooking, list[str], dict[str, int]]:
    """Makes a multi-site booking. Returns it, any warnings, and the ids of a workflow's jobs.

    The booking may still be waiting for a peer's confirmation.
    """
    commit_loop, jobs = context.commit_loop, dict[str, int]()

    def submit_steps(joint: MultiSiteBooking) -> None:
        for validated, part in zip(steps.values(), joint.parts, strict=False):
            validated.scheduling = replace(validated.scheduling, claim=part.claim)
        jobs.update(submit.Submission(commit_loop, context.caller, steps).commit() if steps else {})

    def begin() -> tuple[str, list[str]]:
        for validated in steps.values():
            validated.scheduling = replace(validated.scheduling, claim=None)
            commit_loop.view.check_priority(
                validated.scheduling.user, validated.scheduling.priority, context.caller.admin
            )
        warnings = _warnings(plan := MultiSitePlan(context, spec).new(spec, steps))
        context.leader.peers.coordinator.begin(joint := plan.joint(), submit_steps)
        return joint.id, warnings

    return *await _book_with_retries(
        context, planner.peers_needed(context, spec, steps), begin, spec.asap
    ), jobs


async def move(context: RequestContext, booking: Claim, when: When) -> tuple[MultiSiteBooking, list[str]]:
    def begin() -> tuple[str, list[str]]:
        Times(when, context.commit_loop.now).moved(booking)
        joint = _settled_booking(context, booking)
        warnings = _warnings(plan := MultiSitePlan(context, when).move(joint))
        wishes = {part.ref: wish for part, wish in zip(joint.live, plan.wishes(), strict=True)}
        context.leader.peers.coordinator.change(joint, wishes)
        return joint.id, warnings

    sites = [part.site for part in joint_of(context, booking).live if part.site]
    return await _book_with_retries(context, sites, begin, when.asap)


async def extend(
    context: RequestContext, booking: Claim, extension: Extension
) -> tuple[MultiSiteBooking, list[str]]:
    """Extends the booking at every site. For a workflow, extends only the given step."""
    commit_loop = context.commit_loop
    if extension.preempt:
        raise InvalidError("--preempt cannot go with a peer, since displacing could not be undone")

    def begin() -> tuple[str, list[str]]:
        times, wishes = Times(When(), commit_loop.now), {}
        times.extended(booking, extension)
        for part in (joint := _settled_booking(context, booking)).live:
            claim = commit_loop.view.claims[part.claim or 0]
            end = claim.end if joint.workflow and claim.id != booking.id else times.extended(claim, extension)
            wishes[part.ref] = BookingRequest(settled(claim.shape, claim.grant), claim.start, end)
        context.leader.peers.coordinator.change(joint, wishes)
        return joint.id, []

    return await _book_with_retries(context, [], begin, retry=False)


async def cancel(context: RequestContext, booking: Claim) -> None:
    commit_loop = context.commit_loop
    if joint := commit_loop.store.peers.joint(booking.joint or ""):
        claims = [part.claim for part in joint.parts if part.claim]
        await commit_loop.transact(lambda: commit_loop.apply(EndClaims(claims)))
        await _wait_until(context, joint.id, lambda joint: joint.closed, _SETTLE_S)


def _settled_booking(context: RequestContext, booking: Claim) -> MultiSiteBooking:
    joint = joint_of(context, booking)
    if not joint.at_rest or any(part.claim not in context.commit_loop.view.claims for part in joint.live):
        raise BusyError(
            f"its last change has yet to reach {joint.silent or 'every site'}", "see dibs peer ls"
        )
    return joint


def _warnings(plan: MultiSitePlan) -> list[str]:
    found = plan.availability()
    if found.available is None:
        raise BusyError(f"unknown: {'; '.join(found.warnings)}", "see dibs peer ls")
    if not found.available:
        raise BusyError(
            f"unavailable: {'; '.join(found.warnings)}", "--asap finds the earliest slot that is free"
        )
    return found.warnings


async def _book_with_retries(
    context: RequestContext, sites: list[str], begin: Callable[[], tuple[str, list[str]]], retry: bool
) -> tuple[MultiSiteBooking, list[str]]:
    for _ in range(_TRIES if retry else 1):
        await context.leader.peers.refresh(sites)
        joint_id, warnings = await context.commit_loop.transact(begin)
        await _wait_until(context, joint_id, lambda joint: joint.verb is not Verb.HOLD, None)
        joint = await _wait_until(context, joint_id, lambda joint: joint.decided, _CONFIRM_S)
        if joint.silence:
            raise BusyError(f"unknown: {joint.failure}, so nothing was changed", "see dibs peer ls")
        if joint.decided:
            joint = await _wait_until(context, joint_id, lambda joint: joint.at_rest, _SETTLE_S)
        if not joint.failure:
            return joint, warnings
    raise BusyError(f"unavailable: {joint.failure}")


async def _wait_until(
    context: RequestContext, joint_id: str, done: Callable[[MultiSiteBooking], bool], within_s: float | None
) -> MultiSiteBooking:
    commit_loop = context.commit_loop
    with commit_loop.watchers.watch([TIMELINE]) as watch, suppress(TimeoutError):
        async with asyncio.timeout(within_s):
            while (joint := commit_loop.store.peers.joint(joint_id)) and not (
                done(joint) or commit_loop.watchers.closing
            ):
                await watch.changes()
    if joint is None or commit_loop.watchers.closing:
        raise UnreachableError("the server is stopping", "dibs book ls shows what became of it")
    return joint
