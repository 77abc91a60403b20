"""The proxy behind `dibs ui`: forwards a browser's requests from a loopback port to the site, as the user."""

import asyncio
import hmac
import re
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx

from dibs.client.http.leader_discovery import Remote, trusting
from dibs.client.http.local_site import LocalSite
from dibs.model.errors import DibsError, NotAllowedError, UnreachableError
from dibs.server.api import browser_sessions
from dibs.server.web import assets
from dibs.system.home import Home, socket_address

CODE_S = 15 * 60
_BODY_BYTES = 2**20
_SILENCE_S, _CHANGE_S = 8.0, 120.0
"""The timeouts for reads and for changes. Streams send lines more often, so a frozen leader is soon
noticed.
"""
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?")
_FORWARDED_HEADERS = ("content-type", "if-none-match")
_DROPPED_HEADERS = ("connection", "date", "server", "transfer-encoding")


class Relay:
    """The proxy, as an ASGI application.

    Other accounts share the loopback address, so it admits only browsers that have presented a one-time
    code.
    """

    def __init__(self, home: Home, site: Remote | LocalSite | None, on_code: Callable[[str], None]) -> None:
        self._remote = remote = site if isinstance(site, Remote) else None
        self._on_code = on_code
        self._secret = secrets.token_urlsafe(32)
        self._leader: str | None = None if remote else "http://dibs"
        self._finding = asyncio.Lock()
        self.refusal: NotAllowedError | None = None
        self._revoked = (
            NotAllowedError("your token is no longer valid", "it has expired or been revoked")
            if remote
            else NotAllowedError("an admin has revoked your access to this site")
        )
        self.stopping = asyncio.Event()
        if isinstance(site, LocalSite):
            transport = site.transport()
        elif remote:
            transport = httpx.AsyncHTTPTransport(verify=trusting(remote.certificate()))
        else:
            transport = httpx.AsyncHTTPTransport(uds=socket_address(home.api_socket))
        headers = site.headers if site else {}
        self.http = httpx.AsyncClient(transport=transport, headers=headers, trust_env=False)
        self._renew_code()

    def _renew_code(self) -> None:
        self.code, self._code_at = secrets.token_urlsafe(18), time.time()

    def _admit(self, code: str) -> str:
        stale = time.time() - self._code_at > CODE_S
        right = not stale and hmac.compare_digest(code.encode(), self.code.encode())
        if right or stale:
            self._renew_code()
            self._on_code(self.code)
        if not right:
            raise NotAllowedError(
                "that link has been used, or is too old", "open the last that dibs ui printed"
            )
        return self._secret

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        visit = browser_sessions.Visit(scope)
        try:
            if not _LOOPBACK.fullmatch(visit.host):
                raise NotAllowedError("this port answers only to 127.0.0.1 and localhost")
            if scope["path"] == browser_sessions.SESSION:
                await visit.sign(receive, send, self._admit)
            elif _is_asset(scope) or hmac.compare_digest(visit.secret().encode(), self._secret.encode()):
                await self._forward(scope, visit, receive, send)
            else:
                await browser_sessions.send_error(send, NotAllowedError("you are not signed in"), 401)
        except DibsError as error:
            await browser_sessions.send_error(send, error)

    async def _ask(self, scope: Any, visit: browser_sessions.Visit, body: bytes) -> httpx.Response:
        async with self._finding:
            if self._remote and self._leader is None:
                self._leader = f"https://{await asyncio.to_thread(self._remote.leader)}"
        query = scope["query_string"]
        try:
            request = self.http.build_request(
                scope["method"],
                httpx.URL(self._leader or "").copy_with(
                    raw_path=scope["raw_path"] + b"?" * bool(query) + query
                ),
                content=body,
                headers=browser_sessions.encoded(
                    {name: visit.headers[name] for name in _FORWARDED_HEADERS if name in visit.headers}
                ),
                timeout=_SILENCE_S if scope["method"] == "GET" else _CHANGE_S,
            )
            response = await self.http.send(request, stream=True)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError):
            self._forget_leader()
            raise UnreachableError("the server does not answer") from None
        if response.headers.get("dibs-role") == "standby":
            self._forget_leader()
        if self._remote and (servers := response.headers.get("dibs-servers")):
            self._remote.learn(servers.split(","))
        return response

    def _forget_leader(self) -> None:
        if self._remote:
            self._leader = None

    async def _forward(self, scope: Any, visit: browser_sessions.Visit, receive: Any, send: Any) -> None:
        response = await self._ask(scope, visit, await browser_sessions.read_body(receive, _BODY_BYTES))
        headers = {name: value for name, value in response.headers.items() if name not in _DROPPED_HEADERS}
        start = {
            "status": response.status_code,
            "headers": browser_sessions.encoded(headers | browser_sessions.SAFE_HEADERS),
        }

        async def copy_body() -> None:
            try:
                async for block in response.aiter_raw():
                    await send({"type": "http.response.body", "body": block, "more_body": True})
            except httpx.HTTPError:
                self._forget_leader()

        await send({"type": "http.response.start", **start})
        # `receive()` returns when the browser disconnects.
        tasks = [asyncio.create_task(work) for work in (copy_body(), receive(), self.stopping.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await response.aclose()
        with suppress(RuntimeError):  # The server went away before it had sent the length that it promised.
            await send({"type": "http.response.body", "body": b""})
        if response.status_code == 401:
            self.refusal = self._revoked
            self.stopping.set()


def _is_asset(scope: Any) -> bool:
    """Whether a request is for a static file of the pages, which needs no sign-in.

    The request is forwarded with the user's permissions, so nothing in its path may lead out of the pages'
    folder.
    """
    plain = re.fullmatch(rb"/|(/[a-z0-9]+)+\.[a-z]+", scope["raw_path"])
    return bool(plain) and scope["method"] == "GET" and assets.covers(scope["path"])
