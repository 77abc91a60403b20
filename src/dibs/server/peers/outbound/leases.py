"""Compares the offers of several sites, and leases the best. The `Coordinator` then keeps the lease."""

import asyncio
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from dibs.model.errors import BusyError, DibsError, InvalidError, UnreachableError
from dibs.model.multi_site import MultiSiteBooking, SiteBooking
from dibs.model.protocol.peer_messages import BookingRequest, ListOffers, PeerOffers, Rank, Verb
from dibs.model.records import Claim
from dibs.model.resources import written
from dibs.model.states import LIVE_CLAIM
from dibs.model.text.escaping import printable, quote_short
from dibs.model.text.timestamps import rfc3339
from dibs.server.audit.claims import audit_claims
from dibs.server.claims import views
from dibs.server.claims.lease_requests import requested_lease, take_here
from dibs.server.claims.schemas import LeaseSpec, NewLease, OfferView
from dibs.server.peers.outbound import planner
from dibs.server.peers.outbound.booking_requests import SETTLE_S, wait_until
from dibs.server.process.state import RequestContext
from dibs.system import clock

_UNRANKED: Rank = (True, 1, True, 0, True)
"""The rank of an offer from version 0.1.0, which is below that of any other."""


class SiteOffers(NamedTuple):
    """One site's answer to a request for offers."""

    site: str
    offers: list[tuple[Rank, OfferView]]
    obstacle: str | None = None
    """Why nothing can be leased at the site."""
    failed: bool = False
    """Whether the site's offers are unknown."""


async def ask_for_offers(context: RequestContext, sites: Iterable[str], spec: LeaseSpec) -> list[SiteOffers]:
    """Asks all the sites at once, so a silent peer costs one timeout. The answers are in the sites' order."""
    peers = planner.others(context, sites := list(dict.fromkeys(sites)))
    request = ListOffers(written(requested_lease(context, spec, at_peer=True).shape))

    async def ask(site: str) -> SiteOffers:
        try:
            return await _from_peer(context, site, request) if site in peers else _own(context, site, spec)
        except DibsError as error:
            return SiteOffers(site, [], error.message, failed=True)

    return list(await asyncio.gather(*map(ask, sites)))


def best_first(answers: Iterable[SiteOffers]) -> list[OfferView]:
    """Orders offers as one site orders its own. Of equal offers, that of the earlier site comes first."""
    ranked = (pair for answer in answers for pair in answer.offers)
    return [offer for _, offer in sorted(ranked, key=lambda pair: pair[0])]


def _own(context: RequestContext, site: str, spec: LeaseSpec) -> SiteOffers:
    view, lease = context.commit_loop.view, requested_lease(context, spec)
    if not view.could_hold(lease.shape):
        return SiteOffers(site, [], f"at {site}, no worker could hold it")
    found = [(one.rank, views.offer(one, site)) for one in view.offers(lease, clock.now())]
    return SiteOffers(site, found, None if found else f"at {site}, nothing that large is free to you now")


async def _from_peer(context: RequestContext, site: str, request: ListOffers) -> SiteOffers:
    reply, found = await context.leader.peers.named(site).connection.ask(request, PeerOffers), []
    for one in reply.offers:
        name, free, granted = f"{site}/{one.worker}", views.amounts(one.free), views.amounts(one.grant)
        found.append((one.rank or _UNRANKED, OfferView(name, name, free, granted, rfc3339(one.until), site)))
    if not reply.can_lease:
        return SiteOffers(site, found, f"{site} runs dibs 0.1.0, where a peer can book but not lease")
    return SiteOffers(site, found, None if found else f"at {site}, {printable(reply.cause or 'it is busy')}")


async def take(context: RequestContext, spec: NewLease) -> tuple[int, list[str]]:
    """Leases the best offer at the sites of a request. Returns the lease's id, and any warnings.

    The sites are tried in the order of their best offers. Each gives the best offer that it has by then.
    """
    own, spec = context.commit_loop.name, _at_site_of_offer(context, spec)
    if not planner.others(context, spec.site):
        return await take_here(context, spec), []
    if spec.wait and own not in spec.site:
        raise InvalidError(
            "--wait queues only at this site, and not at a peer",
            f"add --site {own}, or book the peer's next free time with dibs book add --asap",
        )
    answers = await ask_for_offers(context, spec.site, spec)
    obstacles = [answer.obstacle for answer in answers if answer.obstacle]
    # A site that is merely busy needs no warning.
    left_out = [one.obstacle for one in answers if one.obstacle and (one.failed or one.offers)]
    for site in dict.fromkeys(one.site for one in best_first(one for one in answers if not one.obstacle)):
        try:
            at_once = replace(spec, wait=False)
            taken = await (take_here(context, at_once) if site == own else _take_at(context, site, at_once))
        except BusyError as lost:
            obstacles.append(f"at {own}, {lost.message}" if site == own else lost.message)
        else:
            return taken, [f"{obstacle}, so it was left out" for obstacle in left_out]
    if spec.wait:
        return await take_here(context, spec), [f"{obstacle}, so it was left out" for obstacle in left_out]
    raise BusyError(
        f"nothing can be leased: {'; '.join(obstacles)}",
        "try again, or book the next free time with dibs book add --asap",
    )


def _at_site_of_offer(context: RequestContext, spec: NewLease) -> NewLease:
    """Narrows a request that names an offer to the site of that offer, and to its worker there."""
    if spec.offer is None:
        return spec
    site, slash, worker = spec.offer.rpartition("/")
    site = site if slash else context.commit_loop.name
    if slash and not worker:
        raise InvalidError(f"the offer {quote_short(spec.offer)} names no worker", "write SITE/WORKER")
    if spec.site and site not in spec.site:
        raise InvalidError(
            f"the offer {quote_short(spec.offer)} is at {quote_short(site)}, which --site does not name",
            "an offer at a peer is written SITE/WORKER, and needs no --site",
        )
    return replace(spec, site=[site], offer=worker)


async def _take_at(context: RequestContext, site: str, spec: LeaseSpec) -> int:
    commit_loop, caller, peers = context.commit_loop, context.caller, context.leader.peers

    def on_granted(booking: MultiSiteBooking) -> None:
        audit_claims(commit_loop, caller.user, "take", [commit_loop.view.claims[booking.parts[0].claim or 0]])

    def begin() -> str:
        lease, now = requested_lease(context, spec, at_peer=True), commit_loop.now
        lease.group = commit_loop.view.choose_group(caller.user, lease.group)
        commit_loop.view.check_priority(caller.user, lease.group, lease.priority, caller.admin)
        name, wish = secrets.token_hex(12), BookingRequest(lease.shape, now, now, lease=True, fill=lease.fill)
        booking = MultiSiteBooking(name, caller.user, [SiteBooking(f"{name}.0", site, "", wish)], now)
        peers.coordinator.begin_lease(booking, lease, on_granted)
        return name

    name = await commit_loop.transact(begin)
    booking = await wait_until(context, name, lambda booking: booking.verb is not Verb.HOLD, None)
    if not (lease_id := booking.parts[0].claim):
        raise BusyError(booking.failure or f"{site} has withdrawn its offer")
    return lease_id


async def await_peer(context: RequestContext, lease: Claim) -> list[str]:
    """Waits briefly until a lease's peer has heard of its last renewal or its end. Returns any warnings."""
    if not lease.joint:
        return []

    def has_heard(booking: MultiSiteBooking) -> bool:
        held = context.commit_loop.view.claims.get(lease.id)
        if held and held.state in LIVE_CLAIM:
            return booking.at_rest and booking.parts[0].wish.end == held.expires_at
        return booking.closed

    # The client must be left time for its next renewal.
    within_s = min(SETTLE_S, context.commit_loop.view.claims.get(lease.id, lease).ttl_ms / 4000)
    with suppress(UnreachableError):  # The booking has been pruned, or the server is stopping.
        if not has_heard(await wait_until(context, lease.joint, has_heard, within_s)):
            return [f"{lease.site} has not answered yet, and will be told as soon as it does"]
    return []
