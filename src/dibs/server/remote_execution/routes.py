"""The route from which `dibs bazelrc` learns how to reach the site. This module needs no extra."""

import hmac

from litestar import post
from msgspec import Struct
from msgspec.structs import replace

from dibs.model.access.roles import Role
from dibs.model.access.tokens import SECRET_BYTES, ParsedToken
from dibs.model.errors import InvalidError
from dibs.model.resources import CPU
from dibs.model.text.units import WHOLE
from dibs.server.admin import token_routes
from dibs.server.api import auth, token_cache
from dibs.server.process.state import BuildEndpoint, RequestContext


class BuildAccess(Struct):
    address: str
    """The `HOST:PORT` of the Remote Execution API."""
    certificate: str
    """The site's certificate in PEM, which has signed the server's."""
    token: str | None
    """A token with the role `build`, for a caller who sent no token of their own."""
    cpus: int
    """The CPUs of the workers that run the caller's jobs."""


@post("/remote-execution/access", status_code=200)
async def access(context: RequestContext) -> BuildAccess:
    """Get what a build tool needs to use the Remote Execution API.

    A caller on a Unix socket has no token, and gets one that works only for builds. Asking again gives the
    same token until it is revoked.
    """
    if not (endpoint := context.process.build_endpoint):
        raise InvalidError(
            "this site does not serve builds", "start its server with --remote-execution HOST:PORT"
        )
    needs_token = context.token is None or token_cache.is_local(context.token)
    token = await _build_token(context, endpoint) if needs_token else None
    machines = (worker.machine for worker in context.commit_loop.view.workers.values())
    serving = (one for one in machines if one.users is None or context.caller.user in one.users)
    cpus = sum(dict(machine.total).get(CPU, 0) for machine in serving)
    return BuildAccess(endpoint.public, endpoint.site_certificate, token, cpus // WHOLE)


async def _build_token(context: RequestContext, endpoint: BuildEndpoint) -> str:
    """Returns the caller's build token, and creates it if there is none.

    The database holds only a token's hash. So that the token can be given again, its secret is derived from
    its user, its time of creation and a key in the server's home.
    """
    cache, commit_loop, user = context.process.token_cache, context.commit_loop, context.caller.user

    def secret_for(created_at: int) -> bytes:
        return hmac.digest(endpoint.token_key, f"build {created_at} {user}".encode(), "sha256")[:SECRET_BYTES]

    def text_of(created_at: int) -> str:
        return ParsedToken(bytes(32), secret_for(created_at), (endpoint.public,)).token()

    def step() -> str:
        if context.token and not cache.holds(context.token):
            raise auth.no_longer_valid(context.token)
        for token in cache.tokens.values():
            if (token.role, token.user) == (Role.BUILD, user) and cache.find(
                text := text_of(token.created_at)
            ):
                return text
        token, _ = token_cache.mint(Role.BUILD, user, secret=secret_for(commit_loop.now))
        commit_loop.store.access.add_token(token := replace(token, created_at=commit_loop.now))
        token_routes.audit_token(context, "token.create", token)
        cache.add(token)
        return text_of(token.created_at)

    return await token_routes.change_tokens(context, step)


routers = [auth.routes("builds", auth.USERS_AND_ADMINS, [access])]
