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
_ASK_EVERY_S = 2.0


class TakenLease(NamedTuple):
    lease: int
    warnings: list[str]


class SiteOffers(NamedTuple):
    """One site's answer to a request for offers."""

    site: str
    offers: list[tuple[Rank, OfferView]]
    obstacle: str | None = None
    """Why nothing can be leased at the site."""
    failed: bool = False
    """Whether the site's offers are unknown."""
    never: bool = False
    """Whether the obstacle would remain even if the site were empty."""


async def ask_for_offers(context: RequestContext, sites: Iterable[str], spec: LeaseSpec) -> list[SiteOffers]:
    """Asks all the sites at once, so a silent peer costs one timeout. The answers are in the sites' order."""
    peers = planner.others(context, sites := list(dict.fromkeys(sites)))
    request = ListOffers(written(requested_lease(context, spec, at_peer=True).shape))

    async def ask(site: str) -> SiteOffers:
        try:
            return await _from_peer(context, site, request) if site in peers else _own(context, site, spec)
        except DibsError as error:
            contact = context.leader.peers.contacts.get(site)
            silent = isinstance(error, UnreachableError) and contact and not contact.connection.revoked
            return SiteOffers(site, [], error.message, failed=True, never=not silent)

    return list(await asyncio.gather(*map(ask, sites)))


def best_first(answers: Iterable[SiteOffers]) -> list[OfferView]:
    """Orders offers as one site orders its own. Of equal offers, that of the earlier site comes first."""
    ranked = (pair for answer in answers for pair in answer.offers)
    return [offer for _, offer in sorted(ranked, key=lambda pair: pair[0])]


def _own(context: RequestContext, site: str, spec: LeaseSpec) -> SiteOffers:
    view, lease = context.commit_loop.view, requested_lease(context, spec)
    if not view.could_hold(lease.shape):
        return SiteOffers(site, [], f"at {site}, no worker could hold it", never=True)
    found = [(one.rank, views.offer(one, site)) for one in view.offers(lease, clock.now())]
    return SiteOffers(site, found, None if found else f"at {site}, nothing that large is free to you now")


async def _from_peer(context: RequestContext, site: str, request: ListOffers) -> SiteOffers:
    reply, found = await context.leader.peers.named(site).connection.ask(request, PeerOffers), []
    for one in reply.offers:
        name, free, granted = f"{site}/{one.worker}", views.amounts(one.free), views.amounts(one.grant)
        found.append((one.rank or _UNRANKED, OfferView(name, name, free, granted, rfc3339(one.until), site)))
    if not reply.can_lease:
        obstacle = f"{site} runs dibs 0.1.0, where a peer can book but not lease"
        return SiteOffers(site, found, obstacle, never=True)
    cause = f"at {site}, {printable(reply.cause or 'it is busy')}"
    return SiteOffers(site, found, None if found else cause, never=reply.never)


async def take(context: RequestContext, spec: NewLease) -> TakenLease:
    """Leases the best offer at the sites of a request. With `wait`, may queue at this site instead."""
    spec = _at_site_of_offer(context, spec)
    if not planner.others(context, spec.site):
        return TakenLease(await take_here(context, spec), [])
    taken, answers = await _take_best(context, spec, spec.site)
    if not taken and spec.wait and context.commit_loop.name in spec.site:
        with suppress(InvalidError):  # This site could never hold the lease, but a peer may.
            taken = await take_here(context, spec)
    if taken:
        return TakenLease(taken, _left_out(answers))
    if spec.wait:
        _refuse_endless_wait(answers)
    raise BusyError(_obstacles(answers), "use --wait, or book the next free time with dibs book add --asap")


async def take_when_offered(context: RequestContext, spec: NewLease, queued: bool) -> TakenLease:
    """Keeps asking the peers of a request, and leases the best of the first offers. A peer has no queue."""
    spec = _at_site_of_offer(context, spec)
    while not context.commit_loop.watchers.closing:
        taken, answers = await _take_best(context, spec, planner.others(context, spec.site))
        if taken:
            return TakenLease(taken, _left_out(answers))
        if not queued:
            _refuse_endless_wait(answers)
        await asyncio.sleep(_ASK_EVERY_S)
    raise UnreachableError("the server is stopping")


async def _take_best(
    context: RequestContext, spec: LeaseSpec, sites: list[str]
) -> tuple[int | None, list[SiteOffers]]:
    """Tries the sites in the order of their best offers. Each gives the best offer that it has by then."""
    own, spec = context.commit_loop.name, replace(spec, wait=False)
    _lease_at_peer(context, spec)  # A bad request is refused now, and not when an offer comes.
    answers = {answer.site: answer for answer in await ask_for_offers(context, sites, spec)}
    usable = best_first(answer for answer in answers.values() if not answer.obstacle)
    for site in dict.fromkeys(offer.site for offer in usable):
        try:
            taken = await (take_here(context, spec) if site == own else _take_at(context, site, spec))
        except BusyError as lost:
            answers[site] = SiteOffers(site, [], f"at {own}, {lost.message}" if site == own else lost.message)
        else:
            return taken, list(answers.values())
    return None, list(answers.values())


def _left_out(answers: list[SiteOffers]) -> list[str]:
    """Warns of the sites that could not take part. A site that is merely busy needs no warning."""
    return [
        f"{one.obstacle}, so it was left out"
        for one in answers
        if one.obstacle and (one.failed or one.offers)
    ]


def _obstacles(answers: list[SiteOffers]) -> str:
    return f"nothing can be leased: {'; '.join(answer.obstacle or '' for answer in answers)}"


def _refuse_endless_wait(answers: list[SiteOffers]) -> None:
    if all(answer.never for answer in answers):
        raise InvalidError(_obstacles(answers), "waiting would not change that")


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


def _lease_at_peer(context: RequestContext, spec: LeaseSpec) -> Claim:
    view, caller, lease = (
        context.commit_loop.view,
        context.caller,
        requested_lease(context, spec, at_peer=True),
    )
    lease.group = view.choose_group(caller.user, lease.group)
    view.check_priority(caller.user, lease.group, lease.priority, caller.admin)
    return lease


async def _take_at(context: RequestContext, site: str, spec: LeaseSpec) -> int:
    commit_loop, user, coordinator = (
        context.commit_loop,
        context.caller.user,
        context.leader.peers.coordinator,
    )
    name = secrets.token_hex(12)

    def on_granted(booking: MultiSiteBooking) -> None:
        audit_claims(commit_loop, user, "take", [commit_loop.view.claims[booking.parts[0].claim or 0]])

    def begin() -> None:
        lease, now = _lease_at_peer(context, spec), commit_loop.now
        wish = BookingRequest(lease.shape, now, now, lease=True, fill=lease.fill)
        booking = MultiSiteBooking(name, user, [SiteBooking(f"{name}.0", site, "", wish)], now)
        coordinator.begin_lease(booking, lease, on_granted)

    try:
        await commit_loop.transact(begin)
        booking = await wait_until(context, name, lambda booking: booking.verb is not Verb.HOLD, None)
    except asyncio.CancelledError:  # Nobody would learn of the lease, which would be held for a whole ttl.
        commit_loop.post(lambda: coordinator.abandon(name, "it was no longer wanted when it was granted"))
        raise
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
