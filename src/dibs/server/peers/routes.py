"""The routes that manage peers, and that gather offers and leases from several sites."""

import asyncio
from itertools import chain
from typing import Annotated, Generic, Literal, TypeVar

from litestar import get, post
from litestar.params import Parameter
from msgspec import Struct
from msgspec.structs import asdict

from dibs.config.settings import check_name
from dibs.model import limits
from dibs.model.access.tokens import parse_token
from dibs.model.errors import DibsError, InvalidError, NotAllowedError
from dibs.model.multi_site import Peer
from dibs.model.protocol import peer_messages
from dibs.model.resources import Needs, device_ids
from dibs.model.states import ClaimState
from dibs.model.text.timestamps import rfc3339
from dibs.server.api import auth
from dibs.server.api.schemas import Count
from dibs.server.claims import lease_routes
from dibs.server.claims.schemas import LeaseSpec, LeaseView, OfferView
from dibs.server.claims.views import amounts
from dibs.server.fleet.schemas import Removal
from dibs.server.jobs.views import moment
from dibs.server.peers.outbound import leases, planner
from dibs.server.peers.outbound.directory import Contact
from dibs.server.process.state import RequestContext
from dibs.system import clock

T = TypeVar("T")
Sites = Annotated[list[str], Parameter(query="site", max_items=limits.PARTS)]


class NewPeer(Struct, forbid_unknown_fields=True):
    name: str
    token: str


class PeerView(Struct, kw_only=True):
    name: str
    address: str
    state: Literal["reachable", "unreachable", "refused"]
    reachable: bool
    status: str | None
    last_heard_at: str | None
    clock_offset_s: float
    version: str | None
    """The version of the cached copy of the peer's calendar.

    Like `age_s` and `workers`, it is null if there is no copy.
    """
    age_s: float | None
    workers: int | None
    watchers: int


class Gathered(Struct, Generic[T]):
    items: list[T]
    partial: bool
    failed: dict[str, str]
    """The error for each site whose items are missing."""


async def _view(contact: Contact) -> PeerView:
    connection, copy, status, refused = contact.connection, contact.copy, None, False
    try:
        await connection.ask(peer_messages.Ping(), peer_messages.Pong)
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
    )


@get("/peers")
async def list_peers(context: RequestContext) -> list[PeerView]:
    """List the peers, which are the sites at which this site may book.

    Each peer has 2 seconds to answer a ping.
    """
    return list(
        await asyncio.gather(*[_view(one) for _, one in sorted(context.leader.peers.contacts.items())])
    )


@post("/peers/add")
async def add_peer(context: RequestContext, data: NewPeer) -> PeerView:
    """Add a peer.

    The token must be one that the other site has created with the role `peer`.
    """
    check_name("name", data.name)
    if data.name in (context.commit_loop.name, peer_messages.ANY_SITE):
        raise InvalidError(
            f"{data.name} already means {'any site' if data.name == peer_messages.ANY_SITE else 'this site'}"
        )
    if (ticket := parse_token(data.token)).fingerprint == context.process.fingerprint:
        raise InvalidError("that token is this site's own", "the other site makes it, and this one adds it")
    await context.leader.peers.add(Peer(data.name, ticket.token()), context.caller.user)
    await context.leader.peers.refresh([data.name])
    return await _view(context.leader.peers.named(data.name))


@post("/peers/{name:str}/remove", status_code=200)
async def remove_peer(context: RequestContext, name: str, data: Removal) -> Count:
    """Remove a peer.

    With `force`, this site's bookings at the peer end too. The count is the number of those bookings.
    """
    return Count(await context.leader.peers.remove(name, data.force, context.caller.user))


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
    found = [*lease_routes.own_leases(context, ended), *chain(*others)]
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
    auth.routes("peers", auth.ADMINS, [add_peer, remove_peer]),
]
