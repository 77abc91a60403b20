"""The routes that create, list and revoke tokens."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from litestar import get, post
from msgspec.structs import asdict, replace

from dibs.config.settings import Settings, check_name
from dibs.core.events import Lost
from dibs.model import labels
from dibs.model.access.roles import Role, Token
from dibs.model.errors import DibsError, InvalidError, NotFoundError, StoreError, error_context, nearest
from dibs.model.resources import Amounts, Needs, describe, parse_amounts
from dibs.model.text.escaping import plural, quote_short
from dibs.model.text.timestamps import rfc3339
from dibs.model.text.units import parse_duration
from dibs.server.api import auth, token_cache
from dibs.server.fleet.schemas import Identity, NewToken, Revocation, TokenSpec, TokenView
from dibs.server.jobs import validate
from dibs.server.jobs.views import moment
from dibs.server.peers.inbound.bookings import Rights, recall
from dibs.server.process.state import RequestContext

T = TypeVar("T")

_PEERS_ACCOUNT = "nobody"


def _view(token: Token) -> TokenView:
    times = rfc3339(token.created_at), moment(token.expires_at)
    return TokenView(
        token.id,
        token.role,
        token.user,
        token.worker,
        token.parent,
        *times,
        list(token.require),
        token.priority,
        token.invited,
        dict(token.lends),
    )


async def change_tokens(context: RequestContext, step: Callable[[], T]) -> T:
    """Commits a step that changes the token cache as well as the database.

    If the commit fails, the cache is loaded again from the database.
    """
    commit_loop = context.commit_loop
    try:
        return await commit_loop.transact(step)
    except DibsError:
        with suppress(StoreError):
            context.process.token_cache.replace(commit_loop.store.access.tokens())
            context.process.token_cache.replace_users(commit_loop.store.access.users().values())
        raise


def audit_token(context: RequestContext, action: str, token: Token) -> None:
    parts = (
        f"role {token.role}",
        token.worker and f"worker {token.worker}",
        token.invited and f"invites {token.invited}",
        *(f"lends {describe(*pair)}" for pair in token.lends),
        token.expires_at and f"until {rfc3339(token.expires_at)}",
    )
    context.audit(action, token.id, ", ".join(part for part in parts if part), token.user)


def revoke(context: RequestContext, tokens: list[Token], audited: bool = True) -> None:
    """Revokes tokens. Call it inside a step.

    A worker whose credential is revoked is lost at once, and a peer whose token is revoked loses its
    bookings. `audited` is false if the revocation is part of another change, which has its own entry.
    """
    commit_loop = context.commit_loop
    commit_loop.store.access.delete_tokens(token.id for token in tokens)
    for token in tokens if audited else ():
        audit_token(context, "token.revoke", token)
    for token in [token for token in tokens if token.role is Role.PEER]:
        recall(commit_loop, token.id)
    for name in filter(None, (token.worker for token in tokens)):
        commit_loop.gateway.dismiss(name)
        if name in commit_loop.view.workers:
            commit_loop.apply(Lost(name))
    context.process.token_cache.remove(tokens)


def allow_back(context: RequestContext, user: str) -> bool:
    """Lifts a user's revocation, and returns whether there was one. Call it inside a step."""
    if was_revoked := user in context.process.token_cache.revoked_users:
        context.commit_loop.store.access.set_revoked(user, None, None)
        context.audit("user.allow", user, owner=user)
        context.process.token_cache.revoked_users.remove(user)
    return was_revoked


@get("/whoami")
async def whoami(context: RequestContext) -> Identity:
    """Get the site's name, and your user name and role."""
    process, role = context.process, context.token.role if context.token else Role.ADMIN
    return Identity(process.name, role, context.caller.user or None)


@post("/tokens")
async def create(context: RequestContext, data: TokenSpec) -> NewToken:
    """Create a token.

    The token is shown only in this response, because the server stores only its hash.
    """
    return await issue(context, *mint(context, data))


def mint(context: RequestContext, data: TokenSpec) -> tuple[Token, bytes]:
    """Checks a request for a token. Returns the token, which is not valid yet, and its secret."""
    if not context.process.record:
        raise InvalidError(
            "this server does not listen on TCP, so a token is of no use", "start it with --listen"
        )
    if data.role is Role.JOB:
        raise InvalidError("a job's token cannot be made", "each attempt finds its own in DIBS_JOB_TOKEN")
    if data.role is Role.BUILD:
        raise InvalidError("a build token cannot be made here", "dibs bazelrc makes one for its caller")
    if data.user is not None:
        check_name("user", data.user)
    elif data.role is Role.USER:
        raise InvalidError("a user's token needs their name", "add --user NAME")
    usual = {Role.ADMIN: context.caller.user, Role.PEER: _PEERS_ACCOUNT}
    token, secret = token_cache.mint(data.role, data.user or usual.get(data.role))
    if data.role is Role.PEER:
        with error_context("require"):
            token = replace(token, require=labels.normalised(data.require))
        token = replace(token, priority=validate.parse_priority(data.priority or 0))
        token = replace(token, lends=_lent(context.process.settings, Needs(resource=data.resource)))
    elif data.require or data.priority is not None:
        raise InvalidError("--require and --priority need --role peer")
    elif data.resource:
        raise InvalidError("--resource needs --role peer", "dibs quota set limits what a user may hold")
    if data.ttl is not None:
        with error_context("ttl"):
            if not (ttl_ms := parse_duration(data.ttl)):
                raise InvalidError("must be more than 0")
        token = replace(token, expires_at=token.created_at + ttl_ms)
    return token, secret


def _lent(settings: Settings, needs: Needs) -> Amounts:
    amounts, pools = parse_amounts(needs.given()), dict(settings.policy.pools)
    for name in amounts.keys() - pools.keys():
        hint = nearest(name, pools) or "a worker's own resources are lent with that worker"
        raise InvalidError(f"--resource: the site has no site_resource {quote_short(name)}", hint)
    validate.check_units(needs, settings)
    return tuple(sorted(pair for pair in amounts.items() if pair[1]))


def store(context: RequestContext, token: Token) -> None:
    """Stores a new token. Call it inside a step, and add the token to the cache after the commit."""
    context.commit_loop.store.access.add_token(token)
    audit_token(context, "token.create", token)


async def issue(context: RequestContext, token: Token, secret: bytes) -> NewToken:
    process = context.process

    def step() -> bool:
        store(context, token)
        return token.role in auth.USERS_AND_ADMINS and allow_back(context, token.user or "")

    notes = [f"{token.user} had been revoked, and is allowed back"] * await change_tokens(context, step)
    process.token_cache.add(token)
    return NewToken(
        **asdict(_view(token)), token=process.token(secret), notes=notes + peer_notes(context, token)
    )


def peer_notes(context: RequestContext, token: Token) -> list[str]:
    if token.role is not Role.PEER:
        return []
    if not context.process.settings.fleet:
        return ["a peer connects to this site's NATS, so start the server with --fleet"]
    workers = context.commit_loop.view.workers.values()
    if not (usable := sum(map(Rights.of(token).may_use, workers))):
        return [
            f"no worker that this peer may use runs {token.user}'s jobs; "
            "see --user, and worker start --shared"
        ]
    return [
        f"this peer may book {plural(usable, 'worker')}, and its jobs run as {token.user}; "
        f"dibs quota set {token.user} limits how much"
    ]


@get("/tokens")
async def list_tokens(context: RequestContext) -> list[TokenView]:
    """List the tokens and the workers' credentials, without their secrets."""
    return [_view(token) for token in context.commit_loop.store.access.tokens() if not token.server]


@post("/tokens/revoke", status_code=200)
async def revoke_tokens(context: RequestContext, data: Revocation) -> list[TokenView]:
    """Revoke tokens.

    The credentials of the workers that joined with these tokens are revoked too. The response lists
    everything that was revoked.
    """
    known = context.process.token_cache.tokens

    def step() -> list[Token]:
        for one in data.ids:
            if one not in known or known[one].server:
                raise NotFoundError("there is no such token", "dibs token ls lists their ids")
        ids = set(data.ids)
        tokens = [
            token for token in context.process.token_cache.tokens.values() if ids & {token.id, token.parent}
        ]
        revoke(context, tokens)
        return tokens

    return list(map(_view, await change_tokens(context, step)))


routers = [
    auth.routes("tokens", [role for role in Role if role is not Role.BUILD], [whoami], any_account=True),
    auth.routes("tokens", auth.ADMINS, [create, list_tokens, revoke_tokens]),
]
