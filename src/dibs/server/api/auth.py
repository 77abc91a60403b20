"""Authenticates every request, and checks that the caller's role may use the route."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any, cast

from litestar import Router
from litestar.connection import ASGIConnection
from litestar.handlers import BaseRouteHandler
from litestar.types import ASGIApp, Receive, Scope, Send
from msgspec import json

from dibs.model.access.roles import Role, Token
from dibs.model.access.tokens import parse_token
from dibs.model.errors import DibsError, NotAllowedError, to_json
from dibs.server.api import browser_sessions, job_tokens, local_users, token_cache
from dibs.server.api.principal import Principal
from dibs.server.api.request_keys import RequestKeys
from dibs.server.api.streams import LINES
from dibs.server.process.state import RequestContext, ServerProcess
from dibs.server.web import assets

OPEN = ("/healthz", "/v1/openapi.json")
SCHEME = "token"
USERS_AND_ADMINS = (Role.USER, Role.ADMIN)
ADMINS = (Role.ADMIN,)
ALSO_JOBS = (*USERS_AND_ADMINS, Role.JOB)
"""On a route with these roles, a batch script acts as its user."""
BUILDERS = (*USERS_AND_ADMINS, Role.BUILD)
"""The roles that may use the Remote Execution API. They are also those whose tokens stand for a person."""
ALL_BUT_JOBS = (*USERS_AND_ADMINS, Role.WORKER, Role.PEER)

_KEEPALIVE_S = 2.0
_INVALID_TOKEN = NotAllowedError("this token is not valid here", "it may have expired or been revoked")
_REVOKED_USER = NotAllowedError(
    "an admin has revoked your access to this site", "an admin can run dibs user allow"
)
_NO_TOKEN = NotAllowedError("this needs a token", "send it as Authorization: Bearer TOKEN")


def routes(
    tag: str, roles: Iterable[Role], handlers: Iterable[Any], path: str = "/v1", any_account: bool = False
) -> Router:
    """Returns a router that only the given roles may use. The OpenAPI document lists those roles.

    `any_account` also admits a batch script that is kept to its own job. Such a route must show no secret
    of another job, and change a job only through `resolve_own`.
    """
    names = [role.value for role in roles]
    opt = {"roles": names, "any_account": any_account}
    return Router(path, tags=[tag], route_handlers=list(handlers), opt=opt, security=[{SCHEME: names}])


async def check_role(connection: ASGIConnection[Any, Any, Any, Any], handler: BaseRouteHandler) -> None:
    """Refuses a caller whose role the route does not list. A route that lists none is closed to all.

    This guard is a coroutine because Litestar would run a plain function in a thread.
    """
    if connection.scope["path"] not in OPEN:
        token, roles = connection.state.context.token, handler.opt.get("roles", ())
        if (role := token.role if token else Role.ADMIN) not in roles:
            raise NotAllowedError(f"this needs the role {' or '.join(roles)}, and yours is {role}")
        if role is Role.JOB and Role.USER in roles:
            connection.state.context = job_tokens.as_user(
                connection.state.context, handler.opt["any_account"]
            )


class AuthMiddleware:
    """Wraps the application. Identifies the caller, and serves browsers' sign-in and the web pages."""

    def __init__(self, app: ASGIApp, process: ServerProcess) -> None:
        self._app = app
        self._keyed_app = RequestKeys(app)
        self._process = process

    def _check_sign_in(self, text: str) -> str:
        """Checks the token that a browser signs in with, and returns the secret for its session."""
        ticket, token = parse_token(text), self._process.token_cache.find(text)
        if token is None or not self._process.token_cache.holds(token):
            raise NotAllowedError(_INVALID_TOKEN.message, _INVALID_TOKEN.hint)
        if token.role not in USERS_AND_ADMINS:
            raise NotAllowedError(f"the pages are for users and admins, and that token is a {token.role}'s")
        return ticket.token()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        process = self._process
        if scope["path"] in OPEN:
            return await self._app(scope, receive, _Responder(process, None, send).send)
        visit = browser_sessions.Visit(scope)
        try:
            if scope["path"] == browser_sessions.SESSION:
                return await visit.sign(receive, send, self._check_sign_in)
            if assets.covers(scope["path"]):
                return await assets.serve(scope, visit, send)
            given = _credential(scope, visit)
            token = (process.token_cache.find(given) or job_tokens.find(process, given)) if given else None
            if given is None and local_users.STATE_KEY in scope.get("state", ()):
                token = await scope["state"][local_users.STATE_KEY].token(process)
        except DibsError as error:
            return await browser_sessions.send_error(send, error)
        if token and not process.token_cache.holds(token):
            return await browser_sessions.send_error(send, no_longer_valid(token), 401)
        if given is not None and not token:
            return await browser_sessions.send_error(send, _INVALID_TOKEN if given else _NO_TOKEN, 401)
        caller = Principal(process.owner, admin=True, local=True)
        if token:
            caller = Principal(token.user or "", token.role is Role.ADMIN, token.server == process.id)
        context = scope.setdefault("state", {})["context"] = RequestContext(process, caller, token)
        reply = _Responder(process, context, send)

        async def receive_checked() -> Any:
            """Receives the next piece of the request, unless the token has been revoked meanwhile."""
            message = await receive()
            if token and not reply.begun and not process.token_cache.holds(token):
                raise no_longer_valid(token)
            return message

        try:
            await self._keyed_app(scope, receive_checked, reply.send)
        finally:
            reply.end()


def no_longer_valid(token: Token) -> NotAllowedError:
    error = _REVOKED_USER if token_cache.is_local(token) else _INVALID_TOKEN
    return NotAllowedError(error.message, error.hint)


def _credential(scope: Scope, visit: browser_sessions.Visit) -> str | None:
    """Returns the request's token: empty if one is needed but missing, and None if none is needed."""
    if (header := visit.headers.get("authorization")) is not None:
        kind, _, text = header.partition(" ")
        return text if kind.lower() == "bearer" else ""
    if scope["scheme"] != "http":
        return visit.secret() if browser_sessions.KEY_HEADER in visit.headers else ""
    # The listeners without TLS are Unix sockets: the one in the home, which only the home's owner can open,
    # and the one for local users. But someone may have forwarded a socket to a port, where any web page that
    # they visit could reach it. So requests from browsers are refused.
    if visit.headers.keys() & {"origin", "sec-fetch-site"}:
        raise NotAllowedError("a browser may not use this socket", "run dibs ui")
    return None


class _Responder:
    """Sends one response, adding headers that tell the client which server is the leader.

    If the response is a stream, this class sends blank lines to keep it alive, and ends it when the caller's
    token is revoked.
    """

    def __init__(self, process: ServerProcess, context: RequestContext | None, send: Send) -> None:
        self._process = process
        self._context = context
        self._token: Token | None = context.token if context else None
        self._send = cast(Any, send)
        self._keepalive_task: asyncio.Task[None] | None = None
        self.begun = self._ended = False
        self._started_at = time.perf_counter()

    async def send(self, message: Any) -> None:
        if self._ended:
            return
        if message["type"] == "http.response.start":
            self.begun = True
            message["headers"] = [*message["headers"], *browser_sessions.encoded(self._headers())]
            if any(
                name == b"content-type" and value.startswith(LINES.encode())
                for name, value in message["headers"]
            ):
                self._keepalive_task = asyncio.create_task(self._keep_alive())
        elif self._keepalive_task and self._token and not self._process.token_cache.holds(self._token):
            message = {
                "type": "http.response.body",
                "body": json.encode({"error": to_json(no_longer_valid(self._token))}) + b"\n",
            }
        self._ended = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)

    def _headers(self) -> dict[str, str]:
        process, leader = self._process, self._process.leading
        headers = {"dibs-role": "leader" if leader else "standby"}
        if leader:
            headers["dibs-epoch"] = str(leader.commit_loop.store.epoch)
        # The web pages use this header to decide how often to refresh.
        headers["server-timing"] = f"app;dur={1000 * (time.perf_counter() - self._started_at):.1f}"
        if self._token and len(process.servers) > 1:
            headers["dibs-servers"] = ",".join(server.api for server in process.servers)
        if leader and self._context and self._context.caller.user in leader.commit_loop.noticed:
            headers["dibs-notices"] = "waiting"
        return headers

    async def _keep_alive(self) -> None:
        while not self._ended:
            await asyncio.sleep(_KEEPALIVE_S)
            await self.send({"type": "http.response.body", "body": b"\n", "more_body": True})

    def end(self) -> None:
        if self._keepalive_task:
            self._keepalive_task.cancel()
