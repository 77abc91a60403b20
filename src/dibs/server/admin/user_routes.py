"""The routes that list a site's users, revoke a user's access, and allow a revoked user back."""

import pwd
from collections import Counter
from contextlib import suppress

from litestar import get, post
from msgspec import Struct

from dibs.config.settings import check_name
from dibs.model.access.roles import Role, Token
from dibs.model.errors import InvalidError, NotFoundError, nearest
from dibs.model.states import Kind
from dibs.server.admin import token_routes
from dibs.server.api import auth, token_cache
from dibs.server.jobs.views import moment
from dibs.server.process.state import RequestContext
from dibs.store.tables.access import UserRow
from dibs.system import clock


class UserView(Struct):
    user: str
    role: Role
    """The highest role that the user's access gives."""
    access: list[str]
    """The ways in which the user can get in: `owner`, `token`, `local` and `peer`."""
    tokens: list[str]
    """The ids of the user's valid tokens."""
    revoked_at: str | None
    revoked_by: str | None
    running: int
    queued: int
    """The tasks that are queued. Tasks that wait, as for a dependency, are not counted."""
    claims: int
    """The leases and bookings that have not ended."""
    groups: list[str]


class NamedUser(Struct, forbid_unknown_fields=True):
    user: str


class UserRevocation(Struct):
    user: UserView
    revoked_tokens: list[str]
    kept_tokens: list[str]
    """The ids of the tokens for workers and peers that bear the user's name. Other users rely on those."""


def _views(context: RequestContext, names: list[str]) -> list[UserView]:
    process, view = context.process, context.commit_loop.view
    rows, queued = context.commit_loop.store.access.users(), view.queued_by_user()
    workers = (*view.workers.values(), *view.proxies.values())
    running = Counter(run.task_range.spec.user for worker in workers for run in worker.attempts())
    claims = Counter(claim.user for claim in view.claims.values() if claim.kind is not Kind.DOWNTIME)
    tokens: dict[str | None, list[Token]] = {}
    for token in process.token_cache.tokens.values():
        if token.role is not Role.WORKER and not token.server and not token_cache.expired(token):
            tokens.setdefault(token.user, []).append(token)
    owners = {process.owner, *(token.user for token in process.token_cache.tokens.values() if token.server)}

    def one(name: str) -> UserView:
        row, roles = rows.get(name, UserRow(name)), {token.role for token in tokens.get(name, ())}
        ways = {
            "owner": name in owners,
            "token": roles - {Role.PEER, Role.BUILD},
            "local": process.settings.local_users and row.local_since and not row.revoked_at,
            "peer": Role.PEER in roles,
        }
        access = [way for way, is_open in ways.items() if is_open]
        role = Role.PEER if access == ["peer"] else Role.USER
        return UserView(
            user=name,
            role=Role.ADMIN if name in owners or Role.ADMIN in roles else role,
            access=access,
            tokens=[token.id for token in tokens.get(name, ())],
            revoked_at=moment(row.revoked_at),
            revoked_by=row.revoked_by,
            running=running[name],
            queued=queued[name],
            claims=claims[name],
            groups=list(view.groups_of(name)),
        )

    return list(map(one, names))


def _check_exists(context: RequestContext, name: str) -> None:
    """Raises for a name that is neither known to the site nor an account here, as it may be mistyped."""
    check_name("user", name)
    access = context.commit_loop.store.access
    if not access.knows_user(name):
        with suppress(KeyError):
            pwd.getpwnam(name)
            return
        hint = nearest(name, set(access.known_users())) or "dibs user ls lists the users"
        raise NotFoundError(f"the site has no user {name}", hint)


@get("/users")
async def list_users(context: RequestContext) -> list[UserView]:
    """List everyone whom the site knows, with how they get in and how much work they have."""
    return _views(context, sorted({context.process.owner, *context.commit_loop.store.access.known_users()}))


@post("/users/revoke", status_code=200)
async def revoke_user(context: RequestContext, data: NamedUser) -> UserRevocation:
    """Revoke a user's tokens, end their streams, and refuse them as a local user.

    The user's jobs, leases and bookings are left as they are.
    """
    cache, user = context.process.token_cache, data.user
    _check_exists(context, user)
    if user == context.process.owner or any(one.server for one in cache.tokens.values() if one.user == user):
        raise InvalidError(
            f"{user} runs a server of this site, and so cannot be shut out",
            "dibs token revoke ID revokes single tokens",
        )

    def step() -> tuple[list[str], list[str]]:
        named = [token for token in cache.tokens.values() if token.user == user]
        own = [token for token in named if token.role in auth.BUILDERS]
        context.commit_loop.store.access.set_revoked(user, clock.now(), context.caller.user)
        context.audit("user.revoke", user, owner=user)
        cache.revoked_users.add(user)
        token_routes.revoke(context, own)
        return [token.id for token in own], [token.id for token in named if token not in own]

    revoked, kept = await token_routes.change_tokens(context, step)
    return UserRevocation(_views(context, [user])[0], revoked, kept)


@post("/users/allow", status_code=200)
async def allow_user(context: RequestContext, data: NamedUser) -> UserView:
    """Let a revoked user connect as a local user again. Their old tokens stay revoked."""
    _check_exists(context, user := data.user)
    await token_routes.change_tokens(context, lambda: token_routes.allow_back(context, user))
    return _views(context, [user])[0]


routers = [auth.routes("users", auth.ADMINS, [list_users, revoke_user, allow_user])]
