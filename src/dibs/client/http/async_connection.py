"""HTTP to the server, for asyncio."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import httpx

from dibs.client.http import autostart, requests
from dibs.client.http.connection import Connection
from dibs.client.http.leader_discovery import trusting
from dibs.client.http.requests import ApiRequest, Json, ResumableStream, StandbyError
from dibs.model.errors import UnreachableError
from dibs.system.home import Home, socket_address

_TRIES = 4


class AsyncConnection:
    def __init__(self, home: Home, token: str | None) -> None:
        self._home = home
        self._remote = autostart.remote_site(home, token)
        self._http: httpx.AsyncClient | None = None
        self._leader: str | None = None
        self._opening = asyncio.Lock()

    def blocking(self) -> Connection:
        """For moving files, which is done in a thread."""
        return Connection(self._home, may_start=self._http is None, remote=self._remote)

    async def close(self) -> None:
        if http := self._http:
            self._http = None
            await http.aclose()

    async def _client(self) -> httpx.AsyncClient:
        async with self._opening:
            if self._remote and self._leader is None:
                self._leader = await asyncio.to_thread(self._remote.leader)
            if self._http is None:
                # Each wait holds a connection, so a cap on them would make calls queue behind waits.
                limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
                if self._remote:
                    transport = httpx.AsyncHTTPTransport(
                        verify=trusting(self._remote.certificate()), limits=limits
                    )
                else:
                    await asyncio.to_thread(autostart.upgrade_server, self._home)
                    await asyncio.to_thread(autostart.ensure_server, self._home)
                    transport = httpx.AsyncHTTPTransport(
                        uds=socket_address(self._home.api_socket), limits=limits
                    )
                self._http = httpx.AsyncClient(transport=transport, trust_env=False)
            return self._http

    @property
    def _has_standbys(self) -> bool:
        return self._remote is not None and self._remote.has_standbys

    @asynccontextmanager
    async def _exchange(self, call: ApiRequest) -> AsyncIterator[httpx.Response]:
        content, http, remote = call.content(), await self._client(), self._remote
        url = (f"https://{self._leader}" if remote else "http://dibs") + call.url()
        headers = requests.HEADERS | {"authorization": remote.authorization} if remote else requests.HEADERS
        request = http.build_request(
            call.method, url, content=content, headers=headers, timeout=call.timeout_s
        )
        try:
            async with aclosing(await self._send(http, request)) as response:
                if remote and (servers := response.headers.get("dibs-servers")):
                    remote.learn(servers.split(","))
                if response.is_error:
                    role = response.headers.get("dibs-role")
                    raise requests.refusal(response.status_code, await response.aread(), role)
                yield response
        except (httpx.TransportError, UnreachableError) as error:
            self._leader = None
            if isinstance(error, UnreachableError):
                raise
            unsent = isinstance(error, httpx.ConnectError)
            if unsent and remote:
                raise StandbyError(f"cannot reach the server at {request.url.netloc.decode()}") from None
            raise requests.no_server(self._home) if unsent else requests.broken(call) from None

    async def _send(self, http: httpx.AsyncClient, request: httpx.Request) -> httpx.Response:
        """A leader that is frozen keeps its connections open, and never answers."""
        if not (self._remote and self._remote.has_standbys):
            return await http.send(request, stream=True)
        sending = asyncio.create_task(http.send(request, stream=True))
        try:
            while not (await asyncio.wait([sending], timeout=requests.DOUBT_S))[0]:
                if await asyncio.to_thread(self._remote.superseded, request.url.netloc.decode()):
                    raise httpx.ReadTimeout("another server leads")
            return sending.result()
        finally:
            sending.cancel()

    async def call(self, call: ApiRequest) -> Any:
        call = call.made_repeatable() if self._has_standbys else call
        for tries_left in reversed(range(_TRIES)):
            try:
                async with self._exchange(call) as response:
                    await response.aread()
                break
            except UnreachableError as error:
                if not (
                    tries_left and self._has_standbys and (call.repeatable or isinstance(error, StandbyError))
                ):
                    raise
        return response.json()

    async def pages(self, call: ApiRequest) -> list[Json]:
        page = await self.call(call)
        jobs: list[Json] = page["jobs"]
        while page["next"] is not None:
            page = await self.call(call.with_cursor(page["next"]))
            jobs += page["jobs"]
        return jobs

    async def follow(self, call: ApiRequest, timeout_s: float | None = None) -> AsyncIterator[Json]:
        """The lines of a stream, going on where it broke off if the server restarts."""
        await self._client()
        following = ResumableStream(call, timeout_s, hasty=self._has_standbys)
        while True:
            with suppress(UnreachableError):
                async with self._exchange(following.call._replace(timeout_s=following.left_s())) as response:
                    blocks, rest = response.aiter_bytes(), b""
                    while block := await _next_block(blocks, following):
                        *lines, rest = (rest + block).split(b"\n")
                        for line in lines:
                            if fields := following.read(line + b"\n"):
                                yield fields
            if following.ended:
                return
            self._leader = None
            await asyncio.sleep(following.lost())


async def _next_block(blocks: AsyncIterator[bytes], following: ResumableStream) -> bytes:
    left_s = None if following.ended else following.left_s()
    with suppress(TimeoutError):
        async with asyncio.timeout(left_s):
            return await anext(blocks, b"")
    return b""
