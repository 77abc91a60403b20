"""Sends HTTP requests to the server from asyncio code, with httpx."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import httpx

import dibs
from dibs.client.http import autostart, recovery, requests
from dibs.client.http.connection import Connection
from dibs.client.http.leader_discovery import Remote, trusting
from dibs.client.http.local_site import LocalSite
from dibs.client.http.pickling import reduce_connection
from dibs.client.http.recovery import Failover, ResumableStream, StandbyError
from dibs.client.http.requests import ApiRequest
from dibs.model.errors import UnreachableError
from dibs.system.home import Home, socket_address

if TYPE_CHECKING:
    from dibs.client.http.answers import JobJson, JobPageJson

T = TypeVar("T")


class AsyncConnection:
    """The asyncio form of `Connection`. It connects, and may start a server, at its first request."""

    def __init__(self, home: Home, token: str | None) -> None:
        self._home = home
        self._remote = autostart.remote_site(home, token)
        self._http: httpx.AsyncClient | None = None
        self._leader: str | None = None
        self._opening = asyncio.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        # A local client stays local, even if it is loaded where DIBS_TOKEN names another site.
        state: dict[str, object] = {} if self._remote else {"_remote": None}
        return reduce_connection(dibs.AsyncClient, self._home, self._remote, state)

    def blocking(self) -> Connection:
        """Returns a blocking connection to the same site, for the threads of transfers and executors."""
        return Connection(self._home, may_start=self._http is None, remote=self._remote)

    async def close(self) -> None:
        if http := self._http:
            self._http = None
            await http.aclose()

    async def _client(self) -> httpx.AsyncClient:
        async with self._opening:
            if isinstance(self._remote, Remote) and self._leader is None:
                self._leader = await asyncio.to_thread(self._remote.leader)
            if self._http is None:
                # Each wait holds a connection open, so a limit would make other requests queue behind waits.
                limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
                if isinstance(self._remote, LocalSite):
                    transport = self._remote.transport(limits=limits)
                elif self._remote:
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

    @asynccontextmanager
    async def _exchange(self, request: ApiRequest[Any]) -> AsyncIterator[httpx.Response]:
        content, http, remote = request.content(), await self._client(), self._remote
        url = (f"https://{self._leader}" if isinstance(remote, Remote) else "http://dibs") + request.url()
        headers = requests.HEADERS | remote.headers if remote else requests.HEADERS
        outgoing = http.build_request(
            request.method, url, content=content, headers=headers, timeout=request.timeout_s
        )
        try:
            async with aclosing(await self._send(http, outgoing)) as response:
                if remote and (servers := response.headers.get("dibs-servers")):
                    remote.learn(servers.split(","))
                if response.is_error:
                    role = response.headers.get("dibs-role")
                    raise recovery.refusal(response.status_code, await response.aread(), role)
                yield response
        except (httpx.TransportError, UnreachableError) as error:
            self._leader = None
            if isinstance(error, UnreachableError):
                raise
            unsent = isinstance(error, httpx.ConnectError)
            if unsent and isinstance(remote, LocalSite):
                raise remote.unreachable() from None
            if unsent and remote:
                raise StandbyError(f"cannot reach the server at {outgoing.url.netloc.decode()}") from None
            raise recovery.no_server(self._home) if unsent else recovery.broken(request) from None

    async def _send(self, http: httpx.AsyncClient, request: httpx.Request) -> httpx.Response:
        """Sends a request, and gives up waiting if another server has become the leader.

        A frozen leader keeps its connections open and never answers, so no socket error would end the wait.
        """
        if not (self._remote and self._remote.has_standbys):
            return await http.send(request, stream=True)
        sending = asyncio.create_task(http.send(request, stream=True))
        try:
            while not (await asyncio.wait([sending], timeout=recovery.LEADER_CHECK_S))[0]:
                if await asyncio.to_thread(self._remote.superseded, request.url.netloc.decode()):
                    raise httpx.ReadTimeout("another server leads")
            return sending.result()
        finally:
            sending.cancel()

    async def call(self, request: ApiRequest[T]) -> T:
        failover = Failover(request, self._remote)
        while True:
            try:
                async with self._exchange(failover.request) as response:
                    await response.aread()
                break
            except UnreachableError as error:
                if not failover.should_retry(error):
                    raise
        answer: T = response.json()
        return request.expand(answer) if request.expand else answer

    async def list_jobs(self, request: ApiRequest[JobPageJson]) -> list[JobJson]:
        page = await self.call(request)
        jobs = page["jobs"]
        while page["next"] is not None:
            page = await self.call(request.with_cursor(page["next"]))
            jobs += page["jobs"]
        return jobs

    async def follow(
        self, request: ApiRequest[Iterator[T]], timeout_s: float | None = None
    ) -> AsyncIterator[T]:
        """Yields the lines of a stream. If the server restarts, the stream resumes where it broke off."""
        await self._client()
        stream: ResumableStream[T] = ResumableStream(timeout_s, self._remote)
        while True:
            with suppress(UnreachableError):
                async with self._exchange(stream.resumed(request)) as response:
                    blocks, rest = response.aiter_bytes(), b""
                    while block := await _next_block(blocks, stream):
                        *lines, rest = (rest + block).split(b"\n")
                        for line in lines:
                            if fields := stream.read(line + b"\n"):
                                yield fields
            if stream.ended:
                return
            self._leader = None
            await asyncio.sleep(stream.lost())


async def _next_block(blocks: AsyncIterator[bytes], stream: ResumableStream[Any]) -> bytes:
    left_s = None if stream.ended else stream.left_s()
    with suppress(TimeoutError):
        async with asyncio.timeout(left_s):
            return await anext(blocks, b"")
    return b""
