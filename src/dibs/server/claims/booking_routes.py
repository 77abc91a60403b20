"""The routes that check, make, list and change bookings and downtime."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Annotated

from litestar import get, patch, post
from litestar.params import Parameter
from litestar.response import Stream
from msgspec import json
from msgspec.structs import replace

from dibs.model import limits
from dibs.model.errors import InvalidError, NotAllowedError
from dibs.model.multi_site import MultiSiteBooking
from dibs.model.records import Claim
from dibs.model.states import LIVE_CLAIM, Kind
from dibs.model.text.timestamps import rfc3339
from dibs.server.api import auth, ids, streams
from dibs.server.audit.claims import audit_claims, end_claims
from dibs.server.claims import paced_planning, views
from dibs.server.claims.booking_plan import Plan, Search
from dibs.server.claims.booking_times import Times, remember_firings
from dibs.server.claims.schemas import (
    Availability,
    Booked,
    BookingChange,
    BookingSpec,
    BookingView,
    Cancellation,
    Extension,
    When,
)
from dibs.server.engine.watchers import TIMELINE
from dibs.server.files.submitted_trees import read_trees
from dibs.server.jobs.bulk import large_changes
from dibs.server.jobs.bulk.changed_bookings import store_change
from dibs.server.jobs.bulk.pieces import PIECE
from dibs.server.jobs.validate import ValidatedJob
from dibs.server.peers.outbound import booking_requests, planner
from dibs.server.process.state import RequestContext
from dibs.system import clock

_WATCH_PAUSE_S = 0.2


def _booking(context: RequestContext, id: str) -> Claim:
    return ids.claim(context.commit_loop.store, id, lease=False)


def _own_booking(context: RequestContext, id: str) -> Claim:
    booking = _booking(context, id)
    context.check_own(f"{booking.kind} {booking.id}", booking.user)
    if booking.kind is Kind.DOWNTIME and not context.caller.admin:
        raise NotAllowedError("only an admin may change downtime")
    return booking


async def _view(context: RequestContext, id: str) -> BookingView:
    return (await views.bookings(context, [_booking(context, id)]))[0]


async def _check(
    context: RequestContext, spec: BookingSpec, validated_jobs: dict[str, ValidatedJob], peers: list[str]
) -> Availability:
    if peers:
        return (await planner.draft(context, spec, validated_jobs)).availability()
    plan = await paced_planning.draft(context, spec, lambda plan: plan.new(spec, validated_jobs))
    return plan.availability()


async def _prepare(context: RequestContext, spec: BookingSpec) -> tuple[dict[str, ValidatedJob], list[str]]:
    """Validates the spec's workflow, and returns its jobs and the peers that the booking needs.

    The calendars of those peers are refreshed first. A calendar that cannot be refreshed is marked as in
    doubt.
    """
    await remember_firings(spec)
    validated_jobs = await booking_requests.validated_jobs(context, spec)
    await context.leader.peers.refresh(peers := planner.peers_needed(context, spec, validated_jobs))
    return validated_jobs, peers


async def _multi_site_response(
    context: RequestContext,
    multi_site: MultiSiteBooking,
    warnings: list[str],
    jobs: dict[str, int] | None = None,
) -> Booked:
    bookings = await views.bookings(
        context, [_booking(context, str(part.claim)) for part in multi_site.parts]
    )
    if not multi_site.decided:
        warnings = [
            f"{multi_site.silent} has yet to confirm it, and it is undone unless that happens",
            *warnings,
        ]
    return Booked(
        bookings, [], warnings, {step: str(job) for step, job in (jobs or {}).items()}, multi_site.decided
    )


async def _book(context: RequestContext, verb: str, when: When, search: Callable[[Plan], Search]) -> Booked:
    plan, warnings, jobs = await paced_planning.commit(context, verb, when, search)
    bookings = await views.bookings(
        context, (_booking(context, str(booking.id)) for booking in plan.bookings)
    )
    return Booked(
        bookings, list(map(str, plan.displaced)), warnings, {step: str(job) for step, job in jobs.items()}
    )


@post("/bookings/check", status_code=200)
async def check(context: RequestContext, data: BookingSpec) -> Availability:
    """Check whether a booking could be made.

    Nothing is stored.
    """
    return await _check(context, data, *await _prepare(context, data))


@post("/bookings/watch", status_code=200, media_type=streams.LINES)
async def watch_booking(context: RequestContext, data: BookingSpec) -> Stream:
    """Stream the availability of a booking.

    Each line is like the response of `/v1/bookings/check`. One is sent at once, and another whenever the
    answer changes.
    """
    watchers = context.commit_loop.watchers
    validated_jobs, peers = await _prepare(context, data)
    await _check(context, data, validated_jobs, peers)

    async def lines() -> AsyncIterator[bytes]:
        last_sent = None
        with watchers.watch([TIMELINE]) as watch, context.leader.peers.watched(peers):
            while not watchers.closing:
                answer = await _check(context, data, validated_jobs, peers)
                # A slot that merely moves along with the clock is the same answer.
                fixed = (
                    data.asap and answer.start and answer.start > rfc3339(Times(data, clock.now()).start())
                )
                summary = (
                    answer.available,
                    answer.workers,
                    answer.displaces,
                    answer.blocked_by,
                    [name for name in peers if context.leader.peers.named(name).copy.doubt],
                    fixed and answer.start,
                )
                if summary != last_sent:
                    last_sent = summary
                    yield json.encode(answer) + b"\n"
                await watch.changes()
                await asyncio.sleep(_WATCH_PAUSE_S)

    return streams.respond(lines())


@post("/bookings")
async def add(context: RequestContext, data: BookingSpec) -> Booked:
    """Make a booking.

    The check and the booking are one step. Either every occurrence, workflow step and site is booked, or none
    is.
    """
    await remember_firings(data)
    validated_jobs = await booking_requests.validated_jobs(context, data)
    digests = await read_trees(
        context.commit_loop, context.leader.files, context.caller.user, validated_jobs.values()
    )
    try:
        if planner.peers_needed(context, data, validated_jobs):
            return await _multi_site_response(
                context, *await booking_requests.add(context, data, validated_jobs)
            )
        return await _book(context, "add", data, lambda plan: plan.new(data, validated_jobs))
    finally:
        context.leader.files.unpin(digests)


@get("/bookings")
async def list_bookings(
    context: RequestContext,
    ended: Annotated[bool, Parameter(query="all")] = False,
    user: Annotated[str | None, Parameter(max_length=limits.NAME_CHARS)] = None,
    series: Annotated[int | None, Parameter(ge=1)] = None,
) -> list[BookingView]:
    """List bookings and downtime, in the order of their start.

    Use `all` to include those that have ended. `user` and `series` list only those of one user or series.
    """
    claims = sorted(context.commit_loop.store.queries.claims(live=not ended), key=lambda claim: claim.start)
    wanted = (claim for claim in claims if user in (None, claim.user) and series in (None, claim.series))
    return await views.bookings(context, (claim for claim in wanted if claim.kind is not Kind.LEASE))


@get("/bookings/{id:str}")
async def show_booking(context: RequestContext, id: str) -> BookingView:
    """Get a booking."""
    return await _view(context, id)


@post("/bookings/{id:str}/move", status_code=200)
async def move(context: RequestContext, id: str, data: When) -> Booked:
    """Move a booking that has not started.

    If the new slot is not available, the booking keeps its old one.
    """
    if (booking := _own_booking(context, id)).joint:
        return await _multi_site_response(context, *await booking_requests.move(context, booking, data))
    return await _book(context, "move", data, lambda plan: plan.move(_own_booking(context, id)))


@post("/bookings/{id:str}/extend", status_code=200)
async def extend(context: RequestContext, id: str, data: Extension) -> Booked:
    """Extend a booking on the same worker."""
    return await _change(context, id, BookingChange(extend_by=data.by, preempt=data.preempt), "extend")


def _when(change: BookingChange) -> When:
    return When(at=change.at, preempt=change.preempt, timezone=change.timezone)


async def _change(context: RequestContext, id: str, change: BookingChange, verb: str) -> Booked:
    if (booking := _own_booking(context, id)).joint:
        return await _multi_site_response(
            context, *await booking_requests.change_edges(context, booking, change, verb)
        )
    return await _book(
        context, verb, _when(change), lambda plan: plan.change(_own_booking(context, id), change)
    )


@patch("/bookings/{id:str}")
async def change_booking(context: RequestContext, id: str, data: BookingChange) -> Booked:
    """Change a booking's start, end, needs or name, even while it is open.

    The booking keeps its id, and its GPUs where it can. If the change is not available, nothing changes.
    Sending the same `at`, `until` and `needs` twice does no harm.
    """
    if replace(data, series=False, preempt=False, timezone="UTC") == BookingChange():
        raise InvalidError("nothing to change", "give --at, --until, --for, or needs such as --gpu")
    return await _change(context, id, data, "resize")


@post("/bookings/{id:str}/check", status_code=200)
async def check_change(context: RequestContext, id: str, data: BookingChange) -> Availability:
    """Check whether a booking could be changed.

    Nothing is stored.
    """
    if (booking := _own_booking(context, id)).joint:
        return Availability(available=None, warnings=["only the other sites can say, once they are asked"])
    plan = await paced_planning.draft(context, _when(data), lambda plan: plan.change(booking, data))
    return plan.availability()


@post("/bookings/{id:str}/cancel", status_code=200)
async def cancel_booking(context: RequestContext, id: str, data: Cancellation) -> BookingView:
    """Cancel a booking and its jobs.

    Cancelling the first booking of a series cancels the whole series, unless `only` is set. With `series`,
    any booking takes the later ones with it. A multi-site booking is cancelled at all of its sites.
    """
    commit_loop, first = context.commit_loop, (booking := _own_booking(context, id)).id
    if booking.joint and data.only:
        raise InvalidError(f"booking {first} spans sites, and is cancelled at all of them or none")
    if data.series and data.only:
        raise InvalidError("only and series cannot be used together")
    if data.series and not booking.recurs:
        raise InvalidError(f"{booking.kind} {first} is not one of a recurring series")
    series = booking.series if data.series else first

    def step() -> bool:
        """Returns whether the bookings are so many that they are cancelled in pieces."""
        others = () if data.only else commit_loop.view.claims.values()
        later = [one for one in others if one.series == series and one.id > first and one.state in LIVE_CLAIM]
        if len(later) < PIECE:
            end_claims(commit_loop, context.caller.user, [first, *(one.id for one in later)])
            return False
        live = [booking] * (booking.state in LIVE_CLAIM) + later
        store_change(commit_loop, "cancel", live)
        audit_claims(commit_loop, context.caller.user, "cancel", live)
        return True

    if booking.joint:
        await booking_requests.cancel(context, booking)
    elif await commit_loop.transact(step):
        await large_changes.finish_accepted(commit_loop)
    await large_changes.finish_passing_on(commit_loop)
    return await _view(context, id)


_HANDLERS = (check, watch_booking, add, list_bookings, show_booking, move, extend, cancel_booking)
routers = [auth.routes("bookings", auth.USERS_AND_ADMINS, (*_HANDLERS, change_booking, check_change))]
