"""The routes that manage peers, and that gather offers and leases from several sites."""

import asyncio
from itertools import chain
from typing import Annotated

from litestar import get, post
from litestar.params import Parameter
from msgspec.structs import asdict, replace

from dibs.model import limits
from dibs.model.access.roles import Role
from dibs.model.errors import DibsError, NotAllowedError
from dibs.model.protocol import peer_messages
from dibs.model.resources import Needs, device_ids
from dibs.model.states import ClaimState
from dibs.model.text.timestamps import rfc3339
from dibs.server.api import auth
from dibs.server.api.schemas import Count
from dibs.server.claims import lease_routes
from dibs.server.claims.schemas import LeaseSpec, LeaseView, OfferView
from dibs.server.claims.views import amounts
from dibs.server.fleet.schemas import NewToken, Removal
from dibs.server.jobs.views import moment
from dibs.server.peers import introductions, invitations
from dibs.server.peers.outbound import leases, planner
from dibs.server.peers.outbound.directory import Contact
from dibs.server.peers.schemas import (
    Departure,
    Gathered,
    IntroducedSite,
    Invitation,
    InvitationAnswer,
    NewPeer,
    PeerView,
    RemovedPeer,
)
from dibs.server.process.state import RequestContext
from dibs.system import clock

Sites = Annotated[list[str], Parameter(query="site", max_items=limits.PARTS)]


async def _view(context: RequestContext, contact: Contact) -> PeerView:
    connection, copy, status, refused = contact.connection, contact.copy, None, False
    peer, tokens = context.leader.peers.stored(connection.name), context.process.token_cache
    lent = tokens.tokens.get((peer and peer.lent) or "")
    willing = False
    try:
        willing = bool((await connection.ask(peer_messages.Ping(), peer_messages.Pong)).contact)
    except DibsError as error:
        status, refused = error.message, isinstance(error, NotAllowedError) or connection.revoked
    return PeerView(
        name=connection.name,
        address=connection.remote.addresses[0],
        state="refused" if refused else "unreachable" if status else "reachable",
        reachable=status is None,
        status=status,
        last_heard_at=moment(connection.heard_at),
        clock_offset_s=connection.skew_ms / 1000,
        version=copy.version and ".".join(map(str, copy.version)),
        age_s=copy.fresh_at and max(0, clock.now() - copy.fresh_at) / 1000,
        workers=copy.version and len(copy.pages),
        watchers=copy.watchers,
        borrows_as=lent.user if lent and tokens.holds(lent) else None,
        introduced=willing if connection.name in context.commit_loop.settings.introduce else None,
    )


@get("/peers")
async def list_peers(context: RequestContext) -> list[PeerView]:
    """List the peers, which are the sites at which this site may book.

    Each peer has 2 seconds to answer a ping.
    """
    return list(
        await asyncio.gather(
            *[_view(context, one) for _, one in sorted(context.leader.peers.contacts.items())]
        )
    )


@get("/peers/introduced")
async def list_introduced(context: RequestContext) -> Gathered[IntroducedSite]:
    """List the sites that the peers are willing to introduce.

    Each peer has 4 seconds to answer.
    """
    return await introductions.gather(context)


@post("/peers/invite")
async def invite_peer(context: RequestContext, data: Invitation) -> NewToken:
    """Create an invitation, with which another site can borrow here and lend in return."""
    return await invitations.invite(context, data)


@post("/peers/add")
async def add_peer(context: RequestContext, data: NewPeer) -> PeerView:
    """Add a peer.

    The token must be one that the other site has created with the role `peer`, or an invitation. The same
    request may be sent again.
    """
    invitations.check_peer_name(context, data.name)
    peer, peers = invitations.parse_peer(context, data.name, data.token), context.leader.peers
    if data.lend:
        notes = await invitations.accept(context, peer, data.lend)
    else:
        pong = await context.leader.peers.add(peer, context.caller.user)
        unanswered = pong.invited and not (peers.stored(peer.name) or peer).lent
        notes = [
            f"this is an invitation: repeat the command with --lend to let {peer.name} borrow here"
        ] * unanswered
    await peers.refresh([data.name])
    return replace(await _view(context, peers.named(data.name)), notes=notes)


@post("/peers/answer", status_code=200)
async def answer_invitation(context: RequestContext, data: InvitationAnswer) -> Count:
    """Answer the caller's invitation with a token of the caller's site, which then becomes a peer."""
    await invitations.take_answer(context, data.token)
    return Count(1)


@post("/peers/leave", status_code=200)
async def leave(context: RequestContext, data: Departure) -> Count:
    """Revoke the caller's own token. If an invitation made the caller's site a peer, remove that too."""
    await invitations.let_leave(context)
    return Count(1)


@post("/peers/{name:str}/remove", status_code=200)
async def remove_peer(context: RequestContext, name: str, data: Removal) -> RemovedPeer:
    """Remove a peer, and revoke the tokens that it has by way of an invitation.

    With `force`, the bookings and leases that either site has at the other end too.
    """
    return await invitations.remove(context, name, data.force)


@post("/sites/offers", status_code=200)
async def gather_offers(context: RequestContext, sites: Sites, data: Needs) -> Gathered[OfferView]:
    """List the capacity that is free now at several sites, and until when, with the best fit first."""
    answers = await leases.ask_for_offers(context, sites, LeaseSpec(**asdict(data)))
    failed = {one.site: one.obstacle or "" for one in answers if one.failed}
    return Gathered(leases.best_first(answers), bool(failed), failed)


@get("/sites/leases")
async def gather_leases(
    context: RequestContext, sites: Sites, ended: Annotated[bool, Parameter(query="all")] = False
) -> Gathered[LeaseView]:
    """List the leases at several sites.

    Of the leases that this site does not hold, a peer shows only the active ones, without their users, names
    or labels.
    """
    failed, peers = {}, planner.others(context, sites)

    async def of_others(name: str) -> list[LeaseView]:
        connection = context.leader.peers.named(name).connection
        try:
            reply = await connection.ask(peer_messages.ListLeases(), peer_messages.PeerLeases)
        except DibsError as error:
            failed[name] = error.message
            return []
        return [_lease(name, one) for one in reply.leases]

    others = await asyncio.gather(*map(of_others, peers))
    found = [*await lease_routes.own_leases(context, ended), *chain(*others)]
    items = [one for site in dict.fromkeys(sites) for one in found if one.site == site]
    return Gathered(items, bool(failed), failed)


def _lease(site: str, seen: peer_messages.SeenLease) -> LeaseView:
    return LeaseView(
        id=f"{site}/{seen.id}",
        name=None,
        user=None,
        site=site,
        state=ClaimState.ACTIVE,
        priority=0,
        granted=amounts(seen.grant),
        devices=device_ids(seen.grant),
        jobs=[],
        note=None,
        worker=f"{site}/{seen.worker}",
        labels={},
        ttl_s=0,
        started_at=rfc3339(seen.start),
        expires_at=rfc3339(min(seen.expires_at, seen.end)),
        must_end_at=rfc3339(seen.end),
        ended_at=None,
        workspace=None,
    )


routers = [
    auth.routes("peers", auth.USERS_AND_ADMINS, [list_peers, gather_offers, gather_leases]),
    auth.routes("peers", auth.ADMINS, [list_introduced, invite_peer, add_peer, remove_peer]),
    auth.routes("peers", [Role.PEER], [answer_invitation, leave]),
]
