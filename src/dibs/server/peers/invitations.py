"""Connects two sites in both directions with one invitation, and disconnects them.

An invitation is a peer's token that also names the site it is for. That site answers with a token of its
own, and so becomes a peer of the inviter. Each admin sets the terms of the token that their site makes.

The invited site stores its answer before it sends it, and the inviter takes the same answer any number of
times. After a crash or a lost message, the same command therefore finishes the connection.
"""

import asyncio
import logging
from collections import defaultdict

from msgspec.structs import asdict, replace

from dibs.config.settings import check_name
from dibs.model.access.roles import Role, Token
from dibs.model.access.tokens import parse_token, split_address
from dibs.model.errors import BusyError, DibsError, InvalidError, NotAllowedError, UnreachableError
from dibs.model.multi_site import Peer
from dibs.model.protocol.peer_messages import ANY_SITE
from dibs.model.text.escaping import printable
from dibs.server.admin import token_routes
from dibs.server.fleet.schemas import NewToken, TokenSpec
from dibs.server.peers.schemas import Invitation, PeerTerms, RemovedPeer
from dibs.server.process.state import RequestContext

log = logging.getLogger(__name__)

_answering = defaultdict[str, asyncio.Lock](asyncio.Lock)
"""A lock for each invitation, so that its holder can make this site dial only one address at a time."""


def check_peer_name(context: RequestContext, name: str) -> None:
    check_name("name", name)
    if name in (context.commit_loop.name, ANY_SITE):
        raise InvalidError(f"{name} already means {'any site' if name == ANY_SITE else 'this site'}")


def parse_peer(context: RequestContext, name: str, token: str) -> Peer:
    if (ticket := parse_token(token)).fingerprint == context.process.fingerprint:
        raise InvalidError("that token is this site's own", "the other site makes it, and this one adds it")
    for address in ticket.addresses:
        split_address(address)
    return Peer(name, ticket.token())


def _mint(context: RequestContext, terms: PeerTerms) -> tuple[Token, bytes]:
    if not context.process.settings.fleet:
        raise InvalidError(
            "this site cannot lend, since a peer connects to its NATS",
            "start its server with --listen HOST:PORT --fleet",
        )
    return token_routes.mint(context, TokenSpec(Role.PEER, **asdict(terms)))


async def invite(context: RequestContext, invitation: Invitation) -> NewToken:
    check_peer_name(context, name := invitation.name)
    if name in context.leader.peers.contacts:
        raise InvalidError(
            f"there is already a peer {name}", "dibs token create --role peer lends to it as well"
        )
    token, secret = _mint(context, invitation.lend)
    return await token_routes.issue(context, replace(token, invited=name), secret)


async def accept(context: RequestContext, peer: Peer, terms: PeerTerms) -> list[str]:
    """Adds the site that made an invitation, and sends it a token in return. Returns notes on that token."""
    process, peers, name = context.process, context.leader.peers, peer.name
    new, secret = _mint(context, terms)
    await peers.add(peer, context.caller.user, must_invite=True)

    def step() -> tuple[Token, str]:
        peers.named(name)
        known = peers.stored(name) or peer
        if (old := process.token_cache.tokens.get(known.lent or "")) and process.token_cache.holds(old):
            if _terms(old) != _terms(new) or not known.answer:
                raise InvalidError(
                    f"this site already lends to {name}, on other terms",
                    f"run dibs token revoke {old.id} first, which ends all that {name} holds here",
                )
            return old, known.answer
        token_routes.revoke(context, [old] if old else [])
        token_routes.store(context, new)
        context.commit_loop.store.peers.put_peer(replace(known, lent=new.id, answer=process.token(secret)))
        return new, process.token(secret)

    token, answer = await token_routes.change_tokens(context, step)
    process.token_cache.add(token)
    try:
        await peers.named(name).connection.answer_invitation(answer)
    except DibsError as error:
        raise BusyError(
            f"this site can borrow at {name}, but {name} may not borrow here yet: {error.message}",
            "run the same command again to finish",
        ) from None
    return token_routes.peer_notes(context, token)


def _terms(token: Token) -> tuple[object, ...]:
    ttl_ms = token.expires_at and token.expires_at - token.created_at
    return token.user, token.require, token.priority, token.lends, ttl_ms


async def take_answer(context: RequestContext, text: str) -> None:
    """Adds the caller as a peer, under the name that its invitation gives it."""
    if not ((token := context.token) and token.invited):
        raise NotAllowedError("this token is not an invitation")

    def check_invitation() -> None:
        if not context.process.token_cache.holds(token):
            raise NotAllowedError("this invitation has been revoked")

    peer = replace(parse_peer(context, token.invited, text), lent=token.id)
    async with _answering[token.id]:
        try:
            await context.leader.peers.add(peer, context.caller.user, check=check_invitation)
        except (UnreachableError, NotAllowedError) as error:
            check_invitation()
            # The cause would tell the caller what listens at any address that this site can reach.
            log.warning(
                "cannot connect to the invited site %s: %s", peer.name, printable(error.message[:500])
            )
            address = parse_token(text).addresses[0]
            raise InvalidError(f"it cannot connect to the invited site at {address}") from None


async def remove(context: RequestContext, name: str, force: bool) -> RemovedPeer:
    """Removes a peer or withdraws its invitations, and ends the lending in both directions."""
    peers, commit_loop, tokens = context.leader.peers, context.commit_loop, context.process.token_cache

    def step() -> tuple[Peer | None, int]:
        peer = peers.stored(name)
        lent = [
            one for one in tokens.tokens.values() if one.invited == name or (peer and one.id == peer.lent)
        ]
        if not (peer or lent):
            peers.named(name)
        theirs = sum(
            one.booking in commit_loop.view.claims
            for token in lent
            for one in commit_loop.store.peers.peer_bookings(token.id)
        )
        if theirs and not force:
            raise BusyError(f"{name} has bookings or leases at this site", "use --force to end them")
        ours = peers.forget(name, force, context.caller.user) if peer else 0
        token_routes.revoke(context, lent)
        return peer, ours + theirs

    (peer, ended), notes = await token_routes.change_tokens(context, step), []
    if (connection := await peers.disconnect(name)) and peer and peer.lent:
        try:
            await connection.leave()
        except DibsError as error:
            notes.append(f"{name} could not be told, so its admin should remove this site: {error.message}")
    return RemovedPeer(ended, notes)


async def let_leave(context: RequestContext) -> None:
    """Revokes the caller's token, and removes the caller as a peer if an invitation had made it one."""
    peers, token = context.leader.peers, context.token
    assert token

    def step() -> list[str]:
        names = [peer.name for peer in context.commit_loop.store.peers.peers() if peer.lent == token.id]
        for name in names:
            peers.forget(name, True, context.caller.user)
        token_routes.revoke(context, [token])
        return names

    for name in await token_routes.change_tokens(context, step):
        await peers.disconnect(name)
