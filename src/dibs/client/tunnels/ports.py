"""Forwards a port on this machine's loopback address to a port inside a job."""

import asyncio
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Self

from dibs.client.http.connection import Connection
from dibs.client.http.recovery import Outage
from dibs.client.tunnels.tunnel import Tunnel, open_tunnel
from dibs.model.errors import DibsError, InvalidError, JobEndingError, UnreachableError
from dibs.model.protocol.tunnel_frames import BLOCK_BYTES, FrameKind
from dibs.model.text.escaping import quote_short
from dibs.system import background

LOOPBACK = "127.0.0.1"
_RECONNECT_S = 0.5


def check_port(port: object, lowest: int = 1) -> None:
    if type(port) is not int or not lowest <= port <= 65_535:
        raise InvalidError(f"{quote_short(port)} is not a port", f"give a number from {lowest} to 65535")


async def _send_all(reader: asyncio.StreamReader, tunnel: Tunnel) -> None:
    try:
        while data := await reader.read(BLOCK_BYTES):
            await tunnel.send(data)
        tunnel.end_input()
    except OSError:
        tunnel.close()


class PortForward:
    """Carries connections from a local port into a job, for the length of a `with` or `async with` block."""

    def __init__(
        self, connection: Connection, id: str, remote: int, local: int, on_trouble: Callable[[str], None]
    ) -> None:
        check_port(remote)
        check_port(local, lowest=0)
        self.port = local
        """The port on 127.0.0.1. If 0 was asked for, this is the free port that the system chose."""
        self.task = id
        """The id of the job or task that the connections reach."""
        self._connection, self._remote, self._on_trouble = connection, remote, on_trouble
        self._carrying: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        with ExitStack() as stack:
            try:
                listener = stack.enter_context(socket.create_server((LOOPBACK, self.port)))
            except OSError as error:
                cause = str(error.strerror).partition(" (while")[0]
                hint = "choose another local port, or 0 for any that is free"
                raise InvalidError(f"cannot listen on {LOOPBACK}:{self.port}: {cause}", hint) from None
            self._idle = stack.enter_context(
                await open_tunnel(self._connection, self.task, {"action": "wait"})
            )
            self.port, self.task = listener.getsockname()[1], self._idle.task
            self._server = await asyncio.start_server(self._accept, sock=listener, limit=BLOCK_BYTES)
            stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        self._idle.close()
        self._connection.close()
        for task in self._carrying:
            task.cancel()
        await asyncio.gather(*self._carrying, return_exceptions=True)

    def __enter__(self) -> Self:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._run_loop, name=f"dibs forward {self.task}", daemon=True)
        self._thread.start()
        try:
            return asyncio.run_coroutine_threadsafe(self.__aenter__(), self._loop).result()
        except BaseException:
            self._stop_loop()
            raise

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self.__aexit__(), self._loop).result()
        self._stop_loop()

    def _run_loop(self) -> None:
        with self._runner:
            self._loop.run_forever()

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    async def job_ended(self) -> None:
        """Returns once the job has ended. A restart of the server or the worker does not end the wait."""
        outage = Outage()
        while True:
            try:
                await self._idle.next_frame()
            except UnreachableError:
                self._idle.close()
                await asyncio.sleep(max(_RECONNECT_S, outage.pause_s()))
                try:
                    self._idle = await open_tunnel(self._connection, self.task, {"action": "wait"})
                    outage.end()
                except UnreachableError:
                    continue
                except (InvalidError, JobEndingError):
                    return
            except DibsError:
                return

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._carrying.add(task := background.start("forwarding a connection", self._carry(reader, writer)))
        task.add_done_callback(self._carrying.discard)

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with ExitStack() as stack:
            stack.callback(writer.close)
            try:
                request = {"action": "connect", "port": self._remote}
                tunnel = stack.enter_context(await open_tunnel(self._connection, self.task, request))
            except DibsError as error:
                self._on_trouble(error.message)
                return
            stack.callback(asyncio.create_task(_send_all(reader, tunnel)).cancel)
            with suppress(OSError, DibsError):
                async for kind, data in tunnel.output():
                    if writer.is_closing():
                        break
                    if kind == FrameKind.EOF:
                        writer.write_eof()
                    else:
                        writer.write(data)
                        await writer.drain()
