"""The routes that list offers, and take, renew and release leases."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Annotated

from litestar import get, post
from litestar.params import Parameter
from litestar.response import Stream
from msgspec import json
from msgspec.structs import replace

from dibs.core.events import Renew
from dibs.model.records import Claim
from dibs.model.states import ClaimState, Kind
from dibs.server.api import auth, ids, streams
from dibs.server.audit.claims import end_claims
from dibs.server.claims import views
from dibs.server.claims.lease_requests import parse_ttl, requested_lease
from dibs.server.claims.schemas import LeaseSpec, LeaseView, LeaseWait, NewLease, OfferView, Renewal
from dibs.server.engine.pacing import paced
from dibs.server.jobs.bulk import large_changes
from dibs.server.peers.outbound import leases
from dibs.server.process.state import RequestContext
from dibs.server.stats import views as stats_views
from dibs.system import clock


def _own_lease(context: RequestContext, id: str) -> Claim:
    lease = ids.claim(context.commit_loop.store, id, lease=True)
    context.check_own(f"lease {lease.id}", lease.user)
    return lease


async def _view(context: RequestContext, id: str, warnings: Sequence[str] = ()) -> LeaseView:
    view = await views.lease(context, ids.claim(context.commit_loop.store, id, lease=True))
    return replace(view, warnings=list(warnings))


async def own_leases(context: RequestContext, ended: bool) -> list[LeaseView]:
    claims = context.commit_loop.store.queries.claims(live=not ended)
    return [await views.lease(context, claim) async for claim in paced(claims) if claim.kind is Kind.LEASE]


@post("/offers", status_code=200)
async def offers(context: RequestContext, data: LeaseSpec) -> list[OfferView]:
    """List the capacity that could be leased now, with the best fit first."""
    commit_loop = context.commit_loop
    found = commit_loop.view.offers(requested_lease(context, data), clock.now())
    return [views.offer(one, commit_loop.name) for one in found]


@post("/leases")
async def take(context: RequestContext, data: NewLease) -> LeaseView:
    """Take a lease on the best offer, of this site or among several.

    With `wait`, the lease may be returned in the state `waiting`. It must be renewed even in that state.
    A lease waits only in this site's queue. To wait for peers, go on with `/leases/wait`.
    """
    lease_id, warnings = await leases.take(context, data)
    return await _view(context, str(lease_id), warnings)


@get("/leases")
async def list_leases(
    context: RequestContext, ended: Annotated[bool, Parameter(query="all")] = False
) -> list[LeaseView]:
    """List leases.

    Use `all` to include those that have ended.
    """
    return await own_leases(context, ended)


@get("/leases/{id:str}")
async def show_lease(context: RequestContext, id: str) -> LeaseView:
    """Get a lease."""
    lease, commit_loop = await _view(context, id), context.commit_loop
    own = (run for run in stats_views.runs_of_claim(commit_loop.view, int(lease.id)) if not run.attempt.claim)
    lease.stats = next(iter(stats_views.describe(commit_loop, context.leader.recorder, own)), None)
    return lease


@get("/leases/{id:str}/granted", media_type=streams.LINES)
async def granted(context: RequestContext, id: str) -> Stream:
    """Wait until a lease is granted.

    The lease is renewed for as long as the client reads this stream. When the lease leaves the state
    `waiting`, it is sent as one line.
    """
    lease = _own_lease(context, id)

    async def lines() -> AsyncIterator[bytes]:
        yield await _last_line(context, await _wait_in_queue(context, lease))

    return streams.respond(lines())


@post("/leases/wait", status_code=200, media_type=streams.LINES)
async def wait_at_sites(context: RequestContext, data: LeaseWait) -> Stream:
    """Wait until a peer has an offer, and lease it. The lease is sent as one line.

    A `queued` lease is renewed meanwhile. If it leaves the state `waiting` first, it is sent instead, and
    otherwise it is released.
    """
    queued, commit_loop = (
        None if data.queued is None else _own_lease(context, data.queued),
        context.commit_loop,
    )

    async def lines() -> AsyncIterator[bytes]:
        there = asyncio.create_task(leases.take_when_offered(context, data.spec, bool(queued)))
        here = asyncio.create_task(_wait_in_queue(context, queued)) if queued else there
        try:
            await asyncio.wait([here, there], return_when=asyncio.FIRST_COMPLETED)
            taken = (there if there.done() else here).result()
        finally:
            here.cancel()
            there.cancel()
        if queued and taken.lease != queued.id:
            await commit_loop.transact(lambda: end_claims(commit_loop, context.caller.user, [queued.id]))
        yield await _last_line(context, taken)

    return streams.respond(lines())


def _is_waiting(context: RequestContext, lease: Claim) -> bool:
    live = context.commit_loop.view.claims.get(lease.id)
    return live is not None and live.state is ClaimState.WAITING


async def _wait_in_queue(context: RequestContext, lease: Claim) -> leases.TakenLease:
    """Renews a lease until it has stopped waiting, or the server stops."""
    commit_loop = context.commit_loop
    with commit_loop.watchers.watch([lease.id]) as watch:
        while _is_waiting(context, lease) and not commit_loop.watchers.closing:
            if not await watch.changes(lease.ttl_ms / 3000):
                await commit_loop.transact(lambda: commit_loop.apply(Renew(lease.id)))
    return leases.TakenLease(lease.id, [])


async def _last_line(context: RequestContext, taken: leases.TakenLease) -> bytes:
    view = await _view(context, str(taken.lease), taken.warnings)
    return b"" if view.state is ClaimState.WAITING else json.encode(view) + b"\n" + streams.END


@post("/leases/{id:str}/renew", status_code=200)
async def renew(context: RequestContext, id: str, data: Renewal) -> LeaseView:
    """Renew a lease for another `ttl` from now, or for as much of that time as is available."""
    lease, ttl_ms = _own_lease(context, id), None if data.ttl is None else parse_ttl(data.ttl)
    await context.commit_loop.transact(lambda: context.commit_loop.apply(Renew(lease.id, ttl_ms)))
    return await _view(context, id, await leases.await_peer(context, lease))


@post("/leases/{id:str}/release", status_code=200)
async def release(context: RequestContext, id: str) -> LeaseView:
    """Release a lease, and end its jobs."""
    lease = _own_lease(context, id)
    await context.commit_loop.transact(
        lambda: end_claims(context.commit_loop, context.caller.user, [lease.id])
    )
    await large_changes.finish_passing_on(context.commit_loop)
    return await _view(context, id, await leases.await_peer(context, lease))


routers = [
    auth.routes(
        "leases",
        auth.USERS_AND_ADMINS,
        [offers, take, list_leases, show_lease, granted, wait_at_sites, renew, release],
    )
]
