"""Opens a tunnel into a job or a lease, and sends and receives its frames."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Self

from dibs.client import handles, options
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.requests import Json
from dibs.client.tunnels.dial import Streams, dial
from dibs.model import errors
from dibs.model.errors import BusyError, DibsError, UnreachableError
from dibs.model.protocol import tunnel_frames
from dibs.model.protocol.tunnel_frames import BLOCK_BYTES, HEADER, PLACEHOLDER, FrameKind, tunnel_frame
from dibs.model.text.escaping import printable

_PAUSE_S = 0.05
_LEASE_TRIES = 20


class Tunnel:
    """The client's end of an open tunnel. Leaving its `with` block closes it."""

    def __init__(self, task: str, streams: Streams) -> None:
        self.task = task
        """The id of the job or task that the tunnel leads into."""
        self.exit_status: int | None = None
        self._reader, self._writer = streams

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._writer.transport.abort()

    def _write(self, kind: FrameKind, body: bytes = b"") -> None:
        if not self._writer.is_closing():
            self._writer.write(tunnel_frame(kind, body))

    async def send(self, data: bytes) -> None:
        """Sends input, and waits while the job is behind. If the tunnel has broken, `output` says why."""
        for start in range(0, len(data), BLOCK_BYTES):
            self._write(FrameKind.DATA, data[start : start + BLOCK_BYTES])
            with suppress(OSError):
                await self._writer.drain()

    def end_input(self) -> None:
        self._write(FrameKind.EOF)

    def resize(self, rows: int, columns: int) -> None:
        self._write(FrameKind.RESIZE, tunnel_frames.SIZE.pack(min(rows, 65_535), min(columns, 65_535)))

    async def next_frame(self) -> tuple[int, bytes]:
        try:
            kind, size = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            if size > tunnel_frames.LARGEST_BODY_BYTES:
                raise EOFError
            body = await self._reader.readexactly(size)
        except (OSError, EOFError):
            raise UnreachableError(
                f"the connection to job {self.task} was lost",
                "the job, its worker or the server has stopped, or your access was revoked",
            ) from None
        if kind == FrameKind.ERROR:
            error = errors.from_json(json.loads(body))
            raise type(error)(f"job {self.task}: {printable(error.message)}")
        return kind, body

    async def output(self) -> AsyncIterator[tuple[int, bytes]]:
        """Yields DATA, STDERR and EOF frames until the far end has finished, and then sets `exit_status`."""
        while True:
            kind, body = await self.next_frame()
            if kind == FrameKind.EXIT:
                self.exit_status = int.from_bytes(body)
                return
            if kind in (FrameKind.DATA, FrameKind.STDERR, FrameKind.EOF):
                yield kind, body


async def _enter(connection: Connection, id: str, request: Json) -> Tunnel | None:
    """Opens a tunnel. Returns None for a lease in which nothing is running."""
    answer = await asyncio.to_thread(connection.call, requests.open_tunnel(id, request))
    if not (answer["task"] and answer["ticket"]):
        return None
    tunnel = Tunnel(answer["task"], await dial(connection, answer["ticket"]))
    try:
        while (await tunnel.next_frame())[0] != FrameKind.OPENED:
            pass
    except BaseException:
        tunnel.close()
        raise
    return tunnel


def _submit_placeholder(connection: Connection, lease: str) -> str:
    needs = options.all_of(connection.call(requests.show_lease(lease))["granted"])
    given = needs | {"lease": lease, "name": "exec", "cwd": "/", "lost_retries": 0, "grace": "2s"}
    return connection.call(handles.submit(PLACEHOLDER, given))["id"]


async def _enter_idle_lease(connection: Connection, lease: str, request: Json) -> Tunnel:
    """Starts a job that has the whole lease, and enters it, or else a job that has started there first."""
    placeholder, tunnel = await asyncio.to_thread(_submit_placeholder, connection, lease), None
    try:
        while (tunnel := await _enter(connection, lease, request)) is None:
            job = await asyncio.to_thread(connection.call, requests.show(placeholder))
            if job["state"] in ("failed", "cancelled", "succeeded"):
                raise BusyError(f"job {placeholder} was to let you into lease {lease}, but it has ended")
            await asyncio.sleep(_PAUSE_S)
        return tunnel
    finally:
        if tunnel is None or tunnel.task != placeholder:
            with suppress(DibsError):
                connection.call(requests.cancel([placeholder], False, None))


async def open_tunnel(connection: Connection, id: str, request: Json) -> Tunnel:
    """Opens a tunnel into a job, a task or a lease. `request` has the fields of a `TunnelRequest`."""
    for _ in range(_LEASE_TRIES - 1):
        try:
            return await _enter(connection, id, request) or await _enter_idle_lease(connection, id, request)
        except errors.JobEndingError:
            await asyncio.sleep(2 * _PAUSE_S)  # Nothing has run, and a lease may get another job.
    return await _enter(connection, id, request) or await _enter_idle_lease(connection, id, request)
