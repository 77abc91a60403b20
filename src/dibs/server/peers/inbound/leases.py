"""Grants and renews a peer's leases. Each is an ordinary lease of the user that the peer's token names."""

from contextlib import suppress
from typing import TYPE_CHECKING

from dibs.core.events import Renew, TakeLease
from dibs.core.view import Offer
from dibs.model import limits
from dibs.model.errors import BusyError
from dibs.model.records import Claim
from dibs.model.resources import Needs, describe
from dibs.model.states import ClaimState, Kind
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.peers.inbound import lent_pools

if TYPE_CHECKING:
    from dibs.server.peers.inbound.bookings import Rights


def wanted_lease(commit_loop: CommitLoop, rights: "Rights", needs: Needs, ttl_ms: int) -> Claim:
    """Raises BusyError if the lease would take more of the site's resources than the peer is lent."""
    lease = Claim(
        commit_loop.store.next_id(),
        Kind.LEASE,
        rights.user,
        rights.lendable_shape(commit_loop, needs),
        ClaimState.WAITING,
        commit_loop.now,
        end=rights.expires_at or 0,
        priority=rights.priority,
        ttl_ms=ttl_ms,
        lent=True,
        group=commit_loop.view.effective_group(rights.user, None),
    )
    end = commit_loop.now + commit_loop.settings.policy.lease_age_ms
    return lent_pools.within_terms(commit_loop, rights, lease, commit_loop.now, end)


def beyond_terms(commit_loop: CommitLoop, rights: "Rights", needs: Needs) -> bool:
    """Whether the peer would get no offer even if this site were empty."""
    shape, quota = rights.lendable_shape(commit_loop, needs), commit_loop.view.share(rights.user).most
    too_much = any(
        amount > caps.get(name, amount)
        for caps in (quota, dict(rights.lends))
        for name, amount in shape.least
    )
    return too_much or not commit_loop.view.could_hold(shape)


def offers(commit_loop: CommitLoop, lease: Claim, now: int) -> list[Offer]:
    """Returns the offers for a peer's lease, or raises BusyError with the cause if there are none.

    The usual errors would describe workers that the peer may not use, and the work of this site's users.
    """
    if not commit_loop.view.could_hold(lease.shape):
        raise BusyError("no worker that is lent to this site could hold it")
    share = commit_loop.view.share(lease.user)
    for name, amount in lease.shape.least:
        if name in share.most and share.charged.get(name, 0) + amount > share.most[name]:
            raise BusyError(f"it would exceed this site's quota of {describe(name, share.most[name])}")
    if not (found := commit_loop.view.offers(lease, now)):
        raise BusyError("nothing that large is free now")
    return found


def take(commit_loop: CommitLoop, lease: Claim) -> None:
    offers(commit_loop, lease, commit_loop.now)
    commit_loop.apply(TakeLease(lease, admin=True))  # An admin chose the token's priority.


def renew(commit_loop: CommitLoop, lease: Claim, ttl_ms: int) -> None:
    """Renews a lease, or raises BusyError if that is beyond the terms that the peer has now."""
    ttl_ms = min(ttl_ms, limits.DURATION_MS)
    if excess := commit_loop.view.lease_excess(lease, commit_loop.now + ttl_ms):
        raise BusyError(f"it is no longer renewed, since {excess}")
    with suppress(BusyError):  # The lease already lasts until it must end.
        commit_loop.apply(Renew(lease.id, ttl_ms))
