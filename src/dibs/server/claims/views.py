"""Describes leases and bookings for the API."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from dibs.core.view import (
    Offer,
)
from dibs.model.multi_site import MultiSiteBooking
from dibs.model.records import Claim, display_name
from dibs.model.resources import CPU, GPU, MEM, Amounts, amounts_to_json, device_ids
from dibs.model.states import ClaimState
from dibs.model.text.timestamps import rfc3339
from dibs.server.claims.schemas import BookingView, LeaseView, OfferView, PartView
from dibs.server.engine.pacing import paced
from dibs.server.jobs.views import moment
from dibs.server.process.state import RequestContext


def amounts(grant: Amounts) -> dict[str, float]:
    return dict.fromkeys((CPU, MEM, GPU), 0) | amounts_to_json(grant)


async def _jobs(context: RequestContext, claim: Claim) -> list[str]:
    """Call this after all else of a claim has been read, because the site may change meanwhile."""
    return [str(job) async for job in paced(context.commit_loop.view.jobs_meant_for(claim.id))]


def _common(context: RequestContext, claim: Claim) -> dict[str, Any]:
    return {
        "id": str(claim.id),
        "name": claim.name,
        "user": claim.user,
        "site": claim.site or context.commit_loop.name,
        "state": claim.state,
        "priority": claim.priority,
        "granted": amounts(claim.grant),
        "devices": device_ids(claim.grant),
        "note": claim.note,
    }


def _workspace(context: RequestContext, lease: Claim) -> str | None:
    worker = context.commit_loop.view.workers.get(lease.worker or "")
    folders = worker.machine.workspaces if worker and context.may_see(lease.user) else {}
    folder = folders.get(lease.user) or folders.get("")
    return folder and f"{folder}/{lease.id}"


async def lease(context: RequestContext, claim: Claim) -> LeaseView:
    view = context.commit_loop.view
    claim = view.claims.get(claim.id, claim)
    end = view.end_of(claim) if claim.state is ClaimState.ACTIVE else None
    return LeaseView(
        **_common(context, claim),
        worker=claim.worker and display_name(claim.worker),
        labels=claim.labels,
        ttl_s=claim.ttl_ms / 1000,
        started_at=moment(claim.start or None),
        expires_at=rfc3339(min(claim.expires_at, end or claim.ended_at or claim.expires_at)),
        must_end_at=moment(end),
        ended_at=moment(claim.ended_at),
        workspace=_workspace(context, claim),
        reason=claim.reason,
        jobs=await _jobs(context, claim),
    )


async def bookings(context: RequestContext, claims: Iterable[Claim]) -> list[BookingView]:
    """Each multi-site booking is read only once, since it may have a thousand parts."""
    multi_site = cache(context.commit_loop.store.peers.multi_site_booking)
    return [
        await _booking(context, claim, multi_site(claim.joint) if claim.joint else None)
        async for claim in paced(claims)
    ]


async def _booking(context: RequestContext, claim: Claim, multi_site: MultiSiteBooking | None) -> BookingView:
    ids = (
        [part.claim for part in multi_site.parts if part.claim]
        if multi_site and not multi_site.workflow
        else []
    )
    parts = [
        PartView(str(one.id), one.site or context.commit_loop.name, display_name(one.worker or ""))
        for one in filter(None, map(context.commit_loop.store.queries.claim, ids))
    ]
    view = BookingView(
        **_common(context, claim),
        kind=claim.kind,
        start=rfc3339(claim.start),
        end=rfc3339(claim.end),
        workers=list(dict.fromkeys([display_name(claim.worker or ""), *(part.worker for part in parts)])),
        series=None if claim.series is None else str(claim.series),
        recurs=claim.recurs,
        parts=parts,
        jobs=[],
    )
    if multi_site and claim.state is ClaimState.CANCELLED and not multi_site.closed:
        view.state = ClaimState.CANCELLING
        view.note = (
            f"{multi_site.silent or 'a peer'} has not been notified yet, and will be as soon as it answers"
        )
    view.jobs = await _jobs(context, claim)
    return view


def offer(one: Offer, site: str) -> OfferView:
    name, free = one.worker.name, tuple((name, max(0, amount)) for name, amount in one.capacity.items())
    return OfferView(name, name, amounts(free), amounts(one.grant), rfc3339(one.until), site)
