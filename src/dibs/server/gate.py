"""Stands before every route: learns who is asking, and holds them to their role."""

import asyncio
from collections.abc import Iterable
from typing import Any, cast

from litestar import Router
from litestar.connection import ASGIConnection
from litestar.handlers import BaseRouteHandler
from litestar.types import ASGIApp, Receive, Scope, Send
from msgspec import json

from dibs.model.access import Role, Token
from dibs.model.errors import NotAllowedError, to_json
from dibs.server.context import Context, Node
from dibs.server.site import Caller
from dibs.server.streams import LINES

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


class Gate:
    def __init__(self, app: ASGIApp, node: Node) -> None:
        self._app = app
        self._node = node

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        node, token = self._node, None
        given = next((value for name, value in scope["headers"] if name == b"authorization"), None)
        if scope["path"] in OPEN:
            await self._app(scope, receive, _Reply(node, None, send).send)
            return
        # Only the socket in the home is not TLS, and only its owner can open that.
        if given is not None or scope["scheme"] != "http":
            kind, _, text = (given or b"").decode("latin-1").partition(" ")
            token = node.keyring.find(text) if kind.lower() == "bearer" else None
            if token is None or not node.keyring.holds(token):
                await _turn_away(send, _REFUSED if given else _NO_TOKEN)
                return
        caller = Caller(node.owner, admin=True, local=True)
        if token:
            caller = Caller(token.user or "", token.role is Role.ADMIN, token.server == node.id)
        context = scope.setdefault("state", {})["context"] = Context(node, caller, token)
        reply = _Reply(node, context, send)

        async def checked() -> Any:
            """A token may be revoked while its request is still arriving."""
            message = await receive()
            if token and not reply.begun and not node.keyring.holds(token):
                raise NotAllowedError(_REFUSED.message, _REFUSED.hint)
            return message

        try:
            await self._app(scope, checked, reply.send)
        finally:
            reply.end()


async def _turn_away(send: Any, error: NotAllowedError) -> None:
    """The body is never read."""
    body = json.encode(to_json(error))
    headers = {"content-type": "application/json", "content-length": str(len(body)), "connection": "close"}
    await send(
        {
            "type": "http.response.start",
            "status": 401,
            "headers": _encoded(headers | {"www-authenticate": "Bearer"}),
        }
    )
    await send({"type": "http.response.body", "body": body})


def _encoded(headers: dict[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]


class _Reply:
    """Tells clients who leads. Keeps a stream alive, and ends it if its token is revoked."""

    def __init__(self, node: Node, context: Context | None, send: Send) -> None:
        self._node = node
        self._context = context
        self._token: Token | None = context.token if context else None
        self._send = cast(Any, send)
        self._pulse: asyncio.Task[None] | None = None
        self.begun = self._ended = False

    async def send(self, message: Any) -> None:
        if self._ended:
            return
        if message["type"] == "http.response.start":
            self.begun = True
            message["headers"] = [*message["headers"], *_encoded(self._headers())]
            if any(
                name == b"content-type" and value.startswith(LINES.encode())
                for name, value in message["headers"]
            ):
                self._pulse = asyncio.create_task(self._keep_alive())
        elif self._pulse and self._token and not self._node.keyring.holds(self._token):
            message = {
                "type": "http.response.body",
                "body": json.encode({"error": to_json(_REFUSED)}) + b"\n",
            }
        self._ended = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)

    def _headers(self) -> dict[str, str]:
        node, term = self._node, self._node.leading
        headers = {"dibs-role": "leader" if term else "standby"}
        if self._token and len(node.servers) > 1:
            headers["dibs-servers"] = ",".join(server.api for server in node.servers)
        if term and self._context and self._context.caller.user in term.site.noticed:
            headers["dibs-notices"] = "waiting"
        return headers

    async def _keep_alive(self) -> None:
        while not self._ended:
            await asyncio.sleep(_PULSE_S)
            await self.send({"type": "http.response.body", "body": b"\n", "more_body": True})

    def end(self) -> None:
        if self._pulse:
            self._pulse.cancel()
