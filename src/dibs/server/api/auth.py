"""Stands before every route: learns who is asking, and holds them to their role."""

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
from dibs.server.api import browser_sessions
from dibs.server.api.principal import Principal
from dibs.server.api.streams import LINES
from dibs.server.process.state import RequestContext, ServerProcess
from dibs.server.web import assets

OPEN = ("/healthz", "/v1/openapi.json")
SCHEME = "token"
PEOPLE = (Role.USER, Role.ADMIN)
ADMINS = (Role.ADMIN,)

_PULSE_S = 2.0
_REFUSED = NotAllowedError("this token is not valid here", "it may have expired or been revoked")
_NO_TOKEN = NotAllowedError("this needs a token", "send it as Authorization: Bearer TOKEN")


def routes(tag: str, roles: Iterable[Role], handlers: Iterable[Any], path: str = "/v1") -> Router:
    """Only these roles may use them, and the OpenAPI document says so."""
    names = [role.value for role in roles]
    return Router(
        path, tags=[tag], route_handlers=list(handlers), opt={"roles": names}, security=[{SCHEME: names}]
    )


async def check_role(connection: ASGIConnection[Any, Any, Any, Any], handler: BaseRouteHandler) -> None:
    """A route that names no roles is closed to all. Litestar would give a plain function a thread."""
    if connection.scope["path"] not in OPEN:
        token, roles = connection.state.context.token, handler.opt.get("roles", ())
        if (role := token.role if token else Role.ADMIN) not in roles:
            raise NotAllowedError(f"this needs the role {' or '.join(roles)}, and yours is {role}")


class AuthMiddleware:
    def __init__(self, app: ASGIApp, process: ServerProcess) -> None:
        self._app = app
        self._process = process

    def _admit(self, text: str) -> str:
        ticket, token = parse_token(text), self._process.token_cache.find(text)
        if token is None or not self._process.token_cache.holds(token):
            raise NotAllowedError(_REFUSED.message, _REFUSED.hint)
        if token.role not in PEOPLE:
            raise NotAllowedError(f"the pages are for users and admins, and that token is a {token.role}'s")
        return ticket.token()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        process = self._process
        if scope["path"] in OPEN:
            return await self._app(scope, receive, _Responder(process, None, send).send)
        visit = browser_sessions.Visit(scope)
        try:
            if scope["path"] == browser_sessions.SESSION:
                return await visit.sign(receive, send, self._admit)
            if assets.covers(scope["path"]):
                return await assets.serve(scope, visit, send)
            given = _credential(scope, visit)
        except DibsError as error:
            return await browser_sessions.turn_away(send, error)
        token = process.token_cache.find(given) if given else None
        if given is not None and not (token and process.token_cache.holds(token)):
            return await browser_sessions.turn_away(send, _REFUSED if given else _NO_TOKEN, 401)
        caller = Principal(process.owner, admin=True, local=True)
        if token:
            caller = Principal(token.user or "", token.role is Role.ADMIN, token.server == process.id)
        context = scope.setdefault("state", {})["context"] = RequestContext(process, caller, token)
        reply = _Responder(process, context, send)

        async def checked() -> Any:
            """A token may be revoked while its request is still arriving."""
            message = await receive()
            if token and not reply.begun and not process.token_cache.holds(token):
                raise NotAllowedError(_REFUSED.message, _REFUSED.hint)
            return message

        try:
            await self._app(scope, checked, reply.send)
        finally:
            reply.end()


def _credential(scope: Scope, visit: browser_sessions.Visit) -> str | None:
    """The text of a token, which is empty if one is missing, or None if none is needed."""
    if (header := visit.headers.get("authorization")) is not None:
        kind, _, text = header.partition(" ")
        return text if kind.lower() == "bearer" else ""
    if scope["scheme"] != "http":
        return visit.secret() if browser_sessions.KEY_HEADER in visit.headers else ""
    # Only the socket in the home is not TLS, and only its owner can open that. But they may have forwarded
    # it to a port, where any page that they visit could reach it.
    if visit.headers.keys() & {"origin", "sec-fetch-site"}:
        raise NotAllowedError("a browser may not use this socket", "run dibs ui")
    return None


class _Responder:
    """Tells clients who leads. Keeps a stream alive, and ends it if its token is revoked."""

    def __init__(self, process: ServerProcess, context: RequestContext | None, send: Send) -> None:
        self._process = process
        self._context = context
        self._token: Token | None = context.token if context else None
        self._send = cast(Any, send)
        self._pulse: asyncio.Task[None] | None = None
        self.begun = self._ended = False
        self._asked_at = time.perf_counter()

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
                self._pulse = asyncio.create_task(self._keep_alive())
        elif self._pulse and self._token and not self._process.token_cache.holds(self._token):
            message = {
                "type": "http.response.body",
                "body": json.encode({"error": to_json(_REFUSED)}) + b"\n",
            }
        self._ended = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)

    def _headers(self) -> dict[str, str]:
        process, leader = self._process, self._process.leading
        headers = {"dibs-role": "leader" if leader else "standby"}
        # Pages pace themselves by it.
        headers["server-timing"] = f"app;dur={1000 * (time.perf_counter() - self._asked_at):.1f}"
        if self._token and len(process.servers) > 1:
            headers["dibs-servers"] = ",".join(server.api for server in process.servers)
        if leader and self._context and self._context.caller.user in leader.commit_loop.noticed:
            headers["dibs-notices"] = "waiting"
        return headers

    async def _keep_alive(self) -> None:
        while not self._ended:
            await asyncio.sleep(_PULSE_S)
            await self.send({"type": "http.response.body", "body": b"\n", "more_body": True})

    def end(self) -> None:
        if self._pulse:
            self._pulse.cancel()
