"""The routes that list offers, and take, renew and release leases."""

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
from dibs.server.claims.schemas import LeaseSpec, LeaseView, NewLease, OfferView, Renewal
from dibs.server.peers.outbound import leases
from dibs.server.process.state import RequestContext
from dibs.server.stats import views as stats_views
from dibs.system import clock


def _own_lease(context: RequestContext, id: str) -> Claim:
    lease = ids.claim(context.commit_loop.store, id, lease=True)
    context.check_own(f"lease {lease.id}", lease.user)
    return lease


def _view(context: RequestContext, id: str, warnings: Sequence[str] = ()) -> LeaseView:
    view = views.lease(context, ids.claim(context.commit_loop.store, id, lease=True))
    return replace(view, warnings=list(warnings))


def own_leases(context: RequestContext, ended: bool) -> list[LeaseView]:
    claims = context.commit_loop.store.queries.claims(live=not ended)
    return [views.lease(context, claim) for claim in claims if claim.kind is Kind.LEASE]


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
    """
    lease_id, warnings = await leases.take(context, data)
    return _view(context, str(lease_id), warnings)


@get("/leases")
async def list_leases(
    context: RequestContext, ended: Annotated[bool, Parameter(query="all")] = False
) -> list[LeaseView]:
    """List leases.

    Use `all` to include those that have ended.
    """
    return own_leases(context, ended)


@get("/leases/{id:str}")
async def show_lease(context: RequestContext, id: str) -> LeaseView:
    """Get a lease."""
    lease, commit_loop = _view(context, id), context.commit_loop
    own = (run for run in stats_views.runs_of_claim(commit_loop.view, int(lease.id)) if not run.attempt.claim)
    lease.stats = next(iter(stats_views.describe(commit_loop, context.leader.recorder, own)), None)
    return lease


@get("/leases/{id:str}/granted", media_type=streams.LINES)
async def granted(context: RequestContext, id: str) -> Stream:
    """Wait until a lease is granted.

    The lease is renewed for as long as the client reads this stream. When the lease leaves the state
    `waiting`, it is sent as one line.
    """
    lease, commit_loop = _own_lease(context, id), context.commit_loop

    async def lines() -> AsyncIterator[bytes]:
        with commit_loop.watchers.watch([lease.id]) as watch:
            while (
                view := _view(context, id)
            ).state is ClaimState.WAITING and not commit_loop.watchers.closing:
                if not await watch.changes(lease.ttl_ms / 3000):
                    await commit_loop.transact(lambda: commit_loop.apply(Renew(lease.id)))
        yield b"" if commit_loop.watchers.closing else json.encode(view) + b"\n" + streams.END

    return streams.respond(lines())


@post("/leases/{id:str}/renew", status_code=200)
async def renew(context: RequestContext, id: str, data: Renewal) -> LeaseView:
    """Renew a lease for another `ttl` from now, or for as much of that time as is available."""
    lease, ttl_ms = _own_lease(context, id), None if data.ttl is None else parse_ttl(data.ttl)
    await context.commit_loop.transact(lambda: context.commit_loop.apply(Renew(lease.id, ttl_ms)))
    return _view(context, id, await leases.await_peer(context, lease))


@post("/leases/{id:str}/release", status_code=200)
async def release(context: RequestContext, id: str) -> LeaseView:
    """Release a lease, and end its jobs."""
    lease = _own_lease(context, id)
    await context.commit_loop.transact(
        lambda: end_claims(context.commit_loop, context.caller.user, [lease.id])
    )
    return _view(context, id, await leases.await_peer(context, lease))


routers = [
    auth.routes(
        "leases", auth.USERS_AND_ADMINS, [offers, take, list_leases, show_lease, granted, renew, release]
    )
]
