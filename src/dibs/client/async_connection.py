"""HTTP over the server's socket, for asyncio."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx

from dibs.client import calls, starting
from dibs.client.calls import Call, Following, Json
from dibs.model.errors import UnreachableError
from dibs.model.home import Home, socket_address


class AsyncConnection:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._http: httpx.AsyncClient | None = None
        self._opening = asyncio.Lock()

    async def close(self) -> None:
        if http := self._http:
            self._http = None
            await http.aclose()

    async def _client(self) -> httpx.AsyncClient:
        async with self._opening:
            if self._http is None:
                await asyncio.to_thread(starting.ensure_server, self._home)
                # Each wait holds a connection, so a cap on them would make calls queue behind waits.
                limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
                transport = httpx.AsyncHTTPTransport(uds=socket_address(self._home.api_socket), limits=limits)
                self._http = httpx.AsyncClient(transport=transport, base_url="http://dibs", trust_env=False)
            return self._http

    @asynccontextmanager
    async def _exchange(self, call: Call) -> AsyncIterator[httpx.Response]:
        content, http = call.content(), await self._client()
        try:
            async with http.stream(
                call.method, call.url(), content=content, headers=calls.HEADERS, timeout=call.timeout_s
            ) as response:
                if response.is_error:
                    raise calls.refusal(response.status_code, await response.aread())
                yield response
        except httpx.ConnectError:
            raise calls.no_server(self._home) from None
        except httpx.TransportError:
            raise calls.broken(call) from None

    async def call(self, call: Call) -> Any:
        async with self._exchange(call) as response:
            await response.aread()
            return response.json()

    async def pages(self, call: Call) -> list[Json]:
        page = await self.call(call)
        jobs: list[Json] = page["jobs"]
        while page["next"] is not None:
            page = await self.call(call.with_cursor(page["next"]))
            jobs += page["jobs"]
        return jobs

    async def follow(self, call: Call, timeout_s: float | None = None) -> AsyncIterator[Json]:
        """The lines of a stream, going on where it broke off if the server restarts."""
        await self._client()
        following = Following(call, timeout_s)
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
            await asyncio.sleep(following.lost())


async def _next_block(blocks: AsyncIterator[bytes], following: Following) -> bytes:
    left_s = None if following.ended else following.left_s()
    with suppress(TimeoutError):
        async with asyncio.timeout(left_s):
            return await anext(blocks, b"")
    return b""
