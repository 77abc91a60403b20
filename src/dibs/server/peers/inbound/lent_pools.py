"""Keeps what a peer holds of this site's resources, such as licences, within what its token lends."""

from itertools import accumulate
from typing import TYPE_CHECKING

from msgspec.structs import replace

from dibs.model.errors import BusyError, InvalidError
from dibs.model.records import Claim
from dibs.model.resources import Shape, describe
from dibs.server.engine.commit_loop import CommitLoop

if TYPE_CHECKING:
    from dibs.server.peers.inbound.bookings import Rights


def refuse_unlent(commit_loop: CommitLoop, rights: "Rights", shape: Shape) -> None:
    for name, _ in shape.amounts:
        if name in commit_loop.view.pools.total and name not in dict(rights.lends):
            raise InvalidError(f"{name} is not lent to this site")


def within_terms(commit_loop: CommitLoop, rights: "Rights", wanted: Claim, start: int, end: int) -> Claim:
    """Refuses a claim that would take the peer beyond its terms in a period, and cuts ranges down to them."""
    needed, most = dict(wanted.grant or wanted.shape.amounts), dict(wanted.shape.most)
    if not (lent := {name: amount for name, amount in rights.lends if name in needed}):
        return wanted
    ids = (
        one
        for held in commit_loop.store.peers.peer_bookings(rights.token)
        for one in (held.booking, held.hold)
    )
    claims = [claim for one in ids if (claim := commit_loop.view.claims.get(one or 0))]
    for name, amount in lent.items():
        left = amount - _most_held(claims, name, start, end)
        if needed[name] > left:
            raise BusyError(f"it would exceed the {describe(name, amount)} that is lent to this site")
        if name in most:
            most[name] = min(most[name], left)
    return replace(wanted, shape=replace(wanted.shape, most=tuple(most.items())))


def _most_held(claims: list[Claim], name: str, start: int, end: int) -> int:
    during = [(one, dict(one.grant).get(name, 0)) for one in claims if one.start < end and start < one.end]
    changes = [change for one, amount in during for change in ((one.start, amount), (one.end, -amount))]
    return max(accumulate((amount for _, amount in sorted(changes)), initial=0))
