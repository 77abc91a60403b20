"""Turns a user's request into a lease, and takes it at this site."""

from msgspec.structs import replace

from dibs.core.events import TakeLease
from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.jobs.options import BY_NAME
from dibs.model.records import Claim
from dibs.model.states import ClaimState, Kind
from dibs.model.text.units import SECOND, Quantity, parse_duration
from dibs.server.audit.claims import audit_claims
from dibs.server.claims.schemas import LeaseSpec
from dibs.server.jobs import validate
from dibs.server.process.state import RequestContext


def parse_ttl(ttl: Quantity) -> int:
    with error_context("ttl"):
        if (ttl_ms := parse_duration(ttl)) < SECOND:
            raise InvalidError("must be at least 1s")
    return ttl_ms


def requested_lease(context: RequestContext, spec: LeaseSpec, at_peer: bool = False) -> Claim:
    """Checks a request, and returns the lease that it asks for. A peer adds its own default memory."""
    commit_loop = context.commit_loop
    if len(spec.label) > limits.LABELS:
        raise InvalidError(f"more than {limits.LABELS} labels")
    for text in (spec.name, *spec.label, *filter(None, spec.label.values())):
        validate.check_label(text)
    shape = validate.shape(spec, context.caller.user, commit_loop.settings, inside=at_peer)
    return Claim(
        id=commit_loop.store.next_id(),
        kind=Kind.LEASE,
        user=context.caller.user,
        shape=replace(shape, worker=spec.offer or shape.worker, user=None if at_peer else shape.user),
        state=ClaimState.WAITING,
        created_at=commit_loop.now,
        priority=validate.parse_priority(spec.priority),
        name=spec.name,
        labels=spec.label,
        ttl_ms=parse_ttl(spec.ttl),
        fill=spec.fill,
        group=spec.group,
        limit_ms=None if spec.time is None or at_peer else BY_NAME["time"].parsed(spec.time),
    )


async def take_here(context: RequestContext, spec: LeaseSpec) -> int:
    """Takes or queues a lease at this site, and returns its id."""

    def step() -> int:
        lease = requested_lease(context, spec)
        context.commit_loop.apply(TakeLease(lease, spec.wait, context.caller.admin))
        audit_claims(context.commit_loop, context.caller.user, "take", [lease])
        return lease.id

    return await context.commit_loop.transact(step)
